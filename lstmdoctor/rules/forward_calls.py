"""Rules on how the recurrent layers are set up and called."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lstmdoctor.results import Finding
from lstmdoctor.rules.forward_batches import PACK
from lstmdoctor.rules.registry import Limits, Rule, Threshold
from lstmdoctor.rules.wording import in_code

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam

_PACKING = {  # what is wrong, the fix, and the lengths to pack with
    "unsorted": ("the lengths are not sorted, longest first", "Let PyTorch sort them.", "lengths.cpu()"),
    "device": ("the lengths are not a 1-D tensor on the CPU", "Make them one.", "lengths.view(-1).cpu()"),
    "zero": (
        "a length is zero",
        "Drop empty sequences, or give them one step.",
        "lengths.clamp(min=1).cpu()",
    ),
    "beyond": (
        "a length exceeds the number of steps",
        "Shorten the lengths along with the input, after any truncation, convolution or pooling.",
        "lengths.clamp(max=x.size(1)).cpu()",
    ),
    "count": ("there is not one length for each row", "Tell it which axis is the batch.", "lengths.cpu()"),
}


@Rule(
    id="pack-lengths",
    group="forward",
    summary="pack_padded_sequence is given lengths that it cannot use",
    means="Lengths must be on the CPU, at least 1, at most the number of steps, and sorted unless "
    "enforce_sorted=False. Lengths that are too great pass the packing and fail inside the layer.",
    measured="The model is run on the data, and a packing error is traced to its cause. A model that "
    "demands sorted batches is given them, so that the other rules can run.",
    fine="enforce_sorted=True is fine when the batches come sorted, as from a collate function.",
    fix="Pack with lengths.cpu() and enforce_sorted=False, and keep the lengths between 1 and the number of "
    "steps.",
    depth=1,
    thresholds={
        "unsorted": Threshold(
            0.3, "share of length changes that go up: 0.5 unsorted, under 0.3 in sorted batches of 4"
        )
    },
)
def pack_lengths(exam: Exam, limits: Limits) -> Iterator[Finding]:
    if error := exam.wiring.packing_error:
        cause, detail = error
        problem, fix, lengths = _PACKING[cause]
        line = detail.partition("\n")[2].strip()
        message = f"forward() fails because {problem}" + (f" ({line})" if line else "")
        evidence: dict[str, object] = {"cause": cause, "error": detail}
        yield Finding("error", "model", message, f"{fix}\n{PACK.format(lengths)}", evidence, retrain=False)
    elif (share := exam.wiring.unsorted_share) > limits["unsorted"]:
        problem, fix, lengths = _PACKING["unsorted"]
        message = f"forward() fails on the data as given, because {problem}; it was examined sorted"
        evidence = {"cause": "unsorted", "rising": share}
        yield Finding("warning", "model", message, f"{fix}\n{PACK.format(lengths)}", evidence, retrain=False)


@Rule(
    id="ineffective-dropout",
    group="forward",
    summary="dropout= on a single layer does nothing",
    means="A recurrent module's dropout acts only between its own layers, so with num_layers=1 there is "
    "none.",
    measured="The module has dropout above 0 and one layer.",
    fine="When the model does not overfit, or has other dropout.",
    fix="Apply nn.Dropout to the layer's output.",
    depth=72,
)
def ineffective_dropout(exam: Exam, limits: Limits) -> Iterator[Finding]:
    for module, name in exam.wiring.modules.items():
        if getattr(module, "dropout", 0) and module.num_layers == 1:
            message = f"dropout={module.dropout:g} does nothing with num_layers=1"
            fix = f"Apply it to the output.\nself.drop = nn.Dropout({module.dropout:g})\n"
            fix += f"out = self.drop({in_code(name)}(x)[0])"
            yield Finding("note", name or "model", message, fix, {"dropout": module.dropout}, retrain=True)


@Rule(
    id="slow-path",
    group="forward",
    summary="The layer is called in a way that misses the fused kernel",
    means="A Python loop pays the cost of a call at every step, where one call on the whole sequence runs a "
    "single kernel. An input whose features are not contiguous can be slow too.",
    measured="The module is called once for each step, or on strided input. Those calls are timed against "
    "one call on contiguous input of the same size, so the figure varies with the machine.",
    fine="When each step's input depends on the last step's output, as in a decoder or input attention.",
    fix="Call nn.LSTM once on the whole sequence, with contiguous input.",
    depth=74,
    thresholds={"strided": Threshold(1.5, "slowdown from strided input; less is timing noise")},
)
def slow_path(exam: Exam, limits: Limits) -> Iterator[Finding]:
    for path in exam.wiring.slow_paths:
        layer, slower = in_code(path.name), f"{path.slowdown:.1f}× the time of"
        if path.kind == "loop":
            message = f"called {path.calls} times, once for each step, which takes {slower} one fused call"
            swap = f"{layer} = nn.{path.fused_class}(..., batch_first=True)\n" if path.fused_class else ""
            fix = f"Unless a step needs the last one's output, call it once.\n{swap}out, state = {layer}(x)"
        elif path.slowdown >= limits["strided"]:
            message = f"its input is strided, which takes {slower} a contiguous one"
            fix = f"Copy the input first.\nout, state = {layer}(x.contiguous())"
        else:
            continue
        yield Finding("note", path.name or "model", message, fix, {"slowdown": path.slowdown}, retrain=False)
