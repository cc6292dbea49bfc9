"""A slice of the accuracy benchmark, on datasets that need no download."""

import numpy as np
import pytest

from benchmarks.accuracy import advice, runs, tables, zoo
from benchmarks.accuracy.config import Config
from benchmarks.accuracy.datasets import DATASETS, LONG_MEMORY, SPLITS
from benchmarks.accuracy.faults import FAULTS
from benchmarks.accuracy.outcomes import outcome
from benchmarks.accuracy.plan import Planned, plan
from benchmarks.accuracy.sight import CLASS, DATA, SIGHTS, WAYS, WEIGHTS
from lstmdoctor.rules.engine import all_rules

TWINS = {
    "tally": Config("tally", steps=150),
    "tally-gru": Config("tally", cell="gru", hidden=16, head="mlp", steps=100, rate=0.01),
    "recall": Config("recall", hidden=16, **LONG_MEMORY | {"steps": 150}),
}
PLANTED = [
    ("tally", "nan-weights", "one-nan", WEIGHTS),
    ("tally", "misplaced-bias", "input-1", WEIGHTS),
    ("tally", "lstm-order", "onnx", DATA),
    ("tally", "unscaled-target", "300", DATA),
    ("tally", "high-rate", "3.0", CLASS),
    ("tally", "padded-end", "position", CLASS),
    ("recall", "no-long-memory", "default", CLASS),
    ("recall", "wrong-axes", "forgotten", CLASS),
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("zoo")

    def train(twin, fault=None, strength=""):
        case = zoo.train_case(Planned(twin, TWINS[twin]), root)
        if fault is None:
            return case
        config = TWINS[twin].but(**FAULTS[fault].strengths[strength])
        return zoo.train_case(Planned(f"{twin}.{fault}-{strength}", config, twin, ((fault, strength),)), root)

    return train


@pytest.mark.parametrize("twin", TWINS)
def test_a_healthy_model_is_not_accused(trained, twin):
    case = trained(twin)
    assert case.unconfirmed is None
    assert [outcome(case, way).verdict for way in WAYS] == ["inconclusive", "healthy", "healthy"]


@pytest.mark.parametrize(("twin", "fault", "strength", "way"), PLANTED)
def test_the_planted_fault_is_listed_first(trained, twin, fault, strength, way):
    result = outcome(trained(twin, fault, strength), way)
    assert result.case.unconfirmed is None
    assert result.visible == [fault]
    assert result.root_first, tables.line(result)


def test_a_harmless_change_is_not_labelled_a_fault(trained):
    twin = trained("tally")
    planned = Planned("harmless", twin.config.but(rate=0.006), twin.name, (("high-rate", "0.006"),))
    assert zoo.train_case(planned, twin.folder.parent).unconfirmed == "does not hurt"


def test_training_is_seeded(trained, tmp_path):
    again = zoo.train_case(Planned("tally", TWINS["tally"]), tmp_path)
    assert np.array_equal(again.performance().errors, trained("tally").performance().errors)


@pytest.mark.parametrize(("fault", "strength"), [("unscaled-target", "300"), ("lstm-order", "onnx")])
def test_the_printed_fix_cures_the_model(trained, fault, strength):
    assert advice.follow(trained("tally", fault, strength)).result == "recovered"


@pytest.mark.parametrize("split", SPLITS)
def test_each_split_plants_every_fault(split):
    cases = [case for case in plan() if DATASETS[case.config.dataset].split == split]
    assert len({case.name for case in cases}) == len(cases)
    assert {name for case in cases for name, _ in case.faults} == FAULTS.keys() == SIGHTS.keys()
    assert {rule for sight in SIGHTS.values() for rule in sight.roots} <= all_rules().keys()


def test_history_is_scored_on_really_trained_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "RUNS", tmp_path)
    monkeypatch.setattr(runs, "RECIPES", {name: runs.RECIPES[name] for name in ("lstm", "low-rate")})
    found = {(outcome["run"], *outcome["rules"]) for outcome in runs.outcomes_of("tally")}
    assert found == {("tally.lstm",), ("tally.low-rate", "loss-stuck")}
