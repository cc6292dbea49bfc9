"""From all findings to one verdict and its headline."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from lstmdoctor.errors import Unavailable, optional
from lstmdoctor.results import Finding, Score, Skipped, Verdict
from lstmdoctor.rules import harm
from lstmdoctor.rules.engine import judge
from lstmdoctor.rules.skill import LEAST_SAVING
from lstmdoctor.rules.wording import against_baseline, figure

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam

AT_STAKE = 0.02  # an unchecked padded readout that could change more predictions than this bars "healthy"
_SCALING_DOUBTS = {
    "fitted": "the scaling was fitted on this file; it or the columns may differ from training's (see "
    "--scale, --scale-from and --columns)",
    "raw": "the table's values were used as they are; if training scaled them, add --scale",
}
NO_FAULT = "No fault found in what was checked"


@dataclass(frozen=True)
class Conclusion:
    verdict: Verdict
    headline: str
    findings: list[Finding]
    skipped: list[Skipped]
    score: Score | None


def conclude(exam: Exam) -> Conclusion:
    findings, skipped = judge(exam, ("weights", "data", "forward"), exam.options)
    score = optional(lambda: harm.score_of(exam.skill))
    faults = [finding for finding in findings if finding.severity != "note"]
    doubt = _doubt(exam, score)
    if [fault.rule for fault in faults] == ["no-skill"] and ((doubt and _may_be_a_guess(exam)) or exam.fresh):
        findings.remove(faults.pop())
        skipped.append(Skipped("no-skill", doubt or "the model has not been trained"))

    summary = against_baseline(score) if score else None
    if faults:
        trusted = score if optional(lambda: harm.gain(exam)) is not None else None
        return Conclusion("sick", f"Sick: {_sickness(faults[0], trusted)}", findings, skipped, score)
    doubt = doubt or next((f"{f.rule} could not be ruled out" for f in findings if f.unsettled), None)
    doubt = doubt or ("only the selected rules were run" if exam.options.select else None)
    if score and score.skill == "yes" and not doubt:
        return Conclusion("healthy", f"Healthy: {summary}", findings, skipped, score)
    headline = "; ".join(filter(None, [f"Inconclusive. {NO_FAULT}", summary, doubt]))
    return Conclusion("inconclusive", headline, findings, skipped, score)


def _may_be_a_guess(exam: Exam) -> bool:
    """Whether a doubtful score may come from what was guessed, the scaling or the rebuilt model."""
    return exam.data.scaling in _SCALING_DOUBTS or not optional(lambda: harm.answers_a_constant(exam))


def _sickness(cause: Finding, score: Score | None) -> str:
    if cause.rule == "lagged-copy":
        return "the forecast is no better than repeating the last value"
    if score is None:
        return f"{cause.rule} in {cause.where}"
    return f"{cause.rule}; " * (score.skill != "no") + against_baseline(score)


def _doubt(exam: Exam, score: Score | None) -> str | None:
    """Why the score, or the lack of one, must not be taken at its face value."""
    if exam.given is None:
        return None
    try:
        harm.gain(exam)
    except Unavailable as reason:
        return f"scoring {reason}" if str(reason).startswith("needs") else str(reason)
    assert score is not None
    copy = optional(lambda: exam.persistence)
    trails = copy is not None and copy.saved.value < LEAST_SAVING and "lagged-copy" not in exam.options.ignore
    if (trails or score.skill != "yes") and exam.data.scaling in _SCALING_DOUBTS:
        return _SCALING_DOUBTS[exam.data.scaling or ""]
    if score.skill != "yes":
        follows = optional(lambda: exam.variation.correlation) if exam.data.scaling else None
        if follows and follows > 0.7:
            return (
                f"the outputs follow the target (correlation {figure(follows)}) on another scale; put it in "
                "the table as training had it"
            )
        if exam.rebuilt:
            return (
                f"the model was rebuilt from its weights, and that guess may be at fault ({harm.ADD_MODEL})"
            )
        return None
    if harm.is_outdone(exam, harm.LITTLE_GAIN):
        fit = exam.pooled_input_fit.skill.measures[0]
        return f"a linear fit on the inputs' mean does far better ({fit.metric} {figure(fit.value)})"
    if proof := harm.trails_untrained(exam, margin=0.35):
        return proof
    if copy and trails:
        return f"repeating the last value does about as well, or better (R² {copy.r_squared:.3f})"
    if optional(lambda: harm.predictions_are_flat(exam)):
        return f"the predictions have only {exam.variation.spread:.1%} of the targets' spread"
    rival = exam.guessed.rival if exam.rebuilt and "padded-readout" not in exam.options.ignore else None
    # Pooling over the padding ties with masked pooling in most models, working or not.
    least_lead = -1 if rival and exam.guessed.guess.readout in ("last", "final") else harm.SURE
    if rival and rival.changed > AT_STAKE * rival.compared and rival.lead > least_lead:
        return (
            f"{rival.changed:,} of {rival.compared:,} predictions may depend on the padding "
            f"({harm.ADD_MODEL})"
        )
    return None
