"""Gates and states that have stopped responding."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lstmdoctor.errors import optional
from lstmdoctor.results import Finding
from lstmdoctor.rules import harm
from lstmdoctor.rules.registry import OUTSIDE_CAUSES, Limits, Rule, Threshold
from lstmdoctor.rules.saturation import lower_rate
from lstmdoctor.rules.wording import number

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam

_UPSTREAM = (*OUTSIDE_CAUSES, "stale-gradients")
SWOLLEN = 4.0  # times the default size: from here on, a constant answer is put down to the rate


def _swelling(exam: Exam, inputs: bool = False) -> float:
    """The largest matrix, over its default size; by default not the first, which adapts to the input."""
    return max(max(w.recurrent.growth, w.input.growth * bool(inputs or w.layer.index)) for w in exam.weights)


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
        keep = exam.weights_of(name).layer.cell.keep_gate
        if keep and activity.response[keep] < limits["response"] and activity.pinned < 0.6:
            if _swelling(exam) > SWOLLEN and optional(lambda: harm.answers_a_constant(exam)):
                return  # the rate has killed the signal, which dead-hidden-state tells
            # Where training did move the weights, the fault is further on.
            trained = all(weights.recurrent.growth > 1.05 for weights in exam.weights)
            if activity.response[keep] < limits["response"] / 20:
                if not harm.is_hurt(exam, harm.USEFUL_GAIN):  # no head can explain a constant gate
                    return
            elif trained or not harm.fails_with_any_head(exam):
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
    fix = lower_rate(growth) if growth > SWOLLEN else fix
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
        yield Finding("error", where, message, lower_rate(growth), evidence, retrain=True)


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
