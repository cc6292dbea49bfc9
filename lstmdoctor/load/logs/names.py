"""Which of a log's columns is which, in the many spellings people use."""

import re
from collections.abc import Iterable

SPLITS = {
    "train": ("train", "training", "tr", "trn"),
    "validation": ("val", "valid", "validation", "validate", "validating", "eval", "evaluation", "dev", "vl"),
    "test": ("test", "testing"),
}
# In order of preference
LOSSES = (
    "loss",
    "losses",
    "cost",
    "nll",
    "ce",
    "bce",
    "crossentropy",
    "entropy",
    "mse",
    "rmse",
    "mae",
    "error",
)
PERPLEXITIES = ("ppl", "perplexity")
ACCURACIES = ("accuracy", "accuracies", "acc", "accs")
AXES = {
    "epoch": ("epoch", "epochs", "ep"),
    "step": ("step", "steps", "iteration", "iterations", "iter", "it", "update", "updates", "batch"),
}
# Words that leave a column's meaning as it is, and words that make it something else
FILLERS = {
    "total",
    "avg",
    "average",
    "mean",
    "epoch",
    "step",
    "batch",
    "history",
    "hist",
    "list",
    "per",
    "value",
}
COUNTERS = {"global", "current", "trainer", "train", "num", "number", "no", "nr", "idx", "index", "id", "n"}
OTHERS = {
    "best",
    "min",
    "max",
    "std",
    "var",
    "scale",
    "weight",
    "time",
    "delta",
    "diff",
    "gap",
    "ratio",
    "grad",
}

_GLUED = "|".join(sorted((word for words in SPLITS.values() for word in words), key=len, reverse=True))


def words_of(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name).casefold()
    return re.findall(r"[^\W\d_]+", re.sub(rf"(?<![a-z])({_GLUED})(loss|acc)", r"\1 \2", spaced))


def split_of(name: str) -> str | None:
    words = set(words_of(name))
    return next((split for split in ("validation", "test", "train") if words & set(SPLITS[split])), None)


def axis_column(names: Iterable[str], unit: str) -> str | None:
    spelled = {name: set(words_of(re.sub("(?i)global", "global ", name))) - COUNTERS for name in names}
    matches = (name for word in AXES[unit] for name, words in spelled.items() if words == {word})
    return max(matches, key=lambda name: "global" in name.casefold(), default=None)


def role_of(name: str) -> tuple[str, tuple[int, ...]] | None:
    """The curve that a column could be, and a rank by which the lowest of several is taken."""
    words, split = set(words_of(name)), split_of(name)
    if words & OTHERS:
        return None
    if "lr" in words or {"learning", "rate"} <= words or "learningrate" in words:
        return ("rate", (len(words),)) if "momentum" not in words else None
    rest = words - FILLERS - set(SPLITS.get(split or "", ()))
    curve = "train" if split in (None, "train") else "validation"
    for kinds, role in ((ACCURACIES, f"{curve}_accuracy"), ((*LOSSES, *PERPLEXITIES), curve)):
        for rank, kind in enumerate(kinds):
            if kind in rest:
                return role, (max(rank, 1), split == "test", len(rest), "total" not in words)
    return (
        (curve, (99, split == "test", 0, False))
        if split and not rest and not words & {"step", "epoch", "batch", "total"}
        else None
    )
