"""How far back a model reaches, and what the gradient does on its way there."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lstmdoctor.errors import Unavailable, optional
from lstmdoctor.results import Finding
from lstmdoctor.rules import harm
from lstmdoctor.rules.draws import never_trained
from lstmdoctor.rules.registry import OUTSIDE_CAUSES, Limits, Rule, Threshold
from lstmdoctor.rules.wording import in_code, number

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam

_UPSTREAM = (*OUTSIDE_CAUSES, "saturated-gates")


@Rule(
    "short-memory",
    "data",
    "Most of the sequence is out of the model's reach",
    means="The state forgets within a few steps, so neither the answer nor the gradient connects with the "
    "early part of the sequence, and what is in reach does not tell the target.",
    measured="Three measurements must agree: the gradient by lag, the product of the forget gates, and the "
    "fewest last steps that give the same answers. Then either a linear fit on the earlier steps explains "
    "much of a mediocre model's errors, or the model is poor; where both hold plainly, one of the first "
    "two may dissent. Neither a linear fit on the final state nor an untrained layer on the steps in "
    "reach may do much better.",
    fine="Many good forecasters use only their last few steps. A model that works is not reported.",
    fix="Start the forget gates open with chrono initialisation, or shorten the path: downsample, pool "
    "over time, or add attention. Then retrain.",
    depth=42,
    symptom_of=(*_UPSTREAM, "unused-layer", "bidirectional-readout", "misplaced-forget-bias"),
    thresholds={
        "faded": Threshold(0.01, "The gradient, or product of forget gates, relative to lag 0."),
        "missed": Threshold(0.2, "The share of the errors that the steps out of reach explain."),
        "share": Threshold(0.5, "The share of the sequence that may still be in reach."),
    },
)
def short_memory(exam: Exam, limits: Limits) -> Iterator[Finding]:
    reaches = [each.reach_shares(limits["faded"]) for each in exam.memory.values()]
    nearer, farther = max(map(min, reaches)), max(map(max, reaches))
    most = (1 + limits["share"]) / 2  # in reach, where the rest is shown to hold the answer
    if nearer >= most or harm.gain(exam) > 0.6:
        return
    context = exam.truncation.context
    missed = optional(lambda: exam.missed_early) or 0.0
    # A head that was rebuilt wrongly does worse than a constant; one that learned nothing does as well.
    unlearned = harm.is_poor(exam) and (exam.own or harm.gain(exam) > -2 * harm.USEFUL_GAIN)
    share = most if missed > limits["missed"] and unlearned else limits["share"]
    # A few latched units can keep one of the two up, though they hold nothing.
    reach = nearer if missed > 1.5 * limits["missed"] and unlearned else farther
    if context.steps > max(share, 0.8 * (reach < farther)) * context.typical_length or reach >= share:
        return
    if missed < limits["missed"] and not harm.is_poor(exam):
        return
    for fit in map(optional, (lambda: exam.state_fit, lambda: exam.untrained_fit_in_reach)):
        if fit and fit.lead > harm.SURE and fit.skill.gain > max(0, harm.gain(exam)) + harm.SHORTFALL:
            return  # the model fails to use what it does reach
    padding = (exam.data.steps - exam.data.lengths) * (exam.data.pad_side == "right")
    guessed = exam.rebuilt and not (exam.problem.per_step or exam.options.readout)
    if guessed and (padding > context.steps).mean() > 0.5 and harm.is_poor(exam):
        raise Unavailable(
            "the state forgets within the padding, so if the head reads the last position, that is the fault "
            f"({harm.ADD_MODEL})"
        )
    name, memory = max(exam.memory.items(), key=lambda item: item[1].reach(limits["faded"]))
    gradient, product = memory.reach(limits["faded"])
    faded = [
        f"{what} falls below {limits['faded']:.0%} after {steps} steps"
        for what, steps in (("the gradient", gradient), ("the product of forget gates", product))
        if steps < len(memory.gradient)
    ]
    layer = exam.weights_of(name).layer
    size = layer.hidden_size
    yield Finding(
        "error",
        name,
        f"the last {context.steps} of {context.typical_length} steps decide the answer; "
        + " and ".join(faded),
        (
            "If the answer lies earlier, start each layer's gates with time scales up to the sequence "
            "length, and retrain:\n"
            f"b = torch.empty({size}).uniform_(1, {context.typical_length}).log()\n"
            f"bias = {in_code(layer.module)}.bias_ih_{layer.suffix}.data\n"
            f"bias[{size}:{2 * size}] = b"
        )
        + f"; bias[:{size}] = -b" * (layer.cell.kind == "lstm"),
        {
            "context": context.steps,
            "length": context.typical_length,
            "gradient_reach": gradient,
            "forget_reach": product,
            "errors_explained": missed,
        },
        retrain=True,
        explains=("untrained-weights",) * bool(optional(lambda: _starved(exam, missed > limits["missed"]))),
    )


def _starved(exam: Exam, answer_is_early: bool) -> bool:
    """With nothing to learn in reach, SGD leaves the weights near their start at any rate."""
    if any(weights.recurrent.growth < 0.9 or never_trained(weights) for weights in exam.weights):
        return False
    nothing_in_reach = exam.untrained_fit_in_reach.skill.gain < harm.USEFUL_GAIN
    return nothing_in_reach and (answer_is_early or exam.untrained_fit.skill.gain > harm.LITTLE_GAIN)


@Rule(
    "exploding-gradient",
    "data",
    "The gradient grows on its way back in time",
    means="The dynamics are chaotic: a tiny change early in the sequence changes the answer completely, "
    "and training takes wild steps.",
    measured="The median over sequences of the gradient to h and c at each lag, relative to lag 0, by "
    "backpropagation through the traced gates.",
    fine="In a model that scores well it is a note.",
    fix="Clip the gradient norm at 1 to 5, initialise the recurrent weights orthogonally, lower the "
    "learning rate, and retrain.",
    depth=32,
    symptom_of=(*_UPSTREAM, "stale-gradients"),
    thresholds={
        "growth": Threshold(10.0, "Most working models stay below twice the gradient at lag 0."),
        "weights": Threshold(
            8.0, "The size of weight_hh, over its default, that makes chaos the likely cause."
        ),
    },
)
def exploding_gradient(exam: Exam, limits: Limits) -> Iterator[Finding]:
    for name, memory in exam.memory.items():
        growth, lag = memory.growth
        # Training at a high rate swells both matrices and aligns their slices, and often does no harm.
        weights = exam.weights_of(name)
        drawn = weights.recurrent.growth > 2 * weights.input.growth or weights.slice_scores.max() < 3.5
        large = drawn and weights.recurrent.growth > limits["weights"]
        steep = growth > limits["growth"] ** 2
        if steep or (large and growth > limits["growth"]):
            hurt = harm.is_hurt(exam)
            if growth > limits["growth"] ** 4 or (large and steep):
                suspect = harm.gain_below(exam, harm.EXCELLENT_GAIN)
            else:
                suspect = large and harm.gain(exam) < 0.6
            yield Finding(
                "error" if hurt else "warning" if suspect else "note",
                name,
                f"the gradient grows {number(growth)} times over {lag} steps",
                "Initialise the recurrent weights orthogonally, and retrain with "
                "clipping:\n"
                "torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)",
                {"growth": growth, "lag": lag},
                retrain=True,
            )


@Rule(
    "long-sequences",
    "data",
    "The sequences are very long, or a few are much longer than the rest",
    means="Training time grows with the longest sequence in each batch, and few LSTMs use more than a few "
    "hundred steps.",
    measured="The lengths of the sequences. It is a note.",
    fine="When the task needs them and training is fast enough.",
    fix="Downsample, truncate at the 95th percentile, or batch sequences of similar length together.",
    depth=80,
    thresholds={
        "steps": Threshold(500, "Beyond this, backpropagation through time is slow and rarely useful."),
        "tail": Threshold(2.0, "The longest sequence over the 95th percentile."),
    },
)
def long_sequences(exam: Exam, limits: Limits) -> Iterator[Finding]:
    lengths = exam.data.lengths.copy()
    lengths.sort()
    longest, usual = int(lengths[-1]), int(lengths[int(0.95 * (len(lengths) - 1))])
    evidence = {"longest": longest, "percentile_95": usual}
    if longest > limits["tail"] * usual and longest > 50:
        message = f"95% of the sequences have at most {usual:,} steps, but the longest has {longest:,}"
        yield Finding("note", "input", message, f"Truncate at {usual:,} steps, or batch by length.", evidence)
    elif longest > limits["steps"]:
        context = optional(lambda: exam.truncation.context)
        used = (
            f"; the last {context.steps} decide the answer" if context and 2 * context.steps < longest else ""
        )
        yield Finding(
            "note",
            "input",
            f"sequences have up to {longest:,} steps{used}",
            "Shorter ones would train faster.",
            evidence,
        )
