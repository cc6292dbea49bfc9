"""The rule on a loss that blows up."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lstmdoctor.errors import Unavailable
from lstmdoctor.results import Finding
from lstmdoctor.rules.registry import Limits, Rule, Threshold
from lstmdoctor.rules.watched import LOWER_RATE, SWOLLEN
from lstmdoctor.rules.wording import number

if TYPE_CHECKING:
    from lstmdoctor.measure.curves import Run, Shape

ORIGINS = {
    "input": "in the input of {where}",
    "weights": "in {where}, before the step began",
    "layer": "inside {where}, whose input and weights were finite",
    "loss": "after the recurrent layers: in the head, the loss function or the targets",
    "gradient": "in the loss or its gradient, after a finite pass through the recurrent layers",
}


@Rule(
    id="loss-diverged",
    group="training",
    summary="The loss turned NaN or infinite, or rose and did not come back",
    means="An update was large enough to throw the weights out of the region where the model worked. The "
    "usual causes are an exploding gradient, a learning rate that is too high, and inf or huge inputs.",
    measured="The loss is not finite at the end of the log; or its last level has given up half of what the "
    "run had gained, or is far above its best after a spike past the starting loss. With `watch`, the "
    "finding says where the first non-finite value arose.",
    fine="Minibatch noise, a spike that the run recovers from, and the rises after warm restarts are not "
    "divergence. Nor is a training loss that rises while the validation loss holds, as under a curriculum.",
    fix="Go back to a checkpoint from before the rise. Clip the gradient's norm at 1–5, lower the learning "
    "rate, and look for inf or huge values in the data.",
    depth=4,
    symptom_of=("non-finite-input", "stale-gradients"),
    thresholds={
        "lost": Threshold(0.5, "share of the run's gain that was given up again"),
        "above_best": Threshold(3, "times the best loss, after a spike past the starting loss"),
        "noise": Threshold(4, "standard deviations of the curve's own noise"),
        "swollen": SWOLLEN,
    },
)
def loss_diverged(run: Run, limits: Limits) -> Iterator[Finding]:
    fix = "Clip the gradient, lower the learning rate, and look for inf or huge inputs."
    if (run.weight_growth or 0) >= limits["swollen"]:
        fix = f"The recurrent weights have swollen {number(run.weight_growth or 0)}-fold. {LOWER_RATE}"
    fix += f"\nnn.utils.clip_grad_norm_(model.parameters(), {run.clip_at or 1:g})  # before optimizer.step()"
    if finding := _traced(run, fix) or _not_finite(run, fix):
        yield finding
        return

    loss, validation = run.shapes[run.main], run.validation
    if loss.points < 3:
        raise Unavailable(f"too few losses to show a trend ({loss.points})")
    holds = validation and validation.means[-1] - validation.best < 0.1 * validation.scale
    if not holds and (end := _risen_to(loss, limits)) is not None:
        at = loss.rose_at((loss.best + min(end, max(loss.start, 2 * abs(loss.best)))) / 2)
        message = (
            f"the loss rose at {run.log.label(at)}: from {number(loss.best)} to {number(end)} at the end"
        )
        yield Finding(
            "error", "run", message, fix, {"onset": at, "best": loss.best, "end": end}, retrain=True
        )
    elif skipped := len(run.log.curves[run.main].y) - loss.points:
        message = f"{skipped:,} of the logged losses are NaN or inf, and the run went on"
        yield Finding("note", "run", message, "Look for empty or corrupt batches.", {"count": skipped})


def _traced(run: Run, fix: str) -> Finding | None:
    """Where the run was watched, and did not recover."""
    events, checks = run.sampled("non_finite"), run.sampled("finite")
    if not events:
        return None
    step, event = events[0]
    if checks and checks[-1][0] >= step and checks[-1][1] and not run.breaks:
        return None
    origin = ORIGINS.get(event["origin"], "in {where}").format(where=event["where"])
    if event["origin"] == "loss":
        fix = f"Look for NaN targets, and for log(0) or a division by 0 in the loss. If there are none: {fix}"
    message = f"the first NaN or inf arose at step {step:,}, {origin}"
    evidence = {"onset": run.log.place(step, "step"), "step": step, **event}
    return Finding("error", "run", message, fix, evidence, retrain=True)


def _not_finite(run: Run, fix: str) -> Finding | None:
    name = next((name for name in (run.main, "validation") if name in run.breaks), None)
    if name is None:
        return None
    at, before = run.breaks[name], run.shapes.get(name)
    message = f"the {'training' if name == 'train' else name} loss is NaN or inf from {run.log.label(at)} on"
    if before and before.y[-1] > before.lowest + before.scale / 4:
        message += f", after rising from {number(before.lowest)} to {number(before.y[-1])}"
        at = before.rose_at(before.lowest + max(abs(before.start), abs(before.lowest)) / 2)
    return Finding("error", "run", message, fix, {"onset": min(at, run.breaks[name])}, retrain=True)


def _risen_to(loss: Shape, limits: Limits) -> float | None:
    gain, rise, margin = loss.start - loss.best, loss.end - loss.best, limits["noise"] * loss.noise
    if loss.means[-1] > max(loss.start + 3 * abs(loss.start) + margin, loss.peak / 2):
        return float(loss.means[-1])  # still exploding when the log ends
    had_learned = gain > 0.1 * abs(loss.start)
    unlike_a_restart = rise > 1.5 * loss.rebound or loss.fall <= 0
    gave_up = had_learned and gain > margin / 2 and rise > limits["lost"] * gain and unlike_a_restart
    climbs = loss.fall < -0.3 and loss.drift(0) < -0.4
    stays_up = (
        loss.means[-3:].min() > min(limits["above_best"] * loss.best, loss.start) > 0 and rise > 0.05 * gain
    )
    spiked = had_learned and loss.peak > 1.5 * loss.start and stays_up
    return loss.end if spiked or (rise > margin and (gave_up or climbs)) else None
