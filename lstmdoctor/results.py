"""What an examination returns: plain data, which every report format reads."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from numpy import ndarray

Severity = Literal["error", "warning", "note"]
Verdict = Literal["sick", "healthy", "inconclusive"]
SEVERITY_RANK: dict[str, int] = {"note": 0, "warning": 1, "error": 2}


@dataclass
class Finding:
    severity: Severity
    where: str  # a layer such as "lstm.l0", a module, or "input", "targets", "model", "run"
    message: str
    fix: str  # a sentence; any further lines are code
    evidence: dict[str, Any] = field(default_factory=dict)  # "share", from 0 to 1, is its extent
    retrain: bool | None = None  # whether the fix needs retraining; None where that does not apply
    rule: str = ""
    symptom: str | None = None  # its row in the symptom table
    caused_by: str | None = None  # the rule of the root cause
    explains: tuple[str, ...] = ()  # rules that are usually its causes, and here are its symptoms
    unsettled: bool = False  # a note on a sign of a fault, whose harm could be neither shown nor ruled out
    known: bool = False  # `check --baseline` lists it, no worse than now: shown, but fails nothing


@dataclass(frozen=True)
class Skipped:
    rule: str
    reason: str


@dataclass(frozen=True)
class Score:
    """Skill against the trivial baseline."""

    metric: Literal["accuracy", "balanced accuracy", "AUC", "R²", "cross-entropy"]
    value: float
    stderr: float
    baseline: float
    baseline_name: str  # such as "always answering class 3"
    samples: int
    skill: Literal["yes", "no", "unknown"]  # unknown: too few samples to tell
    others: dict[str, float] = field(default_factory=dict)  # such as RMSE

    @property
    def sign(self) -> int:
        """1 where higher is better."""
        return -1 if self.metric == "cross-entropy" else 1


@dataclass
class GateSummary:
    """One gate over real steps. For the candidate, closed and open mean below −0.8 and above 0.8."""

    mean: float
    std: float
    closed: float  # share of values below 0.1
    open: float  # share of values above 0.9
    stuck: float  # share of units that are closed, or open, at least 95% of the time
    unit_closed: ndarray  # (H,)
    unit_open: ndarray  # (H,)
    step_mean: ndarray  # (T,), from each sequence's first real step
    step_std: ndarray  # (T,), over sequences and units


@dataclass
class LagProfile:
    """Size of the output's gradient by steps before the last one read, relative to lag 0. Each is (lags,)."""

    hidden: ndarray
    cell: ndarray | None
    forget_product: ndarray | None


@dataclass
class LayerSummary:
    name: str
    cell: str  # a key of cells.CELLS
    input_size: int
    hidden_size: int
    parameters: int
    bias: dict[str, ndarray]  # by slice, (H,), both vectors summed; empty without biases
    spectral_norm: dict[str, float]  # by slice, of the recurrent weights
    weight_growth: float  # size of the recurrent weights, as a multiple of the default initial size
    slice_scores: dict[str, float]  # how strongly each slice correlates with another; low for the candidate
    # The rest needs data.
    gates: dict[str, GateSummary] = field(default_factory=dict)  # by slice
    pinned: float | None = None  # share of gate values within 0.01 of 0 or 1
    hidden_norm: ndarray | None = None  # (T,), root mean square of h by step
    cell_norm: ndarray | None = None
    time_scales: ndarray | None = None  # (H,), in steps: −1 / ln(mean of the keep gate)
    lag: LagProfile | None = None


@dataclass
class SequenceView:
    """The real steps of one sequence."""

    index: int  # its row in the user's data
    inputs: ndarray  # (T, D) floats or (T,) token ids
    traces: dict[str, dict[str, ndarray]]  # by layer, then by slice, "cell" or "hidden": (T, H)
    vocabulary: list[str] | None = None  # by token id


@dataclass
class Predictions:
    """Class ids or values, flat and in the order of the user's data."""

    classes: bool
    predicted: ndarray
    targets: ndarray
    baseline: ndarray  # what the trivial baseline answers
    last_input: ndarray | None = None  # for a forecast: what repeating the last value answers


@dataclass
class Curve:
    x: ndarray
    y: ndarray


@dataclass
class Exhibits:
    """What the pictures show beyond the layers. Each is None where it does not apply."""

    sequence: SequenceView | None = None
    predictions: Predictions | None = None
    context: Curve | None = None  # the score's metric by number of last steps kept
    drift: Curve | None = None  # by padded steps run: the state's distance from the true end, over its norm
    feature_mean: ndarray | None = None  # (D,)
    feature_std: ndarray | None = None


@dataclass
class Diagnosis:
    source: str
    verdict: Verdict
    description: str  # "LSTM 2×128 · 370 sequences of 7–29 steps, 46% padding"
    headline: str  # "Sick: accuracy 0.16, no better than always answering class 3 (0.15)"
    findings: list[Finding] = field(default_factory=list)  # each root cause, then its symptoms; notes last
    skipped: list[Skipped] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    layers: list[LayerSummary] = field(default_factory=list)
    score: Score | None = None
    parameters: int = 0
    effective_context: int | None = None  # the last steps that decide the output
    exhibits: Exhibits = field(default_factory=Exhibits)
    details: dict[str, Any] = field(default_factory=dict)  # a command's own fields for the JSON report


@dataclass(frozen=True)
class Unexamined:
    """A file that gave no diagnosis."""

    source: str
    reason: str
    passed_over: bool = False  # a folder search found it and it is not a recurrent model; no error
