"""Whether the model beats the trivial alternatives."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lstmdoctor.errors import Unavailable, optional
from lstmdoctor.results import Finding
from lstmdoctor.rules import harm
from lstmdoctor.rules.registry import ANY_CAUSE, Limits, Rule, Threshold
from lstmdoctor.rules.wording import against_baseline, feature_name, figure

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam

LEAST_SAVING = 0.03


@Rule(
    "no-skill",
    "data",
    "The model is no better than a trivial guess",
    means="Always answering the commonest class, or the mean, does as well. When another finding explains "
    "that, this one is listed as its symptom.",
    measured="Accuracy or R², with AUC or balanced accuracy where one class has over 65%, and "
    "cross-entropy for tokens at every step. It is reported only when no metric shows a significant gain "
    "and the sample is large enough to rule out a useful one. A rebuilt model's poor score alone is "
    "inconclusive, since its head is a guess, unless it gives every input the same, average answer.",
    fine="When the data differs from what the model was trained on, in its scaling, vocabulary or class "
    "numbering.",
    fix="Check that the data is prepared as in training and that labels line up with inputs. A loss that "
    "compares (N, 1) with (N,) broadcasts to (N, N) and teaches the mean. Then see whether the model can "
    "overfit a single batch.",
    depth=60,
    symptom_of=ANY_CAUSE,
)
def no_skill(exam: Exam, limits: Limits) -> Iterator[Finding]:
    harm.gain(exam)
    score = harm.score_of(exam.skill)
    assert score is not None
    constant = optional(lambda: harm.answers_a_constant(exam))
    if score.skill == "unknown" and not constant:
        hint = f" ({harm.ADD_MODEL})" if exam.rebuilt else ""
        raise Unavailable(
            f"on {score.samples:,} samples the score is neither clearly useful nor clearly trivial{hint}"
        )
    if score.skill == "yes":
        return
    message = against_baseline(score)
    fix = (
        "Check that the data is prepared as in training and that the labels line up, then try to overfit "
        "one batch."
    )
    evidence = {"metric": score.metric, "value": score.value, "baseline": score.baseline}
    if constant:
        spread = evidence["spread"] = exam.variation.spread
        message += f"; the predictions have only {spread:.1%} of the targets' spread"
        slip = "Reading the padding or mixing" if exam.data.padded else "Mixing"
        fix = f"{slip} up rows in forward() teaches a constant too ({harm.ADD_MODEL}). " * bool(exam.rebuilt)
        fix += (
            "Check that the labels line up with the inputs and that the loss compares equal shapes, then "
            "retrain"
        )
        fix += ":\nloss = criterion(output.view_as(y), y)" if exam.problem.kind == "regression" else "."
    yield Finding("error", "model", message, fix, evidence)


@Rule(
    "lagged-copy",
    "data",
    "The forecast only repeats the last value",
    means="On a slowly moving series, copying the last input gives a high R² and a plot that looks right, "
    "one step late. The model has learned that copy and nothing more.",
    measured="The input feature nearest to the target is taken as a forecast. The model must track it and "
    "fail to beat it, or barely beat it where an untrained layer does far better. With a rebuilt head "
    "or fitted scaling, its forecast must also hold next to nothing "
    "about the coming change, which no error of scale affects.",
    fine="If the series is a random walk, no model will do better; but then none is needed.",
    fix="Predict the change, `y[t+1] − y[t]`, and always report the score of repeating the last value "
    "beside the model's.",
    depth=50,
    symptom_of=(
        "gate-order",
        "batch-mixing",
        "single-step",
        "unscaled-input",
        "unscaled-target",
        "padded-readout",
        "saturated-gates",
        "exploding-gradient",
        "recurrent-init",
        "untrained-weights",
        "cell-growth",
    ),
    thresholds={
        "saving": Threshold(
            LEAST_SAVING, "The share of the copy's squared error that a real forecast saves, at least."
        ),
        "tracking": Threshold(0.9, "The correlation of the forecast with the last value."),
        "foresight": Threshold(0.35, "The partial correlation with the target that shows a real forecast."),
    },
)
def lagged_copy(exam: Exam, limits: Limits) -> Iterator[Finding]:
    copy = exam.persistence
    if copy is None:
        return
    if not copy.exact and (copy.tracking < limits["tracking"] or copy.saved.value > 3 * limits["saving"]):
        return
    # A slight lead is worth having only where little more is to be had.
    slight = not copy.exact and copy.saved.value > limits["saving"]
    if slight and (copy.tracking < 0.98 or not harm.trails_untrained(exam)):
        return
    if len(copy.answers) < 3 * harm.FEWEST_SAMPLES:
        raise Unavailable("too few samples to compare with repeating the last value")
    guessed = exam.rebuilt is not None or exam.data.scaling == "fitted"
    if not copy.exact and copy.foresight > limits["foresight"] and (guessed or copy.saved.value < -1):
        raise Unavailable(
            f"the forecast trails a repeat of the last value (R² {figure(copy.r_squared)}) yet foresees "
            "changes, so its scale or offset is off"
        )
    if exam.data.scaling == "fitted" and copy.saved.value < -0.5 and copy.tracking < 0.98:
        raise Unavailable("the forecast is far off, as it would be under another scaling than training's")
    if harm.gain(exam) < 0 < copy.r_squared and guessed:
        raise Unavailable("the outputs are on another scale than the targets")
    if harm.predictions_are_flat(exam):
        return
    feature = feature_name(exam, copy.feature)
    message = (
        f"the forecast follows the last value of {feature} (correlation {figure(copy.tracking)}): "
        f"R² {figure(exam.skill.gain)}, while just repeating that value gives {figure(copy.r_squared)}"
    )
    fix = (
        "Predict the change, retrain, and keep the model only if it beats the copy. Check too that each "
        "target lies after its window"
    )
    fix += (
        "."
        if exam.problem.per_step
        else f":\ny = (y.reshape(len(y), -1) - x[:, -1, [{copy.feature}]]).view_as(y)"
    )
    if copy.r_squared > 1 - 1e-9:
        message = (
            f"each target is the last value of {feature} in its own window, so there is nothing to forecast"
        )
        fix = (
            "Take each target from the step after its window, then retrain:\n"
            "x, y = series[i : i + window], series[i + window]"
        )
    yield Finding(
        "error",
        "model",
        message,
        fix,
        {
            "r2": exam.skill.gain,
            "persistence_r2": copy.r_squared,
            "tracking": copy.tracking,
            "foresight": copy.foresight,
        },
        retrain=True,
        explains=("short-memory",) * copy.exact,  # a copy needs no memory
    )


@Rule(
    "pooling-suffices",
    "data",
    "A linear model on the mean of the inputs does as well",
    means="Order may not matter for this task, or the model has not learned to use it.",
    measured="A ridge regression on each sequence's mean input, or token frequencies, scored leave-one-out "
    "on the same sequences as the model. It is a note.",
    fine="When you need the recurrent model for other data, or for streaming.",
    fix="Try mean pooling with a linear head as your baseline.",
    depth=81,
)
def pooling_suffices(exam: Exam, limits: Limits) -> Iterator[Finding]:
    fit = optional(lambda: exam.pooled_input_fit) if exam.skill.measures else None
    if fit is None or harm.verdict_on(fit.skill) != "yes" or harm.verdict_on(exam.skill) != "yes":
        return
    pooled, model = fit.skill.measures[0], fit.model_skill.measures[0]
    if pooled.value >= model.value:
        yield Finding(
            "note",
            "model",
            f"a linear fit on the inputs' mean over time has {pooled.metric} {figure(pooled.value)}; the "
            f"model has {figure(model.value)}" + " at its best offset and scale" * (model.metric == "R²"),
            "Try mean pooling with a linear head as a baseline.",
            {"metric": pooled.metric, "pooled": pooled.value, "model": model.value},
        )
