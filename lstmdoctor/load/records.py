"""What the loaders return."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lstmdoctor.options import Activation, Readout, Side


@dataclass(frozen=True)
class Scaler:
    """A fitted scaler: scaled = (raw − offset) / scale, by feature."""

    offset: np.ndarray
    scale: np.ndarray
    columns: tuple[str, ...] = ()


@dataclass
class Checkpoint:
    """A model file in PyTorch's terms, whatever its format.

    `tensors` is one flat state dict on the CPU, in the order of the model's definition, without wrapper
    prefixes. Recurrent modules have PyTorch's names (`lstm.weight_ih_l0`, `cell.weight_ih`), layouts and,
    unless listed in `unknown_order`, gate order. The other mappings are keyed by module name, and hold
    only what the file itself records.
    """

    source: str
    tensors: dict[str, Tensor]
    stored: dict[str, Tensor] | None = None  # under the names the user's class expects, where those differ
    notes: list[str] = field(default_factory=list)  # printed among the assumptions
    origin: dict[str, Literal["keras", "onnx", "handwritten"]] = field(default_factory=dict)
    unknown_order: set[str] = field(default_factory=set)  # fused hand-written cells, left in the file's order
    variant: dict[str, Literal["reset-before", "relu"]] = field(default_factory=dict)  # of a GRU, an RNN
    unexamined: dict[str, str] = field(default_factory=dict)  # recurrent modules that could not be read: why
    unrunnable: str | None = None  # why the weights can be judged but the model cannot be rebuilt
    batch_first: dict[str, bool] = field(default_factory=dict)
    activations: dict[str, Activation] = field(default_factory=dict)  # what follows a linear layer
    readout: Readout | None = None
    scaler: Scaler | None = None  # of the inputs
    target_scaler: Scaler | None = None
    vocabulary: list[str] | None = None  # by token id
    losses: dict[str, list[float]] = field(default_factory=dict)  # loss and metric lists, by their keys
    epoch: int | None = None


@dataclass(frozen=True)
class Expects:
    """What the model is known to take, which helps to read ambiguous data."""

    features: int | None = None
    vocabulary_size: int | None = None
    pad_id: int | None = None  # an embedding's padding_idx, or its only all-zero row
    outputs: int | None = None  # width of the head
    scaler: Scaler | None = None
    target_scaler: Scaler | None = None


class Batch(NamedTuple):
    """Rows of `Data` as tensors, batch first."""

    x: Tensor
    lengths: Tensor  # (N,) int64 on the CPU
    real: Tensor  # (N, T) bool, False at padded steps
    y: Tensor | None
    extras: dict[str, Tensor]


@dataclass
class Data:
    """Model-ready sequences, batch first. `x` may be memory-mapped, or a view of a table's windows."""

    x: np.ndarray  # (N, T, ...) floats, or (N, T) token ids or floats
    lengths: np.ndarray  # (N,) int64, from 1 to T
    y: np.ndarray | None = None  # (N, ...); class ids are integers, never one-hot
    pad_side: Side = "right"
    pad_value: float = 0.0
    lengths_inferred: bool = False  # read off runs of the pad value, not given by the user
    ragged: bool = False  # the source was unpadded sequences: the padding is ours, not the user's
    extras: dict[str, np.ndarray] = field(default_factory=dict)  # further inputs by name, (N, ...)
    feature_names: tuple[str, ...] = ()
    # For a table: "raw" values, "known" training statistics, or statistics "fitted" on this very file
    scaling: Literal["raw", "known", "fitted"] | None = None
    # Other ways in which training may have taken the targets from a table, each with its own last note
    other_targets: list[tuple[np.ndarray, str]] = field(default_factory=list)
    rows: np.ndarray | None = None  # where a sample was drawn on reading: each row's place in the source
    total: int | None = None  # and how many rows the source has
    notes: list[str] = field(default_factory=list)  # printed among the assumptions, each with its override

    def __len__(self) -> int:
        return len(self.x)

    @property
    def steps(self) -> int:
        return int(self.x.shape[1])

    @property
    def padded(self) -> bool:
        return bool((self.lengths < self.steps).any())

    def batch(self, rows: np.ndarray | slice, copy: bool = True) -> Batch:
        """Some rows; a copy, so that nothing that is done to them in place reaches the user's data."""

        def take(array: np.ndarray) -> Tensor:
            part = np.require(np.asarray(array[rows]), requirements=["C", "W"])
            return torch.from_numpy(part.copy() if copy and np.may_share_memory(part, array) else part)

        lengths = take(self.lengths)
        real = torch.from_numpy(np.arange(self.steps) < lengths.numpy()[:, None])
        return Batch(
            take(self.x),
            lengths,
            real.flip(1) if self.pad_side == "left" else real,
            None if self.y is None else take(self.y),
            {name: take(array) for name, array in self.extras.items()},
        )
