"""Tells what kind of data a file holds, from its content."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from lstmdoctor.errors import InputError
from lstmdoctor.load.formats import sniff

DataFormat = Literal["npy", "npz", "pickled", "parquet", "excel", "text"]
NOT_DATA = f"is a checkpoint, not data; {sniff.SWAPPED}"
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


def _is_binary(head: bytes) -> bool:
    return any(0 < byte < 9 for byte in head) or 4 * head.count(0) > len(head) or head.startswith(b"\x1f\x8b")
