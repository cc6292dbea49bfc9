"""What the weights show of their initialisation and training."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lstmdoctor.errors import optional
from lstmdoctor.results import Finding, Severity
from lstmdoctor.rules import harm
from lstmdoctor.rules.draws import (
    GONE,
    LARGE,
    as_drawn,
    decay_shows,
    drawn_large,
    never_trained,
    recurrence_untrained,
)
from lstmdoctor.rules.registry import Limits, Rule, Threshold
from lstmdoctor.rules.wording import in_code, number

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam
    from lstmdoctor.measure.weights import Matrix, Weights


def _untouched(weights: Weights, limits: Limits) -> list[str]:
    if never_trained(weights) and weights.recurrent.growth >= GONE:
        return ["weight_ih", "weight_hh"]
    recurrent = recurrence_untrained(weights) and weights.recurrent.growth >= GONE
    if not recurrent and weights.slice_scores.max() > limits["correlation"]:
        return []
    return ["weight_ih"] * as_drawn(weights.input, 32 if recurrent else 1000) + ["weight_hh"] * recurrent


@Rule(
    "untrained-weights",
    "weights",
    "A matrix was never trained, or has decayed to nothing",
    means="No gradient reached the matrix: it was frozen or left out of the optimizer, the checkpoint was "
    "saved before training, the learning rate was far too low, or the layer only ever saw one step. In the "
    "top reverse layer it means that the head reads `out[:, -1]`, where that direction has seen a single "
    "step.",
    measured="PyTorch draws weights uniformly within ±1/√H. Any training pushes some entries past that "
    "bound and blurs the draw's sharp edge, so a matrix that keeps both, or is still exactly orthogonal, "
    "is untouched; so is a layer whose biases are still constant. One that has barely left the bound is "
    "reported only when the model does poorly. Weight decay shows in the spectral norm, since a working "
    "model may have many idle units: it must be far below the default draw's in every layer, or the "
    "weights must have shrunk in a model that trails an untrained layer.",
    fine="In a model built fresh, which is not checked, and in a reservoir that is frozen on purpose.",
    fix="Give the optimizer all of `model.parameters()`, feed whole sequences, and save after training.",
    depth=38,
    symptom_of=(
        "batch-mixing",
        "single-step",
        "unused-layer",
        "bidirectional-readout",
        "unscaled-input",
        "padded-readout",
        "stale-gradients",
    ),
    thresholds={
        "correlation": Threshold(4.5, "Slices that correlate with a z score above this have been trained."),
        "decayed": Threshold(0.02, "Real working models have 0.9 to 12 times their initial size."),
        "shrunk": Threshold(0.7, "The size of weight_hh in every layer; real working models have 0.86."),
        "halved": Threshold(0.4, "The same, from which it is a warning if it hurts, and else a doubt."),
        "weak": Threshold(0.65, "The spectral norm: 1.15 by default, 0.95 in a working model under decay."),
        "barely": Threshold(1.15, "The largest entry, over 1/√H; a hundred Adam steps at 0.001 go further."),
    },
)
def untrained_weights(exam: Exam, limits: Limits) -> Iterator[Finding]:
    if exam.fresh:
        return
    every = [weights for module in exam.modules.values() for weights in module]
    poor = optional(lambda: harm.is_poor(exam) or harm.is_outdone(exam, harm.LITTLE_GAIN))
    barely = all(
        max(w.recurrent.largest, w.input.largest) < limits["barely"] and w.recurrent.growth > 0.9
        for w in every
    )
    if barely and harm.trails_untrained(exam, margin=0.4, any_head=False):
        poor = True
    if shrunken := _shrunken(exam, every, limits):
        yield shrunken
        if shrunken.severity != "note":
            return
    for weights in every:
        parts, matrix = _untouched(weights, limits), weights.recurrent
        if parts and not (poor and barely and parts == ["weight_hh"]):
            complaint = _as_initialised(weights, parts, exam.modules[weights.layer.module], limits)
        elif matrix.growth < limits["decayed"] and _only_last_step_read(
            weights, exam.modules[weights.layer.module]
        ):
            complaint = _last_step_complaint(weights, "has decayed to nothing")
        elif matrix.growth < (limits["decayed"] if poor is not False or harm.is_hurt(exam) else GONE):
            complaint = _decayed("weight_hh", matrix)
        elif weights.input.growth < GONE**2:  # huge inputs call for tiny weights
            complaint = _decayed("weight_ih", weights.input)
        elif weights.layer.hidden_size > 1 and weights.units_identical:
            complaint = (
                "all units have the same weights, as a constant initialisation leaves them",
                "Initialise the weights at random, as PyTorch does by default, then retrain.",
            )
        elif poor and barely:
            complaint = (
                f"the weights have barely left their initial range (largest {matrix.largest:.2f} of 1/√H)",
                "Raise the learning rate to 0.001 or more with Adam, or 0.01 with SGD, and train for longer.",
            )
        else:
            continue
        evidence = {"matrices": parts, "growth": matrix.growth, "largest": matrix.largest}
        yield Finding("error" if poor else "warning", weights.layer.name, *complaint, evidence, retrain=True)


def _shrunken(exam: Exam, every: list[Weights], limits: Limits) -> Finding | None:
    """Weight decay that has worn down every layer's recurrence, but not to nothing."""
    weights = max(every, key=lambda each: each.recurrent.growth)
    growth = weights.recurrent.growth
    if not GONE < growth < limits["shrunk"] or any(each.units_identical for each in every):
        return None
    slices = weights.slice_growth[1]
    if slices.max() > 0.9 and slices.min() < limits["decayed"]:
        return None  # decay would have worn the other slices too
    if not decay_shows(weights) or (gain := optional(lambda: harm.gain(exam))) is None:
        return None
    norm = max(float(each.singular_values.max()) for each in every)
    proof = harm.may_trail_untrained(exam)
    severity: Severity = "note"
    if norm < limits["weak"] or (growth < limits["halved"] and harm.is_hurt(exam, harm.USEFUL_GAIN)):
        severity = "error" if harm.is_hurt(exam) else "warning"
    suspect = severity != "note" or norm < 1.15 or (growth < limits["halved"] and gain < harm.GOOD_GAIN)
    if not proof and (gain > harm.EXCELLENT_GAIN or not suspect):
        return None
    message, fix = _decayed("weight_hh", weights.recurrent)
    message += f", with a spectral norm of {norm:.2f}" + f"; {proof}" * bool(proof)
    evidence = {"matrices": ["weight_hh"], "growth": growth, "spectral_norm": norm}
    return Finding(
        severity,
        weights.layer.name,
        message,
        fix,
        evidence,
        retrain=True,
        unsettled=severity == "note",
        explains=("short-memory",),
    )


