"""Which of a log's columns is which, in the many spellings people use."""

import re
from collections.abc import Iterable

SPLITS = {
    "train": ("train", "training", "tr", "trn"),
    "validation": ("val", "valid", "validation", "validate", "validating", "eval", "evaluation", "dev", "vl"),
    "test": ("test", "testing"),
}
LOSSES = ("loss", "losses", "cost")
PERPLEXITIES = ("ppl", "perplexity")
ACCURACIES = ("accuracy", "accuracies", "acc", "accs")
MEASURES = ("nll", "ce", "bce", "crossentropy", "mse", "rmse", "mae", "error")
KINDS = (*LOSSES, *ACCURACIES, *MEASURES, *PERPLEXITIES)  # in order of preference
AXES = {
    "epoch": ("epoch", "epochs", "ep"),
    "step": ("step", "steps", "iteration", "iterations", "iter", "it", "update", "updates", "batch"),
}
SPLIT_COLUMNS = {"split", "phase", "mode", "stage", "set", "subset", "dataset", "type"}
METRIC_COLUMNS = {"tag", "name", "metric", "key", "variable"}
# Words that leave a column's meaning as it is, and words that make it something else
FILLERS = {"total", "avg", "average", "mean", "epoch", "step", "batch", "history", "list", "per", "value"}
COUNTERS = {"global", "current", "trainer", "train", "num", "number", "no", "nr", "idx", "index", "id", "n"}
OTHERS = {"best", "min", "max", "std", "scale", "weight", "time", "delta", "diff", "gap", "grad", "momentum"}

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


def kind_of(name: str) -> str | None:
    words = words_of(name)
    return next((kind for kind in KINDS if kind in words), None)


def role_of(name: str) -> tuple[str, tuple[int, ...]] | None:
    """The curve that a column could be, and a rank by which the lowest of several is taken."""
    words, split, kind = set(words_of(name)), split_of(name), kind_of(name)
    if words & OTHERS:
        return None
    if words & {"lr", "learningrate"} or {"learning", "rate"} <= words:
        return "rate", (len(words),)
    curve = "train" if split in (None, "train") else "validation"
    if kind is None:
        return (curve, (len(KINDS), split == "test")) if split and len(words) == 1 else None
    plainness = len(words - FILLERS - set(SPLITS.get(split or "", ()))), "total" not in words
    rank = 0 if kind in (*ACCURACIES, *LOSSES) else KINDS.index(kind)
    return curve + "_accuracy" * (kind in ACCURACIES), (rank, split == "test", *plainness)


def is_training_loss(name: str) -> bool:
    return (role := role_of(name)) is not None and role[0] == "train"


def comparable(train: str, validation: str) -> bool:
    """A validation MAE says nothing about the gap to a training loss of another kind."""
    return kind_of(validation) in (kind_of(train), None, *LOSSES, *PERPLEXITIES)
