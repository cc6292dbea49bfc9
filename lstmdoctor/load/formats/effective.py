"""The weights that a model computes with, from the forms in which they are stored."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lstmdoctor.load.formats.limits import check_unpacked
from lstmdoctor.load.formats.revive import QUANTIZED
from lstmdoctor.load.formats.state import SPARE_COPY, bare_name, join
from lstmdoctor.load.formats.unpickle import Record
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
    stored = _unwrapped(_dequantized(values, checkpoint))
    check_unpacked(sum(tensor.nbytes for tensor in stored.values()), path)  # views can repeat their data
    narrow = sorted({str(t.dtype) for t in stored.values() if t.is_floating_point() and t.itemsize < 4})
    if narrow:
        checkpoint.notes.append(f"weights stored as {', '.join(narrow).replace('torch.', '')} run in float32")
    stored = {name: widened(tensor) for name, tensor in stored.items()}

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


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def as_tensor(value: Tensor | np.ndarray) -> Tensor:
    """Shares the value's memory."""
    return torch.as_tensor(value).detach()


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


def _dequantized(values: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Dynamically quantised modules, as the float modules that they were made from."""
    tensors: dict[str, Tensor] = {}
    stacks: dict[str, list[tuple[Tensor | None, ...]]] = defaultdict(list)
    quantized = set()

    def add(module: str, parts: dict[str, Tensor | None]) -> None:
        quantized.add(module)
        tensors.update({join(module, name): as_tensor(t) for name, t in parts.items() if t is not None})

    for name, value in values.items():
        owner, _, last = name.rpartition(".")
        if isinstance(value, Tensor | np.ndarray):
            tensors[name] = as_tensor(value)
        elif match := re.fullmatch(r"(?:(.*)\.)?_all_weight_values\.(\d+)\.param", name):
            module, (_, biases, _, _, packed) = match[1] or "", _contents(value)
            (weight_ih, bias_ih), (weight_hh, bias_hh) = map(_contents, packed)
            stacks[module].append((weight_ih, weight_hh, *(biases or (bias_ih, bias_hh))))
            add(module, {"weight_ih_l0": stacks[module][0][0]})  # holds the module's place in the order
        elif last.startswith("_packed_weight_"):
            add(
                owner,
                dict(
                    zip((last.removeprefix("_packed_"), f"bias_{last[-2:]}"), _contents(value), strict=True)
                ),
            )
        elif last == "_packed_params":
            module = owner.removesuffix("_packed_params").removesuffix(".")
            add(module, dict(zip(("weight", "bias"), _contents(value), strict=True)))
        elif isinstance(value, Record) and value.kind == QUANTIZED and value.state is not None:
            add(owner.removesuffix("._packed_params"), {last.removeprefix("_packed_"): value.state})
    for module, stack in stacks.items():
        directions = _directions(stack)
        if directions is None:
            checkpoint.notes.append(f"{module} is two layers, not two directions; its int8 form does not say")
            checkpoint.unrunnable = f"the int8 form of {module} does not say whether it is bidirectional"
        for position, layer in enumerate(stack):
            index, reverse = divmod(position, directions or 1)
            names = (
                f"{part}_l{index}{'_reverse' * reverse}"
                for part in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            )
            add(
                module, {name: t for name, t in zip(names, layer, strict=True) if t is not None and t.numel()}
            )
    if quantized:
        checkpoint.notes.append(
            "quantised weights run in float32, so outputs differ slightly from the model's"
        )
    leftovers = {join(module, name) for module in quantized for name in ("scale", "zero_point")}
    return {name: tensor for name, tensor in tensors.items() if name not in leftovers}


def _contents(packed: Any) -> list[Any]:
    """The fields of a packed object, with quantised tensors in float32."""
    if isinstance(packed, Record):
        packed = packed.state[0] if packed.name == "ScriptObject" else packed.state
    return [item.state if isinstance(item, Record) and item.kind == QUANTIZED else item for item in packed]


def _directions(stack: list[Any]) -> int | None:
    """Packed layers are only numbered, so their input widths have to tell."""
    inputs, hidden = [layer[0].shape[1] for layer in stack], stack[0][1].shape[1]
    if inputs == [hidden, hidden]:
        return None
    return 1 if all(size == hidden for size in inputs[1:]) else 2
