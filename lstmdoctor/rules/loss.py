"""Rules on how the loss behaved over a training run."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from lstmdoctor.errors import Unavailable
from lstmdoctor.results import Finding, Severity
from lstmdoctor.rules.registry import ANY_CAUSE, Limits, Rule, Threshold
from lstmdoctor.rules.watched import SWOLLEN, first_non_finite

if TYPE_CHECKING:
    from lstmdoctor.measure.curves import Run, Shape

NOISE = "a change must be this many standard deviations of the curve's own noise"
STUCK_FALL = 0.05
LOWER_RATE = "Divide the learning rate by 10, and retrain."


def _finding(severity: Severity, message: str, fix: str, **evidence: float | None) -> Finding:
    return Finding(severity, "run", message, fix, evidence, retrain=True)


def _swelling(run: Run, limits: Limits) -> str:
    growth = run.weight_growth or 0
    return (
        f"; the recurrent weights are {growth:,.0f}× their initial size"
        if growth >= limits["swollen"]
        else ""
    )


def _accuracy(run: Run) -> float | None:
    """How well the model does in the end, from 0 to 1, where that is known."""
    score = run.model.score if run.model else None
    if score and score.skill == "no":
        return 0.0
    if score and score.skill == "yes":
        return 1.0 if score.metric == "cross-entropy" else score.value
    if run.accuracy is None:
        return None
    # One that never moves belongs to a model that always gives the same answer.
    frozen = (run.accuracy.y == run.accuracy.end).mean() > 0.8 and run.accuracy.end < 0.99
    return 0.0 if frozen and run.accuracy.points >= 5 else run.accuracy.end


def _chance(loss: Shape) -> str:
    classes = round(math.exp(min(loss.end, 10)))
    near = 2 <= classes <= 20 and abs(loss.end / math.log(classes) - 1) < 0.01
    return f", the cross-entropy of guessing among {classes} classes" if near else ""


@Rule(
    id="loss-diverged",
    group="training",
    summary="The loss turned NaN or infinite, or rose and did not come back",
    means="An update was large enough to throw the weights out of the region where the model worked. The "
    "usual causes are an exploding gradient, a learning rate that is too high, and inf or huge inputs.",
    measured="The loss is not finite at the end of the log; or its last level has given up half of what the "
    "run had gained, or is far above its best after a spike past the starting loss. With `watch`, the finding "
    "says where the first non-finite value arose.",
    fine="Minibatch noise, a spike that the run recovers from, and the rises after warm restarts are not "
    "divergence. Nor is a training loss that rises while the validation loss holds, as under a curriculum.",
    fix="Go back to a checkpoint from before the rise. Clip the gradient's norm at 1–5, lower the learning "
    "rate, and look for inf or huge values in the data.",
    depth=4,
    symptom_of=("non-finite-input", "stale-gradients"),
    thresholds={
        "lost": Threshold(0.5, "share of the run's gain; runs that ended on a warm restart lost under 0.2"),
        "above_best": Threshold(3, "times the best loss, after a spike past the starting loss"),
        "noise": Threshold(4, NOISE),
        "swollen": SWOLLEN,
    },
)
def loss_diverged(run: Run, limits: Limits) -> Iterator[Finding]:
    clip = f"torch.nn.utils.clip_grad_norm_(model.parameters(), {run.clip_at or 1.0:g})  # before optimizer.step()"
    fix = f"Clip the gradient, lower the learning rate, and look for inf or huge inputs.\n{clip}"
    if finding := first_non_finite(run, fix):
        yield finding
        return
    if run.breaks.keys() & {run.main, "validation"}:
        name = run.main if run.main in run.breaks else "validation"
        at, before = run.breaks[name], run.shapes.get(name)
        message = (
            f"the {'training' if name == 'train' else name} loss is NaN or inf from {run.log.label(at)} on"
        )
        if before and before.y[-1] > before.lowest + before.scale / 4:
            message += f", after rising from {before.lowest:.3g} to {before.y[-1]:.3g}"
        yield _finding("error", message, fix, onset=at)
        return

    loss, validation = run.shapes[run.main], run.validation
    if loss.points < 3:
        raise Unavailable(f"too few losses to show a trend ({loss.points})")
    holds = validation and validation.means[-1] - validation.best < 0.1 * validation.scale
    if not holds and (end := _risen_to(loss, limits)) is not None:
        at = loss.rose_at(min(loss.best + end, loss.best + max(loss.start, 2 * abs(loss.best))) / 2)
        message = f"the loss rose from {loss.best:.3g} at {run.log.label(at)}, and ends at {end:.3g}"
        yield _finding("error", message + _swelling(run, limits), fix, onset=at, best=loss.best, end=end)
    elif skipped := len(run.log.curves[run.main].y) - loss.points:
        message = f"{skipped:,} of the logged losses are NaN or inf, and the run went on"
        yield _finding("note", message, "Look for empty, fully masked or corrupt batches.", count=skipped)


def _risen_to(loss: Shape, limits: Limits) -> float | None:
    gain, rise, margin = loss.start - loss.best, loss.end - loss.best, limits["noise"] * loss.noise
    if loss.means[-1] > max(loss.start + 3 * abs(loss.start) + margin, loss.peak / 2):
        return float(loss.means[-1])  # still exploding when the log ends
    had_learned = gain > 0.1 * abs(loss.start)
    unlike_a_restart = rise > 1.5 * loss.rebound or loss.fall <= 0
    gave_up = had_learned and gain > margin / 2 and rise > limits["lost"] * gain and unlike_a_restart
    climbs = loss.fall < -0.3 and loss.drift(0) < -0.4
    stays_up = loss.means[-3:].min() > limits["above_best"] * loss.best > 0 and rise > 0.05 * gain
    spiked = had_learned and loss.peak > 1.5 * loss.start and stays_up
    return loss.end if spiked or (rise > margin and (gave_up or climbs)) else None


@Rule(
    id="loss-stuck",
    group="training",
    summary="The loss never left its starting value",
    means="The model learned nothing. A learning rate far too high saturates the gates, one far too low moves "
    "nothing, gradients that are never zeroed swamp the updates, and labels may not match their inputs.",
    measured="The last level of the training loss is under 5% below the first, it is no longer falling, and "
    "neither the validation loss nor the accuracy improved. The size of the recurrent weights tells a rate "
    "that is too high from one that is too low.",
    fine="A loss that falls slowly but steadily is not stuck. A log that starts late or with a tiny loss, or "
    "that belongs to an accurate model, may come from fine-tuning; it gets a note.",
    fix="Divide the learning rate by 10 if the weights have swollen, and multiply it by 10 if they have not "
    "moved. Check `zero_grad`, scale the inputs, and see whether the model can fit a single batch.",
    depth=52,
    symptom_of=ANY_CAUSE,
    thresholds={
        "fall": Threshold(
            STUCK_FALL, "share of the starting loss; learning only the class shares gave up to 0.04"
        ),
        "swollen": SWOLLEN,
    },
)
def loss_stuck(run: Run, limits: Limits) -> Iterator[Finding]:
    if not _is_stuck(run, limits["fall"]):
        return
    loss, swelling, accuracy = run.loss, _swelling(run, limits), _accuracy(run)
    message = (
        f"the loss never improves on its start: {loss.start:.3g} at first and {loss.end:.3g} at "
        f"{run.log.label(loss.x[-1])}{_chance(loss)}{swelling}"
    )
    updates = [float(size) for _, size in run.sampled("update")]
    if swelling or loss.peak > 2 * loss.start > 0:
        fix = LOWER_RATE
    elif updates and max(updates) < 1e-4:
        message += f"; no sampled update changed the weights by more than {max(updates):.1g} of their size"
        fix = "Raise the learning rate, and call zero_grad() before backward(), not between it and step()."
    else:
        fix = "Try a learning rate 10× lower, then 10× higher; check zero_grad(), the inputs' scale and the labels."
    started_late = run.log.unit == "epoch" and loss.x[0] > 2
    tiny = loss.end < 0.01 or started_late
    may_be_trained = tiny if accuracy is None else accuracy >= 0.8
    severity: Severity = "note" if may_be_trained and not swelling else "error"
    yield _finding(severity, message, fix, start=loss.start, end=loss.end, weight_growth=run.weight_growth)


def _is_stuck(run: Run, fall: float) -> bool:
    loss, validation, accuracy = run.loss, run.validation, run.accuracy
    fell = loss.fall > loss.fall_error and loss.fall + loss.fall_error > fall
    too_noisy = max(loss.fall, 0) + 2 * loss.fall_error > (5 if run.log.by_batch else 2) * fall
    too_noisy &= loss.fall > -0.1 - 2 * loss.fall_error
    just_begun = run.log.by_batch and loss.x[-1] < 100 and run.log.unit == "step"
    falling = loss.drift(0.5) > max(fall / 2.5, 3 * loss.noise / loss.scale) or (
        just_begun and loss.drift(0) > 0.01
    )
    once_fell = (loss.start - loss.best) / loss.scale > 2 * fall + 4 * loss.fall_error
    validation_fell = validation and validation.fall > max(fall, 2 * validation.fall_error)
    accuracy_rose = accuracy and accuracy.end - accuracy.start > 0.1 + 2 * accuracy.noise and _accuracy(run)
    return not (
        fell or too_noisy or falling or once_fell or (loss.fall > 0 and validation_fell) or accuracy_rose
    )


@Rule(
    id="loss-plateau",
    group="training",
    summary="The loss fell a little, then stayed flat and high",
    means="The model learned what is easy, such as the mean or the last few steps, and no more. In a "
    "recurrent model that is typical of a long-range dependence that the gradient does not reach.",
    measured="The training loss is flat over the last half of the run with much of it left, and there is a "
    "sign that this is not convergence: low or unmoving accuracy, no skill on `--data`, swollen weights, most "
    "of the starting loss left, or a fall that was over at once. Without such a sign it is a note.",
    fine="A run that converged is not on a plateau. Noisy labels put a floor under the loss, which a log of "
    "losses alone cannot tell from a plateau: log the accuracy too, or pass `--data`.",
    fix="Start the forget bias at 1 or more, shorten the sequences, or add attention or pooling. If the "
    "weights have swollen, lower the learning rate.",
    depth=54,
    symptom_of=ANY_CAUSE,
    thresholds={
        "flat": Threshold(0.02, "share of the loss: the slope and noise that a dead flat curve may have"),
        "left": Threshold(0.45, "share of the starting loss; a run with less left has converged"),
        "most_left": Threshold(0.6, "with more left than this, a flat loss needs no other sign"),
        "accuracy": Threshold(0.6, "accuracy, AUC or R² above which a flat loss is taken for convergence"),
        "swollen": SWOLLEN,
    },
)
def loss_plateau(run: Run, limits: Limits) -> Iterator[Finding]:
    loss, accuracy, swelling = run.loss, _accuracy(run), _swelling(run, limits)
    works = accuracy is not None and accuracy > limits["accuracy"]
    if works or loss.points < 10 or not 0 < loss.end < loss.start or _is_stuck(run, STUCK_FALL):
        return
    left, jitter, flat = loss.end / loss.start, loss.noise / loss.end, limits["flat"]
    held = run.validation
    # Epoch means that swing, above any classifier's chance level, come from a rate that is too high.
    swings = (
        loss.end > 0.6
        and jitter > 0.05
        and not run.log.by_batch
        and (not held or held.noise > 0.04 * held.end)
    )
    settled = loss.settled(max(flat, jitter))
    # A small loss may have converged within its first epoch, and noise may hide a slope.
    dead_flat = loss.end > 0.05 and jitter < flat and abs(loss.drift(0.25)) < flat / 2
    at_once = dead_flat and settled <= 2 and left > limits["left"] / 2
    if swings or swelling:
        level = abs(loss.drift(0.5)) < max(2.5 * flat, 5 * jitter)
    else:
        level = abs(loss.drift(0.5)) < max(2.5 * flat, 2 * jitter) and (
            left > limits["left"] or accuracy == 0
        )
    improving = any(shape and shape.drift(0.5) * sign > 2.5 * flat + 2 * shape.noise / shape.scale
                    for shape, sign in ((held, 1), (run.accuracy, -1)))  # fmt: skip
    steady = loss.drift(0.5) > max(loss.fall / 4, 2 * jitter)
    if not (level or at_once) or ((improving or steady) and not swings):
        return

    at = float(loss.at[settled])
    message = f"the loss stops at {loss.end:.3g}{_chance(loss)} from {run.log.label(at)} on"
    message += f", {left:.0%} of where it began" + (f", and swings by {jitter:.0%}" if swings else "")
    message += f"; accuracy ends at {run.accuracy.end:.2f}" if run.accuracy else ""
    sure = swelling or at_once or accuracy is not None or (dead_flat and left > limits["most_left"])
    if not sure:
        fix = "This may be the data's noise floor. To tell, log the accuracy, or add checkpoints and --data."
    elif swelling or swings:
        fix = LOWER_RATE
    else:
        fix = "Start the forget bias at 1 or more, shorten the sequences, or add attention or pooling."
    yield _finding("warning" if sure else "note", message + swelling, fix, since=at, end=loss.end, left=left)


@Rule(
    id="overfitting",
    group="training",
    summary="The training loss kept falling while validation got worse",
    means="The model is memorising the training set. Its weights at the end of the run do worse on new data "
    "than those from the best epoch.",
    measured="The last level of the validation loss is well above its best, by more than its noise, while the "
    "training loss went on falling; or the training loss fell far and the validation loss never followed.",
    fine="A gap between two falling curves is normal. A mild rise, such as early stopping waits for, gets a "
    "note. So does a rise in the loss alone, while validation accuracy holds close to training accuracy.",
    fix="Keep the weights of the best epoch. To do better, add dropout or weight decay, shrink the model, or "
    "get more data.",
    depth=56,
    thresholds={
        "rise": Threshold(0.2, "share of the best validation loss; early stopping with patience 10 gave 0.1"),
        "lost": Threshold(0.15, "share of what the run had gained, so that a tiny loss may wobble"),
        "noise": Threshold(3, NOISE),
    },
)
def overfitting(run: Run, limits: Limits) -> Iterator[Finding]:
    train, held = run.loss, run.validation
    if held is None or held.points < 5 or run.main != "train":
        raise Unavailable("needs a training loss and at least 5 validation losses")
    rise, gain = held.end - held.best, max(held.start, min(train.start, 3 * abs(held.start))) - held.best
    share = rise / max(abs(held.best), gain / 10, 1e-30)
    at_best = train.levels[max((train.at <= held.lowest_at).sum() - 1, 0)]
    kept_falling = train.end < min(at_best - 0.02 * abs(at_best), train.best + train.scale / 4)
    rose = kept_falling and rise > limits["noise"] * held.noise and rise > limits["lost"] * gain / 2
    left_behind = train.fall > 0.7 and held.fall < 0.1 and held.end > 0.8 * train.start > 0
    if not (left_behind or (rose and share > limits["rise"] / 2)):
        return

    seen, unseen = run.shapes.get("train_accuracy"), run.shapes.get("validation_accuracy")
    harmless = unseen and unseen.end > max(unseen.levels.max() - 0.04, (seen.end if seen else 1) - 0.15)
    best = run.log.label(held.lowest_at)
    message = (
        f"the validation loss was lowest at {best} ({held.lowest:.3g}) and ends at {held.end:.3g}, while the "
        f"training loss fell to {train.end:.3g}"
    )
    if unseen:
        message += f"; validation accuracy ends at {unseen.end:.2f}"
    fix = f"Keep the weights from {best}. To do better, add dropout or weight decay, or shrink the model."
    grave = (left_behind or (share > limits["rise"] and rise > limits["lost"] * gain)) and not harmless
    evidence = {f"best_{run.log.unit}": int(held.lowest_at), "best": held.lowest, "end": held.end}
    yield Finding("warning" if grave else "note", "run", message, fix, evidence)


def learned(run: Run) -> bool:
    """Whether the log itself shows learning: a clear fall, which validation, if there is any, shared."""
    try:
        loss, held = run.loss, run.validation
    except Unavailable:
        return False
    followed = held is None or held.fall > 0.02 or held.end < 0.9 * loss.start
    accurate = (_accuracy(run) or 0) >= 0.8 and loss.fall > 0.05
    return followed and (accurate or loss.fall > max(0.15, 2 * loss.fall_error))
