"""Whether a model works: the question that most rules ask before they accuse it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from lstmdoctor.errors import Unavailable, optional
from lstmdoctor.results import Score
from lstmdoctor.rules.draws import never_trained
from lstmdoctor.rules.wording import figure

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam
    from lstmdoctor.measure.skill import Skill

# A gain is the share of the way from the baseline to a perfect score.
USEFUL_GAIN = 0.1  # less is no use to anyone, however significant
USEFUL_NATS = 0.3  # a quarter off the perplexity; among many words, that is a small share of the loss
SURE = 2.33  # a z score: 1 in 100 by chance
LITTLE_GAIN = 0.3  # "no skill" is said only when even a lucky reading of the sample stays below this
SHORTFALL = 0.15  # behind a simpler model; most working ones trail a fit on their own sample by less
GOOD_GAIN = 0.7
EXCELLENT_GAIN = 0.9
FEWEST_SAMPLES = 10
FLAT = 0.1  # predictions that vary by less than this share of the targets' spread
ADD_MODEL = "add --model FILE:CLASS"


def verdict_on(skill: Skill) -> Literal["yes", "no", "unknown"]:
    if not skill.measures or skill.samples < FEWEST_SAMPLES:
        return "unknown"
    main = skill.measures[0]
    if main.metric == "cross-entropy" and main.baseline - main.value > USEFUL_NATS and main.gain.z >= SURE:
        return "yes"
    if any(gain.value >= USEFUL_GAIN and gain.z >= SURE for gain in skill.gains):
        return "yes"
    hopeless = skill.gain < USEFUL_GAIN and skill.gain + 1.645 * skill.gains[0].stderr < LITTLE_GAIN
    trifling = all(m.gain.z < 1.645 or m.gain.value < LITTLE_GAIN / 2 for m in skill.measures)
    trifling &= all(each.z < SURE or each.value < USEFUL_GAIN / 3 for each in skill.gains)
    trifling &= (
        skill.measures[0].metric != "R²" or skill.gain < USEFUL_GAIN / 3
    )  # heavy tails hide significance
    return "no" if hopeless and trifling else "unknown"


def score_of(skill: Skill) -> Score | None:
    if not skill.measures:
        return None
    main = skill.measures[0]
    others = {name: value for name, value in skill.others.items() if name != main.metric}
    return Score(
        main.metric,
        main.value,
        main.stderr,
        main.baseline,
        main.baseline_name,
        skill.samples,
        verdict_on(skill),
        others,
    )


def gain(exam: Exam) -> float:
    """Raises `Unavailable` where a poor score could be the fault of a head that we rebuilt wrongly."""
    skill = exam.skill
    if not skill.measures:
        raise Unavailable("every target is the same")
    if exam.rebuilt and exam.rebuilt.plan.unused and verdict_on(skill) != "yes":
        raise Unavailable(
            f"{', '.join(exam.rebuilt.plan.unused[:3])} could not be placed in the head ({ADD_MODEL})"
        )
    if exam.problem.picked is not None and verdict_on(skill) != "yes":
        raise Unavailable("the model gives several values for each target, and none of them predicts it")
    if exam.rebuilt and verdict_on(skill) != "yes" and _top_is_unread(exam):
        raise Unavailable(f"the top layer is untrained, so the head may read a lower one ({ADD_MODEL})")
    return max(each.value for each in skill.gains)


def _top_is_unread(exam: Exam) -> bool:
    return never_trained(exam.weights[-1]) and not never_trained(exam.weights[0])


def is_poor(exam: Exam) -> bool:
    """No skill, or too little to be of use."""
    if gain(exam) < LITTLE_GAIN and verdict_on(exam.skill) != "yes":
        if verdict_on(exam.skill) == "no" or exam.skill.samples >= 3 * FEWEST_SAMPLES:
            return True
        raise Unavailable("too few samples to tell whether the model works")
    return False


def is_outdone(exam: Exam, margin: float = 0.2) -> bool:
    """A linear fit on the mean of the inputs does clearly better."""
    fit = optional(lambda: exam.pooled_input_fit)
    return fit is not None and fit.lead > SURE and fit.skill.gain > fit.model_skill.gain + margin


def is_hurt(exam: Exam, margin: float = SHORTFALL) -> bool:
    """Poor, or outdone by a linear fit, a copy or an untrained layer. False where that cannot be told."""
    return bool(
        optional(
            lambda: is_poor(exam) or is_outdone(exam) or _trails_copy(exam) or trails_untrained(exam, margin)
        )
    )


def _trails_copy(exam: Exam) -> bool:
    """Twice the error of repeating the last value, in a forecast that is not excellent anyway."""
    copy = exam.persistence if gain(exam) < EXCELLENT_GAIN and exam.data.scaling != "fitted" else None
    return copy is not None and copy.saved.value < -1 and copy.saved.z < -SURE


def _room(exam: Exam) -> float:
    """What was there to gain. A forecast that does not beat a copy has gained nothing, whatever its R²."""
    copy = optional(lambda: exam.persistence)
    return 1 - max(0.0, copy.r_squared) if copy and copy.saved.value < USEFUL_GAIN else 1.0


def trails_untrained(
    exam: Exam, margin: float = SHORTFALL, any_head: bool = True, lead: float = 3.0
) -> str | None:
    """The proof, if an untrained layer with a linear head does better by `margin`. `lead` is a z score."""
    own, margin = optional(lambda: gain(exam)), margin * _room(exam)
    fit = optional(lambda: exam.untrained_fit) if own is not None and own < 1 - margin else None
    if fit is None or not fit.skill.measures or fit.lead < lead or verdict_on(fit.skill) != "yes":
        return None
    best = fit.model_skill.gain
    # The guessed head may be what trails, unless it is a lone linear layer that has shown its skill.
    guessed = exam.rebuilt and (len(exam.rebuilt.plan.head) > 1 or verdict_on(exam.skill) != "yes")
    if any_head and guessed and (state := optional(lambda: exam.state_fit)):
        best = max(best, state.skill.gain)
    if fit.skill.gain - best < margin:
        return None
    ours, theirs = fit.skill.measures[0], fit.model_skill.measures[0]
    return (
        f"an untrained layer with a linear head has {ours.metric} {figure(ours.value)}, against the model's "
        f"{figure(theirs.value)}"
    )


def may_trail_untrained(exam: Exam) -> str | None:
    """Enough to leave a suspicious sign unsettled, which takes far less proof than an accusation."""
    return trails_untrained(exam, USEFUL_GAIN / 2, any_head=False, lead=1.5)


def gain_below(exam: Exam, level: float) -> bool:
    """True without a score too: use it beside evidence that is strong enough alone."""
    found = optional(lambda: gain(exam))
    return found is None or found < level


def state_is_informative(exam: Exam) -> bool:
    """A linear fit can read the target from the final state, whatever the head makes of it."""
    fit = optional(lambda: exam.state_fit)
    return fit is not None and verdict_on(fit.skill) == "yes" and fit.skill.gain > LITTLE_GAIN


def predictions_are_flat(exam: Exam) -> bool:
    """Predictions that follow the targets on a smaller scale are not."""
    variation = exam.variation
    rescaled = abs(variation.correlation) > 0.5 and exam.answers.predicted.std() > FLAT
    return variation.spread < FLAT and not rescaled


def answers_a_constant(exam: Exam) -> bool:
    """Trained to give one answer. From a rebuilt head that is believed only if it is the right constant."""
    if not (is_poor(exam) and predictions_are_flat(exam)) or all(map(never_trained, exam.weights)):
        return False
    if exam.rebuilt and exam.variation.offset > 1:
        raise Unavailable(f"the flat predictions may come from the rebuilt head ({ADD_MODEL})")
    copy = exam.persistence if exam.rebuilt else None
    if copy and copy.foresight > 0.5:
        raise Unavailable(
            f"the outputs follow the change since the last input, which forward() may add ({ADD_MODEL})"
        )
    return True


def fails_with_any_head(exam: Exam) -> bool:
    """Poor, and not merely through a head that we guessed."""
    if not (is_poor(exam) or is_outdone(exam, LITTLE_GAIN)):
        return False
    if exam.own or predictions_are_flat(exam) or not state_is_informative(exam):
        return True
    raise Unavailable(f"the poor score may come from the rebuilt head ({ADD_MODEL})")
