"""Reads data that torch.save or pickle wrote."""

import math
import re
from pathlib import Path
from typing import Any

from lstmdoctor.errors import InputError
from lstmdoctor.load.checkpoint import read_pickled
from lstmdoctor.load.data_files import NOT_DATA
from lstmdoctor.load.formats import limits
from lstmdoctor.load.formats.unpickle import Record

MAX_VALUES, MAX_AXIS = 2**33, 2**28  # of a pickled array, whose strides can make it any size
_MODEL_KEY = re.compile(r"weight_(ih|hh)|\.(weight|bias)$|^_modules$")


def read_tensors(path: Path) -> Any:
    """What torch.save or pickle wrote, with each TensorDataset as its tensors."""
    root = _unwrapped(read_pickled(path))
    limits.check_unpacked(_listed_size(root, path, {}), path)
    if isinstance(root, Record):
        raise InputError(f"{path} holds a {root.name}, which needs its own code: use lstmdoctor.save_data")
    return {key: _unwrapped(part) for key, part in root.items()} if isinstance(root, dict) else root


def _unwrapped(value: Any) -> Any:
    return (
        value.attributes["tensors"] if isinstance(value, Record) and value.name == "TensorDataset" else value
    )


def _listed_size(value: Any, path: Path, sizes: dict[int, int], depth: int = 0) -> int:
    """About how many bytes its lists take as arrays. A pickle can repeat one list many times for free."""
    if isinstance(value, Record):
        value = value.attributes
    if isinstance(value, dict) and any(_MODEL_KEY.search(str(key)) for key in value):
        raise InputError(f"{path} {NOT_DATA}")
    if not isinstance(value, dict | list | tuple):
        shape = getattr(value, "shape", ())
        if math.prod(shape) > MAX_VALUES or max(shape, default=0) > MAX_AXIS:
            raise InputError(f"{path} holds an array of shape {tuple(shape)}, which is past the limit")
        return 8
    if id(value) not in sizes:
        limits.check_nesting(depth, path)
        sizes[id(value)] = 0  # what a cycle back to it finds
        parts = value.values() if isinstance(value, dict) else value
        sizes[id(value)] = 64 + sum(_listed_size(part, path, sizes, depth + 1) for part in parts)
    return sizes[id(value)]
