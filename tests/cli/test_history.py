import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.runs.loop import save_rows, train


def train_into(folder, jump_after=None, **settings):
    def save(epoch, model, optimizer):
        torch.save(model.state_dict(), folder / f"epoch{epoch}.pt")
        if epoch == jump_after:
            optimizer.param_groups[0]["lr"] = 8.0

    torch.manual_seed(0)
    run = train(after_epoch=save, **settings)
    save_rows(folder / "log.csv", run.rows)
    np.savez(folder / "data.npz", x=run.x, y=run.y)
    return run


def report_of(result):
    return json.loads(result.out, parse_constant=pytest.fail)["reports"][0]


def roots(report):
    return [f["rule"] for f in report["findings"] if f["severity"] != "note" and not f["caused_by"]]


@pytest.fixture(scope="module")
def jumped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jumped")
    train_into(folder, jump_after=9, epochs=13)
    return folder


def test_says_when_it_went_wrong_and_where_to_go_back_to(cli, jumped):
    result = cli("history", jumped, "--data", jumped / "data.npz", "--format", "json")
    report = report_of(result)
    run = report["run"]
    assert (result.status, roots(report), run["onset"]) == (1, ["loss-diverged"], 10)
    assert [row["file"] for row in run["checkpoints"]] == [f"epoch{n}.pt" for n in range(1, 14)]
    assert [row["pinned"] > 0.9 for row in run["checkpoints"]] == [False] * 9 + [True] * 4
    best = 1 + np.argmin(run["curves"]["validation"]["y"])
    assert run["go_back_to"] == f"epoch{best}.pt"
    assert report["findings"][0]["fix"].startswith(f"Go back to epoch{best}.pt")


def test_a_watched_run_places_its_checkpoints_by_step(cli, tmp_path):
    train_into(tmp_path, jump_after=6, watched=tmp_path)
    (tmp_path / "log.csv").unlink()
    run = report_of(cli("history", tmp_path, "--format", "json"))["run"]
    assert [row["position"] for row in run["checkpoints"]] == list(range(8, 97, 8))
    assert (run["onset"], run["go_back_to"]) == (50, "epoch6.pt")


def test_the_terminal_and_the_page(cli, jumped, tmp_path):
    result = cli("history", jumped, "--out", tmp_path, "--fail-on", "never")
    assert result.status == 0
    for text in ("Sick since epoch 10", "▲ went wrong", "← go back to this"):
        assert text in result.out
    assert {"report.html", "loss.png", "checkpoints.png"} <= {path.name for path in tmp_path.iterdir()}


def test_checkpoints_alone_show_when(cli, jumped, tmp_path):
    for epoch in (8, 9, 10, 11):
        (tmp_path / f"model_{epoch}.pth").write_bytes((jumped / f"epoch{epoch}.pt").read_bytes())
    (tmp_path / "model_best.pth").write_bytes((jumped / "epoch9.pt").read_bytes())
    (tmp_path / "model_12.pth").write_bytes((jumped / "epoch12.pt").read_bytes()[:100])
    report = report_of(cli("history", tmp_path, "--data", jumped / "data.npz", "--format", "json"))
    assert (roots(report), report["run"]["onset"]) == (["saturated-gates"], 10)
    assert any("left out" in line and "model_12" in line for line in report["assumptions"])


@pytest.mark.parametrize(
    "name", ["lstm2_{}.pt", "weights.{:02}-0.45.pth.tar", "epoch={}-step=77.ckpt", "checkpoint-{}/model.pt"]
)
def test_checkpoint_names_say_where_they_belong(cli, jumped, tmp_path, name):
    (tmp_path / "log.csv").write_bytes((jumped / "log.csv").read_bytes())
    for epoch in (9, 10):
        (tmp_path / name.format(epoch)).parent.mkdir(exist_ok=True)
        (tmp_path / name.format(epoch)).write_bytes((jumped / f"epoch{epoch}.pt").read_bytes())
    run = report_of(cli("history", tmp_path, "--format", "json"))["run"]
    assert ([row["position"] for row in run["checkpoints"]], run["go_back_to"]) == ([9, 10], name.format(9))


