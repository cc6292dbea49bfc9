"""Whether a row's output depends on its batch-mates, and where they get mixed in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from lstmdoctor.errors import Unavailable
from lstmdoctor.load.records import Batch
from lstmdoctor.measure.calling import rows_of
from lstmdoctor.measure.capture import Call
from lstmdoctor.measure.experiments import differ, outputs, with_new_content

if TYPE_CHECKING:
    from lstmdoctor.measure.wiring import Shift, Wiring


@dataclass(frozen=True)
class Mixing:
    where: Literal["axis", "unbatched", "before", "order", "after"]
    call: Call
    shift: Shift


def find_mixing(wiring: Wiring) -> Mixing | None:
    runner, batch, (_, calls) = wiring.exam.runner, wiring.batch, wiring.base
    if runner.one_by_one or not calls:
        return None
    if batch.x.eq(batch.x[:1]).all():
        raise Unavailable("needs two different sequences")
    before, (after, other_calls) = wiring.repeatable, _among_others(wiring, batch)
    shift, rows = wiring.shift(before, after), len(batch.x)
    if any(call.shape[0] == rows for call in calls):
        # The structure is proof enough: on right padding, every row's last step looks the same.
        for call, fewer in zip(calls, wiring.recorded(rows_of(batch, slice(1, None)))[1], strict=False):
            if (call.shape[0], fewer.shape[0]) == (rows, rows - 1) and isinstance(call.input, Tensor):
                return Mixing("axis" if call.input.ndim == 3 else "unbatched", call, shift)
    if not differ(before, after):
        return None
    first = calls[0]
    if isinstance(first.input, PackedSequence):
        ordered = rows_of(batch, torch.from_numpy(np.unique(batch.lengths, return_index=True)[1]).flip(0))
        if len(ordered.x) > 1 and not differ(outputs(runner, ordered), _among_others(wiring, ordered)[0]):
            return Mixing("order", first, shift)
    given, other = _rows_given(first), _rows_given(other_calls[0])
    if given is not None and other is not None and len(given) == rows and differ(given[1::2], other[1::2]):
        return Mixing("before", first, shift)
    return Mixing("after", calls[-1], shift)


def _rows_given(call: Call) -> Tensor | None:
    """The layer's input, batch first; None where its rows may not be in the batch's order."""
    if isinstance(call.input, PackedSequence):
        return None if call.input.sorted_indices is None else pad_packed_sequence(call.input, True)[0]
    return call.input.movedim(int(not call.module.batch_first), 0) if call.input.ndim == 3 else None


def _among_others(wiring: Wiring, batch: Batch) -> tuple[Tensor, list[Call]]:
    """Each row's output when half of its batch-mates are replaced; the calls with the odd rows kept."""
    even = torch.arange(len(batch.x)) % 2 == 0
    (mixed, calls), (other, _) = (wiring.recorded(with_new_content(batch, rows)) for rows in (even, ~even))
    return torch.where(even.reshape(-1, *[1] * (mixed.ndim - 1)), other, mixed), calls
