"""Finds checkpoints from files, folders and globs."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from lstmdoctor.errors import InputError

# Taken on the name alone, so that a truncated or empty checkpoint is reported and not overlooked.
SUFFIXES = (
    *(".pt", ".pth", ".ckpt", ".safetensors", ".onnx", ".keras", ".h5", ".hdf5"),
    *(".pt.tar", ".pth.tar", ".ckpt.tar", "pytorch_model.bin"),
)
# As often data as weights, so these must also start like something torch wrote.
SHARED_SUFFIXES = (".bin", ".tar", ".pkl", ".pickle", ".model", ".weights", ".chkpt", ".checkpoint")
TORCH_START = re.compile(rb"PK\x03\x04.*?/data\.pkl|\x80.*?torch[._]", re.DOTALL)
PACKAGE_FOLDERS = {"site-packages", "dist-packages", "node_modules", "__pycache__", "__MACOSX"}
ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


@dataclass(frozen=True)
class Found:
    path: Path
    searched: bool  # found by a folder or glob search, not named
    problem: str | None = None  # why this path yields no checkpoint


def natural_key(path: Path | str) -> list[tuple[str, int]]:
    """Sorts epoch2 before epoch10."""
    runs = re.findall(r"(\D*)(\d*)", str(path).casefold())
    return [(text, int(digits or -1)) for text, digits in runs]


def find_checkpoints(paths: Iterable[Path | str]) -> list[Found]:
    """Each file once, in the order of `paths`, or under the current folder if there are none.

    A path that yields nothing comes back with a `problem`, so that a typo cannot pass beside a good path.
    """
    unique: dict[str, Found] = {}
    for path in [Path(os.path.expanduser(path)) for path in paths] or [Path()]:
        for found in _expand(path):
            key = os.path.realpath(found.path)
            if key not in unique or (unique[key].searched and not found.searched):
                unique[key] = found
    if all(found.problem for found in unique.values()):
        raise InputError("; ".join(f"{found.path}: {found.problem}" for found in unique.values()))
    return list(unique.values())


def _expand(path: Path) -> list[Found]:
    if os.path.isdir(path):
        found, problem = list(_walk(path)), "no checkpoint found in this folder"
    elif os.path.exists(path):
        return [Found(path, searched=False)]
    elif glob.escape(str(path)) != str(path):
        found, problem = list(_glob(path)), "no checkpoint matches this pattern"
    else:
        found, problem = [], "no such file or folder"
    found.sort(key=lambda item: (natural_key(item.path), item.path))
    return found or [Found(path, searched=False, problem=problem)]


def _glob(pattern: Path) -> Iterator[Found]:
    names_suffix = pattern.suffix[1:].isalnum()
    for match in map(Path, glob.iglob(str(pattern), recursive=True)):
        wildcard_folders = (folder for folder in (match, *match.parents) if folder not in pattern.parents)
        if any(map(_holds_packages, wildcard_folders)):
            continue
        if match.is_dir():
            yield from _walk(match)
        elif names_suffix or _is_checkpoint(match):
            yield Found(match, searched=True)


def _walk(top: Path) -> Iterator[Found]:
    errors: list[OSError] = []
    visited = {os.path.realpath(top)}  # links are followed, since runs often live on another disk
    for parent, folders, files in os.walk(top, onerror=errors.append, followlinks=True):
        for name in sorted(folders):
            folder = Path(parent, name)
            real = os.path.realpath(folder)
            leads_up = Path(os.path.realpath(top)).is_relative_to(real)
            if name.startswith(".") or real in visited or leads_up or _holds_packages(folder):
                folders.remove(name)
            visited.add(real)
        for name in files:
            if not name.startswith(".") and _is_checkpoint(Path(parent, name)):
                yield Found(Path(parent, name), searched=True)
    for error in errors:
        yield Found(Path(error.filename), searched=True, problem=f"cannot be searched: {error.strerror}")


def _holds_packages(folder: Path) -> bool:
    return folder.name in PACKAGE_FOLDERS or any(os.path.exists(folder / mark) for mark in ENVIRONMENT_MARKS)


def _is_checkpoint(path: Path) -> bool:
    name = path.name.lower()
    if name.endswith(SUFFIXES):
        return True
    if not name.endswith(SHARED_SUFFIXES) or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return TORCH_START.match(file.read(4096)) is not None
    except OSError:
        return True  # reading it will say why