@pytest.mark.parametrize("with_data", [False, True])
def test_a_rate_too_high_is_one_diagnosis(cli, tmp_path, with_data):
    train_into(tmp_path, rate=5.0)
    report = report_of(
        cli("history", tmp_path, "--format", "json", *["--data", tmp_path / "data.npz"] * with_data)
    )
    assert roots(report) == ["saturated-gates" if with_data else "loss-stuck"]
    assert "learning rate" in report["findings"][0]["fix"]
    assert "loss-stuck" in [finding["rule"] for finding in report["findings"]]


def test_a_healthy_run_and_losses_kept_in_a_checkpoint(cli, tmp_path):
    run = train_into(tmp_path, epochs=8)
    assert (
        report_of(cli("history", tmp_path, "--data", tmp_path / "data.npz", "--format", "json"))["verdict"]
        == "healthy"
    )
    losses = [row["loss"] for row in run.rows]
    torch.save({"model": run.model.state_dict(), "history": {"train_loss": losses}}, tmp_path / "all.pt")
    report = report_of(cli("history", tmp_path / "all.pt", "--format", "json"))
    assert (report["verdict"], report["run"]["curves"]["train"]["y"]) == ("healthy", losses)


def test_another_dialect_gives_the_same_diagnosis(cli, jumped, tmp_path):
    text = (jumped / "log.csv").read_text().upper().replace(",", ";").replace(".", ",").replace("\n", "\r\n")
    (tmp_path / "LOG.CSV").write_bytes(text.encode("utf-8-sig"))
    clean, other = (
        report_of(cli("history", log, "--format", "json"))
        for log in (jumped / "log.csv", tmp_path / "LOG.CSV")
    )
    assert [f["message"] for f in other["findings"]] == [f["message"] for f in clean["findings"]] != []


def test_ignoring_the_fault_does_not_make_the_run_healthy(cli, jumped):
    result = cli("history", jumped / "log.csv", "--ignore", "loss-diverged", "--format", "json")
    assert (result.status, report_of(result)["verdict"]) == (0, "inconclusive")


def test_what_cannot_be_examined(cli, jumped, tmp_path):
    for arguments, message in (
        ([tmp_path / "missing"], "no such file"),
        ([tmp_path], "no loss log"),
        ([jumped / "epoch1.pt"], "list of losses"),
        ([jumped / "log.csv", "--data", jumped / "data.npz"], "need checkpoints"),
        ([jumped / "log.csv", "--curves", "nope"], "'nope'"),
    ):
        result = cli("history", *arguments)
        assert (result.status, result.out) == (2, "")
        assert message in result.err


@pytest.mark.parametrize(("name", "text"), [("log.json", "[1, NaN]"), ("log.csv", "loss\n1\nnan\n")])
def test_a_log_alone_does_not_import_torch(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    code = "import sys; from lstmdoctor.cli.app import run; print(run(sys.argv[1:]), 'torch' in sys.modules)"
    out = subprocess.check_output([sys.executable, "-c", code, "history", tmp_path / name])
    assert out.splitlines()[-1] == b"1 False"


def test_a_models_own_print_stays_out_of_the_json(cli, jumped, tmp_path):
    (tmp_path / "model.py").write_text(
        "from tests.runs.loop import Net\n"
        "class Chatty(Net):\n"
        "    def forward(self, x):\n"
        "        print(x.shape)\n"
        "        return super().forward(x)\n"
    )
    for name in ("epoch1.pt", "log.csv"):
        (tmp_path / name).write_bytes((jumped / name).read_bytes())
    model = f"{tmp_path / 'model.py'}:Chatty"
    result = cli("history", tmp_path, "--data", jumped / "data.npz", "--model", model, "--format", "json")
    assert roots(report_of(result)) == ["loss-diverged"]
