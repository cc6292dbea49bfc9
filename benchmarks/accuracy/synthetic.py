"""Seeded tasks that need a long memory, or counting."""

import numpy as np

from benchmarks.accuracy.sources import Examples


def recall() -> Examples:
    """The class is the first token, and 39 distractors follow it."""
    random = np.random.default_rng(0)
    x = random.integers(5, 12, (3000, 40))
    x[:, 0] = random.integers(1, 5, 3000)
    return list(x), x[:, 0] - 1


def delayed_value() -> Examples:
    """The target is a marked value among the first five of 50."""
    random = np.random.default_rng(1)
    values, marked = random.normal(size=(3000, 50)), random.integers(0, 5, 3000)
    return list(np.stack([values, np.eye(50)[marked]], -1)), values[np.arange(3000), marked]


def first_sign() -> Examples:
    """The class is the quadrant of the first of 45 points."""
    x = np.random.default_rng(4).normal(size=(3000, 45, 2))
    x[:, 0] += np.sign(x[:, 0])
    return list(x), (x[:, 0] > 0) @ np.array([2, 1])


def early_sum() -> Examples:
    """The target is the sum of the first three of 40 values, in the first of three channels."""
    x = np.random.default_rng(6).normal(size=(3000, 40, 3))
    x[:, :3, 1] += 4
    return list(x), x[:, :3, 0].sum(1)


def early_peak() -> Examples:
    """The class is the one of three channels that has a peak within the first four of 48 steps."""
    random = np.random.default_rng(9)
    x, channel = random.normal(size=(3000, 48, 3)), random.integers(0, 3, 3000)
    x[np.arange(3000), random.integers(0, 4, 3000), channel] += 5
    return list(x), channel


def early_gap() -> Examples:
    """The target is the difference between the two channels at the second of 44 steps, which is marked."""
    x = np.random.default_rng(12).normal(size=(3000, 44, 3))
    x[:, 1, 2] += 5
    return list(x), x[:, 1, 0] - x[:, 1, 1]


def kinds_seen() -> Examples:
    """How many different tokens there are."""
    random = np.random.default_rng(13)
    x = [random.integers(1, random.integers(3, 9), length) for length in random.integers(5, 24, 3000)]
    return x, np.array([len(set(row)) for row in x], float)


def echoes() -> Examples:
    """How often the first token comes again."""
    random = np.random.default_rng(10)
    x = [random.integers(1, 4, length) for length in random.integers(5, 26, 3000)]
    return x, np.array([(row[1:] == row[0]).sum() for row in x], float)


def rises() -> Examples:
    """How often a token is higher than the one before it."""
    random = np.random.default_rng(7)
    x = [random.integers(1, 6, length) for length in random.integers(4, 28, 3000)]
    return x, np.array([(row[1:] > row[:-1]).sum() for row in x], float)


def pairs() -> Examples:
    """How often a token repeats the one before it."""
    random = np.random.default_rng(5)
    x = [random.integers(1, 4, length) for length in random.integers(5, 22, 3000)]
    return x, np.array([(row[1:] == row[:-1]).sum() for row in x], float)


def count(seed: int, longest: int, compare: bool) -> Examples:
    """How many more ones there are than twos, or whether there are more."""
    random = np.random.default_rng(seed)
    x = [random.integers(1, 5, length) for length in random.integers(6, longest, 3000)]
    excess = np.array([(row == 1).sum() - (row == 2).sum() for row in x])
    return x, (excess > 0).astype(int) if compare else excess.astype(float)


def early_order() -> Examples:
    """The class is the order of two marked tokens, one at each of the first two of 42 steps."""
    x = np.random.default_rng(14).integers(3, 10, (3000, 42))
    x[:, :2] = np.random.default_rng(15).integers(1, 3, (3000, 2))
    return list(x), (x[:, :2] - 1) @ np.array([2, 1])


def longest_run() -> Examples:
    """The length of the longest run of ones."""
    random = np.random.default_rng(16)
    x = [random.integers(1, 3, length) for length in random.integers(5, 25, 3000)]
    return x, np.array([np.diff(np.flatnonzero(np.r_[2, row, 2] == 2)).max() - 1 for row in x], float)
