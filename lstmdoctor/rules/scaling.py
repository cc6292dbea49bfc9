"""Inputs and targets on a scale that the model cannot use."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from lstmdoctor.errors import optional
from lstmdoctor.results import Finding, Severity
from lstmdoctor.rules import harm
from lstmdoctor.rules.registry import Limits, Rule, Threshold
from lstmdoctor.rules.wording import feature_name, figure, number

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam
    from lstmdoctor.measure.rescaling import Rescaling


RAW_SIZE = 8.0


def _advice(exam: Exam, what: str, code: str) -> str:
    first = "If training scaled the data, scale it the same way here"
    if exam.data.scaling == "raw":
        first = (
            "If training scaled the data, add --scale standard, minmax or symmetric, with --scale-from TRAIN"
        )
    elif exam.rebuilt:
        first += "; if forward() does, add --model"
    return (
        f"{first}. Otherwise standardise {what} with the training set's mean and std, then retrain:\n{code}"
    )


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
        "size": Threshold(RAW_SIZE, "The root mean square of the largest feature. Scaled ones stay below 3."),
        "extreme": Threshold(50.0, "The same, where no harm was measured. Working models cope with 20."),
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
    mean, std = exam.inputs.mean, exam.inputs.std
    if mean is None or std is None:  # token ids, which are fine unless they are fed as numbers
        if first.input_size.size > 1:
            return
        mean, std = first.input_size, np.zeros(1)
    worst = int(np.hypot(mean, std).argmax())
    size = min(np.hypot(mean, std)[worst], first.input_size.max())
    # A short stretch of a min-max scaled series varies little too, but not around 0.
    faint = first.drive_spread < limits["faint"] and 0 < std.max() < (0.05 if size < 0.1 else 0.003)
    suspect = faint or size > limits["size"] / 3
    if not suspect and std.max() > 0.1:
        return
    hurt, gain = suspect and harm.is_hurt(exam), optional(lambda: harm.gain(exam))
    large = size > limits["size"] and first.drive > limits["drive"] / (1 + hurt)
    cure = (
        optional(lambda: _cure(exam.rescaling, suspect))
        if gain is not None and gain < harm.EXCELLENT_GAIN
        else None
    )

    severity: Severity = "error"
    unsettled = False
    if large or (cure and not faint):
        message = f"{feature_name(exam, worst)} has mean {number(mean[worst])} and std {number(std[worst])}"
        message += f", which pins {first.pinned:.0%} of the gate values of {name}" * (first.pinned > 0.05)
        if not hurt and not cure:
            excused = not harm.gain_below(exam, 0.97 if first.pinned > 0.9 else harm.EXCELLENT_GAIN)
            signs = first.pinned > limits["pinned"], size > limits["extreme"]
            severity = "warning" if all(signs) and not excused else "note"
            unsettled = any(signs) and not excused and severity == "note"
    elif faint and (hurt or cure or harm.gain(exam) < 0.5):
        message = (
            f"no feature has a std above {number(std.max())}, which moves the gates by "
            f"{first.drive_spread / 4:.1g}"
        )
    else:
        return

    code = "x = (x - train_x.mean((0, 1))) / train_x.std((0, 1))"
    if exam.data.padded:
        code = (
            "steps = train_x[train_mask]  # the real ones\nx[mask] = (x[mask] - steps.mean(0)) / steps.std(0)"
        )
    fix = _advice(exam, "each feature", code)
    if cure:
        scale, score = cure.scale, cure.scaled.measures[0]
        message += f"; with {scale} scaling, {score.metric} is {figure(score.value)}"
        how = (
            f"Add --scale {scale} --scale-from TRAIN"
            if exam.data.scaling
            else "Scale the data as in training"
        )
        fix = f"The model expects scaled input. {how}; no retraining is needed."
        fix += f" If forward() scales it, {harm.ADD_MODEL}." * bool(exam.rebuilt)
    evidence = {
        "feature": worst,
        "mean": mean[worst],
        "std": std[worst],
        "drive": first.drive,
        "share": first.pinned,
    }
    # On the wrong scale, another gate order can do better by chance.
    explains = ("gate-order",) * bool(cure and cure.scaled.gain > harm.EXCELLENT_GAIN)
    yield Finding(
        severity, "input", message, fix, evidence, retrain=not cure, unsettled=unsettled, explains=explains
    )


def _cure(trials: list[Rescaling], at_any_level: bool) -> Rescaling | None:
    """A trial in which scaling halves what the model lacks of a perfect score, if that is no trifle."""
    for trial in trials[: 1 + at_any_level]:
        before, after = trial.as_is.gain, trial.scaled.gain
        halves = after - before > max(harm.USEFUL_GAIN, (1 - max(before, 0)) / 2 - min(before, 0))
        if halves and harm.verdict_on(trial.scaled) == "yes":
            return trial
    return None


@Rule(
    "unscaled-target",
    "data",
    "The targets lie beyond the head's reach, or are too small to count",
    means="A state stays within ±1, so a linear head needs huge weights to reach targets in the hundreds. "
    "Training drives every unit to its limit to get near their mean, and the model ends up answering a "
    "constant. Or the model was trained on scaled targets and is now compared with raw ones. A "
    "target that is tiny, or far smaller than the others, is lost in the noise of training.",
    measured="The targets' range is compared with the outputs', and with the most that the last linear "
    "layer can give. A head at that limit is reported even beside a high R², if the targets beyond it cost "
    "a measurable part. A small target counts if its own R² is negative, though an untrained layer can "
    "predict it.",
    fine="When the model reaches them: that is never reported. From a checkpoint alone, outputs that "
    "follow the targets on another scale give only a note, as `forward()` may rescale them.",
    fix="Standardise the targets, retrain, and convert the predictions back.",
    depth=18,
    symptom_of=("unscaled-input", "gate-order"),
    thresholds={
        "size": Threshold(5.0, "The targets' root mean square; an untrained head reaches about this far."),
        "small": Threshold(
            0.02, "A target's std, by itself or over the largest one's; Adam jitters by 0.001."
        ),
        "missed": Threshold(0.2, "The share of targets that lie beyond every prediction."),
        "lost": Threshold(0.03, "The R² lost to targets beyond the head's limit; working models lose 0.015."),
    },
)
def unscaled_target(exam: Exam, limits: Limits) -> Iterator[Finding]:
    if exam.problem.kind != "regression":
        return
    yield from _too_small(exam, limits)
    if harm.gain(exam) > 1 - limits["lost"]:
        return
    targets, predicted, variation = exam.answers.target, exam.answers.predicted, exam.variation
    low, high, slack = float(predicted.min()), float(predicted.max()), 0.1 * targets.std()
    beyond = {low: (targets < low - slack).mean(), high: (targets > high + slack).mean()}
    missed, large = float(sum(beyond.values())), (targets**2).mean() ** 0.5 > limits["size"]
    piled = [end for end in beyond if (abs(predicted - end) <= 0.02 * (high - low)).mean() > limits["missed"]]
    # A ReLU, sigmoid or tanh on the output stops at 0 or ±1, whatever the weights.
    walled = any(min(abs(end), abs(abs(end) - 1)) < 0.03 and beyond[end] > limits["missed"] for end in piled)
    mediocre = missed > limits["missed"] and harm.gain(exam) < harm.EXCELLENT_GAIN
    if not (large or mediocre):
        return
    message = (
        f"the targets run from {number(targets.min())} to {number(targets.max())}, "
        f"but the predictions only from {number(low)} to {number(high)}"
    )
    evidence = {"share": missed, "reach": exam.head.reach, "correlation": variation.correlation}
    if mediocre and walled and variation.spread > 0.2:
        fix = (
            "Remove the ReLU, sigmoid or tanh from the output, or scale the targets into its range, then "
            "retrain."
        )
        guessed = exam.rebuilt is not None
        kind: Severity = "note" if guessed else "error"
        yield Finding(kind, "targets", message, fix, evidence, retrain=True, unsettled=guessed)
        if not guessed:
            return

    floor, ceiling = exam.head.reach or (np.nan, np.nan)
    straining = max(-low, high) > 0.7 * max(-floor, ceiling)
    within = targets.clip(floor, ceiling)
    lost = float(((targets - within) ** 2).mean() / targets.var())
    capped = straining and lost > limits["lost"] and missed > limits["missed"] / 4
    # A long tail that nothing foretells is out of reach too, but there the model does not try to follow.
    capped = capped and np.median(abs(predicted - within)[within != targets]) < 0.1 * (high - low)
    # A poor model's predictions shrink to the mean, however far its head could reach.
    shrunk = lost == 0 and not (piled or straining)
    if large and (capped or (mediocre and not shrunk and ((straining and lost > 0) or harm.is_hurt(exam)))):
        message += f", and the head can give at most {number(ceiling)}" * straining
        # A head that was trained on scaled targets is small, and follows them.
        rescaled = not straining and abs(variation.correlation) > 0.5 and max(-low, high) < 2 * limits["size"]
        severity: Severity = "note" if rescaled and exam.rebuilt and exam.data.scaling != "raw" else "error"
        fix = _advice(exam, "the targets", "y = (y - train_y.mean()) / train_y.std()")
        yield Finding(severity, "targets", message, fix, evidence, retrain=not rescaled)


def _too_small(exam: Exam, limits: Limits) -> Iterator[Finding]:
    spread, r_squared = exam.columns
    # Beside a larger target that is learned, or else by itself, where the errors must be as small.
    largest = spread.max() if r_squared[spread.argmax()] > harm.LITTLE_GAIN else 1 / np.sqrt(1 - r_squared)
    lost = (spread > 1e-9) & (spread < limits["small"] * largest) & (r_squared < -0.1)
    for column in np.flatnonzero(lost)[:1].tolist():
        fit = optional(partial(exam.untrained_fit_of, column))
        if fit is None or fit.skill.gain < harm.LITTLE_GAIN or harm.verdict_on(fit.skill) != "yes":
            return
        message = f"target {column} has a std of only {number(spread[column])}"
        message += f", beside {number(spread.max())} for another" * bool(spread.max() > spread[column])
        message += (
            f"; its R² is {figure(r_squared[column])}, where an untrained layer gets {figure(fit.skill.gain)}"
        )
        fix = _advice(exam, "each target", "y = (y - train_y.mean(0)) / train_y.std(0)")
        evidence = {"column": column, "std": spread[column], "r2": r_squared[column]}
        yield Finding("error" if exam.own else "warning", "targets", message, fix, evidence, retrain=True)
