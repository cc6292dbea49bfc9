"""Rules on outputs that depend on anything but their own sequence: batch-mates, earlier batches, chance."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lstmdoctor.results import Finding, Severity
from lstmdoctor.rules.registry import Limits, Rule, Threshold
from lstmdoctor.rules.wording import in_code

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam
    from lstmdoctor.measure.wiring import Shift

HARM = {
    "changed": Threshold(0.05, "share of predictions that change, for an error; a few sit on a boundary"),
    "moved": Threshold(0.1, "the same for other outputs: how far they move, over their own spread"),
}
PACK = "packed = pack_padded_sequence(x, {}, batch_first=True, enforce_sorted=False)"
_MIXING = {  # the cause, the fix, and its code
    "axis": (
        "the layer runs across the batch, not along the steps",
        "Tell the layer that the batch comes first.",
        "{layer} = nn.{sizes}, ..., batch_first=True)",
    ),
    "swapped": (
        "the layer runs across the batch, not along the steps",
        "Do not swap the first two axes ahead of a layer with batch_first=True.",
        "out, _ = {layer}(x)  # x is (batch, steps, features)",
    ),
    "unbatched": (
        "the layer gets two axes, so it reads the whole batch as one sequence",
        "Give the input three axes, and the layer batch_first=True.",
        "out, _ = {layer}(x.unsqueeze(-1))  # (batch, steps, features)",
    ),
    "before": (
        "rows are already mixed in the layer's input",
        "Swap axes with permute() or transpose(); view() and reshape() only re-cut the memory.",
        "out, _ = {layer}(x.transpose(0, 1))  # not x.view(steps, batch, -1)",
    ),
    "order": (
        "the batch is sorted by length and never put back in order",
        "Leave the sorting to PyTorch, which also undoes it.",
        PACK.format("lengths.cpu()"),
    ),
    "after": (
        "rows are mixed after the layer",
        "Look for a view() that swaps axes, or a softmax, norm or attention over the batch axis.",
        "features = {features}  # not h_n.view(batch, -1)",
    ),
}


def top_states(module: object) -> str:
    return "torch.cat([h_n[-2], h_n[-1]], dim=1)" if getattr(module, "bidirectional", False) else "h_n[-1]"


def _size(shift: Shift) -> str:
    if shift.changed:
        return f"{shift.changed:,} of {shift.compared:,} predictions change"
    share = f"{shift.moved:.0%}" if shift.moved >= 0.01 else "under 1%"
    return f"outputs move by {share} of their spread"


def _finding(shift: Shift, limits: Limits, where: str, message: str, fix: str, retrain: bool) -> Finding:
    share = min(shift.moved, 1.0) if shift.changed is None else shift.changed / shift.compared
    severity: Severity = (
        "error" if share >= limits["moved" if shift.changed is None else "changed"] else "warning"
    )
    evidence = {"share": share, "moved": shift.moved, "changed": shift.changed, "compared": shift.compared}
    return Finding(severity, where or "model", message, fix, evidence, retrain)


@Rule(
    id="batch-mixing",
    group="forward",
    summary="A sequence's output depends on the other sequences in its batch",
    means="Somewhere the batch axis is taken for another. The layer lacks batch_first=True and runs across "
    "the batch; or view() or reshape() stands where permute() was meant, on the input or on h_n; or the "
    "batch is sorted for packing and never put back in order.",
    measured="Half of the rows get other content, with all shapes, lengths and random numbers unchanged; "
    "the other rows' outputs must not move. The layer's own input shows where the mixing happens.",
    fine="A model that really is time-major is fed time-major: the shape of its output shows that, or else "
    "its fit to the targets. BatchNorm is fine in eval mode. Ignore the rule for a model that compares the "
    "rows of a batch on purpose.",
    fix="Pass batch_first=True; swap axes with permute() or transpose(); join directions with torch.cat; "
    "pack with enforce_sorted=False and do not sort. Then retrain.",
    depth=12,
    thresholds=HARM,
)
def batch_mixing(exam: Exam, limits: Limits) -> Iterator[Finding]:
    mixing = exam.wiring.mixing
    if mixing is None:
        if exam.runner.layout_in_doubt:
            message = "the model takes its first axis for time; without labels, that is assumed to be meant"
            fix = "If training fed it (batch, steps, ...), pass batch_first=True to the layer, then retrain."
            yield Finding("note", "model", message, fix)
        return
    name, module = mixing.call.name, mixing.call.module
    where = "swapped" if mixing.where == "axis" and getattr(module, "batch_first", False) else mixing.where
    cause, advice, code = _MIXING[where]
    sizes = f"{type(module).__name__}({module.input_size}, {module.hidden_size}"
    fix = f"{advice}\n" + code.format(layer=in_code(name), sizes=sizes, features=top_states(module))
    size = f": {_size(mixing.shift)} when their batch-mates are replaced" if mixing.shift.moved else ""
    finding = _finding(mixing.shift, limits, name, cause + size, fix, retrain=True)
    if mixing.where in ("axis", "unbatched", "order"):
        finding.severity = "error"
    yield finding


@Rule(
    id="random-state",
    group="forward",
    summary="The initial state is drawn at random on every call",
    means="The state starts from torch.randn or the like, as in the example in PyTorch's documentation. The "
    "same sequence then gives different outputs, and training is spent on learning to forget the noise.",
    measured="The state that each layer is given is compared between two seeds. Outputs alone can hide it, "
    "since a trained layer forgets most of the noise.",
    fine="A learned initial state, one computed by an encoder, or one that the caller passes in.",
    fix="Pass no state, which means zeros. The trained weights can stay.",
    depth=22,
    thresholds=HARM,
)
def random_state(exam: Exam, limits: Limits) -> Iterator[Finding]:
    for name in dict.fromkeys(call.name for call in exam.wiring.random_states.values()):
        shift = exam.wiring.random_shift
        message = f"starts from a new random state on every call: {_size(shift)} between two calls"
        fix = f"Start from zeros, which is what no state means.\nout, state = {in_code(name)}(x)"
        yield _finding(shift, limits, name, message, fix, retrain=False)


@Rule(
    id="carried-state",
    group="forward",
    summary="State is kept on the model and leaks from one batch into the next",
    means="forward() stores its final state and starts the next call from it. With shuffled or unrelated "
    "batches, each sequence starts from the end of some other one.",
    measured="One batch is run from the model's starting state, and again after an unrelated batch. The "
    "layer's initial state and the outputs are compared.",
    fine="A stream by design, where each batch carries on from the last; and a model whose caller resets "
    "the state. Where the data or the code shows either, this is only a note.",
    fix="Do not store the state. For a stream, return it and let the caller pass it in.",
    depth=23,
    thresholds=HARM,
)
def carried_state(exam: Exam, limits: Limits) -> Iterator[Finding]:
    if not (carried := exam.wiring.carried):
        return
    name = carried.module
    holder = in_code(carried.attribute) if carried.attribute else "the model"
    message = f"{holder} carries state from call to call: {_size(carried.shift)} after an unrelated batch"
    fix = f"Start each batch from zeros, unless it carries on from the last one.\nout, _ = {in_code(name)}(x)"
    finding = _finding(carried.shift, limits, name, message, fix, retrain=False)
    if carried.reset_by:
        finding.severity = "note"
        finding.fix = f"Keep resetting it, by {carried.reset_by}, before each unrelated batch."
    elif carried.stream:
        finding.severity = "note"
        finding.fix = "The data is a stream, so keep its batches in order and do not shuffle."
    yield finding


@Rule(
    id="random-output",
    group="forward",
    summary="Outputs differ between calls in eval mode",
    means="Something random does not heed model.eval(). Mostly it is F.dropout without "
    "training=self.training, or a Dropout or Linear module that is made inside forward().",
    measured="The same batch is run under two seeds, with any random initial state zeroed and teacher "
    "forcing fixed. The finding quotes the line that draws the random numbers.",
    fine="Monte Carlo dropout, a variational model, or a decoder that samples. Ignore the rule for those.",
    fix="Pass training=self.training, and make modules in __init__.",
    depth=24,
    thresholds=HARM,
)
def random_output(exam: Exam, limits: Limits) -> Iterator[Finding]:
    if not exam.wiring.random_output:
        return
    shift, operation = exam.wiring.random_output
    message = f"{_size(shift)} between two calls in eval mode"
    message += f" ({operation.line})" if operation and operation.line else ""
    fix = "Draw random numbers only in training.\nif self.training: ..."
    remade = operation is not None and operation.name == "uniform_"
    if remade:
        fix = (
            "Make each layer once, in __init__; one made in forward() gets new random weights on every call."
        )
    elif operation and "dropout" in operation.name:
        fix = "Let dropout heed eval mode.\nx = F.dropout(x, p, training=self.training)"
    yield _finding(shift, limits, "model", message, fix, retrain=remade)
