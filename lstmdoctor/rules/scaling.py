"""Inputs and targets on a scale that the model cannot use."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from lstmdoctor.errors import Unavailable, optional
from lstmdoctor.results import Finding, Severity
from lstmdoctor.rules import harm
from lstmdoctor.rules.registry import Limits, Rule, Threshold
from lstmdoctor.rules.wording import feature_name, figure, number

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam
    from lstmdoctor.measure.rescaling import Rescaling

_SCALE_TABLE = (
    "If the model was trained on scaled values, add --scale standard or --scale minmax, with --scale-from "
    "TRAIN. Otherwise "
)


def _advice(exam: Exam, what: str, code: str) -> str:
    lead = (
        _SCALE_TABLE
        if exam.data.scaling == "raw"
        else "If training scaled the data, scale it the same way here. Otherwise "
    )
    return f"{lead}standardise {what} with the training set's mean and std, then retrain:\n{code}"


@Rule(
    "unscaled-input",
    "data",
    "Features are too large or too small for the gates",
    means="A feature in the hundreds pushes every gate to 0 or 1, where no gradient flows, and drowns the "
    "others. Features in the thousandths barely move the gates. Either the model was trained that way, or "
    "it was trained on scaled values and has now been given raw ones.",
    measured="On what the first recurrent layer really receives, so scaling inside your own `forward()` "
    "counts: the size of each feature, the input's share of the pre-activations, and the share of gate "
    "values at the rails. The model is also scored on scaled input: if that cures it, it needs no "
    "retraining.",
    fine="When the model scores well in spite of it; that is a note.",
    fix="Standardise each feature with the training set's mean and std, and retrain. For a table, "
    "`--scale` applies the scaling.",
    depth=16,
    thresholds={
        "size": Threshold(8.0, "The root mean square of the largest feature. Scaled ones stay below 3."),
        "drive": Threshold(
            3.0, "The input's share of the pre-activations; a sigmoid is flat beyond about 4."
        ),
        "pinned": Threshold(
            0.5, "Gate values at the rails, from which a model that has some skill is accused."
        ),
        "faint": Threshold(
            0.02, "The std of the input's share of the pre-activations, too small to learn from."
        ),
    },
)
def unscaled_input(exam: Exam, limits: Limits) -> Iterator[Finding]:
    name, first = next(iter(exam.activity.items()))
    inputs, gain = exam.inputs, optional(lambda: harm.gain(exam))
    if inputs.mean is None or inputs.std is None:
        if first.input_size.size > 1:  # an embedding
            return
        mean, std = first.input_size, first.input_size * 0
    else:
        mean, std = inputs.mean, inputs.std
    sizes = (mean**2 + std**2) ** 0.5
    worst = int(sizes.argmax())
    hurt = harm.is_hurt(exam)
    evidence = {
        "feature": worst,
        "mean": mean[worst],
        "std": std[worst],
        "drive": first.drive,
        "share": first.pinned,
    }
    described = f"{feature_name(exam, worst)} has mean {number(mean[worst])} and std {number(std[worst])}"
    fix = _advice(exam, "each feature", "x = (x - train_x.mean((0, 1))) / train_x.std((0, 1))")

    size, retrain = min(sizes[worst], first.input_size.max()), True
    large = size > limits["size"] and first.drive > limits["drive"] / (1 + hurt)
    faint = inputs.std is not None and first.drive_spread < limits["faint"] and 0 < std.max() < 0.05
    odd = large or faint or size > limits["size"] / 3
    trial = (
        optional(lambda: exam.rescaling) if odd and gain is not None and gain < harm.EXCELLENT_GAIN else None
    )
    cured = trial is not None and _cures(trial)

    severity: Severity = "error"
    if large or (cured and not faint):
        message = f"{described}, which pins {first.pinned:.0%} of the gate values of {name}"
        if not hurt and not cured:
            level = 0.97 if first.pinned > 0.9 else harm.EXCELLENT_GAIN
            severity = (
                "warning" if first.pinned > limits["pinned"] and harm.gain_below(exam, level) else "note"
            )
    elif faint and gain is None:
        raise Unavailable("the features are tiny, and it needs labels to tell whether that hurts")
    elif faint and (hurt or cured or harm.gain(exam) < 0.5):
        message = (
            f"no feature has a std above {number(std.max())}, which moves the gates by "
            f"{first.drive_spread / 4:.1g}"
        )
    else:
        return
    if trial and cured:
        best, retrain = trial.scaled.measures[0], False
        message += f"; with {trial.scale} scaling, {best.metric} is {figure(best.value)}"
        how = (
            f"Add --scale {trial.scale}, with --scale-from TRAIN"
            if exam.data.scaling
            else "Scale the data as in training"
        )
        fix = f"The model expects scaled input. {how}; no retraining is needed."
    if exam.rebuilt:
        fix = (
            fix.replace(":\n", " (or, if forward() scales it, add --model):\n", 1)
            if retrain
            else f"{fix} If forward() scales it, {harm.ADD_MODEL}."
        )
    yield Finding(severity, "input", message, fix, evidence, retrain=retrain)


def _cures(trial: Rescaling) -> bool:
    """Scaling halves what the model lacks of a perfect score, and that is not a trifle."""
    before, after = trial.as_is.gain, trial.scaled.gain
    return harm.verdict_on(trial.scaled) == "yes" and after - before > max(harm.USEFUL_GAIN, (1 - before) / 2)


@Rule(
    "unscaled-target",
    "data",
    "The targets lie beyond the head's reach",
    means="A state stays within ±1, so a linear head needs huge weights to reach targets in the hundreds. "
    "Training drives every unit to its limit to get near their mean, and the model ends up answering a "
    "constant. Or the model was trained on scaled targets and is now compared with raw ones.",
    measured="The targets' range is compared with the outputs', and with the most that the last linear "
    "layer can give.",
    fine="When the model reaches them: that is never reported. From a checkpoint alone, outputs that "
    "follow the targets on another scale give only a note, as `forward()` may rescale them.",
    fix="Standardise the targets, retrain, and convert the predictions back.",
    depth=18,
    symptom_of=("unscaled-input", "gate-order"),
    thresholds={
        "size": Threshold(5.0, "The targets' root mean square; an untrained head reaches about this far."),
        "missed": Threshold(0.2, "The share of targets that lie beyond every prediction."),
    },
)
def unscaled_target(exam: Exam, limits: Limits) -> Iterator[Finding]:
    if exam.problem.kind != "regression" or harm.gain(exam) > harm.EXCELLENT_GAIN:
        return
    targets, predicted, variation = exam.answers.target, exam.answers.predicted, exam.variation
    low, high = float(predicted.min()), float(predicted.max())
    slack = 0.1 * targets.std()
    missed = float(((targets < low - slack) | (targets > high + slack)).mean())
    if missed < limits["missed"]:
        return
    reach = variation.reach
    straining = reach is not None and max(-low, high) > 0.7 * max(-reach[0], reach[1])
    capped = (
        max(np.isclose(predicted, end, 0, 0.02 * (high - low)).mean() for end in (low, high))
        > limits["missed"]
    )
    # A ReLU, sigmoid or tanh on the output stops at 0 or ±1, whatever the weights.
    stops = [
        end
        for end, beyond in ((low, targets < low - slack), (high, targets > high + slack))
        if beyond.mean() > limits["missed"] / 2
    ]
    walled = (
        exam.own
        and capped
        and variation.spread > 0.2
        and bool(stops)
        and all(min(abs(end), abs(abs(end) - 1)) < 0.03 for end in stops)
    )
    if (targets**2).mean() ** 0.5 < limits["size"] and not walled:
        return
    roomy = reach is not None and reach[0] < targets.min() and targets.max() < reach[1] and not capped
    if roomy or not (straining or harm.is_hurt(exam) or walled or (capped and harm.gain(exam) < 0.7)):
        return
    message = (
        f"the targets run from {number(targets.min())} to {number(targets.max())}, "
        f"but the predictions only from {number(low)} to {number(high)}"
    )
    message += (
        f", and the head can give at most {number(variation.reach[1])}"
        if straining and variation.reach
        else ""
    )
    # A head that was trained on scaled targets is small, and follows them.
    rescaled = (
        not (straining or walled)
        and abs(variation.correlation) > 0.5
        and max(-low, high) < limits["size"] * 2
    )
    severity: Severity = "note" if rescaled and exam.rebuilt and exam.data.scaling != "raw" else "error"
    evidence = {"share": missed, "reach": variation.reach, "correlation": variation.correlation}
    fix = _advice(exam, "the targets", "y = (y - train_y.mean()) / train_y.std()")
    if walled:
        fix = (
            "Remove the ReLU, sigmoid or tanh from the output, or scale the targets into its range, then "
            "retrain."
        )
    yield Finding(severity, "targets", message, fix, evidence, retrain=not rescaled)
