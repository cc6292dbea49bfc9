"""Numbers and code as findings print them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lstmdoctor.results import Score

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam


def number(value: float) -> str:
    """Three significant digits, or a whole number with separators."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def figure(value: float) -> str:
    """A score. Near 1, the third decimal is what matters."""
    return number(value) if abs(value) >= 10 else f"{value:.{3 if 0.98 < value < 1 else 2}f}"


def against_baseline(score: Score) -> str:
    value, baseline = f"{score.metric} {figure(score.value)}", figure(score.baseline)
    for metric in [name for name in score.others if name.endswith("accuracy") and name != score.metric]:
        value += f" ({metric} {figure(score.others[metric])})"
    if "RMSE" in score.others:
        value += f" (RMSE {score.others['RMSE']:.4g})"
    if score.skill == "no":
        return f"{value}, no better than {score.baseline_name} ({baseline})"
    return f"{value}, against {baseline} for {score.baseline_name}"


def in_code(name: str) -> str:
    """A module's name as its owner's code spells it."""
    return "self" + "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in name.split(".") if part)


def feature_name(exam: Exam, index: int) -> str:
    names = exam.data.feature_names
    return f"column {names[index]!r}" if index < len(names) else f"feature {index}"
