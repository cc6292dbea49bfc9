"""Works out which column is the input, the target, the lengths and the mask."""

import re
from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from lstmdoctor.errors import InputError, listed
from lstmdoctor.load.records import Expects
from lstmdoctor.load.sequences.columns import Column, Columns, each, is_numeric, kind_of, shape_of, widths_of
from lstmdoctor.load.sequences.padding import SIDES, padding_beyond, span_of

# Spellings in order of preference, in lower case and without separators or a final "s"
SPELLINGS = {
    "x": "x input inputid inputseq feature feat sequence seq token tokenid window data datax xdata xseq src "
    "source signal series sample text sentence encoded padded",
    "y": "y label target datay ydata yseq ytrue tag labelid targetid tgt trg output clas "
    "classid sentiment emotion groundtruth",
    "lengths": "length len seqlen seqlength sequencelength xlen xlength inputlength inputlen srclen "
    "srclength textlength textlen",
    "mask": "mask attentionmask xmask inputmask srcmask paddingmask padmask keypaddingmask srckeypaddingmask",
}
SPLITS = ("test", "validation", "valid", "val", "dev", "eval", "", "training", "train")  # held-out first
MIN_AGREEMENT = 0.8  # of rows whose padding starts where the lengths say; some end in a real pad value


def choose_split(names: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """The names to read, each with its split's word taken out, and a note on the choice."""
    splits: dict[str, dict[str, str]] = {}
    for name in names:
        split, stem = _split(name)
        splits.setdefault(split, {})[name] = stem
    usable = [
        split
        for split in SPLITS
        if any(_role(stem) == "x" or stem in ("", "0") for stem in splits.get(split, {}).values())
    ]
    if not usable:
        return {name: name for stems in splits.values() for name in stems}, []
    chosen = {name: stem or "x" for name, stem in splits[usable[0]].items()}
    read = ", ".join(name for name, stem in chosen.items() if _role(stem) or stem.isdigit())
    return chosen, [f"the data is {read} (save another split alone to examine it)"] if len(usable) > 1 else []


def input_name(columns: Columns) -> str:
    if name := _named(columns, "x"):
        return name
    others = [name for name in columns if not _role(name) and is_numeric(columns[name])]
    sequences = [name for name in others if len(shape_of(columns[name])) > 1]
    numbered = sorted(
        (name for name in columns if _position(name) is not None), key=lambda n: _position(n) or 0
    )
    if set(numbered) & set(others):  # labels or file names may come ahead of the sequences
        return next((name for name in numbered if name in sequences), numbered[0])
    if len(sequences) > 1:
        sequences = [name for name in sequences if len(shape_of(columns[name])) > 2]
    if len(sequences) == 1 or len(columns) == 1:
        return sequences[0] if sequences else next(iter(columns))
    raise InputError(f"cannot tell which of {listed(columns) or 'no arrays'} is the input: name it x")


def assign_roles(columns: Columns, expects: Expects) -> tuple[dict[str, str], list[str]]:
    """The column's name for each role that is filled, and notes. The input must be batch first."""
    roles = {role: name for role in SPELLINGS if (name := _named(columns, role))}
    roles["x"] = input_name(columns)
    x, notes = columns[roles["x"]], []
    unnamed = [name for name in columns if _position(name) is not None and name != roles["x"]]
    for role, fits in (("lengths", _are_lengths), ("mask", _is_mask)):
        name = next((name for name in unnamed if fits(columns[name], x)), None)
        if name and role not in roles:
            roles[role] = name
            unnamed.remove(name)
    if "lengths" not in roles and (name := _lengths_by_elimination(columns, unnamed, x, expects)):
        roles["lengths"] = name
        unnamed.remove(name)
        notes.append(f"item {name} holds the lengths (pass a dict with x, lengths and y to change it)")
    if len(unnamed) > 1:  # file names and the like travel with many data sets
        unnamed = [name for name in unnamed if is_numeric(columns[name])] or unnamed
    if len(unnamed) > 1:
        unnamed = [name for name in unnamed if not _numbers_rows(columns[name])] or unnamed
    if unnamed and "y" not in roles:
        roles["y"] = unnamed[-1]
        if len(unnamed) > 1:
            notes.append(f"item {unnamed[-1]} is the target (pass a dict with x and y to change it)")
    return roles, notes


def has_role(name: str) -> bool:
    return bool(_role(name)) or _position(name) is not None


def is_binary(column: Column) -> bool:
    rows = column if isinstance(column, list) else [column]
    return is_numeric(column) and all(((row == 0) | (row == 1)).all() for row in rows)


@lru_cache
def _split(name: str) -> tuple[str, str]:
    for split in filter(None, SPLITS):
        match = re.fullmatch(rf"(.*?)[\W_]*{split}[\W_]*(.*)", name, re.IGNORECASE)
        stem = "_".join(filter(None, match.groups())) if match else name
        if match and (_role(stem) or re.search(rf"(^|[\W_]){split}($|[\W_])", name, re.IGNORECASE)):
            return split, stem
    return "", name


def _key(name: str) -> str:
    key = re.sub(r"[\W_]|(?<=.)(tensor|scaled|padded)$", "", name.lower())
    return key if key == "series" else key.removesuffix("s")


@lru_cache
def _role(name: str) -> str | None:
    key = _key(name)
    return next((role for role, spellings in SPELLINGS.items() if key in spellings.split()), None)


def _named(columns: Columns, role: str) -> str | None:
    names = [name for name in columns if _role(name) == role and shape_of(columns[name])]
    order = SPELLINGS[role].split()
    return min(names, key=lambda n: (not is_numeric(columns[n]), order.index(_key(n))), default=None)


def _position(name: str) -> int | None:
    number = name.removeprefix("arr_")
    return int(number) if number.isdecimal() else None


def _in_range(column: Column, x: Column) -> float:
    """The share of its values that could be lengths."""
    if not isinstance(column, np.ndarray) or column.shape != (len(x),) or column.dtype.kind not in "iu":
        return 0
    return float(((column >= 1) & (column <= widths_of(x))).mean())


def _are_lengths(column: Column, x: Column) -> bool:
    # A few impossible lengths among true ones must be reported, not mistaken for labels.
    if _in_range(column, x) <= 0.5 or shape_of(x)[1] == 1:
        return False
    return padding_beyond(x, np.asarray(column, np.int64))[1] >= MIN_AGREEMENT


def _is_mask(column: Column, x: Column) -> bool:
    if shape_of(column) != shape_of(x)[:2] or shape_of(x)[1] == 1 or not is_binary(column):
        return False
    for real, side in ((real, side) for real in (column, each(column, np.logical_not)) for side in SIDES):
        lengths = span_of(real, side)
        solid = np.sum([row.sum() for row in real]) >= 0.9 * lengths.sum() and lengths.all()
        if solid and (kind_of(column) == "b" or padding_beyond(x, lengths, (side,))[1] >= MIN_AGREEMENT):
            return True
    return False


def _lengths_by_elimination(columns: Columns, names: list[str], x: Column, expects: Expects) -> str | None:
    """Lengths whose padding was never filled in show only by being no good as the target."""
    steps = shape_of(x)[1]
    tops = {name: int(np.max(columns[name])) for name in names if _in_range(columns[name], x) == 1}
    name = max(tops, key=lambda name: tops[name], default=None)
    if name is None or tops[name] <= steps / 2 or steps == 1:
        return None
    return name if len(names) > 1 or 1 < (expects.outputs or 0) < tops[name] else None


def _numbers_rows(column: Column) -> bool:
    """Whether this is each example's index or id."""
    if not isinstance(column, np.ndarray) or column.ndim != 1 or column.dtype.kind not in "iu":
        return False
    return len(np.unique(column)) == len(column) > 16
