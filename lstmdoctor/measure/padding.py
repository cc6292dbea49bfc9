"""Whether a model's answers depend on padding: the same sequences, run with it and without."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor

from lstmdoctor.errors import InputError, Unavailable, optional
from lstmdoctor.load.records import Batch
from lstmdoctor.measure import sampling
from lstmdoctor.measure.answers import Answers, last_real
from lstmdoctor.measure.memory import PROBE_STEPS
from lstmdoctor.measure.skill import Skill, skill_of
from lstmdoctor.measure.traces import Recording
from lstmdoctor.results import Curve

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam

Route = Literal["last-position", "pooling", "after-unpacking", "reverse-pass", "cut-off"]
_MOST_LENGTHS = 100  # each one is a forward pass


@dataclass(frozen=True)
class PaddingEffect:
    route: Route | None  # how padding gets into the answer, as the gradient shows
    layer: str
    stepwise: bool  # the layer is called once for each step
    moved: float  # root mean square change of the outputs without padding, over their spread, beyond noise
    noise: float  # the same, between two identical runs
    front_changed: bool  # the recurrent layer's own input changes too, as at the edge of a convolution
    changed: int  # predictions; a regression's changes if it moves by a tenth of the outputs' spread
    compared: int
    skills: tuple[Skill, Skill] | None  # with padding, and without


def effect(exam: Exam) -> PaddingEffect:
    data, problem = exam.data, optional(lambda: exam.problem)
    rows = exam.rows[: sampling.affordable(data, exam.layers, 0.5, 32, 500)]
    lengths = data.lengths[rows]
    most = int(np.clip(20_000 // data.steps, 12, _MOST_LENGTHS))
    rows = rows[np.isin(lengths, list(dict.fromkeys(lengths.tolist()))[:most])]
    rows, batch = next(exam.batches(rows))
    padded, again = exam.run(batch), exam.run(batch)
    per_step = padded.shape[:2] == batch.real.shape and (
        padded.ndim > 2 or bool(problem and problem.per_step)
    )

    bare = padded.clone()
    for length in batch.lengths.unique().tolist():
        at = (batch.lengths == length).nonzero()[:, 0]
        try:
            output = exam.run(_unpadded(exam, rows[at.numpy()], length))[: len(at)]
            real = batch.real & (batch.lengths == length)[:, None]
            bare[real if per_step else at] = output.flatten(0, 1) if per_step else output
        except (InputError, Unavailable, RuntimeError):  # too short for a convolution, or a flattening head
            continue
    if torch.equal(bare, padded) and exam.own and not _takes_shorter(exam, rows):
        raise Unavailable("the model takes no shorter sequence, so its padding cannot be removed")

    counted = batch.real if per_step else torch.ones(len(rows), dtype=torch.bool)
    with_pads, repeated, without = (v[counted].reshape(int(counted.sum()), -1) for v in (padded, again, bare))
    spread = float(torch.cat([with_pads, without]).var(0).mean().sqrt()) + 1e-30
    moved, noise = (
        float((other - with_pads).square().mean().sqrt()) / spread for other in (without, repeated)
    )
    # Another batch shape rounds differently.
    rounding = max(torch.finfo(p.dtype).eps for p in exam.runner.model.parameters() if p.is_floating_point())
    moved -= max(3 * noise, 4 * rounding * float(with_pads.square().mean().sqrt()) / spread)
    skills = None
    changed, compared = int(((with_pads - without).abs().amax(1) > 0.1 * spread).sum()), len(without)
    if problem:
        both: list[Answers] = [problem.answers(output, batch, rows) for output in (padded, bare)]
        if len(both[0].row):
            skills = skill_of(both[0], problem), skill_of(both[1], problem)
        if problem.kind != "regression":
            changed, compared = int((both[0].predicted != both[1].predicted).sum()), len(both[0].row)

    recordings = [r for r in exam.probe.values() if r.layer.name in exam.main.stats]
    top = [
        r
        for r in recordings
        if (r.layer.module, r.layer.index) == (recordings[-1].layer.module, recordings[-1].layer.index)
    ]
    route = _route(top, recordings, data.pad_side == "left")
    return PaddingEffect(
        route,
        top[0].layer.name,
        len(top[0].sweeps) > 1,
        max(0.0, moved),
        noise,
        _front_changed(exam, rows),
        changed,
        compared,
        skills,
    )


def steps_cut_off(exam: Exam) -> int:
    """How many last steps, which differ between sequences, packing leaves out of a model's one answer."""
    problem, data = optional(lambda: exam.problem), exam.data
    first = next(iter(exam.probe.values()))
    if not first.sweeps[0].packed or problem is None or problem.per_step or data.lengths_inferred:
        return 0
    batch = data.batch(exam.rows[: len(first["real"])])
    if len(batch.x) != len(first["real"]) or data.steps > PROBE_STEPS:
        return 0
    lost = int((batch.lengths - first["real"].sum(1).cpu()).median())
    if lost < 1:
        return 0
    at, x = (torch.arange(len(batch.x)), last_real(batch.real)), batch.x.clone()
    x[at] = x[at].roll(1, 0)
    if torch.equal(x, batch.x):  # an end marker may be dropped on purpose
        return 0
    # A convolution shortens a sequence too, but still reads its end.
    return lost if torch.equal(exam.run(batch), exam.run(batch._replace(x=x))) else 0


