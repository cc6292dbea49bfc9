"""Where the forget bias went."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from lstmdoctor.errors import Unavailable, optional
from lstmdoctor.results import Finding
from lstmdoctor.rules import harm
from lstmdoctor.rules.fills import THRESHOLDS, fills, is_unfilled, quarter_is_filled
from lstmdoctor.rules.registry import Limits, Rule, Threshold
from lstmdoctor.rules.wording import in_code

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam
    from lstmdoctor.measure.weights import Weights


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


def keep_bias(weights: Weights) -> float:
    assert weights.biases is not None
    return float(weights.biases[0][keep_slot(weights)].mean())


def recipe(weights: Weights) -> str:
    size = weights.layer.hidden_size
    return (
        f"for name, bias in {in_code(weights.layer.module)}.named_parameters():\n"
        f'    if name.startswith("bias_ih"): bias.data[{size}:{2 * size}] = 1.0'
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
            if len(filled) == len(cell.slices):
                problem = (
                    f"every slice was filled with {max(found):.2g}, not just the {cell.keep_gate} gate's"
                )
            elif "candidate" in filled or (
                filled and cell.keep_gate not in filled and keep_bias(weights) < max(found)
            ):
                wrong = [name for name in filled if name != cell.keep_gate]
                instead = "as well as" if cell.keep_gate in filled else "instead of"
                problem = (
                    f"a bias of {max(found):.2g} was put on the {' and '.join(wrong)} slice {instead} the "
                    f"{cell.keep_gate} gate's"
                )
            elif not filled and cell.kind == "gru" and quarter_is_filled(weights, limits):
                problem = (
                    "the bias was filled on the second quarter, as for an LSTM, but a GRU has three slices"
                )
            else:
                continue
            fix = f"Fill only the {cell.keep_gate} slice, then retrain:\n{recipe(weights)}"
            if list(filled) == [cell.slices[0]] and not exam.fresh:
                swapped = "figo" if cell.kind == "lstm" else "zrn"
                fix = (
                    f"If the weights were ported, try `lstmdoctor fix --from {swapped}`. Otherwise f{fix[1:]}"
                )
            elif list(filled) == ["candidate"] and cell.kind == "lstm" and not exam.fresh:
                fix = (
                    "ONNX and TF1 keep the forget gate there: if the weights were ported, add labelled "
                    f"data to tell. Otherwise f{fix[1:]}"
                )
            yield Finding("warning", weights.layer.name, problem, fix, {"filled": filled}, retrain=True)


@Rule(
    "partial-forget-bias",
    "weights",
    "The forget bias reached only some layers or directions",
    means="The initialisation named one tensor, such as `bias_ih_l0`, and missed the module's other layers "
    "or its reverse direction.",
    measured="As for misplaced-forget-bias, layer by layer. A layer counts as missed only when its biases "
    "show the default draw, or lie near 0 beside a clear fill.",
    fine="When you meant the layers to differ. Between separate modules it is a note.",
    fix="Loop over `named_parameters()`, so that every layer and direction is filled, then retrain.",
    depth=35,
    symptom_of=("gate-order",),
    thresholds=THRESHOLDS,
)
def partial_forget_bias(exam: Exam, limits: Limits) -> Iterator[Finding]:
    found = {weights: fills(weights, limits) for module in gated(exam) for weights in module}
    for weights, each in found.items():
        slot, layer = keep_slot(weights), weights.layer
        others = {
            w.layer: values[slot]
            for w, values in found.items()
            if w.layer.cell == layer.cell and values[slot]
        }
        siblings = {other.suffix: value for other, value in others.items() if other.module == layer.module}
        filled = siblings or {other.name: value for other, value in others.items()}
        if filled and not any(each) and is_unfilled(weights, slot, min(filled.values())):
            yield Finding(
                "warning" if siblings else "note",
                layer.name,
                f"the {layer.cell.keep_gate} bias was set to {max(filled.values()):.2g} in "
                f"{', '.join(filled)}, but not here",
                f"Fill it in every layer and direction, then retrain:\n{recipe(weights)}",
                {"filled": filled},
                retrain=True,
            )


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
    if not exam.fresh and not optional(lambda: harm.fails_with_any_head(exam) and _forgets_early(exam)):
        return
    for module in gated(exam):
        bias = max(map(keep_bias, module))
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


def _forgets_early(exam: Exam) -> bool:
    return all(memory.reach_shares(0.01).max() < 0.5 for memory in exam.memory.values())
