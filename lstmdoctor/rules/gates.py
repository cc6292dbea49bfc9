"""Gates and states that have stopped responding."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lstmdoctor.errors import optional
from lstmdoctor.results import Finding, Severity
from lstmdoctor.rules import harm
from lstmdoctor.rules.draws import drawn_large
from lstmdoctor.rules.registry import OUTSIDE_CAUSES, Limits, Rule, Threshold
from lstmdoctor.rules.wording import number

if TYPE_CHECKING:
    from lstmdoctor.measure.activity import Activity
    from lstmdoctor.measure.exam import Exam
    from lstmdoctor.measure.weights import Weights

_UPSTREAM = (*OUTSIDE_CAUSES, "stale-gradients")
SWOLLEN = 4.0  # times the default size: from here on, a constant answer is put down to the rate


@Rule(
    "saturated-gates",
    "data",
    "Gates are pinned at 0 or 1, and it hurts",
    means="A pinned gate passes no gradient, so training cannot bring it back. Swollen recurrent weights "
    "point to a learning rate that was too high; weights of their initial size point to the input or the "
    "initialisation.",
    measured="The share of all gate values within 0.01 of 0 or 1, the size of `weight_hh` against its "
    "default initial size, and the model's score. In a milder case the score must also fall far below that "
    "of an untrained layer with a linear head, fitted on this sample and scored on held-out parts of it. "
    "Where working and broken models look alike, it is a note and the verdict is inconclusive. Without "
    "labels, only swollen weights and near-total saturation count.",
    fine="Saturation as such is normal: working models have up to 84% of a gate's values outside 0.1 to "
    "0.9. A model with an excellent score is not reported.",
    fix="Divide the learning rate by 10, clip the gradient norm, and retrain from a fresh initialisation.",
    depth=30,
    symptom_of=(*_UPSTREAM, "loss-diverged"),
    thresholds={
        "pinned": Threshold(0.6, "Enough in a model that is poor or outdone."),
        "unusual": Threshold(0.75, "One working model in a hundred has more, and an imperfect score."),
        "partly": Threshold(0.25, "Enough in a strained layer, where an untrained one does far better."),
        "strained": Threshold(5.0, "The size of weight_hh or the input's drive that makes a layer so."),
        "certain": Threshold(0.85, "With swollen weights, enough unless the score is excellent."),
        "swollen": Threshold(20.0, "Real working models have 0.9 to 12; too high a rate gives 55 to 147."),
        "drive": Threshold(15.0, "The input's share of the pre-activations; working models stay below 7."),
    },
)
def saturated_gates(exam: Exam, limits: Limits) -> Iterator[Finding]:
    by_name = {weights.layer.name: weights for weights in exam.weights}
    for name, activity in exam.activity.items():
        weights = by_name[name]
        growth = weights.recurrent.growth
        accused = activity.pinned > limits["pinned"] and _plainly_saturated(exam, activity, growth, limits)
        strained = activity.pinned > limits["partly"] and max(growth, activity.drive) > limits["strained"]
        # Where mild saturation comes with chaos or a large initialisation, those are the fault.
        strained = strained and not (accused or drawn_large(weights) or exam.memory[name].growth[0] > 100)
        proof = harm.trails_untrained(exam, harm.USEFUL_GAIN / 2) if strained else None
        severity: Severity = "note"
        if accused or (proof and (_too_wide(weights, activity) or harm.trails_untrained(exam))):
            severity = "error" if harm.is_hurt(exam) else "warning"
        elif not (proof and harm.trails_untrained(exam, harm.USEFUL_GAIN)) and not (
            activity.pinned > limits["unusual"] and harm.gain(exam) < harm.EXCELLENT_GAIN
        ):
            continue
        message = f"{activity.pinned:.0%} of gate values are pinned at 0 or 1"
        message += f", and weight_hh is {number(round(growth))} times its default size" * (growth > 5)
        message += f"; {proof}" * bool(proof)
        evidence = {"share": activity.pinned, "weight_growth": growth, "drive": activity.drive}
        fix = _saturation_fix(weights, activity)
        yield Finding(severity, name, message, fix, evidence, retrain=True, unsettled=severity == "note")


def _plainly_saturated(exam: Exam, activity: Activity, growth: float, limits: Limits) -> bool:
    """The more extreme the saturation and its cause, the better the score must be to excuse them."""
    extreme = growth > limits["swollen"] or activity.drive > limits["drive"]
    heavy = activity.pinned > limits["certain"]
    if harm.is_hurt(exam):
        return True
    if heavy and extreme:
        accused = harm.gain_below(exam, 0.97 if growth > 2.5 * limits["swollen"] else harm.EXCELLENT_GAIN)
    elif heavy or extreme:
        accused = harm.gain(exam) < harm.GOOD_GAIN
    else:
        accused = activity.pinned > limits["unusual"] and harm.gain(exam) < 0.2
    # In predicting tokens no score is high, so there it is enough to beat an untrained layer.
    excusable = accused and activity.pinned < 0.9 and optional(lambda: exam.problem.per_step)
    untrained = optional(lambda: exam.untrained_fit) if excusable else None
    return accused and not (untrained and untrained.lead < -3)


def _too_wide(weights: Weights, activity: Activity) -> bool:
    """Neither the features nor the weights are large, so it is their number that drives the gates."""
    modest = activity.input_size.max() < 4 and max(weights.input.growth, weights.recurrent.growth) < 2.5
    return bool(modest and weights.layer.input_size >= 16)


def _swelling(exam: Exam, inputs: bool = False) -> float:
    """The largest matrix, over its default size; by default not the first, which adapts to the input."""
    return max(max(w.recurrent.growth, w.input.growth * bool(inputs or w.layer.index)) for w in exam.weights)


def _lower_rate(growth: float) -> str:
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
        return _lower_rate(max(recurrent, given))
    if activity.drive < 3:
        return "The biases started too large. Start them at 0, or the forget gate's at 1, and retrain."
    return (
        f"The layer's {weights.layer.input_size} inputs add up to pre-activations of size "
        f"{number(activity.drive)}. Standardise them or widen the state, and "
        "retrain."
    )


@Rule(
    "flat-gates",
    "data",
    "Gates do not respond to the input",
    means="The gates have the same values whatever the sequence holds, so the layer is a fixed filter that "
    "has not learned what to keep.",
    measured="Each gate's std between sequences at the same step. Means near 0.5 prove nothing: a "
    "98%-accurate model had 0.51, 0.49 and 0.50. It is reported only when the model also lacks skill or, "
    "with constant gates, trails an untrained layer.",
    fine="In a model that works.",
    fix="Check the scale of the inputs, raise the learning rate or train for longer, and lower the weight "
    "decay.",
    depth=44,
    symptom_of=(*_UPSTREAM, "saturated-gates", "untrained-weights", "cell-growth", "short-memory"),
    thresholds={
        "response": Threshold(0.01, "Freshly initialised gates move by 0.02 to 0.1 on standardised input."),
    },
)
def flat_gates(exam: Exam, limits: Limits) -> Iterator[Finding]:
    for name, activity in exam.activity.items():
        keep = exam.probe[name].layer.cell.keep_gate
        if keep and activity.response[keep] < limits["response"] and activity.pinned < 0.6:
            if _swelling(exam) > SWOLLEN and optional(lambda: harm.answers_a_constant(exam)):
                return  # the rate has killed the signal, which dead-hidden-state tells
            # Where training did move the weights and the target is in the state, the fault is further on.
            trained = all(weights.recurrent.growth > 1.05 for weights in exam.weights)
            if activity.response[keep] < limits["response"] / 20:
                if not harm.is_hurt(exam, harm.USEFUL_GAIN):  # no head can explain a constant gate
                    return
            elif not harm.fails_with_any_head(exam) or (trained and harm.state_is_informative(exam)):
                return
            fix = (
                "Check the input's scale, raise the learning rate or train for longer, and turn off any "
                "weight decay."
            )
            if exam.main.stats[name].gates[keep].mean.mean() > 0.999:
                fix = f"The {keep} gate is jammed open. Start its bias at 1, and retrain."
            flat = [gate for gate, response in activity.response.items() if response < limits["response"]]
            means = ", ".join(
                f"{gate} {float(exam.main.stats[name].gates[gate].mean.mean()):.2f}" for gate in flat
            )
            yield Finding(
                "error",
                name,
                f"gates stay put ({means}), moving by {max(activity.response[g] for g in flat):.4f} between "
                "sequences",
                fix,
                {"response": activity.response},
                retrain=True,
            )


@Rule(
    "dead-hidden-state",
    "data",
    "Every input gives the same state or the same answer",
    means="Somewhere between input and output the differences between sequences are lost. The finding "
    "names the place: a recurrent layer, a linear layer whose ReLU never opens, or a head that a high "
    "rate has worn down to a constant.",
    measured="The std of each unit's final state between sequences, layer by layer; how far the state "
    "still moves in the second half; and the spread of the predictions against that of the targets. It "
    "needs a poor score too.",
    fine="Quiet units and low rank prove nothing: a model with R² 0.995 has 16 of 64 units with a std "
    "under 0.01.",
    fix="In a recurrent layer, lower the learning rate and scale the input. In the head, remove a final "
    "ReLU.",
    depth=46,
    symptom_of=(
        *_UPSTREAM,
        "unused-layer",
        "saturated-gates",
        "misplaced-forget-bias",
        "recurrent-init",
        "untrained-weights",
        "short-memory",
        "flat-gates",
    ),
    thresholds={
        "quiet": Threshold(0.01, "The std below which a unit counts as the same for every sequence."),
        "share": Threshold(0.9, "Of a layer's units."),
        "frozen": Threshold(
            0.001, "The state's movement in the second half, over that in the first quarter."
        ),
    },
)
def dead_hidden_state(exam: Exam, limits: Limits) -> Iterator[Finding]:
    growth = _swelling(exam)
    fix = "Lower the learning rate and any weight decay, standardise the input, and retrain."
    fix = _lower_rate(growth) if growth > SWOLLEN else fix
    for name, activity in exam.activity.items():
        share = float((activity.final_spread < limits["quiet"]).mean())
        if share >= limits["share"]:
            message = f"{share:.0%} of units end the same for every sequence"
        elif activity.late_motion < limits["frozen"]:
            message = "the state freezes early, and ignores the second half of the sequence"
        else:
            continue
        gates = exam.main.stats[name].gates
        if shut := [
            gate for gate in ("input", "output") if gate in gates and gates[gate].mean.mean() < 0.005
        ]:
            message += f": its {shut[0]} gate is shut"
            fix = f"Start the {shut[0]} gate's bias at 0, and retrain."
        elif (
            activity.pinned < 0.1
            and activity.final_spread.mean() > limits["quiet"] / 10
            and harm.state_is_informative(exam)
        ):
            break  # faint, but not dead: nothing has taught the head to read it
        if harm.fails_with_any_head(exam):
            yield Finding(
                "error",
                name,
                message,
                fix,
                {"share": share, "late_motion": activity.late_motion},
                retrain=True,
            )
        return
    if not (exam.own and exam.head.dead_linear) and not harm.answers_a_constant(exam):
        return
    if exam.head.dead_linear:
        yield _dead_relu(exam.head.dead_linear)
    elif (growth := _swelling(exam, inputs=True)) > SWOLLEN:
        message = (
            f"the states vary, but the predictions have only {exam.variation.spread:.1%} of the "
            f"targets' spread, and the weights are {number(round(growth))} times their default size"
        )
        evidence = {"spread": exam.variation.spread, "weight_growth": growth}
        where = exam.head.last_linear or "model"
        yield Finding("error", where, message, _lower_rate(growth), evidence, retrain=True)


def _dead_relu(linear: str) -> Finding:
    return Finding(
        "error",
        linear,
        "the states vary, but this layer's outputs are never positive, so the ReLU after it gives only zeros",
        "Remove a ReLU on the output, or use LeakyReLU inside the head, then retrain.",
        retrain=True,
        explains=(
            "untrained-weights",
            "flat-gates",
            "unused-layer",
            "short-memory",
        ),  # no gradient gets past it
    )
