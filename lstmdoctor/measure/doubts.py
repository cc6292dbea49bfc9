"""Decides between calling conventions that all run, by how the model behaves under each."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lstmdoctor.errors import Unavailable
from lstmdoctor.load.records import Batch, Data
from lstmdoctor.measure.answers import Answers, Problem, problem_of
from lstmdoctor.measure.calling import Call
from lstmdoctor.measure.experiments import outputs, spread_rows, with_new_content
from lstmdoctor.measure.skill import saved, skill_of
from lstmdoctor.options import Options

_ROWS = 127
_CLEAR_GAIN, _CLEAR_Z = 0.05, 3.0  # a model that forgot batch_first gains nothing from the other layout


def mixes_rows(call: Call, sample: Batch) -> bool:
    replaced = torch.arange(len(sample.x)) % 2 == 0
    before, after = outputs(call, sample), outputs(call, with_new_content(sample, replaced))
    return not torch.allclose(before[~replaced], after[~replaced], rtol=1e-5, atol=1e-7, equal_nan=True)


def fits_better(call: Call, rival: Call, data: Data) -> bool | None:
    """Whether `call` clearly fits the targets better; None if they cannot tell."""
    try:
        (mine, problem), (theirs, _) = _answers(call, data), _answers(rival, data)
    except Unavailable:
        return None
    gain = saved(mine, mine.loss, theirs.loss)
    # Little of a language model's loss can be saved at all, so there a fair part of that little will do.
    least = np.clip(skill_of(mine, problem).gain / 4, _CLEAR_GAIN / 5, _CLEAR_GAIN)
    return bool(gain.value > least and gain.z > _CLEAR_Z)


def with_right_mask(call: Call, sample: Batch) -> Call:
    """Some masks are True at real steps and some at padding. The right one hides the padding."""
    if "mask" not in call.convention.roles:
        return call
    padding = (~sample.real).reshape(*sample.real.shape, *[1] * (sample.x.ndim - 2))
    filled = sample._replace(x=torch.where(padding, sample.x[:1].flip(1), sample.x))

    def leak(candidate: Call) -> float:
        change = outputs(candidate, sample) - outputs(candidate, filled)
        return float((change[sample.real] if call.per_step else change).abs().mean().nan_to_num(torch.inf))

    flipped = replace(call, convention=replace(call.convention, mask_marks_padding=True))
    try:
        return flipped if leak(flipped) < 0.5 * leak(call) else call
    except RuntimeError:
        return call  # lengths taken from the flipped mask do not pack


def with_honest_teacher(call: Call, sample: Batch, data: Data) -> Call:
    """Some decoders shift the targets themselves, and others leave that to the training loop."""
    y = sample.y
    if "targets" not in call.convention.roles or y is None or y.ndim < 2 or not call.shape:
        return call
    delayed = replace(call, convention=replace(call.convention, delay=True))
    if call.shape[0] == y.shape[1] - 1:
        return delayed
    if call.shape[0] != y.shape[1]:
        return call
    other = y.clone()
    other[:, -1] = (
        y[:, -1] + 1 if y.is_floating_point() else torch.where(y[:, -1] == y.max(), y.min(), y.max())
    )
    if outputs(call, sample).equal(outputs(call, sample._replace(y=other))):
        return call
    if (y[:, 0] == y[0, 0]).all():  # the targets begin with the start token
        return delayed
    starts: list[Callable[[Batch], Tensor | int]] = [lambda b: 0]
    if y.is_floating_point() and sample.x[0, -1].numel() >= (width := y[0, 0].numel()):
        starts.append(lambda b: b.x[:, -1].reshape(len(b.x), -1)[:, :width].reshape(-1, *y.shape[2:]))
    elif not y.is_floating_point():
        unused = np.setdiff1d(np.arange(int(y.max()) + 3), data.y)  # type: ignore[arg-type]
        starts += [lambda b, token=int(token): token for token in (*unused[:3], *unused[-2:])]

    def loss(candidate: Call) -> float:
        try:
            return float(_answers(candidate, data)[0].loss.mean())
        except (Unavailable, IndexError):  # a token beyond the embedding
            return np.inf

    return min(
        (replace(call, convention=replace(call.convention, start=start)) for start in starts), key=loss
    )


def _answers(call: Call, data: Data) -> tuple[Answers, Problem]:
    if data.y is None:
        raise Unavailable("no targets")
    rows = spread_rows(data, _ROWS)
    batch = data.batch(rows)
    output = outputs(call, batch)
    problem = problem_of(output, batch, data.y, Options(), own=True)
    return problem.answers(output, batch, rows), problem
