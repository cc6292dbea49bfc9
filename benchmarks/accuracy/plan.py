"""Lists the cases: a pool of healthy models for each dataset, and the faults dealt out among them."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

from benchmarks.accuracy.config import Config
from benchmarks.accuracy.datasets import DATASETS, SPLITS
from benchmarks.accuracy.faults import FAULTS, PAIRS, Changes, filled, fits

# Plain working models, which are also the twins of all the others.
SHAPES: dict[str, Changes] = {
    "small": {},
    "lstm": {"hidden": 64},
    "deep": {"layers": 2, "dropout": 0.2},
    "chained": {"layers": 2, "chained": True},
    "two-way": {"bidirectional": True},
    "gru": {"cell": "gru"},
    "sgd": {"optimizer": "sgd", "rate": 0.1, "clip": 1.0, "steps": 600},
}
# Working models that look suspicious, with what each needs of its twin.
HARD: dict[str, tuple[str, Changes]] = {
    "saturated": ("-sgd -packed", {"rate": 0.04, "steps": 800, "clip": 1.0}),
    "loud-input": ("-tokens", {"gain": 5}),
    "unit-range": ("-tokens", {"gain": 0.15, "offset": 0.5, "steps": 600}),
    "chrono": ("-chrono", {"chrono": True}),
    "forget-bias": ("lstm -chrono", filled(1, 1)),
    "keras-init": ("lstm -chrono", {**filled(1, 1, "bias_ih", zero=True), "recurrent_init": "orthogonal"}),
    "forget-3": ("lstm -chrono", filled(1, 3, "bias_hh")),
    "one-module-filled": ("chained -chrono", filled(1, 1, "rnn.bias.*l0")),
    "decayed": ("-sgd", {"optimizer": "adam", "decay": 1e-3}),
    "decayed-adamw": ("-sgd", {"optimizer": "adamw", "decay": 0.3}),
    "relu": ("lstm wide", {"head": "relu"}),
    "imbalanced": ("class", {"rarity": 0.15}),
    "tiny-sample": ("", {"test_rows": 16}),
    "noisy": ("", {"noise": 0.25}),
    "brief": ("-sgd -chrono", {"steps": 80}),
    "gentle": ("-sgd -chrono", {"rate": 0.001, "steps": 500}),
    "left-padded": (
        "ragged -steps -bidirectional",
        {"pad_side": "left", "readout": "position", "packed": False},
    ),
    "learned-state": ("", {"state": "learned"}),
    "time-first": ("-packed", {"batching": "permuted"}),
    "three-layers": ("lstm -packed -sgd", {"layers": 3, "hidden": 24}),
    "deep-gru": ("gru -packed", {"layers": 2}),
    "128-units": ("lstm -deep -packed -sgd", {"hidden": 128, "rate": 0.003}),
    "256-units": (
        "lstm -deep -packed -sgd -bidirectional -chrono",
        {"hidden": 256, "rate": 0.002, "steps": 150},
    ),
}
# These could do real harm, and a model that they harm is not healthy.
MUST_NOT_HURT = ("saturated", "loud-input", "decayed", "decayed-adamw")


@dataclass(frozen=True)
class Planned:
    name: str
    config: Config
    twin: str | None = None
    faults: tuple[tuple[str, str], ...] = ()  # each with its strength
    must_not_hurt: bool = False


def plain(dataset_name: str, shape: str) -> Config:
    dataset, random = DATASETS[dataset_name], Random(f"{dataset_name} {shape}")
    config = Config(
        dataset_name,
        seed=random.randrange(10_000),
        hidden=random.choice((8, 12, 16) if shape == "small" else (24, 32, 32, 48)),
        optimizer=random.choice(("adam", "adam", "adamw")),
        head=random.choice(("linear", "linear", "linear", "mlp", "relu", "norm")),
        readout=random.choice(("last", "last", "last", "final", "final", "mean", "max", "attention")),
        clip=random.choice((None, None, 1.0, 5.0)),
    ).but(**(dataset.settings | SHAPES[shape]))
    if config.optimizer == "adamw":
        config = config.but(decay=0.01)
    if dataset.task in ("next-token", "tagging"):
        config = config.but(readout="steps", bidirectional=config.bidirectional and dataset.task == "tagging")
    elif dataset.task == "forecast" and shape in ("deep", "sgd"):
        config = config.but(readout="steps", every_step=True)
    elif config.bidirectional and config.readout == "last":
        config = config.but(readout="final")
    elif (dataset.task == "forecast" or config.chrono) and config.readout in ("mean", "max", "attention"):
        config = config.but(readout="final")  # pooling blurs the latest step, and makes long memory needless
    if dataset_name in ("italy", "sktime-topics", "majority", "gunpoint") and random.random() < 0.5:
        config = config.but(one_logit=True, output=random.choice(("logits", "sigmoid")))
    elif dataset.task not in ("forecast", "regression") and random.random() < 0.2:
        config = config.but(output="log-softmax")
    return config.but(packed=dataset.ragged and (config.bidirectional or config.readout == "final"))


def derived(
    twins: list[Planned], label: str, needs: str, changes: Changes, count: int
) -> list[tuple[str, Config, str]]:
    """Applies the changes to some twins, on as many different datasets as they fit."""
    fitting = [twin for twin in twins if fits(needs, twin.config)]
    Random(label).shuffle(fitting)
    datasets = [twin.config.dataset for twin in fitting]
    ranked = sorted(range(len(fitting)), key=lambda i: datasets[:i].count(datasets[i]))
    chosen = [fitting[i] for i in ranked[:count]]
    return [(f"{twin.name}.{label}", twin.config.but(**changes), twin.name) for twin in chosen]


def plan_split(split: str) -> Iterator[Planned]:
    names = [name for name, dataset in DATASETS.items() if dataset.split == split]
    twins = [Planned(f"{name}.{shape}", plain(name, shape)) for name in names for shape in SHAPES]
    yield from twins
    for label, (needs, changes) in HARD.items():
        count = {"saturated": 6, "tiny-sample": 4, "imbalanced": 3, "noisy": 3, "256-units": 1}.get(label, 2)
        for case in derived(twins, label, needs, changes, count):
            yield Planned(*case, must_not_hurt=label in MUST_NOT_HURT)
    singles = [((name, strength),) for name, fault in FAULTS.items() for strength in fault.strengths]
    for faults in (*singles, *PAIRS):
        label = "+".join(f"{name}-{strength}".rstrip("-") for name, strength in faults)
        needs = " ".join(FAULTS[name].needs for name, _ in faults)
        changes = {k: v for name, strength in faults for k, v in FAULTS[name].strengths[strength].items()}
        for case in derived(
            twins, label, needs, changes, FAULTS[faults[0][0]].repeats if len(faults) == 1 else 1
        ):
            yield Planned(*case, faults)


def plan() -> list[Planned]:
    return [case for split in SPLITS for case in plan_split(split)]
