import json
from pathlib import Path

import pytest

from lstmdoctor.baseline import read_baseline
from lstmdoctor.errors import InputError
from tests.report.diagnoses import diagnosis, finding, score

FILE = Path("baseline.json")
VERSION_1 = """{"lstmdoctor_baseline": 1, "checkpoints": {"model.pt": {
  "findings": [{"rule": "saturated-gates", "where": "lstm.l0", "severity": "warning", "share": 0.6}],
  "score": {"metric": "accuracy", "value": 0.9, "stderr": 0.01}}}}"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def accept(*diagnoses):
    for each in diagnoses:
        Path(each.source).touch()
    read_baseline(FILE, may_be_new=True).update(diagnoses)


def new_rules(now):
    read_baseline(FILE).compare(now)
    return [f.rule for f in now.findings if not f.known]


@pytest.mark.parametrize("source", ["model.pt", "renamed.pt"])
@pytest.mark.parametrize(
    ("now", "fails"),
    [
        ({"severity": "warning", "evidence": {"share": 0.65}, "message": "other figures"}, False),
        ({"severity": "warning", "evidence": {"share": 0.8}}, True),
        ({"severity": "error", "evidence": {"share": 0.6}}, True),
        ({"severity": "warning", "where": "lstm.l1"}, True),
        ({"severity": "warning", "rule": "flat-gates"}, True),
    ],
)
def test_only_new_or_worse_findings_fail_against_a_version_1_file(source, now, fails):
    FILE.write_text(VERSION_1)
    assert bool(new_rules(diagnosis(source, finding(**now)))) == fails


def test_one_checkpoints_known_fault_does_not_excuse_another():
    accept(diagnosis("old.pt", finding()), diagnosis("good.pt"))
    assert new_rules(diagnosis("good.pt", finding())) == ["saturated-gates"]


@pytest.mark.parametrize(
    ("before", "after", "fails"),
    [
        (score(0.9), score(0.85), True),
        (score(0.9), score(0.88), False),
        (score(0.9, 0.05), score(0.8, 0.05), False),
        (score(0.9, 0.0001), score(0.895, 0.0001), False),
        (score(0.9), score(0.99), False),
        (score(2.0, metric="cross-entropy"), score(2.2, metric="cross-entropy"), True),
        (score(2.0, metric="cross-entropy"), score(1.5, metric="cross-entropy"), False),
    ],
)
def test_a_score_fails_when_it_drops_beyond_chance(before, after, fails):
    accept(diagnosis(score=before))
    now = diagnosis(score=after)
    assert new_rules(now) == ["score-drop"] * fails
    assert (now.verdict == "sick") == fails


def test_a_renamed_checkpoint_is_held_to_the_score_of_the_one_that_went():
    accept(diagnosis("early.pt", score=score(0.5)), diagnosis("best-v1.pt", score=score(0.9)))
    Path("best-v1.pt").rename("best-v2.pt")
    assert new_rules(diagnosis("best-v2.pt", score=score(0.7))) == ["score-drop"]


def test_a_score_that_was_not_measured_is_said_to_be_unchecked():
    accept(diagnosis(score=score(0.9)))
    now = diagnosis()
    assert new_rules(now) == []
    assert [skipped.rule for skipped in now.skipped] == ["score-drop"]


def test_an_update_keeps_other_checkpoints_that_still_exist():
    accept(diagnosis("a.pt"), diagnosis("b.pt"))
    Path("b.pt").unlink()
    accept(diagnosis("c.pt"))
    assert list(json.loads(FILE.read_text())["checkpoints"]) == ["a.pt", "c.pt"]


def test_a_failed_write_leaves_the_old_baseline(monkeypatch):
    def fill_disk(descriptor):
        raise OSError(28, "No space left on device")

    FILE.write_text(VERSION_1)
    monkeypatch.setattr("os.fsync", fill_disk)
    with pytest.raises(InputError, match="No space"):
        read_baseline(FILE).update([diagnosis()])
    assert {path.name: path.read_text() for path in Path().iterdir()} == {FILE.name: VERSION_1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"schema": 1, "reports": []}', "not an lstmdoctor baseline"),
        (b"PK\x03\x04\x80\xff", "not an lstmdoctor baseline"),
        (b"[1]", "not an lstmdoctor baseline"),
        (VERSION_1.replace("warning", "fatal").encode(), "damaged"),
        (b'{"lstmdoctor_baseline": 2}', "newer"),
    ],
)
def test_other_files_are_refused_even_for_an_update(content, message):
    FILE.write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_baseline(FILE, may_be_new=True)
