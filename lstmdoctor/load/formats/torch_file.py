"""The containers that torch.save, torch.jit.save and pickle.dump write."""

import functools
import io
import zipfile
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from lstmdoctor.errors import InputError
from lstmdoctor.load.formats.limits import MIB, check_unpacked
from lstmdoctor.load.formats.revive import STORAGE_DTYPES, Reviver
from lstmdoctor.load.formats.unpickle import parse

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


def read_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        check_unpacked(sum(entry.file_size for entry in archive.infolist()), path)
        main = min((name for name in archive.namelist() if name.endswith("/data.pkl")), key=len)
        folder = main.removesuffix("data.pkl")

        def read(name: str) -> Tensor:
            entry = archive.getinfo(folder + name)
            if entry.CRC == 0:  # torch can be told not to compute checksums
                del entry.CRC
            with archive.open(entry) as stream:
                return _stored_bytes(stream, entry.file_size)

        if folder + "byteorder" in archive.namelist() and read("byteorder").numpy().tobytes() == b"big":
            raise InputError(f"{path} was saved on a big-endian machine; load it and save it again")
        parsed = parse(io.BytesIO(read("data.pkl").numpy().data), path)
        storage = functools.cache(lambda key: read(f"data/{key}"))
        return Reviver(path, storage, functools.partial(read_bytes, path)).revive(parsed)


def read_stream(path: Path) -> Any:
    """A file in torch's legacy format, or a plain pickle."""
    check_unpacked(path.stat().st_size, path)
    return read_bytes(path, path.read_bytes())


def read_bytes(path: Path, content: bytes) -> Any:
    """The same, from memory. `path` is for the messages."""
    stream = io.BytesIO(content)
    stored = {}
    parsed = parse(stream, path)
    if isinstance(parsed, int) and parsed == LEGACY_MAGIC:
        _version, _machine = parse(stream, path), parse(stream, path)
        storages: list[Any] = []
        parsed = parse(stream, path, storages)
        sizes = {key[2]: STORAGE_DTYPES[key[1].name].itemsize for key in storages if key[0] == "storage"}
        for key in parse(stream, path):
            size = int.from_bytes(stream.read(8), "little") * sizes[key]
            if size > len(content) - stream.tell():
                raise EOFError
            stored[key] = _stored_bytes(stream, size)
    return Reviver(path, stored.__getitem__, functools.partial(read_bytes, path)).revive(parsed)


def _stored_bytes(stream: IO[bytes], size: int) -> Tensor:
    raw = torch.empty(size, dtype=torch.uint8)
    target = raw.numpy().data
    for start in range(0, size, MIB):
        target[start : start + MIB] = stream.read(min(MIB, size - start))
    return raw
