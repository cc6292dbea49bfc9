import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import lstmdoctor

CAUSES = {
    "rate-too-high": "saturated-gates",
    "unscaled-input": "unscaled-input",
    "padded-readout": "padded-readout",
    "misplaced-bias": "misplaced-forget-bias",
    "gate-order": "gate-order",
}


@pytest.fixture
def gates(cli, samples):
    def run(name, *flags):
        data = samples / ("vowels-raw.npz" if name == "unscaled-input" else "vowels.npz")
        return cli("gates", samples / f"{name}.pt", data, *flags)

    return run


def report_of(result):
    (report,) = json.loads(result.out, parse_constant=pytest.fail)["reports"]
    return report


def test_the_healthy_sample_passes(gates):
    result = gates("healthy", "--format", "json")
    report = report_of(result)
    assert (result.status, report["verdict"], report["findings"]) == (0, "healthy", [])
    assert [(layer["name"], layer["cell"], layer["hidden_size"]) for layer in report["layers"]] == [
        ("lstm.l0", "lstm", 48),
        ("lstm.l1", "lstm", 48),
    ]
    assert 0.6 < report["layers"][0]["gates"]["forget"]["mean"] < 0.9
    assert "batch-mixing" in {each["rule"] for each in report["skipped"]}


@pytest.mark.parametrize("name", CAUSES)
def test_each_twin_fails_with_its_true_cause_first(gates, name):
    result = gates(name, "--format", "json")
    first = report_of(result)["findings"][0]
    assert (result.status, first["rule"], first["caused_by"]) == (1, CAUSES[name], None)
    assert {"severity", "where", "message", "fix", "evidence"} <= first.keys()


def test_what_fails_can_be_chosen(gates):
    assert gates("misplaced-bias", "--fail-on", "error").status == 0
    assert gates("rate-too-high", "--fail-on", "never").status == 0
    assert gates("misplaced-bias", "--ignore", "misplaced-forget-bias").status == 0
    assert gates("misplaced-bias", "--select", "no-skill,gate-order").status == 0
    assert "Inconclusive" in gates("misplaced-bias", "--select", "no-skill").out
    assert gates("misplaced-bias", "--select", "no-such-rule").status == 2


def test_the_text_report_at_80_columns(gates, samples, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = gates("unscaled-input").out.replace(f"{samples}{os.sep}", "")
    body = text[text.index("\n\n") + 2 :]
    assert max(map(len, body.splitlines())) <= 80
    assert body == (Path(__file__).parent / "unscaled-input.txt").read_text(encoding="utf-8")


@pytest.mark.parametrize(("environment", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_on_a_terminal(gates, monkeypatch, environment, coloured):
    monkeypatch.delenv("NO_COLOR", raising=False)
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm-256color", **environment}.items():
        monkeypatch.setenv(name, value)
    assert ("\x1b[" in gates("healthy").out) == coloured


def test_a_layers_name_stays_text(cli, samples, tmp_path):
    name = "\x1b[2J[red]x"
    torch.save(
        {k.replace("lstm", name): v for k, v in torch.load(samples / "misplaced-bias.pt").items()},
        tmp_path / "m.pt",
    )
    for result in (
        cli("gates", tmp_path / "m.pt", samples / "vowels.npz"),
        cli("check-init", tmp_path / "m.pt"),
    ):
        assert "\x1b" not in result.out
        assert r"\x1b[2J[red]x.l0" in result.out


@pytest.mark.parametrize(
    ("checkpoint", "data", "cause"),
    [
        ("missing.pt", "good.npz", "missing.pt"),
        ("truncated.pt", "good.npz", "truncated"),
        ("linear.pt", "good.npz", "no LSTM, GRU or RNN"),
        ("good.pt", "narrow.npz", "12"),
        ("good.npz", "good.pt", "swapped"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, samples, tmp_path, checkpoint, data, cause):
    weights = (samples / "healthy.pt").read_bytes()
    (tmp_path / "good.pt").write_bytes(weights)
    (tmp_path / "truncated.pt").write_bytes(weights[:5000])
    torch.save(torch.nn.Linear(3, 3).state_dict(), tmp_path / "linear.pt")
    np.savez(tmp_path / "good.npz", x=np.ones((4, 5, 12), "f"))
    np.savez(tmp_path / "narrow.npz", x=np.ones((4, 5, 7), "f"))
    result = cli("gates", tmp_path / checkpoint, tmp_path / data)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert cause in result.err


def test_export_saves_the_traces_and_overwrites_nothing_else(gates, samples, tmp_path):
    for _ in range(2):
        assert gates("healthy", "--export", tmp_path / "traces.npz").status == 0
    saved, data = np.load(tmp_path / "traces.npz"), np.load(samples / "vowels.npz")
    expected = lstmdoctor.trace(samples / "healthy.pt", data["x"], data["lengths"])["lstm.l1"]
    np.testing.assert_allclose(saved["lstm.l1.forget"], expected.forget[saved["rows"]], atol=1e-6)

    (other := tmp_path / "data.npz").write_bytes(before := (samples / "vowels.npz").read_bytes())
    assert gates("healthy", "--export", other).status == 2
    assert other.read_bytes() == before


def test_the_sequence_shown_can_be_chosen(gates):
    assert "sequence 17 " in gates("healthy", "--sequence", 17).out
    assert gates("healthy", "--sequence", 370).status == 2


def test_check_init_shows_shapes_parameters_and_bias_slices(cli, samples):
    result, state = cli("check-init", samples / "healthy.pt"), torch.load(samples / "healthy.pt")
    forget = (state["lstm.bias_ih_l0"] + state["lstm.bias_hh_l0"])[48:96]
    assert (result.status, "No fault found in what was checked" in result.out) == (0, True)
    assert f"{sum(tensor.numel() for tensor in state.values()):,} parameters" in result.out
    assert "192×12" in result.out
    assert ["forget", "48:96", f"{forget.mean():+.2f}"] in [
        line.split()[:3] for line in result.out.splitlines()
    ]


def test_explain_finds_a_row_a_page_or_a_near_miss(cli):
    row, page = cli("explain", "nan").out, cli("explain", "gate-order").out
    assert "Loss swings, then NaN" in row
    assert "plateau" not in row
    assert all(
        heading in page
        for heading in ("What it means", "How it is measured", "When it is fine", "How to fix it")
    )
    assert "did you mean gate-order" in cli("explain", "gate-ordr").err


@pytest.mark.parametrize("arguments", [["--help"], ["gates", "--help"], ["explain"], ["explain", "no-skill"]])
def test_help_and_explain_do_not_import_torch(arguments):
    script = (
        f"import sys, lstmdoctor.cli.app as app; sys.exit(app.run({arguments}) or 'torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0
