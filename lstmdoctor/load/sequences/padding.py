"""Finds which end of the sequences is padded, and with what."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lstmdoctor.load.sequences.columns import Column, blocks_of, release, shape_of, widths_of
from lstmdoctor.options import SEED, Options, Side

SIDES: tuple[Side, ...] = ("right", "left")  # on a tie, the first
PROBE_ROWS = 256
CHECKED_ROWS = 32  # where lengths are given, fewer show the side and the value
PROBE_BYTES = 16 << 20

# How often the pad value may occur inside sequences, as a share of how often it ends one. Unknown words
# often share the pad id, whereas a measured value that recurs inside sequences is a real one.
MAX_INSIDE_TOKENS = 0.25
MAX_INSIDE_FLOATS = 0.05
MIN_PADDED_ROWS = 0.1  # fewer are a sensor's dropouts or missing values
MIN_LONG_RUNS = 1 / 3  # "." and EOS come singly, while padding comes in runs
MIN_SURPRISE = 30  # in nats: among a few rows, some token always happens to repeat at one end
MIN_JUMP = 0.25  # a signal that settles at a limit gets there gradually; padding starts with a jump


class Padding(NamedTuple):
    side: Side
    step: np.ndarray  # one number, or one for each feature
    filled: bool = True  # the padded steps do hold it

    @property
    def vector(self) -> np.ndarray | None:
        return self.step if len(np.unique(self.step)) > 1 else None

    @property
    def value(self) -> float:
        return float(self.step.flat[0]) + 0.0  # masking by multiplication leaves −0

    def __str__(self) -> str:
        value = f"{self.value:.7g}" if self.vector is None else "a constant vector"
        return f"{self.side} padding with {value}" if self.filled else f"{self.side} padding"


def find_padding(x: Column, options: Options, known: np.ndarray | None) -> Padding | None:
    """The padding that runs at one end show. `known` is a step that is meant as padding, like a pad id."""
    rows = _probe(x)[1]
    usual = np.zeros(()) if known is None else known
    if options.pad_value is not None:
        usual = np.array(options.pad_value)
    found = []
    for side in sides_of(options):
        steps = [] if options.pad_value is not None else list(_candidates(rows, side, usual))
        for padding in (Padding(side, step) for step in steps):
            if _is_padding(rows, padding, meant=known is not None and bool(np.all(padding.step == known))):
                found.append(padding)
    if not found and (options.pad_side or options.pad_value is not None):
        found = [Padding(side, usual) for side in sides_of(options)]
    return max(found, key=lambda padding: int(runs_of(rows, padding).sum()), default=None)


def padding_beyond(x: Column, lengths: np.ndarray, sides: tuple[Side, ...] = SIDES) -> tuple[Padding, float]:
    """The padding that goes with these lengths, and the share of the short rows that bear it out."""
    short = np.flatnonzero(lengths < widths_of(x))
    if not len(short):
        return Padding(sides[0], np.zeros(())), 1.0
    picked, rows = _probe(x, short, CHECKED_ROWS)
    fits = []
    for side in sides:
        padding = Padding(side, _commonest(rows, side)[0])
        spare = np.array([len(row) for row in rows]) - lengths[picked]
        runs = runs_of(rows, padding)
        # Some repeat the last step instead. A run of one such step proves nothing.
        repeats = np.array([runs_of([row], Padding(side, _end(row, side)))[0] for row in rows])
        agrees = ((runs >= spare) & (runs <= spare + 1)) | (repeats == spare + 1)
        covered = (runs >= spare) | (repeats > spare)
        fits.append((covered.mean(), agrees.mean(), padding._replace(filled=(runs >= spare).mean() > 0.5)))
    covered, agreement, padding = max(fits, key=lambda fit: fit[:2])
    if covered < 0.5:  # whatever was left in memory
        return Padding(sides[0], np.zeros(()), filled=False), 0.0
    return padding, float(agreement)


def span_of(real: Column, side: Side) -> np.ndarray:
    """Lengths from a mask: up to its last real step."""
    return widths_of(real) - runs_of(real, Padding(side, np.zeros(())))


def runs_of(x: Column, padding: Padding) -> np.ndarray:
    """How many steps at the padded end of each row equal the pad value."""
    runs = []
    for block in blocks_of(x):
        matches = _matches(block, padding.step)
        from_end = matches[:, ::-1] if padding.side == "right" else matches
        runs.append(np.where(from_end.all(1), from_end.shape[1], from_end.argmin(1)))
    return np.concatenate(runs).astype(np.int64)


def padded(column: Column, side: Side, fill: np.ndarray | float | str) -> np.ndarray:
    if isinstance(column, np.ndarray):
        return column
    array = np.empty(shape_of(column), column[0].dtype)
    array[:] = np.asarray(fill).astype(array.dtype)
    for row, values in zip(array, column, strict=True):
        row[slice(len(values)) if side == "right" else slice(len(row) - len(values), None)] = values
    return array


def sides_of(options: Options) -> tuple[Side, ...]:
    return tuple(side for side in SIDES if side == options.pad_side) or SIDES


def _probe(
    x: Column, among: np.ndarray | None = None, most: int = PROBE_ROWS
) -> tuple[np.ndarray, list[np.ndarray]]:
    count = len(x) if among is None else len(among)
    size = min(most, max(8, PROBE_BYTES // max(1, x[0].nbytes)))
    picked = np.arange(count) if count <= size else np.random.default_rng(SEED).choice(count, size, False)
    picked = picked if among is None else among[picked]
    if not isinstance(x, np.memmap):
        return picked, [x[i] for i in picked.tolist()]
    rows = []
    for i in picked:
        rows.append(np.array(x[i]))
        release(x)
    return picked, rows


def _matches(block: np.ndarray, step: np.ndarray) -> np.ndarray:
    if block.dtype.kind == "f":
        step = step.astype(block.dtype)  # 0.1 is another number in each precision
    same = np.isnan(block) if np.isnan(step).all() else block == step
    return same.reshape(*block.shape[:2], -1).all(2)


def _end(row: np.ndarray, side: Side) -> np.ndarray:
    return row[-1 if side == "right" else 0, ...]


def _commonest(rows: list[np.ndarray], side: Side) -> tuple[np.ndarray, int]:
    ends = [_end(row, side).tobytes() for row in rows]
    end, count = Counter(ends).most_common(1)[0]
    return np.array(_end(rows[ends.index(end)], side)), count


def _candidates(rows: list[np.ndarray], side: Side, usual: np.ndarray) -> Iterator[np.ndarray]:
    if _matches(np.array([_end(row, side) for row in rows])[None], usual).any():
        yield usual
    step, count = _commonest(rows, side)
    if count > 1 and not np.all(step == usual):
        yield step


def _is_padding(rows: list[np.ndarray], padding: Padding, meant: bool) -> bool:
    runs = runs_of(rows, padding)
    widths = np.array([len(row) for row in rows])
    blank = runs == widths  # such rows say nothing about either end
    runs, widths, rows = runs[~blank], widths[~blank], [rows[i] for i in np.flatnonzero(~blank)]
    if not runs.any():
        return False
    ending = (runs > 0).mean()
    # Also just as far from the end as the runs reach: a prefix or suffix may have values of its own.
    turn, reach = 1 if padding.side == "right" else -1, runs.max()
    near = [row[::turn][-reach:] for row in rows]
    inside = max(_share_inside(rows, runs, padding), _share_inside(near, runs, padding))
    tokens = rows[0].dtype.kind != "f"
    if meant:
        return bool(inside <= 2 * MAX_INSIDE_TOKENS * ending)
    zero = not padding.step.any()
    if inside > (MAX_INSIDE_TOKENS if tokens else MAX_INSIDE_FLOATS) * ending:
        return False
    if runs.min() == runs.max():  # part of the task, as an end marker or a fixed delay is
        return False
    if ending < MIN_PADDED_ROWS and not (tokens and zero and not inside):
        return False
    if (runs[runs > 0] > 1).mean() < MIN_LONG_RUNS and not (zero and not inside and rows[0][0].size > 1):
        return False
    if not zero and runs.sum() * -np.log(inside + 1 / widths.sum()) < MIN_SURPRISE:
        return False
    if tokens:
        return bool(zero or runs.max() > 2)
    reals = [row[::turn][:-run] for row, run in zip(rows, runs, strict=True) if run]
    return not _one_stop(reals) and (
        zero or not np.isfinite(padding.step).all() or _jumps(reals, padding.step)
    )


def _share_inside(rows: list[np.ndarray], runs: np.ndarray, padding: Padding) -> float:
    matching = sum(_matches(row[None], padding.step).sum() for row in rows) - runs.sum()
    return float(matching / max(1, sum(map(len, rows)) - runs.sum()))


def _jumps(reals: list[np.ndarray], step: np.ndarray) -> bool:
    distances = [np.abs(real.astype(float) - step).reshape(len(real), -1).sum(1) for real in reals]
    return not np.median([distance[-1] / distance.mean() for distance in distances]) < MIN_JUMP


def _one_stop(reals: list[np.ndarray]) -> bool:
    """Whether these are windows of one series that comes to rest, all cut off at the same few values."""
    ends = [real[-3:] for real in reals if len(real) >= 3]
    return (
        len(ends) > 1
        and bool(np.ptp(ends[0], axis=0).any())
        and all(np.array_equal(end, ends[0]) for end in ends)
    )
