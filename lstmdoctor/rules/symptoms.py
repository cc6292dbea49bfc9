"""The symptom table: from what a user sees to the rules that can tell why."""

from typing import NamedTuple


class Symptom(NamedTuple):
    symptom: str
    cause: str
    remedy: str
    rules: tuple[str, ...]


SYMPTOMS = (
    Symptom(
        "Loss never leaves its starting value",
        "Learning rate so high that gates saturate; gradients never zeroed",
        "Divide the rate by 10; check zero_grad",
        ("loss-stuck", "saturated-gates", "stale-gradients"),
    ),
    Symptom(
        "Loss swings, then NaN",
        "Exploding gradient; inf or huge inputs",
        "Clip the norm at 1–5; inspect the data",
        ("loss-diverged", "exploding-gradient", "non-finite-weights", "non-finite-input", "cell-growth"),
    ),
    Symptom(
        "Good on training data, poor on validation",
        "Overfitting",
        "Dropout, a smaller model, early stopping",
        ("overfitting", "ineffective-dropout"),
    ),
    Symptom(
        "Accuracy sits on a plateau",
        "Long-range dependence not learned; no forget bias",
        "Forget bias, shorter sequences, attention",
        (
            "loss-plateau",
            "short-memory",
            "no-forget-bias",
            "misplaced-forget-bias",
            "partial-forget-bias",
            "recurrent-init",
            "double-softmax",
        ),
    ),
    Symptom(
        "Results differ wildly between batches",
        "State read at a padded position",
        "Index by true length",
        ("padded-readout", "batch-mixing", "random-state", "carried-state", "random-output"),
    ),
    Symptom(
        "Training is very slow",
        "Long sequences; no fused kernel",
        "Shorten; contiguous input",
        ("slow-path", "long-sequences"),
    ),
    Symptom(
        "Gate means stay near 0.5",
        "No gating learned",
        "Check rate, scaling, initialisation",
        ("flat-gates", "untrained-weights"),
    ),
    Symptom(
        "Packing raises an error",
        "lengths on the wrong device, zero or unsorted",
        "CPU int64; enforce_sorted=False",
        ("pack-lengths",),
    ),
    Symptom(
        "Every input gives the same state",
        "Rate too high; input far wider than the state",
        "Lower the rate; widen the state",
        ("dead-hidden-state",),
    ),
    Symptom(
        "No better than a trivial guess",
        "Unscaled data; weights in another framework's order",
        "Standardise; reorder the gates",
        ("no-skill", "unscaled-input", "unscaled-target", "gate-order"),
    ),
    Symptom(
        "The score is too good to be true",
        "The forecast copies its input, or sees the future",
        "Compare with the last value; run one direction",
        ("lagged-copy", "future-leak"),
    ),
    Symptom(
        "No better than a model without memory",
        "The head reads little of what the layers compute",
        "Feed whole sequences; read the top layer's final states",
        ("single-step", "bidirectional-readout", "unused-layer", "pooling-suffices"),
    ),
)


def symptom_of(rule: str) -> str | None:
    return next((row.symptom for row in SYMPTOMS if rule in row.rules), None)
