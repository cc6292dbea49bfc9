"""Traces and gate statistics of a model, without any verdict."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from lstmdoctor.errors import InputError, Unavailable
from lstmdoctor.load.data import read_data, stream_data
from lstmdoctor.load.rebuild import Rebuilt
from lstmdoctor.load.records import Data
from lstmdoctor.load.seeding import seeded
from lstmdoctor.measure import sampling
from lstmdoctor.measure.bare import is_bare
from lstmdoctor.measure.borrow import borrowed
from lstmdoctor.measure.devices import choose_device, cpu_by_default, full_precision
from lstmdoctor.measure.replay import Observer, Replayer, replaying
from lstmdoctor.measure.runner import Runner
from lstmdoctor.measure.stats import Stats, Tallies
from lstmdoctor.measure.traces import Recorder, Trace
from lstmdoctor.options import Options
from lstmdoctor.preparing import Model, Subject, open_subject, rebuilt_exam


@cpu_by_default()
def trace(
    model: Model, x: Any, lengths: Any = None, *, state: Any = None, **options: Any
) -> dict[str, Trace]:
    """Every gate and state at every step, by layer, each (N, T, H).

    `x` is laid out as the model takes it. `state` is the initial state of a bare recurrent module.
    """
    settings = Options.of(options)
    subject = open_subject(model, settings)
    bare = is_bare(subject.module)
    if state is not None and not bare:
        raise InputError("state= is for a bare recurrent module; pass it to a model through forward=")
    if isinstance(x, PackedSequence):
        x, lengths = pad_packed_sequence(x, batch_first=True)
    elif bare:
        x = _batch_first(subject, x)

    as_given = subject.own and lengths is None and isinstance(x, Tensor | np.ndarray) and x.ndim > 1
    if as_given:
        values = torch.as_tensor(x).detach().cpu()
        values = values.float() if values.dtype == torch.bfloat16 else values
        data = Data(values.numpy(), np.full(len(x), x.shape[1]))
    else:
        data = read_data(
            {"x": x} if lengths is None else {"x": x, "lengths": lengths}, settings, subject.expects
        )
    recorder = Recorder(with_inputs=False)
    with _running(subject, data, settings, recorder.observe, as_given, state) as run:
        run(data, slice(None))
    return {name: recording.trace(None if as_given else data.steps) for name, recording in recorder.items()}


@cpu_by_default()
def gate_stats(model: Model, data: Any, **options: Any) -> dict[str, Stats]:
    """Each gate's statistics over the real steps of all of the data, by layer. Memory stays flat."""
    settings = Options.of(options)
    subject = open_subject(model, settings)
    data = _batch_first(subject, data) if is_bare(subject.module) else data
    chunks, tallies = stream_data(data, settings, subject.expects), Tallies()
    chunk = next(chunks, None)
    if chunk is None:
        raise InputError("the data holds no sequences")
    with _running(subject, chunk, settings, tallies.observe) as run:
        while chunk is not None:
            for rows in sampling.split(chunk, np.arange(len(chunk)), subject.layers, subject.module):
                run(chunk, slice(rows[0], rows[-1] + 1))
            chunk = next(chunks, None)
    return tallies.stats()


def _batch_first(subject: Subject, x: Any) -> Any:
    """A bare module's array is laid out as the module takes it."""
    if not isinstance(x, Tensor | np.ndarray):
        return x
    if x.ndim == 2 and x.shape[1] == subject.layers[0].input_size:  # one sequence
        return x[None]
    return x if x.ndim < 3 or getattr(subject.module, "batch_first", True) else x.swapaxes(0, 1)


@contextmanager
def _running(
    subject: Subject,
    data: Data,
    options: Options,
    observe: Observer,
    as_given: bool = False,
    state: Any = None,
) -> Iterator[Callable[[Data, slice], None]]:
    """Gives a function that runs some rows. A live model stays on its device unless another is asked for."""
    device = None if subject.own and options.device == "auto" else choose_device(options.device)
    model, forward = subject.module, options.forward
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(full_precision(device or subject.layers[0].weight_ih.device))
        if model is not None and is_bare(model) and not forward:
            yield partial(_run_bare, Replayer(observe, lambda layer: layer.to(device)), model, state)
            return
        try:
            if model is None or not subject.own:
                model, forward = _rebuilt(subject, data, options, device), _states_only
            runner = Runner(stack.enter_context(borrowed(model, device)), data, forward, as_given)
            _ = runner.call  # so that the search for how to call it is not recorded
            replayer = stack.enter_context(replaying(model, observe))

            def run(data: Data, rows: slice) -> None:
                batch = data.batch(rows, copy=False)
                replayer.begin(batch.real)
                runner(batch)

            yield run
        except Unavailable as reason:
            raise InputError(f"the model cannot be run: {reason}") from None


def _run_bare(replayer: Replayer, module: nn.Module, state: Any, data: Data, rows: slice) -> None:
    batch, size = data.batch(rows, copy=False), replayer.equations("", module)[0].layer.input_size
    if batch.x[0, 0].numel() != size:
        raise InputError(f"the model takes {size} features a step, but x has shape {data.x.shape}")
    replayer.begin(batch.real)
    replayer.run_bare(module, batch.x, batch.lengths if data.pad_side == "right" else None, state)


def _rebuilt(subject: Subject, data: Data, options: Options, device: torch.device | None) -> nn.Module:
    with seeded():
        exam = rebuilt_exam(subject, data, options, device)
    if exam.model is None:
        raise Unavailable(str(exam.obstacle))
    return exam.model


def _states_only(model: Rebuilt, x: Tensor, lengths: Tensor) -> Tensor:
    return model.states(x, lengths, packs=True)
