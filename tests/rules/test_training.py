"""The rules on loss curves: on really trained runs, then on curves that are hard to train to order."""

import math

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from lstmdoctor.options import Options
from lstmdoctor.runs.history import diagnose_run
from tests.runs.loop import Net, quadrants, save_rows, train
from tests.trained import faults


@pytest.fixture
def judged(tmp_path):
    def diagnose(rows=None, **columns):
        rows = rows or [
            dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)
        ]
        return diagnose_run(save_rows(tmp_path / "log.csv", rows), None, Options())

    return diagnose


def views(run):
    """The same run by epoch, by epoch without accuracy, and by step."""
    yield run.rows
    yield [{key: row[key] for key in ("epoch", "loss", "val_loss")} for row in run.rows]
    yield [{"step": step, "loss": loss} for step, loss in enumerate(run.steps)]


HEALTHY = {
    "noisy": {"batch": 4, "epochs": 5, "rate": 0.005},
    "tiny validation set": {"held_out": 8, "epochs": 10},
    "converged": {"epochs": 30, "schedule": lambda o: lr_scheduler.ExponentialLR(o, 0.97)},
    "warm restarts": {"epochs": 13, "schedule": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 32)},
    "long warm-up": {
        "epochs": 16,
        "schedule": lambda o: lr_scheduler.LambdaLR(o, lambda n: min(1, n / 80) ** 4),
    },
    "slow but steady": {"epochs": 20, "rate": 0.0005},
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_runs(judged, name):
    for rows in views(train(**HEALTHY[name])):
        diagnosis = judged(rows)
        assert (diagnosis.verdict, faults(diagnosis)) == ("healthy", [])


def test_a_rate_that_moves_nothing(judged):
    for rows in views(train(rate=1e-7, epochs=15)):
        assert faults(judged(rows)) == ["loss-stuck"]


def test_a_rate_that_jumps(judged):
    jump = lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 if step < 64 else 500)  # noqa: E731
    onsets = []
    for rows in views(train(epochs=16, schedule=jump)):
        diagnosis = judged(rows)
        assert faults(diagnosis) == ["loss-diverged"]
        onsets.append(diagnosis.details["run"]["onset"])
    assert onsets == [9, 9, 65]


def test_a_model_that_learns_only_the_class_shares(judged):
    data = torch.randn(1536, 4, 3), (torch.rand(1536) < 0.15).long()
    diagnosis = judged(train(Net(2, 2), data, batch=256, rate=0.05).rows)
    assert faults(diagnosis) == ["loss-plateau"]


def test_noisy_labels_are_a_floor_and_no_plateau(judged):
    for rows in views(train(Net(4), quadrants(1536, noise=0.3), batch=128, rate=0.03, epochs=14)):
        assert faults(judged(rows)) == []


EPOCHS = np.arange(60)
FALL = np.exp(-EPOCHS / 5)
WOBBLE = np.random.default_rng(0).normal(size=(2, 60))


@pytest.mark.parametrize(
    ("loss", "validation", "verdict", "found"),
    [
        pytest.param(0.1 + 2 * FALL + 0.6 * (EPOCHS % 19 < 3), None, "healthy", [], id="ends on a restart"),
        pytest.param(0.1 + 2 * FALL + 30 * (EPOCHS == 30), None, "healthy", [], id="recovers from a spike"),
        pytest.param(2 * FALL - 3, 2 * FALL - 2.8, "healthy", [], id="negative"),
        pytest.param(
            FALL + 1e-5 * np.exp(WOBBLE[0]), FALL + 1e-4 * np.exp(WOBBLE[1]), "healthy", [], id="tiny"
        ),
        pytest.param(0.5 + FALL + EPOCHS / 50, 0.7 + FALL, "inconclusive", [], id="a curriculum"),
        pytest.param(0.004 + 1e-5 * WOBBLE[0], None, "inconclusive", [], id="fine-tuning"),
        pytest.param([0.7, 0.7, 0.7], None, "inconclusive", [], id="too short"),
        pytest.param(np.where(EPOCHS == 9, math.nan, FALL), None, "healthy", [], id="one batch skipped"),
        pytest.param(FALL, np.where(EPOCHS % 7 == 6, FALL, math.nan), "healthy", [], id="placeholders"),
        pytest.param([0.7, math.nan], None, "sick", ["loss-diverged"], id="stopped at the first NaN"),
        pytest.param([math.nan] * 3, None, "sick", ["loss-diverged"], id="never finite"),
        pytest.param([*FALL, 1e30], None, "sick", ["loss-diverged"], id="explodes at the end"),
        pytest.param(FALL, np.where(EPOCHS > 40, math.inf, FALL), "sick", ["loss-diverged"], id="validation"),
        pytest.param(2.3 + 0.02 * WOBBLE[0], 2.3 + 0.02 * WOBBLE[1], "sick", ["loss-stuck"], id="at chance"),
        pytest.param(
            1 + 0.15 * WOBBLE[0], 1.3 + 0 * FALL, "sick", ["loss-stuck"], id="validation never moves"
        ),
        pytest.param(1 + 500 * FALL**5, 1 + 100 * FALL**5, "inconclusive", [], id="back from a blow-up"),
        pytest.param(
            np.where(EPOCHS < 40, 0.4 + 0.3 * FALL, 0.8 + 9 * np.roll(FALL, 40)),
            None,
            "sick",
            ["loss-diverged"],
            id="thrown out",
        ),
        pytest.param(
            1.6 + 0.7 * FALL**2 + 0.01 * WOBBLE[0], None, "sick", ["loss-plateau"], id="a high shelf"
        ),
        pytest.param(0.05 + 2 * FALL, 0.4 + 2 * FALL + EPOCHS / 80, "sick", ["overfitting"], id="turns up"),
        pytest.param(0.05 + 2 * FALL, 2 + 0 * FALL, "sick", ["overfitting"], id="never follows"),
        pytest.param(0.05 + 2 * FALL, 0.4 + 2 * FALL + EPOCHS / 800, "healthy", [], id="creeps up"),
    ],
)
def test_curves(judged, loss, validation, verdict, found):
    diagnosis = judged(loss=loss) if validation is None else judged(loss=loss, val_loss=validation)
    assert (diagnosis.verdict, faults(diagnosis)) == (verdict, found)


def test_growing_confidence_with_accuracy_intact_is_a_note(judged):
    curves = {"loss": 0.01 + FALL, "val_loss": 0.2 + FALL + EPOCHS / 150}
    assert faults(judged(**curves)) == ["overfitting"]
    (note,) = judged(**curves, val_acc=96 - 50 * FALL).findings
    assert (note.rule, note.severity) == ("overfitting", "note")


def test_the_way_back_from_a_blow_up_is_not_healthy_while_validation_stays_high(judged):
    loss = [227, 22, 3.4, 1.3, *[0.46, 0.45] * 10]
    assert judged(loss=loss, val_loss=[62, 12, 7.5, 6.1, *[4.8] * 20]).verdict == "inconclusive"
    assert judged(loss=loss, val_loss=[62, 12, 3.0, 1.2, *[0.48] * 20]).verdict == "healthy"


def test_a_fall_with_late_leaps_in_both_losses_is_not_called_healthy(judged):
    smooth = [100 * 0.8**epoch + 2 for epoch in range(25)]
    leaping = [loss * (6 if epoch in (16, 17) else 1) for epoch, loss in enumerate(smooth)]
    assert judged(epoch=range(25), loss=leaping, val_loss=smooth).verdict == "healthy"
    assert judged(epoch=range(25), loss=leaping, val_loss=leaping).verdict == "inconclusive"
