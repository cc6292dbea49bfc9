"""The weights that a model computes with, from the forms in which they are stored."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lstmdoctor.load.formats.limits import check_unpacked
from lstmdoctor.load.formats.quantized import dequantized
from lstmdoctor.load.formats.state import SPARE_COPY, bare_name
from lstmdoctor.load.records import Checkpoint

_PARAMETRIZED = re.compile(r"(.*\.|)parametrizations\.([^.]+)\.(?:\d+\.)?_?(.+)")
_REPARAMETRIZED = re.compile(
    r"(.*\.|)((?:weight|bias)(?:_(?:ih|hh|hr)(?:_l\d+(?:_reverse)?)?)?)_(raw|orig|mask|[guv])"
)


def piece_of(stored_name: str) -> tuple[str, str]:
    """The weight that a stored tensor belongs to, and which piece of it that is ("" for all of it)."""
    name = bare_name(stored_name)
    match = _PARAMETRIZED.fullmatch(name) or _REPARAMETRIZED.fullmatch(name)
    return (match[1] + match[2], match[3]) if match else (name, "")


def in_torch_terms(values: dict[str, Any], path: Path) -> Checkpoint:
    checkpoint = Checkpoint(str(path), {})
    stored = _unwrapped(dequantized(values, checkpoint))
    check_unpacked(sum(tensor.nbytes for tensor in stored.values()), path)  # views can repeat their data
    narrow = sorted({str(t.dtype) for t in stored.values() if t.is_floating_point() and t.itemsize < 4})
    if narrow:
        checkpoint.notes.append(f"weights stored as {', '.join(narrow).replace('torch.', '')} run in float32")
    stored = {name: _widened(tensor) for name, tensor in stored.items()}

    pieces: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in _without_copies(stored, checkpoint).items():
        weight, piece = piece_of(name)
        if piece in pieces[weight]:  # "module" was a real submodule's name
            weight = name
        pieces[weight][piece] = tensor
    for name, own in pieces.items():
        checkpoint.tensors |= _assembled(name, own, checkpoint)
    if stored.keys() != checkpoint.tensors.keys():
        checkpoint.stored = stored
    return checkpoint


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _unwrapped(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Under the names of the user's class, without the wrappers that were put around it."""
    tensors = {name.replace("_orig_mod.", ""): t for name, t in tensors.items() if name != "n_averaged"}
    if tensors and all(name.startswith("module.") for name in tensors):
        return _unwrapped({name.removeprefix("module."): tensor for name, tensor in tensors.items()})
    return tensors


def _without_copies(tensors: dict[str, Tensor], checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Drops an averaged or target copy that was registered as a submodule."""
    by_child: dict[str, dict[str, torch.Size]] = defaultdict(dict)
    for name, tensor in tensors.items():
        child, _, rest = bare_name(name).partition(".")
        if rest and tensor.ndim:
            by_child[child][rest] = tensor.shape
    spares = {child for child in by_child if SPARE_COPY.search(child.lower())}
    originals = {
        (name, shape)
        for child in by_child.keys() - spares
        for rest, shape in by_child[child].items()
        for name in (rest, f"{child}.{rest}")
    }
    copies = sorted(
        child
        for child in spares
        if any("weight_hh" in name for name in by_child[child]) and by_child[child].items() <= originals
    )
    if copies:
        checkpoint.notes.append(f"{', '.join(copies)} is a second copy of the weights, and is left out")
    return {name: t for name, t in tensors.items() if bare_name(name).partition(".")[0] not in copies}


def _assembled(name: str, pieces: dict[str, Tensor], checkpoint: Checkpoint) -> dict[str, Tensor]:
    match pieces:
        case {"raw": weight} | {"": weight}:  # weight drop keeps the whole matrix as *_raw
            return {name: weight}
        case {"g": length, "v": weight} | {"original0": length, "original1": weight}:  # weight norm
            across = [axis for axis in range(weight.ndim) if not length.ndim or length.shape[axis] == 1]
            norm = torch.linalg.vector_norm(weight, dim=across, keepdim=True) if across else weight.abs()
            return {name: weight * length / norm}
        case {"orig": weight, "u": left, "v": right} | {"original": weight, "u": left, "v": right}:
            rows = weight if len(weight) == len(left) else weight.transpose(0, 1)  # spectral norm
            return {name: weight / (left @ rows.flatten(1) @ right)}
        case {"orig": weight, "mask": mask} | {"original": weight, "mask": mask}:  # pruning
            return {name: weight * mask}
        case {"original": weight, "base": base} if base.shape == (max(weight.shape),) * 2:
            return {name: _orthogonal(weight, base)}
        case {"original": weight} | {"orig": weight}:
            checkpoint.notes.append(f"{name} is taken as stored, without its unknown parametrisation")
            checkpoint.unrunnable = f"{name} has a parametrisation that only its code describes"
            return {name: weight}
    return {f"{name}_{piece}": tensor for piece, tensor in pieces.items()}


def _orthogonal(original: Tensor, base: Tensor) -> Tensor:
    holder: Any = nn.Module()
    holder.weight = nn.Parameter(torch.eye(*original.shape, dtype=original.dtype))
    with torch.random.fork_rng(devices=[]):
        parametrization = nn.utils.parametrizations.orthogonal(holder).get_submodule(
            "parametrizations.weight.0"
        )
    parametrization.base = base
    return parametrization(original)
