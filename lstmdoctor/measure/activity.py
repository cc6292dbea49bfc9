"""How much gates and states move, and where they sit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from lstmdoctor.measure.traces import Recording

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam

PINNED = 0.01  # from 0 or 1


@dataclass(frozen=True)
class Activity:
    """One layer over real steps."""

    pinned: float  # share of gate values at the rails; of h for a plain RNN
    response: dict[str, float]  # by gate: a typical unit's std between sequences at the same step
    input_size: np.ndarray  # (D,), root mean square of what the layer is fed
    drive: float  # root mean square of the input's share of the pre-activations
    drive_spread: float  # its std, between steps and sequences
    final_spread: np.ndarray  # (H,), std of the final state between sequences; NaN for a single sequence
    late_motion: float  # how far h moves a step in the second half, over the same in the first steps
    longest: int  # steps


def by_layer(exam: Exam) -> dict[str, Activity]:
    finals = exam.main.final_states
    return {
        name: _activity(recording, finals[name]) for name, recording in exam.probe.items() if name in finals
    }


def _activity(recording: Recording, finals: Tensor) -> Activity:
    layer, real = recording.layer, recording["real"]
    weight, count = real[..., None].float(), real.sum(0)[:, None]
    pinned, response = [], {}
    for gate in layer.cell.gates:
        values = recording[gate].float()
        pinned.append(float(((values - 0.5).abs_().gt_(0.5 - PINNED) * weight).mean() / weight.mean()))
        # A single sequence has only its own steps to differ from.
        centre = (values * weight).sum(0) / count.clamp_min(1) if len(real) > 1 else values.mean(1)
        response[gate] = float(
            (((values - centre) * weight).square_().sum((0, 1)) / weight.sum()).sqrt().mean()
        )
    hidden = recording.in_reading_order("hidden").float()
    if not layer.cell.gates:
        pinned = [
            float((recording["hidden"][real].abs() > 1 - 2 * PINNED).float().mean()) * (not layer.variant)
        ]

    x = recording["x"][real].float()
    x = x[:: -(-len(x) // 1000)]
    drive = x @ layer.weight_ih.float().T
    spread = finals.std(0) if len(finals) > 1 else torch.full_like(finals[0], torch.nan)
    return Activity(
        sum(pinned) / len(pinned),
        response,
        x.double().square().mean(0).sqrt().cpu().numpy(),
        float(drive.double().square().mean().sqrt()),
        float(drive.double().var(0, correction=0).mean().sqrt()),
        spread.numpy(),
        _late_motion(hidden, recording.in_reading_order("real")),
        real.shape[1],
    )


def _late_motion(hidden: Tensor, real: Tensor) -> float:
    moves = torch.linalg.vector_norm(hidden.diff(dim=1), dim=2)
    along = (real.cumsum(1) / real.sum(1, keepdim=True).clamp_min(1))[:, 1:]
    both = real[:, 1:] & real[:, :-1]
    early, late = moves[both & (along <= 0.25)], moves[both & (along > 0.5)]
    return float(late.mean() / early.mean()) if len(early) and len(late) else float("nan")
