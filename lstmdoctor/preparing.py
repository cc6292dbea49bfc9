"""From what the user gave to an exam: loads the files, and builds or borrows a model to run."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from lstmdoctor import handwritten
from lstmdoctor.errors import InputError, NoRecurrentLayer, Unavailable, optional
from lstmdoctor.load.blueprint import draft
from lstmdoctor.load.checkpoint import read_checkpoint
from lstmdoctor.load.data import read_data
from lstmdoctor.load.layers import Layer, layers_in, layers_of
from lstmdoctor.load.rebuild import Rebuilt
from lstmdoctor.load.records import Checkpoint, Data, Expects
from lstmdoctor.load.seeding import seeded
from lstmdoctor.measure import guess
from lstmdoctor.measure.bare import adapted, is_bare
from lstmdoctor.measure.borrow import borrowed
from lstmdoctor.measure.devices import choose_device, full_precision
from lstmdoctor.measure.exam import Exam
from lstmdoctor.measure.sampling import MOST
from lstmdoctor.options import Options

Model = nn.Module | str | os.PathLike[str] | None
_BETTER = 0.02  # R² by which another reading of a table's targets must beat the usual one


@dataclass
class Subject:
    """A model as it was given: a checkpoint, a live module, or both."""

    source: str
    checkpoint: Checkpoint | None = None
    module: nn.Module | None = None
    notes: list[str] = field(default_factory=list)

    @cached_property
    def layers(self) -> list[Layer]:
        if self._live_layers:
            return self._live_layers
        if self.checkpoint and (found := layers_of(self.checkpoint)):
            return found
        unread = self.checkpoint.unexamined if self.checkpoint else {}
        for name, reason in unread.items():
            raise InputError(f"{self.source}: {name} cannot be examined: {reason}")
        raise NoRecurrentLayer(f"{self.source}: no LSTM, GRU or RNN layer was found in it")

    @cached_property
    def _live_layers(self) -> list[Layer]:
        return [] if self.module is None else layers_in(self.module)

    @property
    def own(self) -> bool:
        """Whether the user's own module can be traced. Hand-written cells are rebuilt from their weights."""
        return bool(self._live_layers)

    @property
    def expects(self) -> Expects:
        if self.checkpoint and not self.own:
            return draft(self.checkpoint, self.layers).expects(self.checkpoint)
        assert self.module is not None
        if is_bare(self.module):
            return Expects(self.layers[0].input_size)
        tables = [module for module in self.module.modules() if isinstance(module, nn.Embedding)]
        # One that is narrower than the layer's input is for a side input, such as a station id.
        tables = [table for table in tables if table.embedding_dim >= self.layers[0].input_size]
        size, pad_id = (tables[0].num_embeddings, tables[0].padding_idx) if len(tables) == 1 else (None, None)
        scalers = (self.checkpoint.scaler, self.checkpoint.target_scaler) if self.checkpoint else (None, None)
        return Expects(None, size, pad_id, None, *scalers)


def open_subject(model: Model, options: Options) -> Subject:
    if isinstance(model, nn.Module):
        return Subject(type(model).__name__, module=model)
    if model is not None and not isinstance(model, str | os.PathLike):
        raise InputError(f"the model must be an nn.Module or a checkpoint's path, not {type(model).__name__}")
    checkpoint = None if model is None else read_checkpoint(Path(model))
    subject = Subject(
        str(model or options.model), checkpoint, notes=list(checkpoint.notes) if checkpoint else []
    )
    if options.model:
        from lstmdoctor.load.construct import construct

        if checkpoint:
            _ = Subject(subject.source, checkpoint).layers  # a search passes over a file without any
        with seeded():
            subject.module, notes = construct(options, checkpoint)
        subject.notes += notes
    return subject


@contextmanager
def examining(subject: Subject, source: Any, options: Options) -> Iterator[Exam]:
    """The exam of a subject and, unless `source` is None, its data. The model is handed back as it was."""
    expects = subject.expects
    if options.window and subject.module is not None and subject.own:
        # The layers' sizes say which of a table's columns go in, and how far ahead the model looks.
        weights = subject.checkpoint or Checkpoint(subject.source, dict(subject.module.state_dict()))
        sizes = draft(weights, subject.layers).expects(weights)
        expects = replace(
            expects, features=None if options.columns else sizes.features, outputs=sizes.outputs
        )
    limit = None if options.all else options.samples or MOST
    data = None if source is None else read_data(source, options, expects, limit)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))  # gradients are needed whatever the caller is in
        stack.enter_context(seeded())
        device = choose_device(options.device) if data is not None else None
        stack.enter_context(full_precision(device))
        own = (
            stack.enter_context(borrowed(subject.module, device))
            if subject.module is not None and subject.own
            else None
        )

        def exam_on(data: Data | None) -> Exam:
            if own is None:
                return rebuilt_exam(subject, data, options, device)
            fresh = subject.checkpoint is None and options.model is not None
            return Exam(
                layers_in(own), dict(own.state_dict()), adapted(own, data, options), own, data, fresh=fresh
            )

        exam = exam_on(data)
        for y, note in data.other_targets if data is not None else ():
            if _gain(exam) < 1 - 2 * _BETTER and not _follows_an_input(exam):
                other = exam_on(replace(exam.data, y=y, notes=[*exam.data.notes[:-1], note]))
                exam = other if _gain(other) > _gain(exam) + _BETTER else exam
        yield exam


def _gain(exam: Exam) -> float:
    with np.errstate(all="ignore"):
        return optional(lambda: exam.skill.gain) or 0.0


def _follows_an_input(exam: Exam) -> bool:
    """A forecast that lags fits the window's last row better too, and must not pass for an estimate of it."""
    copy = optional(lambda: exam.persistence) if _gain(exam) > 0 else None
    return copy is not None and copy.tracking > 0.9


def rebuilt_exam(subject: Subject, data: Data | None, options: Options, device: torch.device | None) -> Exam:
    assert subject.checkpoint is not None

    def exam_of(checkpoint: Checkpoint) -> Exam:
        layers = layers_of(checkpoint)
        exam = Exam(layers, checkpoint.tensors, options, given=data, ordered=frozenset(checkpoint.origin))
        exam.unordered = frozenset(checkpoint.unknown_order)
        if data is not None:
            try:
                exam.model = Rebuilt(draft(checkpoint, layers), data, checkpoint).to(device)
            except Unavailable as obstacle:
                exam.obstacle = str(obstacle)
        return exam

    exam = exam_of(subject.checkpoint)
    if exam.unordered:
        checkpoint, notes = handwritten.put_in_order(subject.checkpoint, exam)
        subject.notes += notes
        exam = exam_of(checkpoint)
        if exam.unordered:
            exam.model, exam.obstacle = None, "the order of its hand-written gates is not known"
    elif plain := {layer.module for layer in exam.layers if layer.cell.kind == "rnn" and not layer.variant}:
        variant: dict[str, Any] = subject.checkpoint.variant | dict.fromkeys(plain, "relu")
        with_relu = exam_of(replace(subject.checkpoint, variant=variant))
        exam = with_relu if guess.fits_better(with_relu, exam) else exam
    return exam
