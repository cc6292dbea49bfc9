"""Tells what kind of data a file holds, from its content."""

import math
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from lstmdoctor.errors import InputError
from lstmdoctor.load.checkpoint import read_pickled
from lstmdoctor.load.formats import limits, sniff
from lstmdoctor.load.formats.unpickle import Record

DataFormat = Literal["npy", "npz", "pickled", "parquet", "excel", "text"]
NOT_DATA = f"is a checkpoint, not data; {sniff.SWAPPED}"
MAX_VALUES, MAX_AXIS = 2**33, 2**28  # of a pickled array, whose strides can make it any size
_MODEL_KEY = re.compile(r"weight_(ih|hh)|\.(weight|bias)$|^_modules$")
_MAGIC: dict[bytes, DataFormat] = {b"\x93NUMPY": "npy", b"PAR1": "parquet", b"\xd0\xcf\x11\xe0": "excel"}


def data_format(path: Path) -> DataFormat:
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a data file in it")
    head = sniff.read_head(path)
    if not head:
        raise InputError(f"{path} is empty")
    if head.startswith(sniff.LFS_POINTER):
        sniff.format_of(path)  # raises, with the remedy
    if kind := next((kind for magic, kind in _MAGIC.items() if head.startswith(magic)), None):
        return kind
    if head.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
        if all(name.endswith(".npy") for name in names):
            return "npz"
        if {"xl/workbook.xml", "content.xml"} & set(names):
            return "excel"
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise InputError(f"{path} is UTF-16 text; save it as CSV UTF-8")
    try:
        model = sniff.format_of(path)
    except InputError:
        if head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith((b"<", b"{", b"[")) or _is_binary(head):
            raise InputError(
                f"{path} is not .npz, .npy, .pt or a table (CSV, TSV, Excel, Parquet); unpack or convert it"
            ) from None
        return "text"
    if model in ("torch", "legacy", "pickle"):
        return "pickled"
    if model == "hdf5":
        raise InputError(f"{path} is HDF5; give the checkpoint first, then the data as .npz or a table")
    raise InputError(f"{path} {NOT_DATA}")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a parser's failure into a one-line cause."""
    try:
        yield
    except InputError:
        raise
    except ImportError as error:
        engine = {".parquet": "pyarrow", ".xls": "xlrd", ".ods": "odfpy"}.get(path.suffix.lower(), "openpyxl")
        raise InputError(f"reading {path} needs another package: pip install {engine}") from error
    except Exception as error:
        cause = {PermissionError: "may not be read", MemoryError: "does not fit in memory"}.get(type(error))
        raise InputError(f"{path} {cause or 'is truncated or damaged'}") from error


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


def _is_binary(head: bytes) -> bool:
    return any(0 < byte < 9 for byte in head) or 4 * head.count(0) > len(head) or head.startswith(b"\x1f\x8b")
