"""Joins loading, measuring and judging into one diagnosis."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lstmdoctor.errors import optional
from lstmdoctor.export import check_destination, export_traces
from lstmdoctor.load.rebuild import READOUTS
from lstmdoctor.load.vocabulary import read_vocabulary
from lstmdoctor.measure.devices import cpu_by_default
from lstmdoctor.measure.exam import Exam
from lstmdoctor.measure.main_pass import Progress
from lstmdoctor.measure.summaries import exhibits, layer_summary
from lstmdoctor.options import Options
from lstmdoctor.preparing import Model, Subject, examining, open_subject
from lstmdoctor.report.describe import describe_data, describe_model
from lstmdoctor.results import Diagnosis, Skipped
from lstmdoctor.rules.engine import validate
from lstmdoctor.rules.verdict import conclude


@cpu_by_default()
def diagnose(
    model: Model,
    data: Any | None,
    options: Options,
    progress: Progress | None = None,
    export: Path | None = None,
) -> Diagnosis:
    """`model` is a module, a checkpoint's path, or None for a fresh one built from `options.model`."""
    validate(options)
    if export:
        check_destination(export)
    subject = open_subject(model, options)
    checkpoint = subject.checkpoint
    vocabulary = read_vocabulary(options.vocab) if options.vocab else checkpoint and checkpoint.vocabulary
    # A broken model overflows in our arithmetic too; the findings say so better than a warning would.
    with (
        examining(subject, data, options) as exam,
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore"),
    ):
        exam.progress = progress or exam.progress
        conclusion = conclude(exam)
        if export:
            export_traces(exam, export)
        layers = [layer_summary(exam, weights) for weights in exam.weights]
        description = describe_model(layers)
        if exam.given is not None:
            total = exam.data.total or len(exam.data)
            description += " · " + describe_data(exam.data.lengths[exam.sample], exam.data.steps, total)
        unread = checkpoint.unexamined if checkpoint and not exam.own else {}
        return Diagnosis(
            subject.source,
            conclusion.verdict,
            description,
            conclusion.headline,
            conclusion.findings,
            conclusion.skipped
            + [Skipped("every rule", f"{name}: {reason}") for name, reason in unread.items()],
            list(_assumptions(subject, exam)),
            layers,
            conclusion.score,
            _parameters(exam),
            optional(lambda: exam.truncation.context.steps),
            exhibits(exam, vocabulary or None),
        )


def _parameters(exam: Exam) -> int:
    if exam.model is not None and exam.own:
        return sum(parameter.numel() for parameter in exam.model.parameters())
    buffers = ("running_mean", "running_var", "num_batches_tracked")
    return sum(tensor.numel() for key, tensor in exam.tensors.items() if not key.endswith(buffers))


def _assumptions(subject: Subject, exam: Exam) -> Iterator[str]:
    yield from subject.notes
    if exam.given is None:
        return
    yield from exam.data.notes
    if len(exam.sample) < (exam.data.total or len(exam.data)):
        yield f"a seeded random sample of {len(exam.sample):,} sequences (change with --samples or --all)"
    if optional(lambda: exam.runner) is None:
        return
    if (problem := optional(lambda: exam.problem)) and not exam.options.task:
        yield f"{problem.describe()} (change with --task)"
    if exam.rebuilt is None:
        yield from exam.runner.notes
        return
    model, guess = exam.rebuilt, exam.rebuilt.guess
    if model.has_head:
        if not exam.options.readout:
            read = "all steps side by side" if model.plan.flattens else READOUTS[guess.readout]
            yield f"the head reads {read} (change with --readout)"
        yield f"the head is {' → '.join(model.describe_head())} (change with --activation, or add --model)"
    if model.plan.unused:
        yield f"{', '.join(model.plan.unused[:5])} left out of the rebuilt model (add --model FILE:CLASS)"
    for variant in {layer.variant or "tanh" for layer in exam.layers if layer.cell.kind == "rnn"}:
        yield f"the RNN's nonlinearity is {variant} (add --model FILE:CLASS)"
    yield "forward() does no scaling or other work of its own (add --model FILE:CLASS)"
