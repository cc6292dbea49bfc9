"""Traces and gate statistics of a model, without any verdict."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from lstmdoctor.errors import InputError, Unavailable
from lstmdoctor.load.blueprint import draft
from lstmdoctor.load.data import read_data, stream_data
from lstmdoctor.load.rebuild import Rebuilt
from lstmdoctor.load.records import Data
from lstmdoctor.load.writing import writing
from lstmdoctor.measure import sampling
from lstmdoctor.measure.bare import adapted, is_bare, run_bare
from lstmdoctor.measure.borrow import borrowed
from lstmdoctor.measure.devices import choose_device, full_precision
from lstmdoctor.measure.replay import replaying
from lstmdoctor.measure.runner import Runner
from lstmdoctor.measure.stats import Stats, Tallies
from lstmdoctor.measure.traces import Recorder, Trace
from lstmdoctor.options import Options
from lstmdoctor.preparing import Model, Subject, examining, open_subject

_EXPORTED_VALUES = 2**27  # half a gigabyte, unless --samples or --all asks for more


def trace(
    model: Model, x: Any, lengths: Any = None, *, state: Any = None, **options: Any
) -> dict[str, Trace]:
    """Every gate and state at every step, by layer, each (N, T, H).

    `x` is laid out as the model takes it. `state` is the initial state of a bare recurrent module.
    """
    settings = Options.of(options)
    subject = open_subject(model, settings)
    if isinstance(x, PackedSequence):
        x, lengths = pad_packed_sequence(x, batch_first=True)
    elif subject.module is not None and is_bare(subject.module):
        x = torch.as_tensor(x)
        if x.ndim == 2 and x.shape[1] == subject.layers[0].input_size:  # one sequence
            x = x[None]
        elif not getattr(subject.module, "batch_first", True):
            x = x.transpose(0, 1)
    if state is not None:
        if subject.module is None or not is_bare(subject.module):
            raise InputError("state= is for a bare recurrent module; pass it to a model through forward=")
        settings = replace(settings, forward=lambda module, x, lengths: run_bare(module, x, lengths, state))

    as_given = subject.own and lengths is None and isinstance(x, Tensor | np.ndarray)
    if as_given:
        values = torch.as_tensor(x).detach().cpu()
        data = Data(
            (values.float() if values.dtype == torch.bfloat16 else values).numpy(),
            np.full(len(x), x.shape[1]),
        )
    else:
        data = read_data(
            {"x": x} if lengths is None else {"x": x, "lengths": lengths}, settings, subject.expects
        )
    recorder, batch = Recorder(), data.batch(slice(None))
    with (
        _running(subject, data, settings, as_given) as runner,
        replaying(runner.model, recorder.observe) as replayer,
    ):
        replayer.begin(batch.real)
        runner(batch)
    return {
        name: recording.trace(data.steps if lengths is not None else None)
        for name, recording in recorder.items()
    }


def gate_stats(model: Model, data: Any, **options: Any) -> dict[str, Stats]:
    """Each gate's statistics over the real steps of all of the data, by layer. Memory stays flat."""
    settings = Options.of(options)
    subject = open_subject(model, settings)
    if (
        isinstance(data, Tensor | np.ndarray)
        and data.ndim == 3
        and not getattr(subject.module, "batch_first", True)
    ):
        data = data.swapaxes(0, 1) if subject.module is not None and is_bare(subject.module) else data
    chunks, layers, tallies = stream_data(data, settings, subject.expects), subject.layers, Tallies()
    chunk = next(chunks, None)
    if chunk is None:
        raise InputError("the data holds no sequences")
    with _running(subject, chunk, settings) as runner, replaying(runner.model, tallies.observe) as replayer:
        while chunk is not None:
            for _, batch in sampling.batches(chunk, np.arange(len(chunk)), layers, runner.model):
                replayer.begin(batch.real)
                runner(batch)
            chunk = next(chunks, None)
    return tallies.stats()


@contextmanager
def _running(subject: Subject, data: Data, options: Options, as_given: bool = False) -> Iterator[Runner]:
    """A live model stays on its device unless another is asked for."""
    device = None if subject.own and options.device == "auto" else choose_device(options.device)
    model: nn.Module | None = subject.module
    try:
        if model is None or not subject.own:
            assert subject.checkpoint is not None
            if subject.checkpoint.unknown_order:
                raise Unavailable("the order of its hand-written gates is not known")
            model = Rebuilt(draft(subject.checkpoint, subject.layers), data, subject.checkpoint)
            options = replace(options, forward=_states_only)
        with (
            borrowed(model, device),
            full_precision(device or subject.layers[0].weight_ih.device),
            torch.no_grad(),
        ):
            runner = Runner(model, data, adapted(model, options).forward, as_given)
            _ = runner.call  # so that the search for how to call it is not recorded
            yield runner
    except Unavailable as reason:
        raise InputError(f"the model cannot be run: {reason}") from None


def _states_only(model: Rebuilt, x: Tensor, lengths: Tensor) -> Tensor:
    return model.states(x, lengths, packs=True)


def export_traces(path: Path, checkpoint: Path, source: Path, options: Options) -> Path:
    """Saves the sample's traces as `<layer>.<gate>`, with each layer's `real` mask and the data's `rows`."""
    if path.exists() and not _is_export(path):
        raise InputError(f"{path} exists and is not an earlier export; choose another name")
    with examining(open_subject(checkpoint, options), source, options) as exam:
        try:
            size = exam.data.steps * sum(6 * layer.hidden_size for layer in exam.layers)
            rows = (
                exam.rows if options.all or options.samples else exam.rows[: max(1, _EXPORTED_VALUES // size)]
            )
            rows = np.sort(rows)
            recorder = exam.record(exam.data.batch(np.resize(rows, max(2, len(rows)))))
        except Unavailable as reason:
            raise InputError(f"there are no traces to export: {reason}") from None
        arrays: dict[str, Any] = {"lstmdoctor_traces": 1, "rows": rows, "lengths": exam.data.lengths[rows]}
        for name, recording in recorder.items():
            traced = recording.trace(exam.data.steps)
            for gate, values in (traced.values | {"real": traced.real}).items():
                arrays[f"{name}.{gate}"] = values[: len(rows)].cpu().numpy()
    with writing(path) as file:
        np.savez(file, **arrays)
    return path


def _is_export(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return "lstmdoctor_traces.npy" in archive.namelist()
