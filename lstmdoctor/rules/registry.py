"""What a rule is. Each one is declared once, with its detector, thresholds and page."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from lstmdoctor.results import Finding

Group = Literal["weights", "data", "forward", "training"]
Limits = Mapping[str, float]
Detector = Callable[[Any, Limits], Iterable[Finding]]

ANY_CAUSE = ("*",)
# Faults in how a layer is loaded, fed or read, which can explain whatever goes wrong inside it
OUTSIDE_CAUSES = ("gate-order", "batch-mixing", "unscaled-input", "unscaled-target", "padded-readout")


class Threshold(NamedTuple):
    value: float
    reason: str


@dataclass(frozen=True)
class Rule:
    """Use as a decorator on the detector, which takes the measurements and the thresholds' values.

    A detector that touches a measurement which raises `Unavailable` is reported as skipped.
    """

    id: str
    group: Group
    summary: str
    means: str
    measured: str
    fine: str
    fix: str
    depth: int  # among unrelated findings of one severity, the lowest comes first
    symptom_of: tuple[str, ...] = ()  # rules whose finding explains this one's, likeliest first
    thresholds: Mapping[str, Threshold] = field(default_factory=dict)

    def __call__(self, detector: Detector) -> Detector:
        DECLARED[self.id] = (self, detector)
        return detector


DECLARED: dict[str, tuple[Rule, Detector]] = {}
