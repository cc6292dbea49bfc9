"""Everything a user can set, whether by flag, keyword or `[tool.lstmdoctor]`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from lstmdoctor.errors import InputError

Readout = Literal[
    "last",
    "padded",
    "final",
    "final-padded",
    "mean",
    "mean-padded",
    "max",
    "sum",
    "attention",
    "attention-padded",
    "steps",
]
Task = Literal["class", "binary", "regression", "per-step"]
Side = Literal["left", "right"]
Loss = Literal["cross-entropy", "nll", "bce", "bce-logits", "mse", "mae"]
Activation = Literal["none", "relu", "tanh", "sigmoid", "gelu", "leaky-relu", "elu", "silu"]
Scale = Literal["standard", "minmax", "symmetric"]
FailOn = Literal["warning", "error", "never"]
Format = Literal["text", "json", "markdown", "github", "junit"]

LOSS_NAMES: dict[str, Loss] = {  # of torch's modules and functions
    "CrossEntropyLoss": "cross-entropy",
    "cross_entropy": "cross-entropy",
    "NLLLoss": "nll",
    "nll_loss": "nll",
    "BCELoss": "bce",
    "binary_cross_entropy": "bce",
    "BCEWithLogitsLoss": "bce-logits",
    "binary_cross_entropy_with_logits": "bce-logits",
    "MSELoss": "mse",
    "mse_loss": "mse",
    "L1Loss": "mae",
    "l1_loss": "mae",
}
SEED = 0  # every sample and probe is seeded, so that a verdict can be reproduced


@dataclass(frozen=True)
class Options:
    # The model
    model: str | None = None  # FILE:CLASS or package.module:name
    args: Mapping[str, Any] = field(default_factory=dict)  # its constructor arguments
    forward: Callable[..., Any] | None = None
    device: str = "auto"

    # Overrides for what is otherwise worked out
    readout: Readout | None = None
    activation: Activation | None = None
    task: Task | None = None
    pad_side: Side | Literal["none"] | None = None
    pad_value: float | None = None
    loss: Loss | None = None

    # The data
    samples: int | None = None  # None: a seeded sample sized to the model
    all: bool = False
    window: int | None = None
    columns: tuple[str, ...] = ()
    target: str | None = None
    scale: Scale | None = None
    scale_from: Path | None = None

    # The rules
    select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    thresholds: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # by rule, then by name

    # The pictures
    pictures: bool = False  # also measure what only the plots need
    sequence: int | None = None  # the row of the data to show in heatmaps
    vocab: Path | None = None

    def runs(self, rule: str) -> bool:
        return rule not in self.ignore and rule in (self.select or [rule])

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Options":
        """From Python keywords, in which one name may stand for a list of them, and a string for a path."""
        values, kinds = dict(keywords), {each.name: each.type for each in fields(cls)}
        for name, value in keywords.items():
            if name not in kinds:
                raise InputError(f"there is no option {name!r}; there are: {', '.join(kinds)}")
            choices = [
                c for kind in get_args(kinds[name]) if get_origin(kind) is Literal for c in get_args(kind)
            ]
            if choices and value not in (None, *choices):
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
            if name in ("select", "ignore", "columns"):
                values[name] = tuple(map(str.strip, value.split(",")) if isinstance(value, str) else value)
            elif name in ("scale_from", "vocab") and value is not None and not hasattr(value, "iloc"):
                values[name] = Path(value)
            elif name == "device":
                values[name] = str(value)
        return cls(**values)
