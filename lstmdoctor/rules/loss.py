"""Rules on a loss that does not fall, or stops too soon."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from lstmdoctor.errors import optional
from lstmdoctor.results import Finding
from lstmdoctor.rules.registry import ANY_CAUSE, Limits, Rule, Threshold
from lstmdoctor.rules.watched import LOWER_RATE, SWOLLEN
from lstmdoctor.rules.wording import number

if TYPE_CHECKING:
    from lstmdoctor.measure.curves import Run, Shape

STUCK_FALL = 0.05
CLEAR_FALL = 0.15  # shows learning
ACCURATE = 0.8
HUGE_LOSS = 15  # the cross-entropy of guessing among three million classes
SMALL_LOSS = 0.05  # may have converged within its first epoch
SWING = 0.05  # of epoch means, as a share of the loss; healthy runs with a high loss stayed under 0.03


def learned(run: Run) -> bool:
    """Whether the log itself shows learning: a clear fall, which validation, if there is any, shared."""
    loss, held = optional(lambda: run.loss), run.validation
    if loss is None:
        return False
    if held and held.thrown and loss.thrown:  # too high a rate; the fall may be from its own first leap
        return False
    followed = held is None or held.fall > 0.02 or held.end < 0.9 * loss.start
    accurate = (_accuracy(run) or 0) >= ACCURATE and loss.fall > STUCK_FALL
    return followed and (accurate or loss.fall > max(CLEAR_FALL, 2 * loss.fall_error))


@Rule(
    id="loss-stuck",
    group="training",
    summary="The loss never left its starting value",
    means="The model learned nothing. A learning rate far too high saturates the gates, one far too low "
    "moves nothing, gradients that are never zeroed swamp the updates, and labels may not fit their inputs.",
    measured="The last level of the training loss is under 5% below the first, it is no longer falling, and "
    "neither the validation loss nor the accuracy improved. A high loss that keeps swinging counts too, "
    "if the validation loss swings with it or the recurrent weights have swollen: its first epoch's mean "
    "is already far above the true start.",
    fine="A loss that falls slowly but steadily is not stuck. A log that starts late or with a tiny loss, "
    "or that belongs to an accurate model, may come from fine-tuning; it gets a note. So does a huge first "
    "loss, which may come from large targets or from a blow-up within the first epoch.",
    fix="Divide the learning rate by 10 if the weights have swollen, and multiply it by 10 if they have not "
    "moved. Check `zero_grad`, scale the inputs, and see whether the model can fit a single batch.",
    depth=52,
    symptom_of=ANY_CAUSE,
    thresholds={
        "fall": Threshold(STUCK_FALL, "share of the first loss; learning only the class shares gave 0.04"),
        "swollen": SWOLLEN,
    },
)
def loss_stuck(run: Run, limits: Limits) -> Iterator[Finding]:
    loss, accuracy, growth = run.loss, _accuracy(run), run.weight_growth or 0
    swollen = growth >= limits["swollen"]
    last = f"{number(loss.end)} at {run.log.label(loss.x[-1])}{_chance(loss)}"
    thrown = False
    if _is_stuck(run, limits["fall"]):
        message = f"the loss is no better than at its start: {number(loss.start)} at first and {last}"
    elif thrown := _is_thrown_about(run, swollen):
        message = f"the loss never settles: it swings by {loss.noise / loss.end:.0%} around {last}"
    else:
        yield from _thrown_up(run)
        return

    updates = [float(size) for _, size in run.sampled("update")]
    fix = (
        "Try a learning rate 10× lower, then 10× higher. Check zero_grad(), the inputs' scale and the labels."
    )
    if swollen:
        message += f"; the recurrent weights are {number(growth)} times their initial size"
    if swollen or thrown or loss.peak > 2 * loss.start > 0:
        fix = LOWER_RATE
    elif updates and max(updates) < 1e-4:
        message += f"; no sampled update changed the weights by more than {max(updates):.1g} of their size"
        fix = "Raise the learning rate, and call zero_grad() before backward(), not between it and step()."
    late_or_tiny = loss.end < SMALL_LOSS / 5 or (run.log.unit == "epoch" and loss.x[0] > 2)
    may_be_trained = not (swollen or thrown) and (late_or_tiny if accuracy is None else accuracy >= ACCURATE)
    evidence = {"start": loss.start, "end": loss.end, "weight_growth": run.weight_growth}
    yield Finding("note" if may_be_trained else "error", "run", message, fix, evidence, retrain=True)


def _thrown_up(run: Run) -> Iterator[Finding]:
    """Epoch means hide the true start, so the way back from an early blow-up looks like learning."""
    loss = run.loss
    if (
        loss.start > HUGE_LOSS
        and loss.means[1] < loss.start / 2
        and max(loss.end, (run.validation or loss).end) > 0.6
        and _accuracy(run) is None
    ):
        yield Finding(
            "note",
            "run",
            f"the loss starts at {number(loss.start)}, which for classes or standardised targets means that "
            "the first updates threw it up; its fall may be no more than the way back",
            "If the targets are not that large, try a learning rate 10× lower. To tell, log the accuracy.",
            {"start": loss.start, "end": loss.end},
        )


def _is_stuck(run: Run, fall: float) -> bool:
    loss, held, accuracy = run.loss, run.validation, run.accuracy
    fell = loss.fall > loss.fall_error and loss.fall + loss.fall_error > fall
    could_have_fallen = max(loss.fall, 0) + 2 * loss.fall_error
    too_noisy = (
        could_have_fallen > (5 if run.log.by_batch else 2) * fall and loss.fall > -0.1 - 2 * loss.fall_error
    )
    if held and held.points >= 5 and held.fall < max(0.02, held.fall_error):
        # Validation uses the same rows each time, so it settles what the training batches leave open.
        too_noisy, fell = False, fell and loss.fall > 2.5 * loss.fall_error
        if held.y.max() - held.lowest < 0.01 * held.scale and loss.fall < 2 * CLEAR_FALL:
            return True
    just_begun = run.log.by_batch and run.log.unit == "step" and loss.x[-1] < 100 and loss.drift(0) > 0.01
    falling = loss.fall > 0 and loss.drift(0.5) > max(fall / 2.5, 3 * loss.noise / loss.scale)
    held_fell = (
        held and (loss.fall > 0 or held.end < loss.start) and held.fall > max(fall, 2 * held.fall_error)
    )
    accuracy_rose = accuracy and accuracy.end - accuracy.start > 0.1 + 2 * accuracy.noise and _accuracy(run)
    return not (fell or too_noisy or just_begun or falling or _relapsed(loss) or held_fell or accuracy_rose)


def _relapsed(loss: Shape) -> bool:
    """It learned and then lost it, which is divergence."""
    return min(loss.start, loss.end) - loss.best > abs(loss.start) / (
        3 if loss.peak > 3 * abs(loss.start) else 2
    )


def _is_thrown_about(run: Run, swollen: bool) -> bool:
    loss = run.loss
    if (_accuracy(run) or 0) > 0.9 or loss.end < SMALL_LOSS or (loss.fall < 0 and _relapsed(loss)):
        return False
    if swollen:
        return loss.fall < CLEAR_FALL or (not run.log.by_batch and loss.noise > SWING * loss.end)
    return run.validation is not None and loss.points >= 10 and _swings(run, SWING, 2 * SWING)


def _swings(run: Run, train: float, validation: float) -> bool:
    """Epoch means that swing, at a classifier's chance level or above, come from a rate that is too high."""
    loss, held = run.loss, run.validation
    high = not run.log.by_batch and loss.end > max(0.6, loss.start / 20)
    shared = held is None or held.noise > validation * abs(held.end)
    return high and shared and loss.noise > loss.end * max(train, loss.drift(0.5) / 5)


