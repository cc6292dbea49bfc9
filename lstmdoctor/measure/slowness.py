"""Times the slow ways to run a recurrent module against the fast one."""

import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lstmdoctor.measure.capture import Call

_FEWEST_STEPS = 5  # fewer calls are not a loop over steps
_FUSED = {nn.LSTMCell: nn.LSTM, nn.GRUCell: nn.GRU, nn.RNNCell: nn.RNN}


@dataclass(frozen=True)
class SlowPath:
    name: str
    kind: Literal["loop", "strided"]
    calls: int
    slowdown: float
    fused_class: str | None = None  # what replaces a cell


@torch.no_grad()
def slow_paths(calls: list[Call], steps: int) -> Iterator[SlowPath]:
    for module in dict.fromkeys(call.module for call in calls):
        own = [call for call in calls if call.module is module]
        x = own[0].input
        if not isinstance(x, Tensor):
            continue
        if len(own) == steps >= _FEWEST_STEPS and all(call.shape[0] == 1 for call in own):
            kind = next((fused for cell, fused in _FUSED.items() if isinstance(module, cell)), None)
            fused = kind(module.input_size, module.hidden_size).to(x) if kind else module
            whole = x.new_zeros(steps, own[0].shape[1], module.input_size)
            whole = whole.transpose(0, 1).contiguous() if fused.batch_first else whole
            slowdown = _seconds(x, _make_again, own) / _seconds(x, fused, whole)
            yield SlowPath(own[0].name, "loop", len(own), slowdown, kind.__name__ if kind else None)
        elif len(own) == 1 and x.stride(-1) > 1 < x.shape[-1]:
            slowdown = _seconds(x, module, x) / _seconds(x, lambda m, x: m(x.contiguous()), module, x)
            yield SlowPath(own[0].name, "strided", 1, slowdown)


def _make_again(calls: list[Call]) -> list[Any]:
    return [call.native() for call in calls]


def _seconds(on: Tensor, run: Callable[..., Any], *arguments: Any) -> float:
    def finished() -> None:
        run(*arguments)
        if on.device.type != "cpu":
            torch.accelerator.synchronize()

    return min(timeit.repeat(finished, number=1, repeat=3))
