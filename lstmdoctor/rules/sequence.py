"""Which steps the model reads: padded ones, future ones, or only one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lstmdoctor.errors import Unavailable, optional
from lstmdoctor.results import Finding, Severity
from lstmdoctor.rules import harm
from lstmdoctor.rules.registry import Limits, Rule, Threshold
from lstmdoctor.rules.wording import figure, in_code

if TYPE_CHECKING:
    from lstmdoctor.load.layers import Layer
    from lstmdoctor.measure.exam import Exam
    from lstmdoctor.measure.padding import PaddingEffect

_ROUTES = {
    "last-position": "the head reads the state after the padding",
    "pooling": "pooling or attention takes in the padded steps",
    "after-unpacking": "the head reads the zeros that unpacking puts after each sequence",
    "reverse-pass": "the reverse direction runs through the padding before it meets a real step",
    "cut-off": "the lengths are counted from the start, but the padding is on the left, so the last real "
    "steps are never read",
    None: "the outputs depend on the amount of padding",
}


@Rule(
    "padded-readout",
    "data",
    "Answers depend on padded steps, or real steps are cut off",
    means="The state keeps changing through the padding, so the same sequence gets another answer in "
    "another batch. Common forms: `out[:, -1]` or `h_n` without packing, the last position after "
    "unpacking, unmasked pooling or attention, a reverse pass through padding, packing `lengths − 1`, and "
    "`length − 1` on left padding.",
    measured="Each sequence is run with its padding and without, and the gradient shows which positions "
    "the head reads. From a checkpoint alone the head must fit the padded position significantly better "
    "than the true end; on a tie the rule is skipped, and says how many predictions are at stake.",
    fine="`out[:, -1]` is right for windows of one length, and for left padding.",
    fix="Pack the sequences and read `h_n`, or mask the pooling. Then retrain, since a model trained on "
    "padding depends on it: packing one real model afterwards took it from 1.00 to 0.72.",
    depth=20,
    symptom_of=("batch-mixing",),
    thresholds={
        "moved": Threshold(
            0.002, "The outputs' change over their spread; rounding, also in TF32, stays below it."
        ),
        "changed": Threshold(0.02, "The share of changed predictions from which it is an error."),
    },
)
def padded_readout(exam: Exam, limits: Limits) -> Iterator[Finding]:
    data = exam.data
    if not data.padded:
        return
    _ = exam.runner
    if data.ragged and not (exam.runner.takes_lengths if exam.own else exam.guessed.guess.reads_padding):
        raise Unavailable("the sequences came unpadded; give them padded as in training to check this")
    if exam.rebuilt and not exam.guessed.guess.reads_padding:
        return _untold(exam)
    if exam.rebuilt and exam.rebuilt.plan.second_head and not exam.options.readout:
        raise Unavailable(f"the head may not be the one that was rebuilt ({harm.ADD_MODEL})")
    if optional(lambda: exam.wiring.mixing):
        raise Unavailable("outputs depend on their batch-mates, which hides any effect of the padding")
    if exam.own and (lost := exam.steps_cut_off):
        message = f"the packed lengths are {lost} short, so the end of each sequence is never read"
        fix = "Pack the lengths themselves; only an index is length − 1. Then retrain."
        yield Finding("warning", next(iter(exam.probe)), message, fix, {"steps": lost}, retrain=True)
        return
    effect = exam.padding
    if effect.route:
        if max(effect.moved, effect.noise) < limits["moved"]:
            return
    elif not _beyond_side_effects(exam, effect, limits["moved"]):
        return
    change = f"{effect.changed:,} of {effect.compared:,} predictions change"
    change = change if effect.changed else f"the outputs move by {effect.moved:.1%} of their spread"
    message = f"{_ROUTES[effect.route]}: {change} when the padding is removed"
    evidence = {
        "share": effect.changed / effect.compared,
        "changed": effect.changed,
        "compared": effect.compared,
        "moved": effect.moved,
    }
    if effect.skills and effect.skills[0].measures:
        padded, bare = (
            next((m for m in s.measures if m.metric == "accuracy"), s.measures[0]) for s in effect.skills
        )
        message += f" ({padded.metric} {figure(padded.value)} with it, {figure(bare.value)} without)"
        evidence |= {"score_padded": padded.value, "score_unpadded": bare.value}
    harmed = evidence["share"] >= limits["changed"] or optional(lambda: harm.is_poor(exam))
    severity: Severity = "error" if harmed else "warning"
    layer = exam.weights_of(effect.layer).layer
    yield Finding(severity, effect.layer, message, _padding_fix(effect, layer), evidence, retrain=True)


def _beyond_side_effects(exam: Exam, effect: PaddingEffect, least: float) -> bool:
    """Where the gradient shows no route, the outputs may have moved for another reason."""
    # Left padding only warms the state up, and a convolution's edge moves the outputs a little by itself.
    if exam.data.pad_side == "left" or effect.front_changed:
        return False
    # Rounding differs between batch shapes. Chaos magnifies it, and it can throw a gate that is a switch.
    chaos = max(1.0, *(memory.growth[0] for memory in exam.memory.values()))
    return effect.moved >= chaos * least and all(each.pinned < 0.9 for each in exam.activity.values())


def _untold(exam: Exam) -> None:
    """A checkpoint can show that the padding is read, but never that it is not."""
    assert exam.rebuilt is not None
    rival, stepwise = exam.guessed.rival, exam.guessed.guess.readout == "steps"
    if exam.options.readout or exam.rebuilt.recorded_readout or (stepwise and not exam.rebuilt.bidirectional):
        return
    if rival is None:
        raise Unavailable(f"a checkpoint does not show whether the padding is read ({harm.ADD_MODEL})")
    if rival.lead < -harm.SURE:
        raise Unavailable(
            "the labels favour the true end, but only the code can rule out that the padding is read, "
            f"which would change {rival.changed:,} of {rival.compared:,} predictions ({harm.ADD_MODEL})"
        )
    raise Unavailable(
        "the head fits the padded position about as well as the true end; if the model does not pack its "
        f"input, {rival.changed:,} of {rival.compared:,} predictions depend on the padding "
        f"({harm.ADD_MODEL})"
    )


def _padding_fix(effect: PaddingEffect, layer: Layer) -> str:
    if effect.route == "cut-off":
        return (
            "Pad on the right; or read the last position, without packing. Then retrain:\nlast = out[:, -1]"
        )
    if effect.stepwise:
        return (
            "Keep each sequence's state from its last real step, then retrain:\n"
            "h = torch.where((t < lengths)[:, None], new_h, h)"
        )
    if effect.route == "pooling" or effect.route is None:
        return (
            "Mask the padded steps (set attention scores to -inf there), then retrain:\n"
            "mask = (torch.arange(out.size(1)) < lengths[:, None]).to(out)[..., None]\n"
            "pooled = (out * mask).sum(1) / mask.sum(1)"
        )
    state = "(h_n, _)" if layer.cell.kind == "lstm" else "h_n"
    return (
        "Pack the sequences and read the final state, then retrain:\n"
        "packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)\n"
        f"out, {state} = {in_code(layer.module)}(packed)"
    )


@Rule(
    "future-leak",
    "data",
    "The model can see the values that it is asked to predict",
    means="Each target is the next input, and the model reads the sequence backwards too, or otherwise "
    "looks ahead. It scores almost perfectly by copying, and fails when it has to generate or forecast.",
    measured="The targets are compared with the inputs shifted by one step. Then the later half of each "
    "input is replaced: no earlier output may move.",
    fine="A bidirectional tagger or classifier is fine, and gets a note that it cannot run on a stream.",
    fix="Use one direction, and causal convolutions or attention, then retrain.",
    depth=15,
    symptom_of=("batch-mixing",),
    thresholds={"moved": Threshold(0.01, "The change of earlier outputs, over their spread.")},
)
def future_leak(exam: Exam, limits: Limits) -> Iterator[Finding]:
    _ = exam.data
    reverse = next((layer for layer in exam.layers if layer.reverse), None)
    shifted = exam.shifted_targets if reverse is None else optional(lambda: exam.shifted_targets)
    if shifted and exam.look_ahead > limits["moved"]:
        fix = "Let no output see later steps: use causal padding and masks, then retrain."
        if reverse:
            fix = (
                "Use one direction, then retrain:\n"
                f"{in_code(reverse.module)} = nn.{reverse.cell.kind.upper()}(..., bidirectional=False)"
            )
        yield Finding(
            "error",
            reverse.name if reverse else "model",
            "each target is the next input, and replacing later inputs moves earlier outputs by "
            f"{exam.look_ahead:.0%} of their spread",
            fix,
            {"moved": exam.look_ahead},
            retrain=True,
        )
    elif reverse:
        message = "the model is bidirectional, so it needs whole sequences and cannot run on a stream"
        yield Finding(
            "note", reverse.name, message, "Use one direction if answers are needed as the steps arrive."
        )


@Rule(
    "single-step",
    "data",
    "The layer only ever sees sequences of one step",
    means="With one step there is nothing to remember: the recurrent weights and the forget gate do "
    "nothing, and the layer is an expensive feed-forward one. Often a window of shape (N, T) was given as "
    "(N, 1, T). Reading `out[:, 0]` has the same effect.",
    measured="The number of steps that each recurrent layer runs in one forward pass, counting calls made "
    "in a loop. With the model's code, noise on its later outputs shows whether any of them is read.",
    fine="For a stream in which the caller carries the state from call to call, and for a one-step decoder.",
    fix="Give the window as (batch, time, features), or use a plain feed-forward network. Then retrain.",
    depth=14,
    symptom_of=("batch-mixing",),
)
def single_step(exam: Exam, limits: Limits) -> Iterator[Finding]:
    if any(len(stats.hidden_norm) > 1 for stats in exam.main.stats.values()):
        yield from _read_at_the_start(exam)
        return
    name = next(iter(exam.main.stats))
    features = exam.weights_of(name).layer.input_size
    yield Finding(
        "warning",
        name,
        f"every sequence is one step of {features} features, so the recurrence is never used",
        f"If those are {features} time steps, set input_size=1 and retrain; if not, a feed-forward network "
        "will do:\n"
        f"x = x.reshape(len(x), {features}, 1)",
        {"features": features},
        retrain=True,
    )


def _read_at_the_start(exam: Exam) -> Iterator[Finding]:
    """A decoder's first step may know everything, so this is asked only of a lone module."""
    if not exam.own or len(exam.wiring.modules) > 1 or exam.data.pad_side == "left":
        return
    for reach in optional(lambda: exam.wiring.reach) or []:
        if reach.one_step and not reach.module.bidirectional and harm.gain_below(exam, harm.GOOD_GAIN):
            message = f"only the first of its {reach.steps} outputs is read, where it has seen one step"
            fix = "Read the last step, then retrain:\nlast = out[:, -1]  # out[-1] without batch_first"
            yield Finding("error", reach.name or "model", message, fix, {"steps": reach.steps}, retrain=True)
