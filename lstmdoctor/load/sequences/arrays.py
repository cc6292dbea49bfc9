"""Reads .npy and .npz files, and writes the .npz that `save_data` makes."""

import json
import struct
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from lstmdoctor.errors import InputError
from lstmdoctor.load.records import Data
from lstmdoctor.load.sequences.columns import Columns, as_array
from lstmdoctor.load.sequences.roles import choose_split, has_role
from lstmdoctor.load.writing import writing
from lstmdoctor.options import Side

FORMAT = 1
HEADER = "lstmdoctor"  # the array that holds, as JSON, what a saved file records besides its arrays
EXTRA = "extra_"

MAX_UNPACKED = 4 << 30  # compressed arrays have to be held in memory; uncompressed ones are mapped
MAX_ARRAYS = 10_000
MIN_MAPPED = 32 << 20  # smaller arrays are read, which also verifies their checksums

OBJECTS = "holds Python objects, which only unsafe unpickling could read: pad the sequences and add lengths"


class Saved(NamedTuple):
    """What `save_data` records besides the arrays."""

    pad_side: Side
    lengths_inferred: bool
    ragged: bool
    feature_names: list[str]
    scaling: Any


def read_npy(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        if _header(file)[2].hasobject:
            raise InputError(f"{path} {OBJECTS}")
    return as_array(np.load(path, mmap_mode="r", allow_pickle=False))


def read_npz(path: Path) -> tuple[Columns, Saved | None, list[str]]:
    """The arrays of the best split, what `save_data` recorded, and notes."""
    with zipfile.ZipFile(path) as archive:
        members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
        if len(members) > MAX_ARRAYS:
            raise InputError(f"{path} holds {len(members):,} arrays, and the limit is {MAX_ARRAYS:,}")
        stems, notes = ({name: name for name in members}, []) if HEADER in members else choose_split(members)
        size = sum(members[name].file_size for name in stems if members[name].compress_type)
        if size > MAX_UNPACKED:
            raise InputError(
                f"{path} unpacks to {size / 2**30:,.1f} GiB, and the limit is {MAX_UNPACKED >> 30} GiB: "
                "save it uncompressed, with np.savez"
            )
        columns: Columns = {}
        for name, stem in stems.items():
            if (array := _member(path, archive, members[name])) is not None:
                columns[stem] = array
            elif has_role(stem) or len(stems) == 1:
                raise InputError(f"{name} in {path} {OBJECTS}")
    if HEADER not in columns:
        return columns, None, notes
    header = json.loads(str(columns.pop(HEADER)))
    if header["format"] > FORMAT:
        raise InputError(f"{path} was saved by a later lstmdoctor (data format {header['format']}): upgrade")
    return columns, Saved(*(header[name] for name in Saved._fields)), notes


def write_npz(path: Path, data: Data) -> None:
    header = {"format": FORMAT} | {name: getattr(data, name) for name in Saved._fields}
    arrays: dict[str, Any] = {"x": data.x, "lengths": data.lengths, HEADER: json.dumps(header)}
    arrays |= {EXTRA + name: array for name, array in data.extras.items()}
    if data.y is not None:
        arrays["y"] = data.y
    with writing(path) as file:
        np.savez(file, **arrays)


def _header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype]:
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return read(file)


def _member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray | None:
    with archive.open(member) as file:
        shape, fortran, dtype = _header(file)
        start = file.tell()
        if dtype.hasobject:
            return None
        if start + dtype.itemsize * np.prod(shape, dtype=float) > member.file_size:
            raise ValueError(f"{member.filename} is shorter than its shape says")
        if member.compress_type or member.file_size < MIN_MAPPED:
            file.seek(0)
            return as_array(npy.read_array(file, allow_pickle=False))
    with path.open("rb") as raw:  # a zip entry's data follows 30 bytes, its name and its extra field
        raw.seek(member.header_offset + 26)
        start += member.header_offset + 30 + sum(struct.unpack("<HH", raw.read(4)))
    return as_array(np.memmap(path, dtype, "r", start, shape, "F" if fortran else "C"))
