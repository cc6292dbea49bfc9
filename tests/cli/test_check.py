import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import yaml

from lstmdoctor import pipeline

ROOT = Path(__file__).parents[2]
BAD = "epoch13.pt"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, samples):
    """A repository with a good checkpoint and a bad one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    Path(".git").mkdir()
    Path("run").mkdir()
    shutil.copy(samples / "healthy.pt", "run/epoch1.pt")
    shutil.copy(samples / "misplaced-bias.pt", f"run/{BAD}")


def failed_in(format, out):
    if format == "json":
        return [report["source"] for report in json.loads(out)["reports"] if report["verdict"] == "sick"]
    if format == "junit":
        return [case.get("name") for case in ElementTree.fromstring(out).iterfind(".//testcase[failure]")]
    patterns = {
        "text": r"  failed: (.*)",
        "markdown": r"\| (\S+) \| \*\*failed",
        "github": r"::error file=(.*?),",
    }
    return re.findall(patterns[format], out)


@pytest.mark.parametrize("format", ["text", "json", "markdown", "junit", "github"])
def test_one_bad_checkpoint_in_twenty_fails_and_is_named(cli, format):
    for epoch in {*range(2, 21)} - {13}:
        shutil.copy("run/epoch1.pt", f"run/epoch{epoch}.pt")
    result = cli("check", "run", "--format", format)
    assert result.status == 1
    assert failed_in(format, result.out) == [f"run/{BAD}"]
    assert "misplaced-forget-bias" in result.out and "\x1b" not in result.out
    if format == "github":
        assert failed_in("markdown", Path("summary.md").read_text()) == [f"run/{BAD}"]


@pytest.mark.parametrize("format", ["text", "json", "markdown", "junit", "github"])
def test_a_truncated_file_is_an_error_that_hides_nothing(cli, format):
    Path("run/epoch0.pt").write_bytes(Path("run/epoch1.pt").read_bytes()[:2000])
    result = cli("check", "--format", format, "--fail-on", "never")
    assert result.status == 2
    assert "epoch0.pt" in result.out and "misplaced-forget-bias" in result.out


def test_a_crash_or_a_print_in_one_model_spoils_no_other(cli, monkeypatch):
    diagnose = pipeline.diagnose

    def noisy(path, *rest):
        print("shape:", path)
        return 1 / 0 if path.name == "epoch1.pt" else diagnose(path, *rest)

    monkeypatch.setattr(pipeline, "diagnose", noisy)
    result = cli("check", "--format", "junit")
    assert (result.status, failed_in("junit", result.out)) == (2, [f"run/{BAD}"])
    assert "ZeroDivisionError" in result.out


def test_other_files_are_passed_over_only_in_a_search(cli):
    Path("other").mkdir()
    torch.save(torch.nn.Linear(2, 2).state_dict(), "other/linear.pt")
    torch.save({"x": torch.zeros(4, 3, 2), "y": torch.zeros(4)}, "other/data.pt")
    searched = cli("check", "other", "run/epoch1.pt")
    assert searched.status == 0 and "linear.pt: passed over" in searched.out
    assert cli("check", "other/linear.pt", "run/epoch1.pt").status == 2
    assert cli("check", "other").status == 2
    assert cli("check", "other/linear.pt", "--skip-others").status == 0


def test_settings_come_from_pyproject_and_flags_win(cli):
    Path("pyproject.toml").write_text(f'[tool.lstmdoctor]\npaths = ["run/{BAD}"]\nfail-on = "never"')
    assert cli("check").status == 0
    assert cli("check", "--fail-on", "warning").status == 1
    assert cli("check", "--fail-on", "warning", "run/epoch1.pt").status == 0


def test_an_ignored_rule_is_reported_with_its_reason(cli):
    Path("pyproject.toml").write_text('[tool.lstmdoctor.ignore]\nmisplaced-forget-bias = "as in the paper"')
    result = cli("check", "--format", "markdown")
    assert result.status == 0 and "misplaced-forget-bias: ignored: as in the paper" in result.out


@pytest.mark.parametrize("line", ['ignore.no-such-rule = "x"', "thresholds.saturated-gates.no_such = 1"])
def test_unknown_rules_and_thresholds_are_errors(cli, line):
    Path("pyproject.toml").write_text(f"[tool.lstmdoctor]\n{line}")
    result = cli("check")
    assert result.status == 2 and "such" in result.err


def test_a_baseline_lets_known_findings_pass_and_new_ones_fail(cli, samples):
    check = "check", "--baseline", "baseline.json"
    assert cli(*check).status == 2
    assert cli(*check, "--update-baseline").status == 0
    Path(f"run/{BAD}").rename("run/renamed.pt")
    known = cli(*check)
    assert known.status == 0 and "misplaced-forget-bias" in known.out and "baseline" in known.out
    shutil.copy(samples / "gate-order.pt", "run/renamed.pt")
    assert cli(*check).status == 1


def test_a_worse_model_fails_on_its_score_alone(cli, samples):
    check = "check", "run/epoch1.pt", "--data", samples / "vowels.npz", "--baseline", "baseline.json"
    assert cli(*check, "--update-baseline").status == 0
    weights = torch.load("run/epoch1.pt")
    weights[list(weights)[-1]][:3] -= 100  # three classes are never answered
    torch.save(weights, "run/epoch1.pt")
    result = cli(*check)
    assert result.status == 1 and "score-drop" in result.out


def test_a_baseline_is_not_updated_from_a_run_with_an_unreadable_file(cli):
    Path("run/empty.pt").touch()
    assert cli("check", "--baseline", "baseline.json", "--update-baseline").status == 2
    assert not Path("baseline.json").exists()


def test_the_pre_commit_hook_runs_on_checkpoints_only(cli):
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    staged = [name for name in (f"run/{BAD}", "train.py", "val.npz") if re.search(hook["files"], name)]
    assert cli(*hook["entry"].split()[1:], *staged).status == 1


@pytest.mark.skipif(os.name == "nt" or not shutil.which("bash"), reason="needs bash")
def test_the_action_hands_its_inputs_on_as_text(cli):
    steps = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]
    assert not any("${{" in step.get("run", "") for step in steps)
    name = "-my $(touch oops); *.pt"
    shutil.copy(f"run/{BAD}", name)
    Path("echo").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    Path("echo").chmod(0o755)
    inputs = dict.fromkeys(steps[-1]["env"], "")
    inputs |= {"LSTMDOCTOR": "./echo", "PATHS": f"run/epoch1.pt\n\n{name}\n", "FAIL_ON": "warning"}
    script = [shutil.which("bash"), "-eo", "pipefail", "-c", steps[-1]["run"]]
    arguments = subprocess.run(script, env=os.environ | inputs, capture_output=True, text=True, check=True)
    assert failed_in("github", cli(*arguments.stdout.splitlines()).out) == [name]
    assert not Path("oops").exists()


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_colour_unless_told_otherwise(cli, monkeypatch, no_color):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": no_color}.items():
        monkeypatch.setenv(name, value)
    assert ("\x1b[" in cli("check").out) == (not no_color)


def test_data_given_as_a_path_points_to_its_flag(cli, samples):
    result = cli("check", "run/epoch1.pt", samples / "vowels.npz")
    assert result.status == 2 and "give it with --data" in result.err
