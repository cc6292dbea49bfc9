"""Collects the layers of a Keras or ONNX model, in running order, under PyTorch's names and layouts."""

from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lstmdoctor.cells import FRAMEWORKS, Cell, slots_in
from lstmdoctor.load.records import Checkpoint
from lstmdoctor.options import Activation

TORCH_EPSILON = 1e-5  # of its norms, which the rebuilt model uses


def reordered(tensor: Tensor, order: str, cell: Cell) -> Tensor:
    """Rows stored in `order`, in PyTorch's order."""
    return tensor.unflatten(0, (len(cell.slices), -1))[slots_in(order, cell)].flatten(0, 1)


class Chain:
    def __init__(self, path: Path, framework: Literal["keras", "onnx"]) -> None:
        self.checkpoint = Checkpoint(str(path), {})
        self.framework = framework
        self.top: str | None = None  # the last recurrent module so far
        self.since_top: str | None = None  # the last linear layer or norm, if one came after it
        self.activated = False  # whether an activation has followed the last linear or recurrent layer
        self.owner: str | None = None  # that layer
        self.held: tuple[np.ndarray, np.ndarray] | None = None  # a scale and shift for the next linear layer
        self.taken: set[str] = set()

    def fresh(self, name: str) -> str:
        """The name, numbered if it is taken."""
        unique = name if name not in self.taken else f"{name}_{len(self.taken)}"
        self.taken.add(unique)
        return unique

    def refuse(self, reason: str) -> None:
        self.checkpoint.unrunnable = self.checkpoint.unrunnable or reason

    def decline(self, name: str, reason: str) -> None:
        self.checkpoint.unexamined[name] = reason
        self.refuse(f"{name} cannot be reproduced: {reason}")

    def put(self, name: str, **arrays: np.ndarray | None) -> None:
        for part, array in arrays.items():
            if array is not None:
                self.checkpoint.tensors[f"{name}.{part}"] = self._tensor(array)

    def _tensor(self, array: np.ndarray) -> Tensor:
        note = "weights stored in half precision run in float32"
        if array.itemsize == 2 and note not in self.checkpoint.notes:
            self.checkpoint.notes.append(note)
        return torch.from_numpy(
            np.array(array, "float64" if array.dtype == "float64" else "float32", order="C")
        )

    def recurrent(self, name: str, suffix: str, cell: Cell, weights: list[np.ndarray]) -> None:
        """`weights` are the input and recurrent matrices, gates by rows, and then none or both biases."""
        if self.top and (self.since_top or self.activated):
            self.refuse(f"{self.since_top or 'an activation'} comes between its recurrent layers")
        order = FRAMEWORKS[self.framework].orders.get(cell.kind, cell.letters)
        for part, array in zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), weights, strict=False):
            self.checkpoint.tensors[f"{name}.{part}_{suffix}"] = reordered(self._tensor(array), order, cell)
        self.checkpoint.origin[name] = self.framework
        self.top, self.since_top = name, None
        self._now_at(name)

    def linear(self, name: str, weight: np.ndarray, bias: np.ndarray | None) -> None:
        bias = np.zeros_like(weight[:, 0]) if bias is None else bias  # or it would pass for an embedding
        if self.held:
            (scale, shift), self.held = self.held, None
            weight, bias = weight * scale, bias + weight @ shift
        self.put(name, weight=weight, bias=bias)
        self.since_top = name
        self._now_at(name)

    def _now_at(self, name: str) -> None:
        self.owner, self.activated = name, False
        self.checkpoint.activations[name] = "none"

    def activation(self, kind: Activation | None, title: str) -> None:
        if kind is None or self.owner is None or self.activated:
            self.refuse(f"its {title} activation is not reproduced")
        else:
            self.checkpoint.activations[self.owner], self.activated = kind, True

    def batch_norm(self, name: str, arrays: list[np.ndarray], epsilon: float) -> None:
        weight, bias, mean, variance = arrays
        if self.activated and self.held is None:
            # The rebuilt model puts norms before activations. This one is affine, so it folds exactly.
            scale = weight / np.sqrt(variance + epsilon)
            self.held = scale, bias - mean * scale
        else:
            self.put(
                name,
                weight=weight,
                bias=bias,
                running_mean=mean,
                running_var=variance + epsilon - TORCH_EPSILON,
            )
        self.since_top = name

    def layer_norm(self, name: str, weight: np.ndarray, bias: np.ndarray | None, epsilon: float) -> None:
        if self.activated or epsilon > 2 * TORCH_EPSILON:
            self.refuse(f"{name} is a layer norm whose place or epsilon ({epsilon:g}) is not reproduced")
        self.put(name, weight=weight, bias=bias)
        self.since_top = name

    def finish(self) -> Checkpoint:
        if self.held:
            self.refuse(f"{self.since_top} is a batch norm that no linear layer follows")
        return self.checkpoint
