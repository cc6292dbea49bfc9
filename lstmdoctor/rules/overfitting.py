"""The rule on training and validation drifting apart."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lstmdoctor.errors import Unavailable
from lstmdoctor.results import Finding
from lstmdoctor.rules.registry import Limits, Rule, Threshold

if TYPE_CHECKING:
    from lstmdoctor.measure.curves import Run


@Rule(
    id="overfitting",
    group="training",
    summary="The training loss kept falling while validation got worse",
    means="The model is memorising the training set. Its weights at the end of the run do worse on new data "
    "than those from the best epoch.",
    measured="The last level of the validation loss is well above its best, by more than its noise, while "
    "the training loss went on falling; or the training loss fell far and validation never followed.",
    fine="A gap between two falling curves is normal. A mild rise, such as early stopping waits for, gets a "
    "note. So does a rise in the loss alone, while validation accuracy holds close to training accuracy.",
    fix="Keep the weights of the best epoch. To do better, add dropout or weight decay, shrink the model, or "
    "get more data.",
    depth=56,
    thresholds={
        "rise": Threshold(0.2, "share of the best validation loss; early stopping with patience 10 gave 0.1"),
        "lost": Threshold(0.15, "share of what the run had gained, so that a tiny loss may wobble"),
        "noise": Threshold(3, "standard deviations of the validation curve's own noise"),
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
    fix = f"Stop at {best}. To do better, add dropout or weight decay, or shrink the model."
    grave = (left_behind or (share > limits["rise"] and rise > limits["lost"] * gain)) and not harmless
    evidence = {f"best_{run.log.unit}": int(held.lowest_at), "best": held.lowest, "end": held.end}
    yield Finding("warning" if grave else "note", "run", message, fix, evidence)
