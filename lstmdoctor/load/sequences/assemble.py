"""Makes `Data` out of columns."""

from dataclasses import dataclass

import numpy as np

from lstmdoctor.errors import InputError
from lstmdoctor.load.records import Data, Expects
from lstmdoctor.load.sequences.columns import Column, Columns, each, is_numeric, kind_of, shape_of, widths_of
from lstmdoctor.load.sequences.padding import (
    Padding,
    find_padding,
    padded,
    padding_beyond,
    runs_of,
    sides_of,
    span_of,
)
from lstmdoctor.load.sequences.roles import MIN_AGREEMENT, assign_roles, input_name, is_binary
from lstmdoctor.load.sequences.shapes import (
    IGNORED,
    batch_first,
    fit_input,
    fit_target,
    is_time_major,
    is_whole,
)
from lstmdoctor.options import Options


@dataclass
class Assembler:
    """Remembers what it has worked out, so that every chunk of one source is read in the same way."""

    options: Options
    expects: Expects
    batched: bool = False  # rows of different widths come from batches, and may be padded already
    roles: dict[str, str] | None = None
    padding: Padding | None = None

    def __call__(self, columns: Columns) -> Data:
        notes: list[str] = []
        name = input_name(columns)
        if is_time_major(columns, name):
            columns = batch_first(columns, name)
            notes.append("x is (steps, sequences, ...), since only that fits the other arrays")
        x = fit_input(columns[name], self.expects, notes)
        columns = {**columns, name: x}
        if self.roles is None:
            self.roles, said = assign_roles(columns, self.expects)
            notes += said
        parts = {role: _one_per_row(role, columns[key], len(x)) for role, key in self.roles.items()}
        lengths, padding, inferred = self._lengths(parts, notes)

        steps, side = shape_of(x)[1], padding.side
        target = None
        if (y := parts.get("y")) is not None:
            fill = IGNORED if kind_of(y) == "i" and len(shape_of(y)) == 2 else 0 if is_numeric(y) else ""
            target = fit_target(padded(y, side, fill), steps, self.expects, notes)
        taken = set(self.roles.values())
        if "mask" in parts and not _marks_only_padding(parts["mask"], lengths):
            taken.remove(self.roles["mask"])  # the model may want its holes too
        return Data(
            padded(x, side, padding.step),
            lengths,
            target,
            side,
            padding.value,
            lengths_inferred=inferred,
            ragged=isinstance(x, list) and bool((lengths == widths_of(x)).all()),
            extras={
                key: padded(column, side, 0)
                for key, column in columns.items()
                if key not in taken and is_numeric(column) and shape_of(column)[:1] == (len(x),)
            },
            notes=notes,
        )

    def _lengths(self, parts: Columns, notes: list[str]) -> tuple[np.ndarray, Padding, bool]:
        """Each row's length, the padding, and whether the lengths were read off the padding."""
        options, x = self.options, parts["x"]
        widths, sides = widths_of(x), sides_of(options)
        tokens = kind_of(x) != "f"
        pad_id = np.array(self.expects.pad_id) if tokens and self.expects.pad_id is not None else None
        value = pad_id if options.pad_value is None else np.array(options.pad_value)
        unpadded = Padding(sides[0], np.zeros(()) if value is None else value)
        if options.pad_side == "none":
            return widths, unpadded, False

        padding, inferred = None, False
        if "lengths" in parts:
            lengths = _checked(parts["lengths"], widths)
            padding = padding_beyond(x, lengths, sides)[0]
        elif "mask" in parts and (masked := _from_mask(x, parts["mask"], options)):
            lengths, padding = masked
        elif isinstance(x, list) and not self.batched:
            lengths = widths
        elif "y" in parts and (marked := _from_target(x, parts["y"], options)):
            (lengths, padding), inferred = marked, True
        else:
            padding, inferred = self.padding or find_padding(x, options, pad_id), True
            lengths = widths if padding is None else np.maximum(widths - runs_of(x, padding), 1)

        if padding is None or (lengths == widths).all():
            if isinstance(x, list):
                notes.append("the sequences have different lengths and no padding of their own")
            return widths, self.padding or unpadded, False
        if options.pad_value is not None:
            padding = padding._replace(step=unpadded.step)
        self.padding = padding
        guessed = ["--pad-side"] * (options.pad_side is None and ("mask" not in parts))
        guessed += ["--pad-value"] * (options.pad_value is None and inferred)
        if guessed:
            notes.append(f"{padding} (change with {', '.join(guessed)})")
        return lengths, padding, inferred


