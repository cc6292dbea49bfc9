"""Gates that are pinned at 0 or 1, and what pinned them."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import fmean
from typing import TYPE_CHECKING

from lstmdoctor.errors import optional
from lstmdoctor.results import Finding, Severity
from lstmdoctor.rules import harm
from lstmdoctor.rules.draws import WORKING_SIZE, drawn_large
from lstmdoctor.rules.registry import OUTSIDE_CAUSES, Limits, Rule, Threshold
from lstmdoctor.rules.wording import number

if TYPE_CHECKING:
    from lstmdoctor.measure.activity import Activity
    from lstmdoctor.measure.exam import Exam
    from lstmdoctor.measure.weights import Weights


@Rule(
    "saturated-gates",
    "data",
    "Gates are pinned at 0 or 1, and it hurts",
    means="A pinned gate passes no gradient, so training cannot bring it back. Swollen recurrent weights "
    "point to a learning rate that was too high; weights of their initial size point to the input or the "
    "initialisation.",
    measured="The share of all gate values within 0.01 of 0 or 1, the share of gates that are stuck on one "
    "side whatever the input, the size of `weight_hh` against its default initial size, and the model's "
    "score. The stronger these signs, the better the score must be to excuse them. In a milder case the "
    "score must also fall far below that of an untrained layer with a linear head, fitted on this sample and "
    "scored on held-out parts of it. Where working and broken models look alike, it is a note and the "
    "verdict is inconclusive. Without labels, only swollen weights and near-total saturation count.",
    fine="Saturation as such is normal: working models have up to 84% of a gate's values outside 0.1 to "
    "0.9, and their gates switch between the rails. A model with a near-perfect score is not reported.",
    fix="Divide the learning rate by 10, clip the gradient norm, and retrain from a fresh initialisation.",
    depth=30,
    symptom_of=(*OUTSIDE_CAUSES, "stale-gradients", "loss-diverged"),
    thresholds={
        "pinned": Threshold(0.6, "Enough in a model that is poor or outdone."),
        "unusual": Threshold(0.75, "Enough with very little skill; with large weights, a doubt."),
        "partly": Threshold(0.25, "Enough in a strained layer, where an untrained one does far better."),
        "strained": Threshold(5.0, "The size of weight_hh or the input's drive that makes a layer so."),
        "stuck": Threshold(0.2, "Gates that never switch. In most strained layers that work, under 0.1."),
        "certain": Threshold(0.85, "With swollen weights, enough unless the score is excellent."),
        "swollen": Threshold(20.0, "Real working models have 0.9 to 12; too high a rate gives 55 to 147."),
        "drive": Threshold(
            15.0, "The input's share of the pre-activations; most working models stay below 11."
        ),
    },
)
def saturated_gates(exam: Exam, limits: Limits) -> Iterator[Finding]:
    swollen = max((w for module in exam.modules.values() for w in module), key=lambda w: w.recurrent.growth)
    if exam.given is None and (growth := swollen.recurrent.growth) > limits["swollen"] and not exam.fresh:
        message = (
            f"weight_hh is {number(round(growth))} times its default size, which is likely to pin the gates"
        )
        fix = "Examine the model with data. A learning rate that was too high leaves such weights."
        yield Finding("note", swollen.layer.name, message, fix, {"weight_growth": growth})
    for name, activity in exam.activity.items():
        weights, gates = exam.weights_of(name), exam.main.stats[name].gates.values()
        growth, stuck = weights.recurrent.growth, fmean(gate.stuck for gate in gates)
        strained = activity.pinned > limits["partly"] and max(growth, activity.drive) > limits["strained"]
        # Where mild saturation comes with chaos or a large initialisation, those are the fault.
        strained = strained and not (drawn_large(weights) or exam.memory[name].growth[0] > 100)
        jammed = strained and stuck > limits["stuck"]
        unusual = strained and activity.pinned > limits["unusual"] and growth > WORKING_SIZE
        accused = activity.pinned > limits["pinned"] and _harms(exam, activity, growth, jammed, limits)
        proof = harm.may_trail_untrained(exam) if strained and not accused else None
        severity: Severity = "note"
        margin = harm.USEFUL_GAIN / 2 if _too_wide(weights, activity) else harm.SHORTFALL
        if accused or (proof and harm.trails_untrained(exam, margin)):
            severity = "error" if harm.is_hurt(exam) else "warning"
        elif not (proof or jammed or unusual) or _excused(exam, jammed):
            continue
        message = f"{activity.pinned:.0%} of gate values are pinned at 0 or 1"
        message += f", {stuck:.0%} of the gates are stuck" * (jammed and activity.pinned < limits["certain"])
        message += f", and weight_hh is {number(round(growth))} times its default size" * (growth > 5)
        message += f"; {proof}" * bool(proof)
        evidence = {
            "share": activity.pinned,
            "stuck": stuck,
            "weight_growth": growth,
            "drive": activity.drive,
        }
        fix = _saturation_fix(weights, activity)
        yield Finding(severity, name, message, fix, evidence, retrain=True, unsettled=severity == "note")


def _excused(exam: Exam, jammed: bool) -> bool:
    """An excellent score is no excuse for stuck gates where an untrained layer has a quarter of the error."""
    gain = harm.gain(exam)
    return gain > harm.EXCELLENT_GAIN and not (jammed and harm.trails_untrained(exam, 0.75 * (1 - gain)))


def _harms(exam: Exam, activity: Activity, growth: float, jammed: bool, limits: Limits) -> bool:
    """The more extreme the saturation and its cause, the better the score must be to excuse them."""
    extreme = growth > limits["swollen"] or activity.drive > limits["drive"]
    heavy = activity.pinned > limits["certain"]
    if harm.is_hurt(exam):
        return True
    if (heavy or jammed) and extreme:
        accused = harm.gain_below(exam, 0.97 if growth > 2.5 * limits["swollen"] else harm.EXCELLENT_GAIN)
    elif heavy or extreme or jammed:
        accused = harm.gain(exam) < harm.GOOD_GAIN
    else:
        accused = activity.pinned > limits["unusual"] and harm.gain(exam) < 0.2
    # In predicting tokens no score is high, so there it is enough to beat an untrained layer.
    excusable = accused and not jammed and activity.pinned < 0.9 and optional(lambda: exam.problem.per_step)
    untrained = optional(lambda: exam.untrained_fit) if excusable else None
    return accused and not (untrained and untrained.lead < -3)


def _too_wide(weights: Weights, activity: Activity) -> bool:
    """Neither the features nor the weights are large, so it is their number that drives the gates."""
    modest = activity.input_size.max() < 4 and max(weights.input.growth, weights.recurrent.growth) < 2.5
    return bool(modest and weights.layer.input_size >= 16)


def lower_rate(growth: float) -> str:
    """Weights swell roughly in proportion to the rate; a good one about doubles them."""
    factor = next(factor for factor in (1000, 300, 100, 30, 10) if factor <= max(10, growth))
    return (
        f"The learning rate was too high. Divide it by {factor} (Adam usually wants 0.001), clip the "
        "gradient norm at 1, and retrain from a fresh start."
    )


def _saturation_fix(weights: Weights, activity: Activity) -> str:
    """The weights tell the causes apart: training swells both matrices, and a wide input neither."""
    recurrent, given = weights.recurrent.growth, weights.input.growth
    if recurrent > 5 * max(given, 1) or drawn_large(weights):
        return (
            "The recurrent weights started too large. Initialise them orthogonally, or by default, and "
            "retrain."
        )
    if max(recurrent, given) > 5:
        return lower_rate(max(recurrent, given))
    if activity.drive < 3 and weights.biases is not None and abs(weights.biases[0]).mean(1).max() > 2:
        return "The biases started too large. Start them at 0, or the forget gate's at 1, and retrain."
    if activity.drive < 3:
        return (
            "Training has pushed the state to its limits. Check that the loss takes the outputs as they are "
            "(no softmax or sigmoid twice) and can reach the targets, lower the learning rate, and retrain."
        )
    return (
        f"The layer's {weights.layer.input_size} inputs add up to pre-activations of size "
        f"{number(activity.drive)}. Standardise them or widen the state, and "
        "retrain."
    )