@Rule(
    id="loss-plateau",
    group="training",
    summary="The loss fell a little, then stayed flat and high",
    means="The model learned what is easy, such as the mean or the last few steps, and no more. In a "
    "recurrent model that is typical of a long-range dependence that the gradient does not reach.",
    measured="The training loss is flat over the last half of the run with much of it left, and there is a "
    "sign that this is not convergence: low or unmoving accuracy, a low score on `--data`, or a dead flat "
    "curve whose fall was small or over at once. Without such a sign it is a note.",
    fine="A run that converged is not on a plateau. Noisy labels put a floor under the loss, which a log of "
    "losses alone cannot tell from a plateau: log the accuracy too, or pass `--data`.",
    fix="Start the forget bias at 1 or more, shorten the sequences, or add attention or pooling. If the "
    "loss swings from epoch to epoch, lower the learning rate.",
    depth=54,
    symptom_of=ANY_CAUSE,
    thresholds={
        "flat": Threshold(0.02, "share of the loss: the slope and noise that a dead flat curve may have"),
        "left": Threshold(0.45, "share of the starting loss; a run with less left has converged"),
        "most_left": Threshold(0.6, "with more left than this, a dead flat loss needs no other sign"),
        "accuracy": Threshold(0.6, "accuracy, AUC or R² above which a flat loss is taken for convergence"),
    },
)
def loss_plateau(run: Run, limits: Limits) -> Iterator[Finding]:
    loss, held, accuracy, flat = run.loss, run.validation, _accuracy(run), limits["flat"]
    if loss.points < 10 or not 0 < loss.end < loss.start or (accuracy or 0) > ACCURATE:
        return
    if _is_stuck(run, STUCK_FALL) or _is_thrown_about(run, (run.weight_growth or 0) >= SWOLLEN.value):
        return
    works = (accuracy or 0) > limits["accuracy"]
    left, jitter, drift = loss.end / loss.start, loss.noise / loss.end, loss.drift(0.5)
    settled = loss.settled(max(flat, jitter))
    dead_flat = loss.end > SMALL_LOSS and jitter < flat and abs(loss.drift(0.25)) < flat / 2
    at_once = dead_flat and settled <= 2
    high = left > limits["left"] / (2 if at_once or accuracy == 0 else 1)
    steady = drift > max(loss.fall / 4, 2 * jitter) or _improves(held, 1) or _improves(run.accuracy, -1)
    stopped = high and not works and abs(drift) < max(2.5 * flat, 2 * jitter) and not steady
    swings = _swings(run, SWING / 3 if held else SWING, SWING)
    if not (stopped or swings):
        return

    at = float(loss.at[settled])
    message = f"the loss stops at {number(loss.end)}{_chance(loss)} from {run.log.label(at)} on"
    message += f", {left:.0%} of where it began" + (f", and swings by {jitter:.0%}" if swings else "")
    message += f"; accuracy ends at {run.accuracy.end:.2f}" if run.accuracy else ""
    sure = (accuracy is not None and not works) or at_once or (dead_flat and left > limits["most_left"])
    fix = "Start the forget bias at 1 or more, shorten the sequences, or add attention or pooling."
    if swings:
        fix = LOWER_RATE if sure else "If these are epochs' means, try a learning rate 10× lower."
    elif not sure:
        fix = "This may be the data's noise floor. To tell, log the accuracy, or add checkpoints and --data."
    evidence = {"since": at, "end": loss.end, "left": left}
    yield Finding("warning" if sure else "note", "run", message, fix, evidence, retrain=sure or None)


def _improves(shape: Shape | None, falling: int) -> bool:
    return shape is not None and falling * shape.drift(0.5) > STUCK_FALL + 2 * shape.noise / shape.scale


def _accuracy(run: Run) -> float | None:
    """How well the model does in the end, up to 1, where that is known. 0 is for one that only guesses."""
    known, logged = [], run.accuracy
    if run.model and (score := run.model.score) and score.skill != "unknown":
        if any(finding.rule == "no-skill" for finding in run.model.findings):
            return 0.0
        if score.skill == "yes":
            known.append(1.0 if score.metric == "cross-entropy" else score.value)
    if logged:
        # One that never moves belongs to a model that always gives the same answer.
        never_moves = (logged.y == logged.end).mean() > 0.8 and abs(logged.start - logged.end) < 0.02
        known.append(0.0 if never_moves and logged.points >= 5 and logged.end < 0.97 else logged.end)
    return max(known, default=None)


def _chance(loss: Shape) -> str:
    classes = round(math.exp(min(loss.end, 10)))
    near = 2 <= classes <= 10 and abs(loss.end / math.log(classes) - 1) < 0.01 and loss.noise < 0.02
    return f" (the cross-entropy of guessing among {classes} classes)" if near else ""