def _unpadded(exam: Exam, rows: np.ndarray, length: int) -> Batch:
    """At least two rows, since many models squeeze a batch of one into another shape."""
    return sampling.last_steps(exam.data.batch(np.resize(rows, max(2, len(rows)))), length)


def _takes_shorter(exam: Exam, rows: np.ndarray) -> bool:
    try:
        exam.run(_unpadded(exam, rows[:2], exam.data.steps - 1))
    except (InputError, Unavailable):
        return False
    return True


def _front_changed(exam: Exam, rows: np.ndarray) -> bool:
    lengths = exam.data.lengths[rows]
    short = np.flatnonzero(lengths < exam.data.steps)
    if not exam.own or not len(short):
        return False
    row = short[np.argsort(lengths[short])[len(short) // 2]]
    fed = []
    for batch in (exam.data.batch(rows[[row, row]]), _unpadded(exam, rows[[row]], int(lengths[row]))):
        try:
            first = next(iter(exam.record(batch).values()))
        except (InputError, Unavailable):
            return True
        fed.append(first["x"][0][first["real"][0]])
    return fed[0].shape != fed[1].shape or not torch.allclose(fed[0], fed[1], atol=1e-4)


def _route(top: list[Recording], every: list[Recording], left: bool) -> Route | None:
    real, packed = top[0]["real"], top[0].sweeps[0].packed
    short = ~real.all(1)
    if not short.any():
        return "after-unpacking" if packed and not left else None
    # A module that is called once per step also gets gradient from its own next step.
    read = sum(recording["read"] for recording in top) > 0
    assert isinstance(read, Tensor)
    stepwise = len(top[0].sweeps) > 1
    if packed:
        if left:
            return "cut-off"  # packing keeps the first steps, which are then the padding
        return "after-unpacking" if not read[short].any() else None
    if left and not read[torch.arange(len(real)), last_real(real)][short].any() and read[short].any():
        last_read = last_real(read[short])
        if bool((last_read == real[short].sum(1) - 1).all()):
            return "cut-off"
    if (read & ~real).any() and not (stepwise and left):
        return "pooling" if not stepwise and int(read.sum(1).max()) > 2 else "last-position"
    through = not left and any(r.layer.reverse and not r.sweeps[0].packed for r in every)
    return "reverse-pass" if through else None


def drift(exam: Exam) -> Curve | None:
    """How far the top layer's state wanders from the true end while it runs through right padding."""
    recording = next(r for r in reversed(exam.probe.values()) if not r.layer.reverse)
    real, hidden = recording["real"].cpu(), recording["hidden"].float().cpu()
    ends = last_real(real)
    room = real.shape[1] - 1 - ends
    if recording.sweeps[0].packed or not room.any():
        return None
    # The same sequences at every point of the curve
    kept = room >= room[room > 0].median()
    real, hidden, ends = real[kept], hidden[kept], ends[kept]
    padded_steps = torch.arange(int(room[kept].min()) + 1)
    later = hidden[torch.arange(len(real))[:, None], ends[:, None] + padded_steps]
    distance = (later - later[:, :1]).norm(dim=2) / later[:, :1].norm(dim=2).clamp_min(1e-12)
    return Curve(padded_steps.numpy(), distance.mean(0).numpy())
