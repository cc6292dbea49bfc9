"""Finds the recurrent layers of a checkpoint or a live module."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import torch
from torch import Tensor, nn

from lstmdoctor.cells import CELLS, Cell, slots_in
from lstmdoctor.errors import InputError
from lstmdoctor.load.records import Checkpoint

Recurrent = nn.RNNBase | nn.RNNCellBase
_PARTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


@dataclass(frozen=True, eq=False)
class Layer:
    """One direction of one layer. The tensors are detached, and at least float32."""

    module: str
    index: int
    reverse: bool
    cell: Cell
    variant: str | None  # "relu" for an RNN, "reset-before" for a GRU
    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    weight_hr: Tensor | None

    @property
    def suffix(self) -> str:
        return f"l{self.index}" + "_reverse" * self.reverse

    @property
    def name(self) -> str:
        return f"{self.module}.{self.suffix}".lstrip(".")

    @property
    def input_size(self) -> int:
        return self.weight_ih.shape[1]

    @property
    def hidden_size(self) -> int:
        return self.weight_ih.shape[0] // len(self.cell.slices)

    @property
    def output_size(self) -> int:
        """Smaller than `hidden_size` under a projection."""
        return self.weight_hh.shape[1]

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {part: tensor for part in _PARTS if (tensor := getattr(self, part)) is not None}

    @property
    def parameters(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors.values())

    def sliced(self, tensor: Tensor) -> Tensor:
        """(slices × H, ...) as (slices, H, ...)."""
        return tensor.unflatten(0, (len(self.cell.slices), -1))

    def to(self, device: torch.device | None) -> "Layer":
        return replace(self, **{part: t.to(device) for part, t in self.tensors.items()})  # type: ignore[arg-type]

    def read_as(self, order: str, forget_offset: float = 0.0) -> "Layer":
        """The layer in PyTorch's order, supposing that its slices are stored in `order`."""
        slots = slots_in(order, self.cell)
        moved = {
            part: self.sliced(tensor)[slots].flatten(0, 1)
            for part, tensor in self.tensors.items()
            if part != "weight_hr"
        }
        if forget_offset and "bias_ih" in moved:
            self.sliced(moved["bias_ih"])[self.cell.slices.index("forget")] += forget_offset
        return replace(self, **moved)  # type: ignore[arg-type]


def layers_of(checkpoint: Checkpoint) -> list[Layer]:
    matches = (re.fullmatch(r"(?:(.*)\.)?weight_hh(?:_l0)?", key, re.DOTALL) for key in checkpoint.tensors)
    layers: list[Layer] = []
    for module in dict.fromkeys(match[1] or "" for match in matches if match):
        own = {key.removeprefix(f"{module}."): tensor for key, tensor in checkpoint.tensors.items()
               if key.rpartition(".")[0] == module}  # fmt: skip
        layers += _read_layers(module, own.get, checkpoint.variant.get(module))
    return layers


def layers_in(model: nn.Module) -> list[Layer]:
    return [
        layer for module, name in recurrent_modules(model).items() for layer in module_layers(name, module)
    ]


def module_layers(name: str, module: nn.Module) -> list[Layer]:
    relu = getattr(module, "nonlinearity", None) == "relu"
    variant = "relu" if relu else getattr(module, "lstmdoctor_variant", None)
    return list(_read_layers(name, partial(_attribute, module), variant))


def recurrent_modules(model: nn.Module) -> dict[nn.Module, str]:
    """Each recurrent module's name, including those kept in a plain list or dict and so not registered."""
    found: dict[nn.Module, str] = {
        module: getattr(module, "lstmdoctor_name", name)
        for name, module in model.named_modules()
        if isinstance(module, Recurrent)
    }
    for owner_name, owner in model.named_modules():
        for attribute, value in vars(owner).items():
            if attribute != "_modules" and isinstance(value, list | tuple | dict):
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    if isinstance(item, Recurrent):
                        found.setdefault(item, f"{owner_name}.{attribute}.{key}".lstrip("."))
    return found


def _attribute(module: nn.Module, name: str) -> Tensor | None:
    # Weight drop keeps the real matrix as *_raw, and sets the other only inside forward().
    return getattr(module, f"{name}_raw" if not hasattr(module, name) else name, None)


def _read_layers(module: str, get: Callable[[str], Tensor | None], variant: str | None) -> Iterator[Layer]:
    if get("weight_hh") is not None:
        yield _layer(module, 0, False, variant, [get(part) for part in _PARTS])
        return
    for index in count():
        for reverse in (False, True):
            tensors = [get(f"{part}_l{index}" + "_reverse" * reverse) for part in _PARTS]
            if tensors[1] is not None:
                yield _layer(module, index, reverse, variant, tensors)
            elif not reverse:
                return


def _layer(module: str, index: int, reverse: bool, variant: str | None, found: list[Tensor | None]) -> Layer:
    weight_ih, weight_hh, bias_ih, bias_hh, weight_hr = (
        None if tensor is None else tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
        for tensor in found
    )
    where = f"{module or 'the model'}, layer {index}"
    if weight_ih is None or weight_hh is None or weight_ih.ndim != 2 or weight_hh.ndim != 2:
        raise InputError(f"{where}: weight_ih or weight_hh is missing, or is not a matrix")
    rows, hidden = len(weight_hh), (weight_hh if weight_hr is None else weight_hr).shape[-1]
    cell = next((cell for cell in CELLS.values() if len(cell.slices) * hidden == rows > 0), None)
    biases = [bias for bias in (bias_ih, bias_hh) if bias is not None]
    if cell is None or len(weight_ih) != rows or any(bias.shape != (rows,) for bias in biases):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (weight_ih, weight_hh, *biases))
        raise InputError(f"{where}: the shapes {shapes} fit no LSTM, GRU or RNN")
    if len(biases) == 1:
        zeros = torch.zeros_like(biases[0])
        bias_ih, bias_hh = (zeros, bias_hh) if bias_ih is None else (bias_ih, zeros)
    return Layer(module, index, reverse, cell, variant, weight_ih, weight_hh, bias_ih, bias_hh, weight_hr)
