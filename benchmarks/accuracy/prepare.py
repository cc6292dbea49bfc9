"""Turns a dataset into the arrays that one case is trained and judged on."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.accuracy.config import Config
from benchmarks.accuracy.datasets import DATASETS, examples

IGNORED = -100  # the target at a padded step
HELD_OUT = 500  # at most; they are saved as two disjoint samples
LONGEST_WINDOW = 300


@dataclass
class Part:
    x: np.ndarray
    lengths: np.ndarray
    y: np.ndarray
    last: np.ndarray | None = None  # of a forecast: what repeating the last value answers

    def take(self, rows: np.ndarray | slice) -> "Part":
        return Part(**{name: array[rows].copy() for name, array in vars(self).items() if array is not None})

    @property
    def classes(self) -> bool:
        return self.y.dtype.kind == "i"

    def real(self, side: str) -> np.ndarray:
        real = np.arange(self.x.shape[1]) < self.lengths[:, None]
        return real[:, ::-1] if side == "left" else real

    def save(self, path: Path, ragged: bool) -> None:
        np.savez(path, **{name: getattr(self, name) for name in ("x", "y", *["lengths"] * ragged)})


def pad(sequences: list[np.ndarray], side: str, value: int = 0) -> np.ndarray:
    first = sequences[0]
    padded = np.full((len(sequences), max(map(len, sequences)), *first.shape[1:]), value, first.dtype)
    for row, sequence in zip(padded, sequences, strict=True):
        row[slice(-len(sequence), None) if side == "left" else slice(len(sequence))] = sequence
    return padded


def divide(config: Config) -> tuple[Part, Part]:
    sequences, targets = examples(config.dataset)
    y = pad(targets, config.pad_side, IGNORED) if np.ndim(targets[0]) else np.array(targets)
    whole = Part(pad(sequences, config.pad_side), np.array([len(s) for s in sequences]), y)
    rows = np.random.default_rng(0).permutation(len(y))
    held_out = min(HELD_OUT, len(y) * 11 // 20)
    return whole.take(rows[held_out:]), whole.take(rows[:held_out])


def windows(config: Config) -> tuple[Part, Part]:
    """Trains on the first half of the series, and holds out windows that lie wholly in the second."""
    series, stride = examples(config.dataset), DATASETS[config.dataset].stride
    random = np.random.default_rng(config.seed if config.walk else 0)
    if config.walk:
        series = random.normal(size=series.shape)
        for step in range(1, len(series)):
            series[step] += (1 - config.walk) * series[step - 1]
    half = len(series) // 2
    series = (series - series[:half].mean(0)) / series[:half].std(0)

    def cut(ends: np.ndarray, window: int, ahead: int) -> Part:
        places = ends[:, None] + stride * np.arange(-window, 0)
        read = places if config.every_step else places[:, -1]
        return Part(series[places], np.full(len(ends), window), series[read + ahead, 0], series[read, 0])

    held_out = random.choice(np.arange(half + LONGEST_WINDOW * stride, len(series)), HELD_OUT, replace=False)
    return (
        cut(np.arange(config.window * stride, half), config.window, 0 if config.off_by_one else stride),
        cut(held_out, config.test_window or config.window, stride),
    )


def scale_inputs(train: Part, test: Part, config: Config) -> None:
    def standardise() -> None:
        real = train.x[train.real(config.pad_side)]
        train.x, test.x = ((part.x - real.mean(0)) / real.std(0) for part in (train, test))

    standardise()
    for part in (train, test):
        features = part.x[..., -1:] if config.one_feature else part.x
        features[:] = features * config.gain + config.offset
    if config.standardise:
        standardise()
    test.x = test.x * config.test_gain
    for part in (train, test):
        part.x = np.tile(np.where(part.real(config.pad_side)[..., None], part.x, 0), config.copies).astype(
            "f4"
        )
        if config.flatten:
            part.x, part.lengths = part.x.reshape(len(part.x), 1, -1), np.ones_like(part.lengths)


def scale_targets(train: Part, test: Part, config: Config) -> None:
    mean, std = train.y.mean(), train.y.std()
    gain, offset = (1, 0) if config.standardise_target else (config.target_gain, config.target_offset)
    for part in (train, test):
        part.y = ((part.y - mean) / std * gain + offset).astype("f4")
        if part.last is not None:
            part.last = (part.last - mean) / std * gain + offset


def prepare(config: Config) -> tuple[Part, Part]:
    dataset, random = DATASETS[config.dataset], np.random.default_rng(config.seed)
    train, test = windows(config) if dataset.task == "forecast" else divide(config)
    if config.rarity < 1:
        train, test = (p.take((p.y == 0) | (random.random(len(p.y)) < config.rarity)) for p in (train, test))
    if not dataset.tokens:
        scale_inputs(train, test, config)
    if not train.classes:
        scale_targets(train, test, config)

    for part, gaps in ((train, config.train_gaps), (test, config.test_gaps)):
        if part.classes:
            redrawn = (random.random(part.y.shape) < config.noise) & (part.y != IGNORED)
            part.y[redrawn] = random.choice(part.y[part.y != IGNORED], redrawn.sum())
        else:
            part.y += random.normal(0, config.noise, part.y.shape)
        for row in range(int(np.ceil(gaps * len(part.x)))):
            part.x[row, random.choice(np.flatnonzero(part.real(config.pad_side)[row])), -1] = float(
                config.gap
            )
    astray = np.flatnonzero(random.random(len(train.y)) < config.shuffled)
    train.y[astray] = train.y[random.permutation(astray)]
    return train, test
