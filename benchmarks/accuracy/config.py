"""Everything that decides a case. A fault is a change to these settings, and so is a piece of advice."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

CACHE = Path(__file__).parent.parent / "cache"


@dataclass(frozen=True)
class Config:
    dataset: str
    seed: int = 0

    # The data
    pad_side: str = "right"
    gain: float = 1.0  # the standardised inputs are multiplied by this, and then moved by the offset
    offset: float = 0.0
    one_feature: bool = False  # gain and offset touch only the last feature
    target_gain: float = 1.0
    target_offset: float = 0.0
    standardise: bool = False  # after the above, with the training set's statistics
    standardise_target: bool = False
    copies: int = 1  # of each feature
    flatten: bool = False  # each sequence is fed as one wide step
    noise: float = 0.0  # share of labels redrawn, or std added to targets
    rarity: float = 1.0  # share kept of each class but the first
    shuffled: float = 0.0  # share of training targets out of step with their inputs
    train_gaps: float = 0.0  # share of training sequences with a NaN
    window: int = 24  # of a forecast
    every_step: bool = False  # a forecast has a target at each step
    off_by_one: bool = False  # a forecast is trained to return its last input
    walk: float = 0.0  # the series is replaced by a random walk with this much pull to its mean

    # The network
    cell: str = "lstm"
    hidden: int = 32
    layers: int = 1
    bidirectional: bool = False
    chained: bool = False  # one module for each layer
    dropout: float = 0.0
    packed: bool = False
    masked: bool = True  # pooling leaves out padded steps
    readout: str = "last"  # last, position, final, first-layer, viewed, mean, max, attention, steps
    head: str = "linear"  # linear, relu, mlp, norm
    output: str = "logits"  # logits, log-softmax, softmax, sigmoid
    one_logit: bool = False
    predicts_change: bool = False  # the last input is added to the output
    batching: str = "batch-first"  # batch-first, permuted, forgotten, viewed, sorted
    state: str = "zero"  # zero, learned, random, carried
    state_std: float = 1.0
    always_dropout: float = 0.0
    unregistered: bool = False  # the upper layers sit in a plain list

    # The training
    optimizer: str = "adam"
    rate: float = 0.005
    steps: int = 300
    decay: float = 0.0
    clip: float | None = None
    recurrent_init: str | float = "default"  # default, orthogonal, or the std of a normal draw
    chrono: bool = False
    fill: float = 0.0  # written into a quarter of the biases
    fill_slot: int | None = 1  # None: the whole vector
    fill_in: str = "bias"  # a pattern for the names of the vectors that are filled
    zero_biases: bool = False
    frozen: str | None = None  # a pattern for the recurrent parameters that the optimiser does not get

    # After the training
    order: str | None = None  # the framework in whose gate order the weights are saved
    poison: str | None = None  # one-nan, one-inf, unit, all
    test_gain: float = 1.0
    test_gaps: float = 0.0
    gap: str = "nan"
    test_window: int | None = None
    test_rows: int | None = None
    length_shift: int = 0  # added to the lengths that are packed
    enforce_sorted: bool = False

    def but(self, **changes: Any) -> "Config":
        return replace(self, **changes)

    def settings(self) -> dict[str, Any]:
        """What differs from the defaults."""
        defaults = asdict(Config(""))
        return {name: value for name, value in asdict(self).items() if value != defaults[name]}

    def as_trained(self) -> "Config":
        """Without what happens after the training, so that cases can share their weights."""
        after = ("order", "poison", "test_", "gap", "length_shift", "enforce_sorted")
        return Config(
            **{name: value for name, value in self.settings().items() if not name.startswith(after)}
        )
