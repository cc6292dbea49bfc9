"""NaN and inf."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lstmdoctor.results import Finding
from lstmdoctor.rules.registry import Limits, Rule
from lstmdoctor.rules.wording import feature_name

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam


@Rule(
    "non-finite-weights",
    "weights",
    "Weights hold NaN or inf",
    means="Training diverged, or a NaN in the data reached the loss. One NaN weight spreads to every output "
    "within a step or two, so the checks that run the model are skipped.",
    measured="Every floating-point tensor is scanned. Buffers such as masks may hold inf, but not NaN.",
    fine="Never.",
    fix="Go back to the last finite checkpoint. Check the data for NaN, clip the gradient norm at 1 to 5, "
    "and lower the learning rate.",
    depth=5,
    symptom_of=("non-finite-input", "loss-diverged"),
)
def non_finite_weights(exam: Exam, limits: Limits) -> Iterator[Finding]:
    found = exam.non_finite_weights
    if not found:
        return
    first = found[0]
    module, _, part = first.tensor.rpartition(".")
    layers = [layer for layer in exam.layers if layer.module == module]
    where = next((layer.name for layer in layers if part.endswith(layer.suffix)), module or "model")
    slices = f" ({', '.join(first.slices)})" if first.slices else ""
    more = f"; so do {len(found) - 1} more tensors" if len(found) > 1 else ""
    yield Finding(
        "error",
        where,
        f"{first.tensor} holds NaN or inf in {first.count:,} of {first.entries:,} entries{slices}{more}",
        "Go back to a finite checkpoint, check the data for NaN, lower the learning rate and clip:\n"
        "torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)",
        {"tensors": {each.tensor: each.count for each in found}, "gates": first.slices},
        retrain=True,
    )


@Rule(
    "non-finite-input",
    "data",
    "The data holds NaN or inf",
    means="A NaN at one step is in the state for the rest of the sequence, and in every weight after one "
    "training step.",
    measured="Real steps are scanned: all of them, or those of the sample in a file of over 134 million "
    "values. The sequences affected are left out of the other measurements.",
    fine="When your own model fills the gaps before they reach the recurrent layer.",
    fix="Drop or fill the missing values, and look for a division by zero in the scaling of a constant "
    "feature.",
    depth=2,
)
def non_finite_input(exam: Exam, limits: Limits) -> Iterator[Finding]:
    inputs = exam.inputs
    if inputs.first_non_finite is None or exam.copes_with_gaps:
        return
    row, step, feature, value = inputs.first_non_finite
    row = row if exam.data.rows is None else int(exam.data.rows[row])
    count = len(inputs.non_finite_rows)
    yield Finding(
        "error",
        "input",
        f"sequence {row}, step {step}, {feature_name(exam, feature)} is {value}; "
        f"{count:,} of {inputs.scanned:,} sequences hold NaN or inf",
        "Drop or fill the missing values before scaling, and check for a constant feature divided by its "
        "std.",
        {"sequence": row, "step": step, "feature": feature, "share": count / inputs.scanned},
    )
