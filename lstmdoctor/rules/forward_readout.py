"""Rules on what the head reads, and on what it hands to the loss."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from lstmdoctor.errors import optional
from lstmdoctor.results import Finding
from lstmdoctor.rules.draws import WORKING_SIZE
from lstmdoctor.rules.forward_batches import top_states
from lstmdoctor.rules.registry import Limits, Rule
from lstmdoctor.rules.wording import in_code

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam
    from lstmdoctor.measure.reach import Reach


def _layer(reach: Reach, index: int, reverse: bool) -> str:
    return f"{reach.name}.l{index}{'_reverse' * reverse}".lstrip(".")


def _final_states(reach: Reach) -> str:
    state = "(h_n, _)" if reach.module.mode == "LSTM" else "h_n"
    return f"_, {state} = {in_code(reach.name)}(x)\nfeatures = {top_states(reach.module)}"


@Rule(
    id="unused-layer",
    group="forward",
    summary="A recurrent layer runs but never reaches the output, or is never trained",
    means="h_n holds one state for each layer and direction, lowest first. h_n[0] of a stack reads the "
    "bottom layer, and h_n[-1] of a bidirectional one reads a single direction; the rest gets no gradient. "
    "A module kept in a plain list does run, but the optimizer and the checkpoint never see it.",
    measured="Loud noise is added to each layer's results in turn. If nothing that the model returns "
    "changes in any bit, the layer is unused.",
    fine="A layer that feeds a further head, a frozen encoder, and a module that this call never runs.",
    fix="Read h_n[-1], or join h_n[-2] and h_n[-1] if bidirectional. Keep modules in nn.ModuleList. Then "
    "retrain.",
    depth=26,
    symptom_of=("batch-mixing", "padded-readout"),
)
def unused_layer(exam: Exam, limits: Limits) -> Iterator[Finding]:
    if hidden := exam.wiring.unregistered:
        weights = sum(count for _, count in hidden)
        kinds = ", ".join(dict.fromkeys(name for name, _ in hidden))
        message = f"{weights:,} weights ({kinds}) run but are not registered, so never trained or saved"
        fix = "Keep modules in a ModuleList, not a plain list.\nself.layers = nn.ModuleList([...])"
        yield Finding("error", "model", message, fix, {"weights": weights}, retrain=True)
    for reach in exam.wiring.reach:
        if not reach.unused:
            continue
        names = [_layer(reach, *part) for part in reach.unused]
        share = len(names) / reach.layers
        verb = "has" if len(names) == 1 else "have"
        message = f"{', '.join(names)} {verb} no effect on the output ({len(names)} of {reach.layers} layers)"
        if share == 1:
            fix = f"Pass its result on, or remove it.\nout, _ = {in_code(reach.name)}(x)  # then use out"
        else:
            fix = (
                f"Read the top layer's final state{'s' * reach.module.bidirectional}.\n{_final_states(reach)}"
            )
        yield Finding("warning", names[0], message, fix, {"share": share, "layers": names}, retrain=True)


@Rule(
    id="bidirectional-readout",
    group="forward",
    summary="One direction of a bidirectional layer is read after a single step",
    means="The reverse direction starts at the last step. In out[:, -1] it has seen that step and nothing "
    "else, so half of the layer does no work. Its summary of the sequence is at position 0, and in h_n.",
    measured="Loud noise is added to a direction's results everywhere but at the first step that it sees. "
    "If the output does not change in any bit, only that step is read.",
    fine="A tagger that answers at every step; pooling or attention over steps; both final states joined.",
    fix="Join the final states, torch.cat([h_n[-2], h_n[-1]], dim=1), or drop bidirectional=True. Then "
    "retrain.",
    depth=27,
    symptom_of=("batch-mixing",),
)
def bidirectional_readout(exam: Exam, limits: Limits) -> Iterator[Finding]:
    if not any(getattr(module, "bidirectional", False) for module in exam.wiring.modules):
        return
    for reach in exam.wiring.reach:
        for index, reverse in reach.one_step if getattr(reach.module, "bidirectional", False) else []:
            message = (
                f"the {'reverse' if reverse else 'forward'} direction is read after 1 of {reach.steps} steps"
            )
            fix = f"Read each direction where it ends.\n{_final_states(reach)}"
            evidence = {"share": 0.5, "steps": reach.steps}
            yield Finding("warning", _layer(reach, index, reverse), message, fix, evidence, retrain=True)


@Rule(
    id="double-softmax",
    group="forward",
    summary="The model returns probabilities to a loss that expects logits",
    means="CrossEntropyLoss applies a softmax of its own, and BCEWithLogitsLoss a sigmoid. On probabilities "
    "the loss has a floor well above zero and the gradient is weak, so training is slow and often drops "
    "classes.",
    measured="The outputs are those of a softmax or sigmoid that also runs in training mode. The loss is "
    "taken from --loss, from a loss module that the model holds, or from the --model file if it names only "
    "one.",
    fine="Log-softmax; a sigmoid with BCELoss; a softmax in eval mode only, or with its log taken for "
    "NLLLoss. Where the loss is not known, a softmax is only a note.",
    fix="Return the logits, and apply the softmax where probabilities are needed. Then retrain.",
    depth=28,
)
def double_softmax(exam: Exam, limits: Limits) -> Iterator[Finding]:
    if not (operation := exam.wiring.squashing):
        return
    loss, problem = exam.wiring.loss, optional(lambda: exam.problem)
    classes = problem.classes if problem else exam.wiring.base[0].shape[-1]
    message = f"the outputs come from a {operation.name}" + (f" ({operation.line})" if operation.line else "")
    head = exam.wiring.head
    fix = "Return the logits." + (f"\nreturn {in_code(head)}(features)" if head else "")
    # Chasing outputs that it cannot reach drives the state to its limits, but only a high rate swells it.
    swollen = any(weights.recurrent.growth > WORKING_SIZE for weights in exam.weights)
    explains = ("saturated-gates", "dead-hidden-state", "flat-gates", "short-memory") * (not swollen)
    if loss == "cross-entropy" and classes > 1:
        floor = math.log(1 + (classes - 1) / math.e)
        message += f" and cross-entropy applies a softmax to them, so the loss cannot fall below {floor:.2f}"
        yield Finding(
            "warning", head or "model", message, fix, {"loss_floor": floor}, retrain=True, explains=explains
        )
    elif loss == "bce-logits":
        message += (
            " and BCEWithLogitsLoss applies a sigmoid to them, so it never sees a probability below 0.5"
        )
        yield Finding("warning", head or "model", message, fix, retrain=True, explains=explains)
    elif loss in (None, "nll") and operation.name == "softmax" and classes > 1:
        given = exam.options.loss == "nll"
        message += (
            ", but NLLLoss takes their log"
            if loss
            else ", which is wrong if the loss is cross-entropy (say so with --loss)"
        )
        fix = fix if loss is None else "Use log_softmax in place of softmax."
        yield Finding("warning" if given else "note", head or "model", message, fix, retrain=True)
