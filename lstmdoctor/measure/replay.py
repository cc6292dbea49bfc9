"""Answers a call to a recurrent module with our own computation, which shows its gates on the way."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from lstmdoctor.errors import InputError
from lstmdoctor.load.layers import Layer, module_layers
from lstmdoctor.measure.capture import Call, intercept
from lstmdoctor.measure.equations import Equations, equations_for
from lstmdoctor.measure.schedules import SHARED_FROM, Course, OnBlock, run_layer, zeros
from lstmdoctor.measure.workers import cores


@dataclass
class Sweep:
    """One layer's pass over one call. Time is first.

    The masks run in the order in which the layer reads, and its input and output in the model's.
    """

    equations: Equations
    course: Course
    real: Tensor  # (T, N) bool
    step: Tensor  # (T, N): the distance from the sequence's first real step
    continues: bool  # whether it takes up where the module's previous call left off
    packed: bool
    unsort: Tensor | None  # restores the order of the rows before packing
    output: Tensor | None  # (T, N, size): where the layer's output goes, if anything reads it

    @property
    def layer(self) -> Layer:
        return self.equations.layer

    def run(
        self, x: Tensor, h: Tensor, c: Tensor, on_block: OnBlock = lambda *_: None
    ) -> tuple[Tensor, Tensor]:
        """The output, and each row's last c."""
        last_cell = run_layer(self.equations, self.course, x, h, c, on_block, self.output)
        return x[:0] if self.output is None else self.output, last_cell

    def turn(self, values: Tensor) -> Tensor:
        """Between the model's time order and the layer's, either way."""
        return _turned(values, self.course.order)

    def at(self, hidden: Tensor, steps: Tensor) -> Tensor:
        """Each row's output at one of the layer's steps."""
        rows, order = torch.arange(len(steps), device=steps.device), self.course.order
        return hidden[steps if order is None else order[steps, rows], rows]

    def as_given(self, values: Tensor) -> Tensor:
        """(T, N, ...) as (N, T, ...), with the rows as they were before packing."""
        return (values if self.unsort is None else values[:, self.unsort]).transpose(0, 1)


class Packing(NamedTuple):
    """Both are None where the rows came sorted."""

    sort: Tensor | None
    unsort: Tensor | None


