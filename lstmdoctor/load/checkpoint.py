"""Opens a model file of any supported format, without running anything from it."""

import contextlib
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from lstmdoctor.errors import InputError, NoRecurrentLayer
from lstmdoctor.load.formats import sniff, torch_file
from lstmdoctor.load.formats.state import find_weights
from lstmdoctor.load.records import Checkpoint


def read_checkpoint(path: Path) -> Checkpoint:
    root = read_pickled(path)
    found = find_weights(root, path)
    if not found:
        raise NoRecurrentLayer(f"{path} holds no model weights")
    best = min(found, key=lambda weights: (not weights.recurrent, weights.spare))
    tensors = {
        re.sub(r"^(module\.|_orig_mod\.)+", "", name): value.detach()
        for name, value in best.values.items()
        if isinstance(value, torch.Tensor)
    }
    return Checkpoint(str(path), tensors)


def read_pickled(path: Path) -> Any:
    """What a torch file or a pickle holds: containers, tensors, NumPy arrays, and a `Record` for the rest."""
    with _reading(path):
        kind = sniff.format_of(path)
        if kind not in ("torch", "legacy", "pickle"):
            raise InputError(f"{path} is not a file that torch.save wrote")
        return torch_file.read_zip(path) if kind == "torch" else torch_file.read_stream(path)


def looks_like_checkpoint(path: Path) -> bool:
    """Whether the file is in a model format. It may still be damaged, or hold no model."""
    try:
        return sniff.format_of(path) != "pickle"
    except (InputError, OSError, zipfile.BadZipFile):
        return False


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """A damaged file can make a parser raise nearly anything."""
    try:
        yield
    except InputError:
        raise
    except PermissionError as error:
        raise InputError(f"{path}: permission denied") from error
    except Exception as error:
        detail = str(error).partition("\n")[0][:80] or type(error).__name__
        raise InputError(f"{path} is truncated or damaged ({detail})") from error