def _one_per_row(role: str, column: Column, count: int) -> Column:
    shape = shape_of(column)
    if count == 1 and isinstance(column, np.ndarray) and (not shape or (role == "y" and shape[0] > 1)):
        return column[None]  # the target of a lone sequence
    if shape[:1] != (count,):
        raise InputError(
            f"x has {count:,} sequences, but {role} has shape {shape}: they must match row for row"
        )
    return column


def _checked(lengths: Column, widths: np.ndarray) -> np.ndarray:
    if (
        isinstance(lengths, list)
        or lengths.size != len(widths)
        or not is_numeric(lengths)
        or not is_whole(lengths)
    ):
        raise InputError("lengths must hold one whole number for each sequence")
    lengths = lengths.reshape(-1)
    wrong = np.flatnonzero((lengths < 1) | (lengths > widths))
    if len(wrong):
        row = wrong[0]
        remedy = "drop empty sequences" if lengths[row] < 1 else "clip the lengths when truncating"
        raise InputError(
            f"sequence {row} has length {lengths[row]:.0f}, but lengths run from 1 to {widths[row]}: {remedy}"
        )
    return np.array(lengths, np.int64)


def _from_mask(x: Column, mask: Column, options: Options) -> tuple[np.ndarray, Padding] | None:
    """Masks mark either the real steps or the padded ones, so the padding decides which this is."""
    shape = shape_of(x)
    if shape_of(mask)[:2] != shape[:2] or not is_binary(mask):
        raise InputError(f"the mask must be {shape[:2]} zeros and ones, but it has shape {shape_of(mask)}")
    if np.prod(shape_of(mask)[2:]) > 1:  # missing values by feature, not padding
        return None
    readings = []
    for real in (mask, each(mask, np.logical_not)):
        spans = {side: span_of(real, side) for side in sides_of(options)}
        side = min(spans, key=lambda side: int(spans[side].sum()))
        if spans[side].all():
            padding, agreement = padding_beyond(x, spans[side], (side,))
            shown = agreement >= MIN_AGREEMENT and (spans[side] < widths_of(x)).any()
            readings.append((shown, spans[side], padding))
    if not readings:
        raise InputError(f"the mask leaves sequence {span_of(mask, 'right').argmin()} no real step")
    return max(readings, key=lambda reading: reading[0])[1:]


def _marks_only_padding(mask: Column, lengths: np.ndarray) -> bool:
    marked = np.array([np.count_nonzero(row) for row in mask])
    return len(shape_of(mask)) > 1 and bool(
        (marked == lengths).all() or (widths_of(mask) - marked == lengths).all()
    )


def _from_target(x: Column, y: Column, options: Options) -> tuple[np.ndarray, Padding] | None:
    """Per-step targets that the loss skips mark the padding, even where the pad value is also a real one."""
    if options.pad_value is not None or kind_of(y) != "i" or shape_of(y) != shape_of(x)[:2]:
        return None
    scored = each(y, lambda targets: targets >= 0)
    for side in sides_of(options):
        lengths = span_of(scored, side)
        if lengths.all() and lengths.min() < lengths.max() and (lengths < widths_of(x)).any():
            padding = padding_beyond(x, lengths, (side,))[0]
            if (runs_of(x, padding) >= widths_of(x) - lengths).all():
                return lengths, padding
    return None
