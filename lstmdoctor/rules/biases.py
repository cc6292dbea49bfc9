"""Where the forget bias went."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from lstmdoctor.errors import Unavailable, optional
from lstmdoctor.results import Finding
from lstmdoctor.rules import harm
from lstmdoctor.rules.registry import Limits, Rule, Threshold
from lstmdoctor.rules.wording import attribute

if TYPE_CHECKING:
    from numpy import ndarray

    from lstmdoctor.measure.exam import Exam
    from lstmdoctor.measure.weights import Weights

THRESHOLDS = {
    "smallest_fill": Threshold(0.3, "Fills of 0.01 or 0.1 on every bias are common and harmless."),
    "large_sum": Threshold(0.7, "Without the difference, only a slice this large and tight shows a fill."),
}


def fills(weights: Weights, limits: Limits, parts: int | None = None) -> list[float]:
    """For each slice, or each of `parts` equal parts, the positive value it was filled with, or 0."""
    assert weights.biases is not None
    total, gap = (values.reshape(parts or len(values), -1) for values in weights.biases)
    if not gap.any() or not (total - gap).any() or not (total + gap).any():
        return (
            _fills_in_sum(total, limits)
            if (gap != gap[:, :1]).any() or not gap.any()
            else _exact(gap, total, limits)
        )
    drawn = weights.bound * math.sqrt(2 / 3)  # the std of the difference under the default initialisation
    others_drawn = gap.std(1).max() > 0.02 * drawn
    found = []
    for sums, gaps in zip(total, gap, strict=True):
        size, mean = abs(float(gaps.mean())), float(sums.mean())
        if not gaps.any():  # both vectors were filled with one value, which may have been 0
            filled = others_drawn and mean > limits["smallest_fill"] and mean > 2 * sums.std()
            found.append(mean if filled else 0.0)
        else:
            tight = size > max(2.5 * gaps.std(), 5 * gap.std(1).max() / math.sqrt(len(gaps)))
            # Weight decay shrinks a fill along with the random draws beside it.
            shrunk = min(1.0, gap.std(1).max() / (drawn / math.sqrt(2))) if others_drawn else 1.0
            found.append(
                size if tight and size > limits["smallest_fill"] * shrunk and mean > 0.3 * size else 0.0
            )
    return found


def _exact(gap: ndarray, total: ndarray, limits: Limits) -> list[float]:
    """One vector is zero and the other constant in each slice: a model that has not been trained."""
    return [float(row[0]) if row[0] > limits["smallest_fill"] else 0.0 for row in total]


def _fills_in_sum(total: ndarray, limits: Limits) -> list[float]:
    means = total.mean(1)
    large = (means > limits["large_sum"]) & (means > 4 * total.std(1))
    standing_out = large.all() or (large.any() and abs(means[~large]).max() < means[large].min() / 2.5)
    return [
        float(mean) if is_large and standing_out else 0.0 for mean, is_large in zip(means, large, strict=True)
    ]


def gated(exam: Exam) -> Iterator[list[Weights]]:
    """Each module that has biases and a gate that keeps the state."""
    for name, module in exam.modules.items():
        if name not in exam.unordered and module[0].biases is not None and module[0].layer.cell.keep_gate:
            yield module
    if exam.unordered:
        raise Unavailable(f"the gate order of {', '.join(sorted(exam.unordered))} is not known")


def keep_slot(weights: Weights) -> int:
    cell = weights.layer.cell
    return cell.slices.index(cell.keep_gate or "")


def recipe(weights: Weights) -> str:
    return (
        f"for name, bias in {attribute(weights.layer.module)}.named_parameters():\n"
        f'    if name.startswith("bias_ih"): bias.data[{weights.layer.hidden_size}:{2 * weights.layer.hidden_size}] = 1.0'
    )


@Rule(
    "misplaced-forget-bias",
    "weights",
    "The forget bias was written to the wrong slice",
    means="PyTorch orders an LSTM's slices input, forget, candidate, output, and a GRU's reset, update, "
    "candidate. The initialisation filled another slice than the one that keeps the state, or all of them, "
    "or cut a GRU's three slices into quarters.",
    measured="Both bias vectors get the same gradient, so `bias_ih − bias_hh` still shows the "
    "initialisation after training: a fill of one vector shifts a slice of it, and a fill of both makes "
    "that slice exactly 0. Where the vectors are equal or one is zero, only a large, tight slice of their "
    "sum counts.",
    fine="A forget bias near 0 is the default, and a sum of 2 is the commonest recipe; neither is "
    "reported, nor is chrono initialisation. Ignore the rule if you opened another gate on purpose.",
    fix="Fill `bias[H:2*H]` and nothing else, then retrain. `lstmdoctor fix --forget-bias 1` prepares a "
    "fresh start.",
    depth=34,
    symptom_of=("gate-order",),
    thresholds=THRESHOLDS,
)
def misplaced_forget_bias(exam: Exam, limits: Limits) -> Iterator[Finding]:
    for module in gated(exam):
        for weights in module:
            cell, found = weights.layer.cell, fills(weights, limits)
            filled = {name: value for name, value in zip(cell.slices, found, strict=True) if value}
            quarters = (
                fills(weights, limits, 4) if cell.kind == "gru" and weights.layer.hidden_size % 4 == 0 else []
            )
            if len(filled) == len(cell.slices):
                problem = (
                    f"every slice was filled with {max(found):.2g}, not just the {cell.keep_gate} gate's"
                )
            elif "candidate" in filled or (filled and cell.keep_gate not in filled):
                wrong = [name for name in filled if name != cell.keep_gate]
                instead = "as well as" if cell.keep_gate in filled else "instead of"
                problem = (
                    f"a bias of {max(found):.2g} was put on the {' and '.join(wrong)} slice {instead} the "
                    f"{cell.keep_gate} gate's"
                )
            elif not filled and _second_quarter_filled(weights, quarters, limits):
                problem = (
                    "the bias was filled on the second quarter, as for an LSTM, but a GRU has three slices"
                )
            else:
                continue
            fix = f"Fill only the {cell.keep_gate} slice, then retrain:\n{recipe(weights)}"
            yield Finding("warning", weights.layer.name, problem, fix, {"filled": filled}, retrain=True)


def _second_quarter_filled(weights: Weights, quarters: list[float], limits: Limits) -> bool:
    if quarters:
        return quarters[1] > 0 and sum(map(bool, quarters)) == 1
    assert weights.biases is not None
    total, gap = (values.ravel() for values in weights.biases)
    inside = slice(len(gap) // 4, len(gap) // 2)  # of a length that four does not divide
    marked = not gap[inside].any() or abs(gap[inside].mean()) > max(
        2.5 * gap[inside].std(), 2 * weights.bound
    )
    return (
        weights.layer.cell.kind == "gru"
        and gap.any()
        and marked
        and total[inside].mean() > limits["large_sum"]
    )


@Rule(
    "partial-forget-bias",
    "weights",
    "The forget bias reached only some layers or directions",
    means="The initialisation named one tensor, such as `bias_ih_l0`, and missed the module's other layers "
    "or its reverse direction.",
    measured="As for misplaced-forget-bias, layer by layer. A layer counts as missed only when its biases "
    "show the default draw, or lie near 0 beside a clear fill.",
    fine="When you meant the layers to differ. Separate modules are never compared.",
    fix="Loop over `named_parameters()`, so that every layer and direction is filled, then retrain.",
    depth=35,
    symptom_of=("gate-order",),
    thresholds=THRESHOLDS,
)
def partial_forget_bias(exam: Exam, limits: Limits) -> Iterator[Finding]:
    for module in gated(exam):
        found = {weights: fills(weights, limits) for weights in module}
        filled = {w.layer.suffix: each[keep_slot(w)] for w, each in found.items() if each[keep_slot(w)]}
        for weights, each in found.items():
            if filled and not any(each) and _clearly_unfilled(weights, min(filled.values())):
                gate = weights.layer.cell.keep_gate
                yield Finding(
                    "warning",
                    weights.layer.name,
                    f"the {gate} bias was set to {max(filled.values()):.2g} in {', '.join(filled)}, but not "
                    "here",
                    f"Fill it in every layer and direction, then retrain:\n{recipe(weights)}",
                    {"filled": filled},
                    retrain=True,
                )


def _clearly_unfilled(weights: Weights, fill: float) -> bool:
    assert weights.biases is not None
    total, gap = (values[keep_slot(weights)] for values in weights.biases)
    if gap.any() and (total - gap).any() and (total + gap).any():
        return abs(gap.mean()) < min(fill / 3, gap.std()) and gap.std() > 0.02 * weights.bound
    return abs(total.mean()) < fill / 4 and total.std() < fill / 2 and abs(weights.biases[0]).max() > 0


@Rule(
    "no-forget-bias",
    "weights",
    "The gates start out forgetting within a step or two",
    means="With a bias near 0 a forget gate starts near 0.5, so the state halves at every step and little "
    "gradient reaches back. A bias b gives a time scale of −1 / ln σ(b) steps.",
    measured="The mean of the summed biases on the forget slice, or a GRU's update slice. It is a note, "
    "given for a freshly built model and as evidence when a model does poorly.",
    fine="In any model that works: nine in ten real ones have no forget bias.",
    fix="Start the forget bias at 1, or use chrono initialisation for dependencies of hundreds of steps.",
    depth=70,
    symptom_of=("short-memory",),
    thresholds={"bias": Threshold(0.5, "Halfway between the default and the usual recipe.")},
)
def no_forget_bias(exam: Exam, limits: Limits) -> Iterator[Finding]:
    if not exam.fresh and not optional(lambda: harm.fails_with_any_head(exam) and harm.forgets_early(exam)):
        return
    for module in gated(exam):
        bias = max(float(w.biases[0][keep_slot(w)].mean()) for w in module if w.biases)
        if bias < limits["bias"]:
            steps = 1 / math.log1p(math.exp(min(-bias, 50)))
            yield Finding(
                "note",
                module[0].layer.name,
                f"a {module[0].layer.cell.keep_gate} bias of {bias:.2f} gives a time scale of {steps:.1f} "
                "steps",
                f"For longer dependencies, start it at 1:\n{recipe(module[0])}",
                {"bias": bias, "time_scale": steps},
            )
