"""Three published saturation rules, re-implemented on our traces. Each layer's gate is one activation."""

import numpy as np
import torch
from torch import Tensor

import lstmdoctor
from benchmarks.accuracy.zoo import Case
from lstmdoctor.cells import CELLS
from lstmdoctor.errors import InputError


def sagemaker(values: Tensor, sigmoid: bool) -> bool:
    """Over half of the units have a sigmoid input inside (−23, 17) less than 1% of the time."""
    outside = (values.logit() <= -23) | (values.logit() >= 17)
    return sigmoid and over_half(outside.float().mean(0) > 0.99)


def deep_diagnosis(values: Tensor, sigmoid: bool) -> bool:
    """Over half of the inputs have size 5 or more."""
    return over_half((values.logit() if sigmoid else values.atanh()).abs() >= 5)


def the_deep_checker(values: Tensor, sigmoid: bool) -> bool:
    """Over half of the units have a mean |2a − 1| above 0.85, with a tanh first mapped to (0, 1)."""
    return over_half((2 * values - 1 if sigmoid else values).abs().mean(0) > 0.85)


def over_half(flags: Tensor) -> bool:
    return bool(flags.float().mean() > 0.5)


PUBLISHED = {
    "SageMaker Debugger": sagemaker,
    "DeepDiagnosis": deep_diagnosis,
    "TheDeepChecker": the_deep_checker,
}


def published_flags(case: Case) -> set[str] | None:
    """The rules that fire; None for a model that cannot be run on its data."""
    data, cell = np.load(case.data), CELLS[case.config.cell]
    x = torch.from_numpy(data["x"])
    lengths = torch.from_numpy(data["lengths"]) if "lengths" in data else None
    try:
        traces = lstmdoctor.trace(case.model(), x, lengths)
    except InputError:
        return None
    gates = [(t.values[name][t.real], name in cell.gates) for t in traces.values() for name in cell.slices]
    return {title for title, rule in PUBLISHED.items() if any(rule(*gate) for gate in gates)}
