"""What a layer's weights show without any data."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lstmdoctor.load.layers import Layer

_EDGE_ENTRIES = 20
_UNITS = 256  # enough to settle the gate order many times over


@dataclass(frozen=True)
class Matrix:
    """Sizes are relative to PyTorch's default initialisation, which is uniform within ±1/√H."""

    entries: int
    growth: float  # root mean square
    largest: float
    # Training blurs the sharp edge of a uniform draw. This is the spread of the largest few entries, over
    # what such a draw would give: about 1 when untouched, at any scale.
    edge_blur: float


class Weights:
    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.bound = 1 / math.sqrt(layer.hidden_size)
        self.finite = all(math.isfinite(tensor.sum()) for tensor in layer.tensors.values())
        self.input, self.recurrent = self._matrix(layer.weight_ih), self._matrix(layer.weight_hh)

    def _matrix(self, weight: Tensor) -> Matrix:
        sizes = np.abs(weight.cpu().numpy()).ravel()
        few = min(_EDGE_ENTRIES, len(sizes) - 1)
        top = np.partition(sizes, -few - 1)[-few - 1 :]
        largest = float(top.max())
        blur = (
            (1 - float(top[0]) / largest) * len(sizes) / few if few and 0 < largest < math.inf else math.inf
        )
        growth = float(torch.linalg.vector_norm(weight)) * math.sqrt(3 / len(sizes)) / self.bound
        return Matrix(len(sizes), growth, largest / self.bound, blur)

    @cached_property
    def biases(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The sum of the two bias vectors and their difference, each (slices, H).

        Both vectors get the same gradient, so the difference still shows how they were initialised.
        """
        first, second = self.layer.bias_ih, self.layer.bias_hh
        if first is None or second is None:
            return None
        return self.layer.sliced(first + second).cpu().numpy(), self.layer.sliced(
            first - second
        ).cpu().numpy()

    @cached_property
    def singular_values(self) -> np.ndarray:
        """Of each slice of the recurrent weights, (slices, H), rising."""
        blocks = self.layer.sliced(self.layer.weight_hh).cpu()
        if not self.finite:
            return np.full(blocks.shape[::2], np.nan)
        scale = blocks.abs().max().clamp_min(1e-30)
        blocks = blocks / scale
        return (torch.linalg.eigvalsh(blocks.mT @ blocks).clamp_min(0).sqrt() * scale).numpy()

    @cached_property
    def orthogonality_error(self) -> float:
        """How far weight_hh is from orthogonal, as a whole or slice by slice, whichever is nearer."""
        weight = self.layer.weight_hh
        whole = (weight.T @ weight - torch.eye(weight.shape[1], device=weight.device)).abs().max()
        return min(float(whole), float(np.abs(self.singular_values - 1).max()))

    @cached_property
    def _rows(self) -> Tensor:
        """(slices, units, inputs): the rows of [W_ih, W_hh], scaled to length 1."""
        parts = (
            self.layer.sliced(weight)[:, :_UNITS] for weight in (self.layer.weight_ih, self.layer.weight_hh)
        )
        return torch.nn.functional.normalize(torch.cat(list(parts), 2).nan_to_num(), dim=2).cpu()

    @property
    def units_identical(self) -> bool:
        rows = self.layer.sliced(self.layer.weight_ih)
        return bool((rows - rows[:, :1]).abs().max() < 1e-4 * rows.abs().max())

    @cached_property
    def slice_cosines(self) -> np.ndarray:
        """(units, slices, slices): between each unit's rows, with 0 on the diagonal."""
        by_unit = self._rows.transpose(0, 1)
        return (by_unit @ by_unit.mT).numpy() * (1 - np.eye(len(self._rows)))

    @cached_property
    def slice_scores(self) -> np.ndarray:
        """For each slice, the largest z score for its units' rows leaning with those of another slice.

        Flipping the sign of a unit's c and h flips its candidate row alone and changes nothing else, so the
        candidate cannot lean with the gates, while the gates do lean with each other.
        """
        return np.abs(_sign_score(self.slice_cosines, 0)).max(1)

    @cached_property
    def feedback_scores(self) -> np.ndarray:
        """For each slice, a z score for a common sign in what units feed themselves and each other.

        Only in the candidate's slice do W[j, j] and W[j, k]·W[k, j] keep their sign when a unit's is flipped.
        """
        blocks = self.layer.sliced(self.layer.weight_hh)[:, :_UNITS, :_UNITS].cpu().numpy()
        if self.layer.weight_hr is not None:
            return np.zeros(len(blocks))
        mutual = np.triu(blocks * blocks.transpose(0, 2, 1), 1)
        return np.hypot(_sign_score(blocks.diagonal(0, 1, 2), 1), _sign_score(mutual, (1, 2)))

    @property
    def bias_scores(self) -> np.ndarray:
        """For each slice, a z score for its biases sharing a sign."""
        assert self.biases is not None
        return np.abs(_sign_score(self.biases[0], 1))

    @property
    def kurtosis(self) -> float:
        """Of weight_hh: 3 for a normal draw, and 1.8 for a uniform one."""
        squares = self.layer.weight_hh.double().square()
        return float(squares.square().mean() / squares.mean() ** 2)

    @cached_property
    def slice_growth(self) -> np.ndarray:
        """(2, slices): as `Matrix.growth`, for each slice of weight_ih and of weight_hh."""
        parts = (self.layer.sliced(weight) for weight in (self.layer.weight_ih, self.layer.weight_hh))
        return (
            3 * torch.stack([part.square().mean((1, 2)) for part in parts])
        ).sqrt().cpu().numpy() / self.bound

    @cached_property
    def row_likeness(self) -> tuple[np.ndarray, np.ndarray]:
        """For each slice: how alike its units' rows are up to sign, and a z score for their signs agreeing.

        Candidate rows are alike with random signs. A gate's rows, where they are alike, share a sign.
        """
        _, units, inputs = self._rows.shape
        cosines = self._rows @ self._rows.mT
        cosines.diagonal(dim1=1, dim2=2).zero_()
        squares = cosines.square().sum((1, 2)).numpy()
        return squares * inputs / units**2, cosines.sum((1, 2)).numpy() / np.sqrt(2 * squares + 1e-30)


def _sign_score(values: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    """A z score against the values having random signs."""
    return values.sum(axis) / np.sqrt((values**2).sum(axis) + 1e-30)


@dataclass(frozen=True)
class NonFinite:
    tensor: str
    count: int
    entries: int
    slices: tuple[str, ...]  # the gates affected, for a recurrent tensor


def non_finite(tensors: dict[str, Tensor], layers: list[Layer]) -> list[NonFinite]:
    cells = {layer.module: layer.cell for layer in layers}
    found = []
    for key, tensor in tensors.items():
        if not tensor.is_floating_point() or math.isfinite(tensor.detach().sum()):
            continue
        module, _, name = key.rpartition(".")
        # Masks and transition tables hold −inf on purpose.
        bad = ~tensor.isfinite() if name.startswith(("weight", "bias", "running")) else tensor.isnan()
        slices: tuple[str, ...] = ()
        if module in cells and ("_ih" in name or "_hh" in name):
            hit = bad.reshape(len(cells[module].slices), -1).any(1)
            slices = tuple(gate for gate, is_hit in zip(cells[module].slices, hit, strict=True) if is_hit)
        if bad.any():
            found.append(NonFinite(key, int(bad.sum()), tensor.numel(), slices))
    return found
