"""A cell that climbs without bound."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lstmdoctor.errors import optional
from lstmdoctor.results import Finding
from lstmdoctor.rules import harm
from lstmdoctor.rules.registry import OUTSIDE_CAUSES, Limits, Rule, Threshold
from lstmdoctor.rules.wording import number

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam


@Rule(
    "cell-growth",
    "data",
    "The cell grows without bound, and errors grow with it",
    means="Forget gates stay at 1 while the input keeps writing, so the cell climbs until tanh no longer "
    "responds. It shows on sequences longer than those seen in training.",
    measured="The size of c by step must keep rising. The loss must also be significantly lower on the "
    "last few steps alone, or early in the sequence, or, in a regression, on the shortest sequences. A huge "
    "cell in a model that merely trails an untrained layer is a note, and the verdict is inconclusive.",
    fine="Counting cells grow by design; while the answers stay good, nothing is reported.",
    fix="Train on sequences as long as those in use, or reset the state at the training length.",
    depth=40,
    symptom_of=(*OUTSIDE_CAUSES, "saturated-gates", "misplaced-forget-bias"),
    thresholds={
        "size": Threshold(5.0, "The root mean square of c; tanh is flat beyond 3."),
        "steps": Threshold(
            40, "In fewer, working cells are often still rising, and later steps may be harder."
        ),
        "huge": Threshold(20.0, "The size of c from which less proof of harm is asked."),
        "worsening": Threshold(1.25, "The loss on whole sequences over that on their last steps."),
    },
)
def cell_growth(exam: Exam, limits: Limits) -> Iterator[Finding]:
    for name, (end, steps) in exam.rising_cells.items():
        if end < limits["size"] or steps < limits["steps"]:
            continue
        _ = harm.gain(exam)  # skips the rule where there is no score
        finding = _better_when_shortened(exam, end, limits) or _worse_when_late(exam)
        finding = finding or (_outdone(exam) if end > limits["huge"] else None)
        if finding:
            finding.where, finding.evidence["cell_size"] = name, end
            finding.message = f"|c| keeps rising, to {number(end)} at step {steps:,}{finding.message}"
            yield finding


def _better_when_shortened(exam: Exam, size: float, limits: Limits) -> Finding | None:
    """The larger the cell, the less proof of harm is asked."""
    best = optional(lambda: exam.truncation.best)
    if not best or best.gain < harm.USEFUL_GAIN or best.whole_gain > harm.EXCELLENT_GAIN:
        return None
    # A loss can fall merely because the answers are less sure.
    much = best.whole_loss > limits["worsening"] * best.loss and best.gain > best.whole_gain + 0.05
    proven = much and best.lead > (1.5 if size > 2 * limits["size"] else 3)
    if not proven and (size < limits["huge"] or best.lead < 2 or best.gain <= best.whole_gain):
        return None
    proven = proven or harm.is_hurt(exam)
    return Finding(
        "error" if proven else "note",
        "",
        f"; the loss is {number(best.whole_loss)}, but {number(best.loss)} on the last {best.steps} "
        "steps alone",
        f"If it was trained on shorter sequences, feed only as many as in training (about {best.steps} "
        "steps). Otherwise lower the forget bias, and retrain.",
        {"early_loss": best.loss, "late_loss": best.whole_loss},
        unsettled=not proven,
    )


def _outdone(exam: Exam) -> Finding | None:
    """Shortening proves nothing where the cell has passed tanh's range within a few steps."""
    if proof := harm.may_trail_untrained(exam):
        fix = "Check that training had sequences as long as these; if so, lower the forget bias, and retrain."
        return Finding("note", "", f"; {proof}", fix, unsettled=True)
    return None


def _worse_when_late(exam: Exam) -> Finding | None:
    trend, per_step = optional(lambda: exam.loss_trend), exam.problem.per_step
    # Longer counts are harder: a working counter's loss is up to four times as large on them.
    if not trend or trend.z < 3 or trend.late < (2 if per_step else 5) * trend.early or trend.late_gain > 0.5:
        return None
    if not per_step and harm.gain(exam) > harm.GOOD_GAIN:
        return None
    return Finding(
        "error",
        "",
        f", and the loss with it, from {number(trend.early)} to {number(trend.late)}",
        "Train on sequences as long as these, or cut them to the length used in training.",
        {"early_loss": trend.early, "late_loss": trend.late},
    )
