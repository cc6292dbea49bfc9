import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lstmdoctor.errors import InputError
from lstmdoctor.load.data import read_data
from lstmdoctor.load.records import Expects
from lstmdoctor.options import Options

N, T = 60, 24


def read(source, expects=Expects(), **options):  # noqa: B008
    return read_data(source, Options(**options), expects)


def pad(x, value, side="right", seed=0):
    lengths = np.random.default_rng(seed).integers(3, T + 1, len(x))
    lengths[0] = T
    real = np.arange(T) < lengths[:, None]
    real = real if side == "right" else real[:, ::-1]
    x = x.copy()
    x[~real] = value
    return x, lengths, real


def floats(seed=0, features=3):
    return np.random.default_rng(seed).normal(size=(N, T, features)).astype(np.float32)


def tokens(low=1, high=26, seed=0):
    return np.random.default_rng(seed).integers(low, high, (N, T))


@given(st.sampled_from(["left", "right"]), st.sampled_from([0, -1, 0.1, -999, np.nan]), st.integers(0, 99))
def test_finds_the_padding_of_floats(side, value, seed):
    x, lengths, real = pad(floats(seed, 1 + seed % 3), value, side, seed)
    data = read(x)
    assert (data.pad_side, data.lengths_inferred) == (side, True)
    assert data.pad_value == pytest.approx(value, nan_ok=True)
    assert (data.lengths == lengths).all() and (data.batch(slice(None)).real.numpy() == real).all()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("low", "value"), [(1, 0), (0, 26)])
def test_finds_the_pad_id(side, low, value):
    x, lengths, _ = pad(tokens(low), value, side)
    data = read(x)
    assert (data.lengths == lengths).all()
    assert data.notes == [f"{side} padding with {value} (change with --pad-side, --pad-value)"]


def test_finds_zeros_that_were_standardised():
    x, lengths, _ = pad(floats() + np.arange(3), 0)
    data = read((x - x.mean((0, 1))) / x.std((0, 1)))
    assert (data.lengths == lengths).all() and "a constant vector" in " ".join(data.notes)


def test_unknown_words_may_share_the_pad_id():
    x, lengths, _ = pad(tokens(0, 15), 0)
    assert (read(x).lengths == lengths).mean() > 0.85


def test_a_start_token_may_share_the_pad_id():
    x, lengths, _ = pad(tokens(), 0)
    x[:, 0] = 0
    assert (read(x).lengths == lengths).all()


def test_skipped_targets_show_the_padding_when_its_value_is_also_real():
    x, lengths, real = pad(tokens(0, 2), 0)
    assert not read(x).padded
    assert (read((x, np.where(real, x, -100))).lengths == lengths).all()


def test_the_models_pad_id_counts_even_when_every_length_is_the_same():
    x = tokens(2)
    x[:, 20:] = 1
    assert not read(x).padded
    assert (read(x, Expects(vocabulary_size=26, pad_id=1)).lengths == 20).all()


