from pathlib import Path

import numpy as np
import pytest
import torch

from lstmdoctor.load.checkpoint import interpret
from lstmdoctor.load.formats.unpickle import Record
from tests.load.formats.builders import Net

RAW = np.array([[1.0, 10.0], [3.0, 50.0]])


def beside_weights(**extras):
    return interpret({"model": Net().state_dict(), **extras}, Path(__file__))


def fitted(kind, **attributes):
    return Record(f"sklearn.preprocessing._data.{kind}", (), attributes)


@pytest.mark.parametrize(
    ("extras", "scaled"),
    [
        ({"scaler": fitted("StandardScaler", mean_=RAW.mean(0), scale_=RAW.std(0))}, [[-1, -1], [1, 1]]),
        (
            {"s": fitted("StandardScaler", mean_=RAW.mean(0), scale_=RAW.std(0), with_mean=False)},
            [[1, 0.5], [3, 2.5]],
        ),
        ({"scaler": fitted("MinMaxScaler", min_=[-2, -1.5], scale_=[1, 0.05])}, [[-1, -1], [1, 1]]),
        ({"scaler": fitted("RobustScaler", center_=[2, 30], scale_=None)}, [[-1, -20], [1, 20]]),
        ({"x_mean": torch.tensor([[2, 30]]), "x_std": [1, 20]}, [[-1, -1], [1, 1]]),
        ({"norm": {"min": RAW.min(0), "max": RAW.max(0)}}, [[0, 0], [1, 1]]),
    ],
)
def test_scalers(extras, scaled):
    scaler = beside_weights(**extras).scaler
    np.testing.assert_allclose((RAW - scaler.offset) / scaler.scale, scaled)


def test_the_targets_scaler_is_kept_apart():
    checkpoint = beside_weights(mean=[1, 2], std=[3, 4], y_mean=5.0, y_std=6.0, feature_cols=["a", "B"])
    assert checkpoint.scaler.columns == ("a", "B")
    assert checkpoint.target_scaler.offset.tolist() == [5]


def test_other_statistics_and_rival_scalers_are_not_used():
    assert beside_weights(reward_mean=1.0, reward_std=2.0, accuracy={"mean": 0.9, "std": 0.1}).scaler is None
    state = Net().state_dict() | {"mean": torch.zeros(3), "std": torch.ones(3)}
    assert interpret(state, Path(__file__)).scaler is None
    rivals = beside_weights(a=fitted("MaxAbsScaler", scale_=[1]), b=fitted("MaxAbsScaler", scale_=[2]))
    assert rivals.scaler is None
    assert "scalers (a, b)" in rivals.notes[0]


def test_vocabulary():
    letters = list("abcdefg")
    assert beside_weights(itos=letters, label2idx={"x": 0}).vocabulary == letters
    from_one = {letter: at for at, letter in enumerate(letters) if at}
    assert beside_weights(vocab=Record("my.Vocab", (), {"table": from_one})).vocabulary == [
        "<0>",
        *letters[1:],
    ]
    assert beside_weights(chars=letters[1:]).vocabulary is None


def test_losses_and_epoch():
    checkpoint = beside_weights(
        epoch=np.int64(2),
        loss=0.5,
        train_losses=[torch.tensor(2.0, requires_grad=True), 1.0],
        history=[{"epoch": 1, "val_loss": 3.0}, {"epoch": 2, "val_loss": 2.0}],
        loss_weights=[1, 2],
    )
    assert checkpoint.epoch == 2
    assert checkpoint.losses == {"train_losses": [2, 1], "val_loss": [3, 2]}
