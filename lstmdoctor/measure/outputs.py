"""Finds the main output in whatever forward() returns, and puts its batch axis first."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from lstmdoctor.measure.failures import Misshapen

Arrange = Callable[[Tensor, int], Tensor]  # (output, rows) -> batch first


def main_output(returned: Any, widths: frozenset[int] = frozenset()) -> Tensor:
    """Of several tensors: the one named like a prediction, else as wide as the targets, else the first."""
    if isinstance(returned, Tensor):
        return returned
    if isinstance(returned, PackedSequence):
        return pad_packed_sequence(returned, batch_first=True)[0]
    if isinstance(returned, torch.distributions.Distribution):
        return getattr(returned, "logits", returned.mean)
    if hasattr(returned, "_asdict"):
        returned = returned._asdict()
    if isinstance(returned, tuple | list):
        returned = dict(enumerate(returned))
    named = returned if isinstance(returned, Mapping) else getattr(returned, "__dict__", {})
    found = {
        str(name): main_output(value)
        for name, value in named.items()
        if isinstance(value, PackedSequence) or (isinstance(value, Tensor) and value.ndim)
    }
    if not found:
        raise Misshapen(f"returned no tensor of results, but a {type(returned).__name__}")

    def rank(name: str) -> tuple[bool, ...]:
        tensor = found[name]
        width = tensor.shape[-1] if tensor.ndim > 1 else 1
        return tensor.is_floating_point(), bool(re.search("logit|pred|^out|^y", name)), width in widths

    return found[max(found, key=rank)]


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor | PackedSequence):
        return [value if isinstance(value, Tensor) else value.data]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return [tensor for part in parts for tensor in tensors_in(part)]


def arrangement(output: Tensor, rows: int, time_major: bool, twins: bool = False) -> Arrange:
    """How to make outputs like this one batch first. With `twins`, the first two sequences were the same."""
    if output.ndim and len(output) == rows:
        return lambda out, n: out
    if output.ndim > 1 and output.shape[1] == rows:
        return lambda out, n: out[0] if len(out) == 1 else out.transpose(0, 1)
    if output.ndim and len(output) > rows and len(output) % rows == 0:
        ways: list[Arrange] = [
            lambda out, n: out.unflatten(0, (n, -1)),
            lambda out, n: out.unflatten(0, (-1, n)).transpose(0, 1),
        ]
        usual, other = ways[::-1] if time_major else ways

        def gap(way: Arrange) -> float:
            return float(way(output.detach(), rows)[:2].float().diff(dim=0).abs().mean())

        return other if twins and gap(other) < 0.01 * gap(usual) else usual
    raise Misshapen(
        f"returned shape {tuple(output.shape)}, which is not one result for each of {rows} sequences"
    )


def pad_steps(output: Tensor, steps: int) -> Tensor:
    missing = output.new_zeros(len(output), steps - output.shape[1], *output.shape[2:])
    return torch.cat([output, missing], dim=1)
