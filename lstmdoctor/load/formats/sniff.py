"""Tells a file's format from its content."""

import zipfile
from pathlib import Path
from typing import Literal

from lstmdoctor.errors import InputError

Format = Literal["torch", "legacy", "pickle", "safetensors", "keras", "hdf5", "onnx"]
SWAPPED = "the arguments look swapped: the checkpoint comes first, then the data"
LFS_POINTER = b"version https://git-lfs"
_LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_ARCHIVES = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"7z\xbc\xaf", b"Rar!", b"\x28\xb5\x2f\xfd")
# The tags that can follow ir_version in an ONNX ModelProto: producer, domain, version, doc, graph, opsets
_ONNX_FIELDS = b"\x12\x1a\x22\x28\x32\x3a\x42"


def read_head(path: Path) -> bytes:
    if path.is_dir():
        if (path / "saved_model.pb").exists():
            raise InputError(f"{path} is a TensorFlow SavedModel; save the model as .keras or .h5 instead")
        raise InputError(f"{path} is a folder; name a checkpoint in it, or use `lstmdoctor check`")
    if not path.is_file():
        raise InputError(f"{path} is not a regular file" if path.exists() else f"{path}: no such file")
    with path.open("rb") as stream:
        return stream.read(512)


def format_of(path: Path) -> Format:
    """Raises InputError, saying what the file is instead, for anything but a model file."""
    head = read_head(path)
    if not head:
        raise InputError(f"{path} is empty")
    if head.startswith(LFS_POINTER):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if head.startswith(b"PK\x03\x04"):
        return _zip_format(path)
    if head.startswith(b"\x89HDF\r\n\x1a\n"):
        return "hdf5"
    if head[4:10] == b'\0\0\0\0{"':
        return "safetensors"
    if head[0] == 0x80 and head[1:2] in (b"\2", b"\3", b"\4", b"\5"):
        return "legacy" if _LEGACY_MAGIC in head[:32] else "pickle"
    if head.startswith(b"L119547037146038801333356L"):  # the same magic number in protocols 0 and 1
        return "legacy"
    if len(head) > 2 and head[0] == 0x08 and head[1] < 32 and head[2] in _ONNX_FIELDS:
        return "onnx"
    raise InputError(f"{path} is {_instead(path, head)}")


def _zip_format(path: Path) -> Format:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if "model.weights.h5" in names:
        return "keras"
    if any(name.endswith("/archive_format") or "serialized_exported_program" in name for name in names):
        raise InputError(f"{path} is a torch.export archive; save the model's state_dict() instead")
    if any(name.endswith("/data.pkl") for name in names):
        return "torch"
    if all(name.endswith(".npy") for name in names) or "xl/workbook.xml" in names:
        raise InputError(f"{path} is a data file, not a checkpoint; {SWAPPED}")
    raise InputError(f"{path} is a zip archive, not a checkpoint; unpack it first")


def _instead(path: Path, head: bytes) -> str:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith((b"<!doctype html", b"<html")):
        return "a web page, not a checkpoint; download the raw file"
    if head.startswith(_ARCHIVES) or head[257:262] == b"ustar":
        return "a compressed or tar archive, not a checkpoint; unpack it first"
    if head[4:8] == b"TFL3":
        return "a TensorFlow Lite model; use the .keras or .h5 file that it was made from"
    if head.startswith((b"\x93NUMPY", b"PAR1")) or path.suffix.lower() in (".csv", ".tsv", ".txt", ".xls"):
        return f"a data file, not a checkpoint; {SWAPPED}"
    if path.suffix.lower() in (".py", ".ipynb"):
        return "source code, not a checkpoint; name a class in it with --model FILE:CLASS"
    return "not a PyTorch, safetensors, Keras or ONNX file"
