"""How an optimizer's steps move the recurrent weights, and which of them never move."""

import math
from collections.abc import Container, Mapping

import torch
from torch import Tensor


class Updates:
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.weights = weights
        self._before: list[Tensor] = []
        self._first: dict[str, Tensor] | None = None  # values of the weights that have not moved yet

    def before_step(self) -> None:
        self._before = [weight.detach().clone() for weight in self.weights.values()]
        if self._first is None:
            self._first = dict(zip(self.weights, self._before, strict=True))

    def after_step(self) -> tuple[float, float]:
        """The norm of the step, and that of the weights before it."""
        before, self._before = self._before, []
        moves = (float(torch.dist(new, old)) for new, old in zip(self.weights.values(), before, strict=True))
        return math.hypot(*moves), math.hypot(*(float(old.norm()) for old in before))

    def unchanged(self, optimized: Container[int]) -> dict[str, str]:
        """Why each has not moved. Another optimizer may own a weight, so being left out proves nothing."""
        self._first = {
            name: first
            for name, first in (self._first or {}).items()
            if first.equal(self.weights[name].to(first))
        }
        return {name: _reason(self.weights[name], optimized) for name in self._first}


def _reason(weight: Tensor, optimized: Container[int]) -> str:
    if not weight.requires_grad:
        return "frozen"
    if id(weight) not in optimized:
        return "not in the optimizer"
    return "no update" if weight.grad is not None and weight.grad.any() else "no gradient"