def _as_initialised(
    weights: Weights, parts: list[str], module: list[Weights], limits: Limits
) -> tuple[str, str]:
    """The message and the fix."""
    if len(parts) > 1 and weights.layer.index and not _untouched(module[0], limits):
        return (
            "this layer is still as initialised, though the first one is trained: it is frozen, or nothing "
            "reads it",
            "If the head reads h_n[0], which is the first layer's state, read h_n[-1]. Otherwise check "
            "that the optimizer has its parameters. Then retrain.",
        )
    if parts != ["weight_hh"]:
        return (
            f"{' and '.join(parts)} {'are' if len(parts) > 1 else 'is'} still as initialised",
            "Check that the layer's output is used, that the optimizer has its parameters, that the "
            "learning rate is not far below 0.001, and that the checkpoint was saved after training. Then "
            "train for longer.",
        )
    if _is_top_reverse(weights, module) and not _untouched(module[-2], limits):
        return _last_step_complaint(weights, "never changed")
    return (
        "weight_hh is still as it was initialised, so the layer has learned nothing about order",
        "Feed sequences longer than one step as (batch, time, features), check that weight_hh is not "
        "frozen, then retrain.",
    )


def _is_top_reverse(weights: Weights, module: list[Weights]) -> bool:
    return weights.layer.reverse and weights is module[-1]