Observer = Callable[[Sweep, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]  # does what Sweep.run does


class Replayer:
    """Follows one forward pass at a time; `begin` starts the next."""

    def __init__(self, observe: Observer, change: Callable[[Layer], Layer]) -> None:
        self.observe = observe
        self.equations = cache(
            lambda name, module: [equations_for(change(layer)) for layer in module_layers(name, module)]
        )
        self.begin(None)

    def begin(self, real: Tensor | None) -> None:
        """`real` (N, T) marks the batch's real steps, for the calls that are not packed."""
        self.real = real
        self.done: dict[nn.Module, tuple[int, int]] = {}  # steps so far, and rows

    def __call__(self, call: Call) -> Any:
        layers = self.equations(call.name, call.module)
        first, rows = layers[0].layer, call.shape[1]
        given = call.input.data if isinstance(call.input, PackedSequence) else call.input
        states = _parts(call.state)
        if given.shape[-1] != first.input_size or not _fit(states, layers, rows):
            return call.native()  # which raises PyTorch's own error

        x, lengths = _time_first(call)
        packed = call.input if isinstance(call.input, PackedSequence) else None
        packing = None if packed is None else Packing(packed.sorted_indices, packed.unsorted_indices)
        output, final = self._sweep(layers, call.module, x, lengths, states, packing)
        return _as_result(call, output.to(given.dtype), lengths, [state.to(given.dtype) for state in final])

    def run_bare(self, module: nn.Module, x: Tensor, lengths: Tensor | None, state: Any = None) -> None:
        """Shows the observer a bare module on batch-first `x`, as if packed, without calling the module."""
        layers = self.equations("", module)
        device, packing = layers[0].weight.device, None
        x, states = x.reshape(*x.shape[:2], -1).to(device), [part.to(device) for part in _parts(state)]
        if not _fit(states, layers, len(x)):
            raise InputError(
                "state must be as the module takes it: h, or (h, c) for an LSTM, each (layers, N, H)"
            )
        if lengths is None or int(lengths.min()) == x.shape[1]:
            lengths = torch.full((len(x),), x.shape[1])
        else:
            lengths, sort = lengths.sort(descending=True, stable=True)
            packing = Packing(sort.to(device), sort.argsort().to(device))
            x = x.index_select(0, sort.to(device))
        self._sweep(layers, module, x.transpose(0, 1), lengths, states, packing, answer=False)

    def _sweep(
        self,
        layers: list[Equations],
        module: nn.Module,
        x: Tensor,
        lengths: Tensor,
        states: Sequence[Tensor],
        packing: Packing | None,
        answer: bool = True,
    ) -> tuple[Tensor, list[Tensor]]:
        """Runs each layer over (T, N, D) and, if it must `answer`, returns the output and final states."""
        first, (steps, rows), threads = layers[0].layer, x.shape[:2], torch.get_num_threads()
        packed, (sort, unsort), finals = packing is not None, packing or (None, None), []
        # PyTorch's own threads spin for some milliseconds after any job, and would hold up ours.
        with cores(1 if x.is_cpu and steps * rows * len(first.weight_ih) >= SHARED_FROM else threads):
            x, ends = x.to(first.weight_ih.dtype), (lengths - 1).to(x.device)
            h, c = _initial_state(layers, x, states, sort)
            offset, continues = self._follow(module, steps, h if states else None, rows)
            real, step = (part.to(x.device) for part in self._place(lengths, offset, steps, packed))
            orders = [None, _reversal(steps, ends)] if layers[-1].layer.reverse else [None]
            courses = [Course(lengths.tolist(), order, threads) for order in orders]
            masks = [(_turned(real, order), _turned(step, order)) for order in orders]

            for start in range(0, len(layers), len(orders)):
                needed, outputs = answer or start + len(orders) < len(layers), []
                joined = zeros(x, steps * needed, rows, len(orders) * first.output_size)
                for way, part in enumerate(joined.chunk(len(orders), 2)):
                    at, output = start + way, part if needed else None
                    sweep = Sweep(layers[at], courses[way], *masks[way], continues, packed, unsort, output)
                    hidden, last_cell = self.observe(sweep, x, h[at], c[at])
                    finals += [(sweep.at(hidden, ends), last_cell)] if answer else []
                    outputs.append(hidden)
                x = torch.cat(outputs, -1) if outputs[0].requires_grad else joined

        final = [torch.stack(part) for part in zip(*finals, strict=True)][: 1 + (first.cell.kind == "lstm")]
        return x, final if unsort is None else [state[:, unsort] for state in final]

    def _follow(self, module: nn.Module, steps: int, h: Tensor | None, rows: int) -> tuple[int, bool]:
        """The steps that came before this call, and whether it takes up the module's previous one."""
        offset, rows_before = self.done.get(module, (0, 0))
        continues = rows == rows_before and h is not None
        if continues and self.real is not None and len(self.real) != rows:  # one sequence after another
            continues = steps == 1 and h is not None and bool(h.any())
        self.done[module] = offset * continues + steps, rows
        return offset * continues, continues

    def _place(self, lengths: Tensor, offset: int, steps: int, packed: bool) -> tuple[Tensor, Tensor]:
        """Which of a call's (T, N) positions are real, and how far into its sequence each one is."""
        rows, at, known = len(lengths), torch.arange(steps)[:, None], self.real
        if packed or known is None or known.numpy().all():
            return at < lengths, (at + offset).expand(steps, rows)
        if known.shape == (steps, rows) and steps != rows:  # the module takes the batch for time
            return known, at.expand(steps, rows)
        total = known.shape[1]
        if len(known) != rows or (offset + steps > total and (offset or steps == 1)):
            return at < lengths, (at + offset).expand(steps, rows)  # a decoder, or rows we cannot follow
        if offset or steps in (1, total):
            real = known[:, offset : offset + steps].T
            return real, known[:, :offset].sum(1) + real.cumsum(0) - 1
        real = known[:, torch.arange(steps) * total // steps].T  # a convolution has changed the length
        return real, real.cumsum(0) - 1


@contextmanager
def replaying(
    model: nn.Module, observe: Observer = Sweep.run, change: Callable[[Layer], Layer] = lambda layer: layer
) -> Iterator[Replayer]:
    """Runs the model's recurrent modules through `observe`, with their weights as `change` returns them."""
    replayer = Replayer(observe, change)
    with intercept(model, replayer):
        yield replayer


def _parts(state: Any) -> Sequence[Tensor]:
    return [] if state is None else [state] if isinstance(state, Tensor) else state


def _fit(states: Sequence[Tensor], layers: list[Equations], rows: int) -> bool:
    """Axes of size 1 may be missing, as they are for a cell or a lone sequence."""
    layer = layers[0].layer
    sizes = (layer.output_size, layer.hidden_size)[: 1 + (layer.cell.kind == "lstm")]
    wanted = [tuple(axis for axis in (len(layers), rows, size) if axis > 1) for size in sizes]
    return not states or [state.squeeze().shape for state in states] == wanted


def _initial_state(
    layers: list[Equations], x: Tensor, given: Sequence[Tensor], sort: Tensor | None
) -> list[Tensor]:
    """h and c, each (layers, N, size), in the order of the packed rows."""
    layer, shape = layers[0].layer, (len(layers), x.shape[1])
    states = [
        state.to(x.dtype).reshape(*shape, -1)[:, slice(None) if sort is None else sort] for state in given
    ]
    return states + [
        x.new_zeros(*shape, size) for size in (layer.output_size, layer.hidden_size)[len(states) :]
    ]


def _reversal(steps: int, ends: Tensor) -> Tensor:
    """The (T, N) steps that turn each row round within its own length."""
    at = torch.arange(steps, device=ends.device)[:, None]
    return torch.where(at <= ends, ends - at, at)


def _turned(values: Tensor, order: Tensor | None) -> Tensor:
    return values if order is None else values[order, torch.arange(order.shape[1], device=order.device)]


def _time_first(call: Call) -> tuple[Tensor, Tensor]:
    """The input as (T, N, D) and its rows' lengths. A packed input stays sorted by length."""
    if isinstance(call.input, PackedSequence):
        return pad_packed_sequence(PackedSequence(call.input.data, call.input.batch_sizes))
    steps, rows = call.shape
    x = call.input.transpose(0, 1) if call.input.ndim == 3 and call.module.batch_first else call.input
    return x.reshape(steps, rows, -1), torch.full((rows,), steps)


def _as_result(call: Call, output: Tensor, lengths: Tensor, final: list[Tensor]) -> Any:
    given = call.input
    result: Tensor | PackedSequence | None
    if isinstance(given, PackedSequence):
        result = PackedSequence(pack_padded_sequence(output, lengths).data, *given[1:])
    elif isinstance(call.module, nn.RNNCellBase):
        result, final = None, [state.view(*given.shape[:-1], -1) for state in final]
    elif given.ndim == 2:
        result, final = output[:, 0], [state[:, 0] for state in final]
    else:
        result = output.transpose(0, 1) if call.module.batch_first else output
    state = tuple(final) if len(final) == 2 else final[0]
    return state if result is None else (result, state)
