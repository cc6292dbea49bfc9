"""The one-line description of a model and its data."""

from collections import Counter

import numpy as np

from lstmdoctor.results import LayerSummary


def describe_model(layers: list[LayerSummary]) -> str:
    """Such as "LSTM 2×128", or "BiGRU 1×64 + LSTM 1×32"."""
    modules: dict[str, list[LayerSummary]] = {}
    for layer in layers:
        modules.setdefault(layer.name.rpartition(".")[0], []).append(layer)
    kinds = Counter[str]()
    for module in modules.values():
        both = module[-1].name.endswith("_reverse")
        depth = len(module) // (1 + both)
        kinds[f"{'Bi' * both}{module[0].cell.upper()} {depth}×{module[0].hidden_size}"] += 1
    return " + ".join(kind + f" ({count} modules)" * (count > 1) for kind, count in kinds.items())


def describe_data(lengths: np.ndarray, steps: int, total: int) -> str:
    shortest, longest = int(lengths.min()), int(lengths.max())
    count = f"{len(lengths):,}" + f" of {total:,}" * (total > len(lengths))
    span = f"{shortest:,}–" * (shortest < longest) + f"{longest:,} step" + "s" * (longest > 1)
    padding = f", {1 - lengths.mean() / steps:.0%} padding" * (shortest < steps)
    return f"{count} sequence{'s' * (total > 1)} of {span}{padding}"
