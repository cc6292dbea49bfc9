"""The planted faults: how each is committed, where it can be, and how its label is confirmed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.accuracy.config import Config
from benchmarks.accuracy.datasets import DATASETS

Changes = dict[str, Any]
MULTIVARIATE = (
    "vowels",
    "plaid",
    "motions",
    "gait",
    "ankle",
    "first-sign",
    "digits",
    "temperatures",
    "early-sum",
    "appliances",
    "early-peak",
    "exercises",
    "wrist",
    "early-gap",
    "seasons",
    "arms",
)


@dataclass(frozen=True)
class Fault:
    proof: str  # hurts, construction, padding (predictions change with it), copies (the last input)
    needs: str  # the traits that its healthy twin must have; "-" marks one that it must lack
    strengths: dict[str, Changes]
    repeats: int = 2  # of each strength in each split


def traits(config: Config) -> set[str]:
    dataset = DATASETS[config.dataset]
    flags = {
        "tokens": dataset.tokens,
        "ragged": dataset.ragged,
        "values": dataset.task in ("forecast", "regression"),
        "shifted": dataset.task == "next-token" or config.every_step,
        "multivariate": config.dataset in MULTIVARIATE,
        "deep": config.layers > 1,
        "wide": config.hidden >= 32,
        "softmax": dataset.task not in ("forecast", "regression") and not config.one_logit,
        **{name: getattr(config, name) for name in ("bidirectional", "chained", "packed", "chrono", "fill")},
    }
    return {dataset.task, config.cell, config.readout, config.optimizer} | {
        name for name in flags if flags[name]
    }


def fits(needs: str, config: Config) -> bool:
    return all((need.lstrip("-") in traits(config)) != need.startswith("-") for need in needs.split())


def graded(setting: str, *values: Any, also: Callable[[Any], Changes] = lambda _: {}) -> dict[str, Changes]:
    return {str(value): {setting: value, **also(value)} for value in values}


def only(**changes: Any) -> dict[str, Changes]:
    return {"": changes}


def filled(slot: int | None, value: float, vectors: str = "bias", zero: bool = False) -> Changes:
    return {"fill": value, "fill_slot": slot, "fill_in": vectors, "zero_biases": zero}


MISPLACED = {
    "input-1": filled(0, 1),
    "input-1-zeroed": filled(0, 1, zero=True),
    "input-3-one-vector": filled(0, 3, "bias_hh"),
    "candidate-1-one-vector": filled(2, 1, "bias_ih"),
    "candidate-2": filled(2, 2),
    "output-1": filled(3, 1),
    "whole-1": filled(None, 1),
    "whole-1-one-vector": filled(None, 1, "bias_ih"),
}
UNSCALED: dict[str, Changes] = {
    "x30": {"gain": 30, "offset": 60},
    "x300": {"gain": 300, "offset": 1000},
    "x10000": {"gain": 1e4},
    "offset-300": {"gain": 5, "offset": 300},
    "x0.001": {"gain": 1e-3},
    "x0.00001": {"gain": 1e-5},
}
ONE_WAY = "-bidirectional -steps"
PLAIN = "-packed -chained"

FAULTS = {
    # In the weights
    "nan-weights": Fault("construction", "", graded("poison", "one-nan", "one-inf", "unit", "all"), 1),
    "lstm-order": Fault("hurts", "lstm wide", graded("order", "onnx", "tf1", "caffe"), 6),
    "small-lstm-order": Fault("hurts", "lstm -wide", graded("order", "onnx", "tf1", "caffe"), 1),
    "swapped-gates": Fault("hurts", "lstm", graded("order", "textbook"), 4),
    "gru-order": Fault("hurts", "gru", graded("order", "keras"), 4),
    "misplaced-bias": Fault("construction", "lstm -chrono", MISPLACED),
    "gru-quarters": Fault("construction", "gru -chrono", {"1": filled(1, 1), "3": filled(1, 3, "bias_ih")}),
    "bias-first-layer": Fault(
        "construction",
        "lstm deep -chained -chrono",
        {"1": filled(1, 1, "rnn.bias.*l0"), "3": filled(1, 3, "rnn.bias_hh_l0")},
    ),
    "bias-one-direction": Fault(
        "construction", "lstm bidirectional -chrono", {"1": filled(1, 1, r"bias.*\d$")}
    ),
    "frozen": Fault("construction", "", {"all": {"frozen": ".", "recurrent_init": "default"}}, 3),
    "frozen-top": Fault("construction", "chained", only(frozen="upper")),
    # In the training and the data
    "high-rate": Fault("hurts", "-sgd", graded("rate", 0.1, 0.3, 1.0, 3.0), 4),
    "high-rate-sgd": Fault("hurts", "sgd", graded("rate", 5.0, 50.0, also=lambda _: {"clip": None})),
    "low-rate": Fault("hurts", "", graded("rate", 1e-5, 1e-6), 3),
    "heavy-decay": Fault("hurts", "adam", graded("decay", 0.03, 0.1, 1.0)),
    "large-init": Fault("hurts", "wide", graded("recurrent_init", 0.5, 1.0, 3.0), 3),
    "wide-input": Fault("hurts", "-tokens -wide", graded("copies", 40, 120, also=lambda _: {"offset": 2})),
    "unscaled-input": Fault("hurts", "-tokens", UNSCALED),
    "unscaled-feature": Fault(
        "hurts",
        "multivariate",
        graded("gain", 300, 1e5, also=lambda gain: {"offset": 3 * gain, "one_feature": True}),
    ),
    "scaler-forgotten": Fault("hurts", "-tokens", graded("test_gain", 20, 500)),
    "unscaled-target": Fault(
        "hurts",
        "values -sgd",
        graded("target_gain", 30, 300, 1e4, also=lambda gain: {"target_offset": 3 * gain}),
    ),
    "gaps": Fault(
        "construction",
        "-tokens",
        graded("test_gaps", 0.004, 0.2) | {"inf": {"test_gaps": 0.02, "gap": "inf"}},
        1,
    ),
    "trained-on-gaps": Fault("construction", "-tokens", only(train_gaps=0.02, test_gaps=0.02)),
    "shuffled-targets": Fault("hurts", "-steps", graded("shuffled", 1.0), 4),
    "off-by-one": Fault("copies", "forecast", only(off_by_one=True), 3),
    "random-walk": Fault("copies", "forecast", graded("walk", 0.0005, 0.003)),
    "no-long-memory": Fault(
        "hurts",
        "chrono -bidirectional -mean -max -attention",
        graded("recurrent_init", "default", "orthogonal", also=lambda _: {"chrono": False}),
        3,
    ),
    "longer-than-trained": Fault(
        "hurts",
        "forecast lstm -bidirectional",
        graded("test_window", 100, 300, also=lambda _: {"window": 12, **filled(1, 3)}),
    ),
    "one-step": Fault("construction", "-tokens -ragged -steps -chrono", only(flatten=True), 4),
    "sees-ahead": Fault("construction", "shifted", only(bidirectional=True), 4),
    "padded-end": Fault(
        "padding",
        f"ragged {ONE_WAY}",
        graded("readout", "position", "final", also=lambda _: {"packed": False}),
        4,
    ),
    "unpacked-end": Fault("padding", f"ragged {ONE_WAY}", only(packed=True, readout="position")),
    "unmasked-pooling": Fault(
        "padding",
        f"ragged {ONE_WAY} -packed",
        graded("readout", "mean", "max", "attention", also=lambda _: {"masked": False}),
        1,
    ),
    "reverse-through-padding": Fault(
        "padding", "ragged bidirectional -steps", only(packed=False, readout="mean")
    ),
    "length-on-left-padding": Fault(
        "padding", f"ragged {ONE_WAY} -packed", only(pad_side="left", readout="last")
    ),
    # In forward()
    "wrong-axes": Fault("construction", f"-final {PLAIN}", graded("batching", "forgotten", "viewed")),
    "never-unsorted": Fault("construction", "packed -steps", only(batching="sorted")),
    "viewed-states": Fault("construction", "bidirectional -steps", only(readout="viewed")),
    "bidirectional-last": Fault("construction", "bidirectional -steps -ragged", only(readout="position"), 3),
    "first-layer-read": Fault(
        "construction", f"deep -chained -ragged {ONE_WAY}", only(readout="first-layer"), 3
    ),
    "unregistered": Fault("construction", "chained", only(unregistered=True)),
    "random-state": Fault(
        "construction", "", graded("state_std", 0.01, 1.0, also=lambda _: {"state": "random"})
    ),
    "carried-state": Fault("construction", "-steps -forecast", only(state="carried"), 3),
    "functional-dropout": Fault("construction", "", graded("always_dropout", 0.1, 0.5)),
    "double-softmax": Fault("construction", "softmax", only(output="softmax"), 4),
    "bad-lengths": Fault(
        "construction",
        "packed -steps",
        {"zero": {"length_shift": -10}, "beyond": {"length_shift": 10}, "unsorted": {"enforce_sorted": True}},
        1,
    ),
}

# Each training fault here is at a strength that hurts alone, so that a pair's harm confirms it.
PAIRS = (
    (("unscaled-input", "x300"), ("misplaced-bias", "input-1")),
    (("unscaled-input", "x300"), ("unscaled-target", "300")),
    (("unscaled-input", "x300"), ("padded-end", "position")),
    (("high-rate", "1.0"), ("double-softmax", "")),
    (("high-rate", "1.0"), ("unscaled-input", "x300")),
    (("lstm-order", "onnx"), ("random-state", "1.0")),
    (("padded-end", "final"), ("functional-dropout", "0.1")),
    (("bidirectional-last", ""), ("misplaced-bias", "output-1")),
    (("wrong-axes", "forgotten"), ("double-softmax", "")),
)