def unpadded_data(seed):
    rng = np.random.default_rng(seed)
    series = np.sin(np.arange(3000) / 24 * 2 * np.pi) * rng.uniform(1, 2, 3000)
    night = np.maximum(series, 0)
    stopped = np.concatenate([series[: N + T // 2], np.zeros(T // 2)])
    full_stop, end_token, ellipsis = tokens(2, seed=seed), tokens(2, seed=seed), tokens(2, seed=seed)
    full_stop[rng.random(N) < 0.7, -1] = 1
    end_token[:, -1] = 0
    ellipsis[:40, -1], ellipsis[:4, -3:] = 1, 1
    dropouts, missing, image = floats(seed), floats(seed), floats(seed)
    for row, start in zip(dropouts, rng.integers(0, T, N), strict=True):
        row[start : start + 6] = 0
    missing[7, -3:] = np.nan
    for row, (top, bottom) in zip(image, rng.integers(2, 7, (N, 2)), strict=True):
        row[:top] = row[-bottom:] = 0
    return {
        "counts": rng.poisson(0.4, (N, T)).astype(float),
        "rare events": (rng.random((N, T, 1)) < 0.03).astype(float),
        "solar power": np.stack([night[i : i + T] for i in rng.integers(0, 2900, N)]),
        "whole days": np.maximum(-np.cos(np.arange(T) / T * 2 * np.pi) + rng.uniform(0, 0.5, (N, 1)), 0),
        "a series that stops": np.lib.stride_tricks.sliding_window_view(stopped, T),
        "a sensor at its limit": np.minimum(np.arange(T) * rng.uniform(0.03, 0.1, (N, 1)), 1),
        "flat stretches": np.repeat(rng.normal(size=(N, 4)), T // 4, axis=1),
        "full stops": full_stop,
        "an end token": end_token,
        "an ellipsis": ellipsis,
        "a prefix with tokens of its own": np.hstack([tokens(1, 3, seed)[:, :2], tokens(3, seed=seed)]),
        "bits": tokens(0, 2, seed),
        "dropouts": dropouts,
        "missing values": missing,
        "image rows": image,
    }


@pytest.mark.parametrize("name", unpadded_data(0))
def test_real_values_are_not_padding(name):
    for seed in range(5):
        x = unpadded_data(seed)[name]
        for data in (read(x), read(np.random.default_rng(seed).permutation(x)[:30])):
            assert not data.padded and not data.notes


@pytest.mark.parametrize("side", ["left", "right"])
def test_given_lengths_win_and_the_side_is_still_found(side):
    x, lengths, _ = pad(tokens(0, 2), 1, side)
    data = read({"x": x, "lengths": lengths})
    assert (data.pad_side, data.pad_value, data.lengths_inferred) == (side, 1, False)
    assert (data.lengths == lengths).all()
    assert not read({"x": x, "lengths": lengths}, pad_side=side).notes


def test_padding_that_was_never_filled_in_claims_no_value():
    data = read({"x": floats(), "lengths": pad(floats(), 0)[1]})
    assert data.notes == ["right padding (change with --pad-side)"]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("marks_padding", [False, True])
@pytest.mark.parametrize("rows", [slice(None), slice(1, 9)])
def test_a_mask_of_either_polarity(side, marks_padding, rows):
    x, lengths, real = (part[rows] for part in pad(floats(), 0, side))
    mask = real != marks_padding
    for source in ({"x": x, "mask": mask}, (x, mask.astype(int))):
        data = read(source)
        assert (data.lengths == lengths).all() and data.pad_side == side
        assert data.y is None and not data.extras


def test_a_mask_with_holes_is_kept_for_the_model():
    x, lengths, real = pad(floats(), 0)
    real[:, 1] = False
    data = read({"x": x, "mask": real})
    assert (data.lengths == lengths).all() and (data.extras["mask"] == real).all()


def test_overrides():
    x, lengths, _ = pad(tokens(0, 2), 2)
    assert not read(x, pad_side="none").padded
    assert not read(x, pad_value=7).padded
    given = read(x, pad_side="right", pad_value=2)
    assert (given.lengths == lengths).all() and not given.notes
    assert read(tokens(0, 2), pad_side="left").padded


@pytest.mark.parametrize(("length", "cause"), [(0, "has length 0"), (T + 1, f"from 1 to {T}")])
def test_impossible_lengths(length, cause):
    x, lengths, _ = pad(floats(), 0)
    lengths[5] = length
    for source in ({"x": x, "lengths": lengths}, (x, lengths)):
        with pytest.raises(InputError, match=f"sequence 5.*{cause}"):
            read(source)


@pytest.mark.parametrize("value", [np.nan, -999.0])
def test_finds_padding_of_floats_that_fills_two_steps_at_most(value):
    x, lengths = floats(0), T - np.arange(N) % 3
    x[np.arange(T) >= lengths[:, None]] = value
    assert read(x).lengths.tolist() == lengths.tolist()