def _only_last_step_read(weights: Weights, module: list[Weights]) -> bool:
    """The top reverse layer is in use, but not its recurrence, while that of the forward one is."""
    return _is_top_reverse(weights, module) and min(weights.input.growth, module[-2].recurrent.growth) > 0.3


def _last_step_complaint(weights: Weights, fate: str) -> tuple[str, str]:
    state = "(h_n, _)" if weights.layer.cell.kind == "lstm" else "h_n"
    return (
        f"weight_hh {fate}: the head reads the last position, where this direction has seen one step",
        "Read both directions' final states, then retrain:\n"
        f"_, {state} = {in_code(weights.layer.module)}(x)\n"
        "last = torch.cat([h_n[-2], h_n[-1]], dim=1)",
    )


def _decayed(name: str, matrix: Matrix) -> tuple[str, str]:
    return (
        f"{name} has decayed to {number(matrix.growth)} of its initial size"
        if matrix.growth
        else f"{name} is all zeros",
        "Unless it started near 0, weight decay has outweighed its gradient. Check that sequences "
        "are longer than one step, turn off the weight decay or use AdamW, and retrain.",
    )


@Rule(
    "recurrent-init",
    "weights",
    "The recurrent weights start far from orthogonal",
    means="An orthogonal recurrent matrix passes gradient back without shrinking or stretching it. A "
    "spectral norm far above 1 invites exploding gradients.",
    measured="The singular values of each slice of `weight_hh`. It is a note for a freshly built model. A "
    "trained matrix that is many times its default size, and still has the even spread of a random draw, "
    "started that large: this is a warning unless the score is good, or, where the mark is plain, "
    "excellent.",
    fine="On short sequences PyTorch's default trains well.",
    fix="Initialise each slice with `nn.init.orthogonal_`.",
    depth=36,
    symptom_of=("exploding-gradient", "saturated-gates"),
    thresholds={
        "distance": Threshold(0.3, "The singular values' mean distance from 1; the default draw has 0.5."),
        "size": Threshold(
            LARGE, "Over the default. Xavier's rule gives 1.1, an orthogonal draw 1.7 and He's 2.4."
        ),
    },
)
def recurrent_init(exam: Exam, limits: Limits) -> Iterator[Finding]:
    for module in exam.modules.values():
        if exam.fresh:
            weights = max(module, key=lambda each: abs(each.singular_values - 1).mean())
            if (
                abs(weights.singular_values - 1).mean() > limits["distance"]
                and weights.orthogonality_error > 1e-3
            ):
                yield _orthogonal_advice("note", weights, "orthogonal ones are all 1", "For long sequences")
        elif large := [each for each in module if drawn_large(each, limits["size"])]:
            plainly = large[0].recurrent.growth > 3 * large[0].input.growth
            proof = harm.trails_untrained(exam, harm.USEFUL_GAIN / 3 if plainly else harm.SHORTFALL)
            gain = optional(lambda: harm.gain(exam))
            mediocre = gain is not None and gain < (harm.EXCELLENT_GAIN if plainly else 0.6)
            size = f"it was drawn at {number(round(large[0].recurrent.growth))} times its default size"
            severity: Severity = "warning" if proof or mediocre else "note"
            how = "Initialise it orthogonally, and retrain"
            finding = _orthogonal_advice(severity, large[0], "; ".join(filter(None, [size, proof])), how)
            finding.unsettled = severity == "note" and gain is not None and gain < harm.EXCELLENT_GAIN
            yield finding


def _orthogonal_advice(severity: Severity, weights: Weights, remark: str, how: str) -> Finding:
    layer, values = weights.layer, weights.singular_values
    return Finding(
        severity,
        layer.name,
        f"weight_hh has singular values from {values.min():.2f} to {values.max():.2f}; {remark}",
        f"{how}:\nfor name, weight in {in_code(layer.module)}.named_parameters():\n"
        '    if "weight_hh" in name: nn.init.orthogonal_(weight)',
        {
            "spectral_norm": dict(zip(layer.cell.slices, values[:, -1].tolist(), strict=True)),
            "distance": float(abs(values - 1).mean()),
        },
    )
