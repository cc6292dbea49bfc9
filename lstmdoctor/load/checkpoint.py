"""Opens a model file of any supported format, without running anything from it."""

import contextlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lstmdoctor.errors import InputError
from lstmdoctor.load.discover import natural_key
from lstmdoctor.load.formats import sniff, torch_file
from lstmdoctor.load.formats.effective import in_torch_terms
from lstmdoctor.load.formats.facts import add_facts
from lstmdoctor.load.formats.handwritten import adopt_cells
from lstmdoctor.load.formats.limits import check_unpacked
from lstmdoctor.load.formats.state import bare_name, choose, find_weights
from lstmdoctor.load.records import Checkpoint

_EXTRAS = {"keras": ("h5py", "keras"), "hdf5": ("h5py", "keras"), "onnx": ("onnx", "onnx")}  # module, extra


def read_checkpoint(path: Path) -> Checkpoint:
    with _reading(path):
        kind = sniff.format_of(path)
        if kind not in _EXTRAS:
            return interpret(read_pickled(path), path)
        module, extra = _EXTRAS[kind]
        if importlib.util.find_spec(module) is None:
            raise InputError(f"{path} needs {module} to be read: pip install {module} (the {extra} extra)")
        if kind == "onnx":
            from lstmdoctor.load.formats import onnx_file

            return onnx_file.read(path)
        from lstmdoctor.load.formats import keras_file

        return keras_file.read(path, kind)


def read_pickled(path: Path) -> Any:
    """What a torch, safetensors or pickle file holds: containers, tensors, arrays and inert `Record`s."""
    with _reading(path):
        kind = sniff.format_of(path)
        if kind in _EXTRAS:
            raise InputError(f"{path} is a Keras or ONNX file, not one that torch.save wrote")
        if kind == "safetensors":
            from safetensors.torch import load

            check_unpacked(path.stat().st_size, path)
            tensors = load(path.read_bytes())
            return {
                name: tensors[name] for name in sorted(tensors, key=natural_key)
            }  # the format keeps no order
        return torch_file.read_zip(path) if kind == "torch" else torch_file.read_stream(path)


def interpret(root: Any, path: Path) -> Checkpoint:
    """The model in what `read_pickled` returned. Unconverted tensors share their memory with it."""
    model, notes = choose(find_weights(root, path), path)
    modules = {bare_name(f"{name}.")[:-1]: module for name, module in model.modules.items()}
    checkpoint = in_torch_terms(model.values, path)
    checkpoint.notes[:0] = notes
    adopt_cells(checkpoint, modules)
    add_facts(checkpoint, root, model, modules)
    return checkpoint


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
