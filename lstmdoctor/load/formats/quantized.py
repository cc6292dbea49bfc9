"""Dynamically quantised modules, as the float modules that they were made from."""

import re
from collections import defaultdict
from typing import Any

import numpy as np
from torch import Tensor

from lstmdoctor.load.formats.revive import QUANTIZED
from lstmdoctor.load.formats.state import as_tensor, join
from lstmdoctor.load.formats.unpickle import Record
from lstmdoctor.load.records import Checkpoint

_PACKED_LAYER = re.compile(r"(?:(.*)\.)?_all_weight_values\.\d+\.param")
_PARTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def dequantized(values: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Plain tensors pass through. What is assumed goes in the checkpoint's notes."""
    stacks: dict[str, list[Any]] = defaultdict(list)
    for name, value in values.items():
        if match := _PACKED_LAYER.fullmatch(name):
            _, biases, _, _, packed = _contents(value)
            (weight_ih, bias_ih), (weight_hh, bias_hh) = map(_contents, packed)
            stacks[match[1] or ""].append((weight_ih, weight_hh, *(biases or (bias_ih, bias_hh))))

    tensors: dict[str, Tensor] = {}
    quantized = set()
    for name, value in values.items():
        module, _, last = name.rpartition(".")
        module = re.sub(r"\.?(_packed_params|_all_weight_values\.\d+)$", "", module)
        if isinstance(value, Tensor | np.ndarray):
            tensors[name] = as_tensor(value)
            continue
        if _PACKED_LAYER.fullmatch(name):
            parts = _unstacked(module, stacks.pop(module), checkpoint) if module in stacks else {}
        elif last in ("_packed_params", "_packed_weight_ih", "_packed_weight_hh"):
            side = "" if last == "_packed_params" else last[-3:]
            parts = dict(zip((f"weight{side}", f"bias{side}"), _contents(value), strict=True))
        elif isinstance(value, Record) and value.kind == QUANTIZED:
            parts = {last.removeprefix("_packed_"): value.state}
        else:
            continue
        quantized.add(module)
        tensors |= {
            join(module, part): as_tensor(t) for part, t in parts.items() if t is not None and t.numel()
        }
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


def _unstacked(module: str, stack: list[Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """Packed layers are only numbered, so their input widths have to tell layers from directions."""
    inputs, hidden = [layer[0].shape[1] for layer in stack], stack[0][1].shape[1]
    directions = 1 if all(size == hidden for size in inputs[1:]) else 2
    if inputs == [hidden, hidden]:
        checkpoint.notes.append(
            f"{module} is two layers, not two directions; its quantised form does not say"
        )
        checkpoint.unrunnable = f"the quantised form of {module} does not say whether it is bidirectional"
    return {
        f"{part}_l{position // directions}" + "_reverse" * (position % directions): tensor
        for position, layer in enumerate(stack)
        for part, tensor in zip(_PARTS, layer, strict=True)
    }
