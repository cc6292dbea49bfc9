"""Which faults each way in can see, and the rules that name their root. Fixed from the rules' definitions.

A way sees a fault when a rule that it runs is defined to fire on it, not when one happens to.
"""

from typing import Any, NamedTuple

WEIGHTS, DATA, CLASS = WAYS = ("weights", "data", "class")
FROM_DATA, ONLY_CLASS = (DATA, CLASS), (CLASS,)


class Sight(NamedTuple):
    roots: tuple[str, ...]  # the first is the rule that the fault is meant to exercise
    ways: tuple[str, ...]
    trace: str | None = None  # the rule that counts as the root in a way that cannot run the roots


SIGHTS = {
    "nan-weights": Sight(("non-finite-weights",), WAYS),
    "lstm-order": Sight(("gate-order",), WAYS),
    # Weights show only the candidate's slot, and only in a layer that is wide enough. Labels decide the rest.
    "small-lstm-order": Sight(("gate-order",), FROM_DATA),
    "swapped-gates": Sight(("gate-order",), FROM_DATA),
    "gru-order": Sight(("gate-order",), FROM_DATA),
    "misplaced-bias": Sight(("misplaced-forget-bias",), WAYS),
    "gru-quarters": Sight(("misplaced-forget-bias",), WAYS),
    "bias-first-layer": Sight(("partial-forget-bias",), WAYS),
    "bias-one-direction": Sight(("partial-forget-bias",), WAYS),
    "frozen": Sight(("untrained-weights",), WAYS),
    "frozen-top": Sight(("untrained-weights",), WAYS),
    "high-rate": Sight(("saturated-gates", "dead-hidden-state"), FROM_DATA),
    "high-rate-sgd": Sight(("saturated-gates", "dead-hidden-state", "non-finite-weights"), FROM_DATA),
    "low-rate": Sight(("flat-gates", "untrained-weights"), FROM_DATA),
    "heavy-decay": Sight(("untrained-weights", "flat-gates"), FROM_DATA),
    "large-init": Sight(("exploding-gradient", "saturated-gates", "recurrent-init"), FROM_DATA),
    "wide-input": Sight(("dead-hidden-state", "saturated-gates", "unscaled-input"), FROM_DATA),
    "unscaled-input": Sight(("unscaled-input",), FROM_DATA),
    "unscaled-feature": Sight(("unscaled-input",), FROM_DATA),
    "scaler-forgotten": Sight(("unscaled-input",), FROM_DATA),
    "unscaled-target": Sight(("unscaled-target",), FROM_DATA),
    "gaps": Sight(("non-finite-input",), FROM_DATA),
    "trained-on-gaps": Sight(("non-finite-input",), WAYS, "non-finite-weights"),
    # A rebuilt model is a guess, so poor skill alone is inconclusive there.
    "shuffled-targets": Sight(("no-skill",), ONLY_CLASS),
    "off-by-one": Sight(("lagged-copy",), FROM_DATA),
    "random-walk": Sight(("lagged-copy",), FROM_DATA),
    "no-long-memory": Sight(("short-memory",), FROM_DATA),
    "longer-than-trained": Sight(("cell-growth",), FROM_DATA),
    "one-step": Sight(("single-step",), WAYS, "untrained-weights"),
    "sees-ahead": Sight(("future-leak",), FROM_DATA),
    "padded-end": Sight(("padded-readout",), ONLY_CLASS),
    "unpacked-end": Sight(("padded-readout",), ONLY_CLASS),
    "unmasked-pooling": Sight(("padded-readout",), ONLY_CLASS),
    "reverse-through-padding": Sight(("padded-readout",), ONLY_CLASS),
    "length-on-left-padding": Sight(("padded-readout",), ONLY_CLASS),
    "wrong-axes": Sight(("batch-mixing",), ONLY_CLASS),
    "never-unsorted": Sight(("batch-mixing",), ONLY_CLASS),
    "viewed-states": Sight(("batch-mixing",), ONLY_CLASS),
    "bidirectional-last": Sight(("bidirectional-readout",), WAYS, "untrained-weights"),
    "first-layer-read": Sight(("unused-layer",), WAYS, "untrained-weights"),
    "unregistered": Sight(("unused-layer",), ONLY_CLASS),
    "random-state": Sight(("random-state",), ONLY_CLASS),
    "carried-state": Sight(("carried-state",), ONLY_CLASS),
    "functional-dropout": Sight(("random-output",), ONLY_CLASS),
    "double-softmax": Sight(("double-softmax",), ONLY_CLASS),
    "bad-lengths": Sight(("pack-lengths",), ONLY_CLASS),
}
# Faults that a further way sees when a fact, measured at training, holds of the case.
ALSO_SEEN = {
    ("padded-end", DATA): "fits_padding",
    ("heavy-decay", WEIGHTS): "decayed_to_nothing",
    ("high-rate-sgd", WEIGHTS): "non_finite",
}
FORWARD_RULES = ("bidirectional-readout", "unused-layer")


def sees(way: str, fault: str, facts: dict[str, Any]) -> bool:
    return way in SIGHTS[fault].ways or bool(facts.get(ALSO_SEEN.get((fault, way), "")))


def roots(way: str, fault: str) -> tuple[str, ...]:
    sight = SIGHTS[fault]
    out_of_reach = way == WEIGHTS or (way == DATA and sight.roots[0] in FORWARD_RULES)
    return (sight.trace, *sight.roots) if sight.trace and out_of_reach else sight.roots
