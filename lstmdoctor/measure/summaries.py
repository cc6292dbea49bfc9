"""Condenses an exam into the plain records that reports show."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from lstmdoctor.errors import InputError, optional
from lstmdoctor.measure import padding, sampling
from lstmdoctor.measure.stats import GateStats
from lstmdoctor.measure.weights import Weights
from lstmdoctor.results import Exhibits, GateSummary, LayerSummary, Predictions, SequenceView

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam

_SHOWN_VALUES = 2**23  # of one sequence's traces, by gate; a longer sequence is shown by its end


def layer_summary(exam: Exam, weights: Weights) -> LayerSummary:
    layer = weights.layer
    slices = layer.cell.slices
    summary = LayerSummary(
        layer.name,
        layer.cell.kind,
        layer.input_size,
        layer.hidden_size,
        layer.parameters,
        dict(zip(slices, weights.biases[0], strict=True)) if weights.biases else {},
        dict(zip(slices, weights.singular_values[:, -1].tolist(), strict=True)),
        weights.recurrent.growth,
        dict(zip(slices, weights.slice_scores.tolist(), strict=True)),
    )
    if stats := optional(lambda: exam.main.stats.get(layer.name)):
        summary.gates = {name: _gate_summary(gate) for name, gate in stats.gates.items()}
        summary.hidden_norm = _array(stats.hidden_norm)
        summary.cell_norm = None if stats.cell_norm is None else _array(stats.cell_norm)
    if activity := optional(lambda: exam.activity.get(layer.name)):
        summary.pinned = activity.pinned
    if memory := optional(lambda: exam.memory.get(layer.name)):
        summary.time_scales, summary.lag = memory.time_scales, memory.lag
    return summary


def _array(values: Tensor) -> np.ndarray:
    return values.detach().float().cpu().numpy()


def _gate_summary(gate: GateStats) -> GateSummary:
    mean, std, closed, opened = map(_array, (gate.mean, gate.std, gate.closed, gate.open))
    return GateSummary(
        float(mean.mean()),
        float(np.sqrt((std**2).mean() + mean.var())),
        float(closed.mean()),
        float(opened.mean()),
        gate.stuck,
        closed,
        opened,
        _array(gate.step_mean),
        _array(gate.step_std),
    )


def exhibits(exam: Exam, vocabulary: list[str] | None) -> Exhibits:
    shown = Exhibits(optional(lambda: _sequence(exam, vocabulary)))
    if exam.options.pictures:
        shown.predictions = optional(lambda: _predictions(exam))
        shown.context = optional(lambda: exam.truncation.curve)
        shown.drift = optional(lambda: padding.drift(exam))
        if inputs := optional(lambda: exam.inputs):
            shown.feature_mean, shown.feature_std = inputs.mean, inputs.std
    return shown


def _sequence(exam: Exam, vocabulary: list[str] | None) -> SequenceView:
    data, row = exam.data, exam.options.sequence
    if row is not None and not 0 <= row < len(data):
        raise InputError(f"--sequence must be from 0 to {len(data) - 1}")
    most = _SHOWN_VALUES // sum(layer.hidden_size for layer in exam.layers)
    recorder = exam.probe
    traced = next(iter(recorder.values()))["real"]
    if row is None and traced.shape[1] >= data.lengths[exam.rows[: len(traced)]].max() and not exam.own:
        place = int(traced.sum(1).argmax())  # the probe has traced it already
        row = int(exam.rows[place])
        batch = data.batch(np.array([row]))
    else:
        place = 0
        row = int(exam.rows[data.lengths[exam.rows[:64]].argmax()]) if row is None else row
        batch = data.batch(np.array([row, row]))
        batch = sampling.last_steps(batch, most)
        recorder = exam.record(batch)
    traces = {}
    for name, recording in recorder.items():
        trace = recording.trace()
        at = min(place, len(trace.real) - 1)
        traces[name] = {gate: _array(values[at][trace.real[at]]) for gate, values in trace.values.items()}
    inputs = batch.x[0][batch.real[0]]
    inputs = inputs.reshape(len(inputs), -1).float() if inputs.is_floating_point() else inputs
    return SequenceView(row if data.rows is None else int(data.rows[row]), inputs.numpy(), traces, vocabulary)


def _predictions(exam: Exam) -> Predictions:
    answers, copy = exam.answers, exam.persistence
    order = np.lexsort((answers.step, answers.row))
    order = order[answers.column[order] == 0] if exam.problem.kind == "regression" else order
    first = exam.problem.first_label
    return Predictions(
        exam.problem.kind != "regression",
        answers.predicted[order] + first,
        answers.target[order] + first,
        exam.skill.baseline_answers[order] + first,
        copy.answers[order] if copy else None,
    )
