"""Which of the recurrent layers' results reach the model's output.

Loud noise is added to one part of a result, and the output either moves or stays the same bit for bit.
Unlike a gradient, the noise gets through saturated units, dead ReLUs and frozen or detached stages.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from lstmdoctor.errors import InputError
from lstmdoctor.load.records import Batch
from lstmdoctor.measure.answers import last_real
from lstmdoctor.measure.capture import Call, intercept
from lstmdoctor.measure.experiments import outputs
from lstmdoctor.measure.outputs import tensors_in
from lstmdoctor.measure.runner import Runner

_LOUD = 100.0


@dataclass(frozen=True)
class Reach:
    """Of one module. Layers are (index, reverse)."""

    name: str
    module: Any
    steps: int
    unused: list[tuple[int, bool]]
    one_step: list[tuple[int, bool]]  # read only where they have seen a single step

    @property
    def layers(self) -> int:
        return getattr(self.module, "num_layers", 1) * len(_directions(self.module))


def reach(runner: Runner, batch: Batch, calls: list[Call]) -> Iterator[Reach]:
    quiet = _everything_returned(runner, batch, lambda call: call.native())

    def moves(module: nn.Module, layer: int, reverse: bool, spared: Batch | None = None) -> bool:
        def handle(call: Call) -> Any:
            return _disturbed(call, layer, reverse, spared) if call.module is module else call.native()

        try:
            loud = _everything_returned(runner, batch, handle)
            return not all(
                torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in zip(quiet, loud, strict=True)
            )
        except (InputError, RuntimeError, ValueError):
            return True  # the noise got far enough to upset something, or to change a shape

    for module in dict.fromkeys(call.module for call in calls):
        first = next(call for call in calls if call.module is module)
        top, unused, one_step = getattr(module, "num_layers", 1) - 1, [], []
        steps, directions = first.shape[0], _directions(module)
        for layer in range(top, -1, -1):
            spared = batch if layer == top and steps > 1 else None
            silent = [(layer, reverse) for reverse in directions if not moves(module, layer, reverse, spared)]
            one_step += [part for part in silent if spared and moves(module, *part)]
            unused += [part for part in silent if part not in one_step]
            if sum(index == layer for index, _ in unused) < len(directions):
                break  # every layer below feeds this one
        yield Reach(first.name, module, steps, sorted(unused), one_step)


def _directions(module: nn.Module) -> tuple[bool, ...]:
    return (False, True) if getattr(module, "bidirectional", False) else (False,)


def _everything_returned(runner: Runner, batch: Batch, handle: Callable[[Call], Any]) -> list[Tensor]:
    """The main output and those of further heads, but not the layers' own results, passed on untouched."""
    returned: list[Tensor] = []
    raw: list[Tensor] = []

    def noted(call: Call) -> Any:
        raw.extend(tensors_in(result := handle(call)))
        return result

    hook = runner.model.register_forward_hook(lambda _, __, result: returned.extend(tensors_in(result)))
    with hook, intercept(runner.model, noted):
        main = outputs(runner, batch)
    passed_on = {tensor.untyped_storage().data_ptr() for tensor in raw}
    return [main, *(t for t in returned if t.untyped_storage().data_ptr() not in passed_on)]


def _disturbed(call: Call, layer: int, reverse: bool, spared: Batch | None) -> Any:
    """The call's result with noise on one layer; with `spared`, not where it has seen only one real step."""
    result, module = call.native(), call.module
    generator = torch.Generator().manual_seed(0)  # the model's own random numbers stay as they were

    def noise(like: Tensor) -> Tensor:
        return (_LOUD * torch.randn(like.shape, generator=generator)).to(like)

    if isinstance(module, nn.RNNCellBase):
        for tensor in tensors_in(result):
            tensor += noise(tensor)
        return result
    for state in tensors_in(result[1]):
        state[layer * len(_directions(module)) + reverse] += noise(state[0])
    if layer == module.num_layers - 1:
        half = tensors_in(result[0])[0].chunk(len(_directions(module)), dim=-1)[reverse]
        half += noise(half) * (1 if spared is None else _seen_more(call, reverse, spared).to(half)[..., None])
    return result


def _seen_more(call: Call, reverse: bool, batch: Batch) -> Tensor:
    """Marks the positions of the output at which a direction has seen more than one real step."""
    (steps, rows), packed = call.shape, isinstance(call.input, PackedSequence)
    first, last = torch.zeros(rows), torch.full((rows,), steps - 1)
    if isinstance(call.input, PackedSequence):
        lengths = pad_packed_sequence(PackedSequence(call.input.data, call.input.batch_sizes))[1]
        last = lengths - 1
    elif batch.real.shape == (rows, steps):
        first, last = batch.real.int().argmax(1), last_real(batch.real)
    at = torch.arange(steps)[:, None]
    marks = at < last if reverse else at > first
    if packed:
        return pack_padded_sequence(marks, lengths).data
    return (
        marks[:, 0] if tensors_in(call.input)[0].ndim == 2 else marks.T if call.module.batch_first else marks
    )
