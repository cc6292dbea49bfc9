"""Trains the planned cases into the cache, and reads them back."""

import json
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.accuracy import labels, training
from benchmarks.accuracy.config import CACHE, Config
from benchmarks.accuracy.datasets import DATASETS
from benchmarks.accuracy.faults import FAULTS
from benchmarks.accuracy.network import Network, build
from benchmarks.accuracy.plan import Planned, plan
from benchmarks.accuracy.prepare import Part, prepare
from benchmarks.accuracy.sight import SIGHTS

CASES = CACHE / "cases"


@dataclass
class Case:
    folder: Path
    dataset: str
    split: str
    arguments: dict[str, Any]  # of network.build
    loss: str
    faults: list[dict[str, Any]]  # each has its name, strength and acceptable roots
    twin: str | None
    metric: str
    score: float
    twin_score: float | None
    baseline: float
    harm: float | None  # the share lost of the twin's lead over the baseline
    hurts: bool
    facts: dict[str, Any]
    unconfirmed: str | None  # why; None for a confirmed label
    seconds: float

    @classmethod
    def read(cls, folder: Path) -> "Case":
        return cls(folder, **json.loads((folder / "case.json").read_text()))

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def config(self) -> Config:
        return Config(**self.arguments["design"])

    @property
    def checkpoint(self) -> Path:
        return self.folder / "model.pt"

    @property
    def data(self) -> Path:
        return self.folder / "data.npz"

    @property
    def other_data(self) -> Path:
        """A second sample, which shares no sequence with the first."""
        return self.folder / "other.npz"

    def model(self) -> Network:
        torch.manual_seed(self.config.seed)  # redraws the layers that are missing from the state dict
        network = build(**self.arguments)
        network.load_state_dict(torch.load(self.checkpoint, weights_only=True))
        return network.eval()

    def performance(self) -> labels.Performance:
        return measure(self.model(), prepare(self.config)[1])


def measure(network: Network, test: Part) -> labels.Performance:
    return labels.performance(labels.predict(network, test), test)


def train_case(planned: Planned, root: Path = CASES) -> Case:
    """Its twin must be under `root` already. Weights that are there for the same settings are kept."""
    folder, config, started = root / planned.name, planned.config, time.process_time()
    earlier = Case.read(folder) if (folder / "case.json").exists() else None
    kept = earlier if earlier and earlier.config == config else None
    twin = Case.read(root / planned.twin) if planned.twin else None
    train, test = prepare(config)
    arguments = training.arguments(config, train, test)
    torch.manual_seed(config.seed)
    network = build(**arguments)
    if kept:
        network = kept.model()
    else:
        if twin and twin.config == config.as_trained():
            network.load_state_dict(twin.model().state_dict())
        else:
            training.fit(network, train)
        training.damage(network)

    own, twins = measure(network, test), twin.performance() if twin else None
    recurrence = [value for name, value in network.state_dict().items() if "weight_hh" in name]
    facts: dict[str, float | bool] = {
        "non_finite": not all(value.isfinite().all() for value in recurrence),
        "decayed_to_nothing": any(
            bool(value.abs().max() < 0.01 / config.hidden**0.5) for value in recurrence
        ),
    }
    if any(FAULTS[name].proof == "padding" for name, _ in planned.faults):
        facts |= labels.padding_facts(network, test, own)
    comparable = twins if planned.faults and twins and twins.skilled and not config.walk else None
    case = Case(
        folder=folder,
        dataset=config.dataset,
        split=DATASETS[config.dataset].split,
        arguments=arguments,
        loss=training.loss_name(config, train.classes),
        faults=[
            {"name": name, "strength": strength, "roots": SIGHTS[name].roots}
            for name, strength in planned.faults
        ],
        twin=planned.twin,
        metric=own.metric,
        score=own.score,
        twin_score=twins.score if twins else None,
        baseline=own.baseline,
        harm=own.harm(comparable) if comparable else None,
        hurts=comparable is not None and own.hurt(comparable),
        facts=facts,
        unconfirmed=labels.refusal(planned, own, twins, facts),
        seconds=kept.seconds if kept else round(time.process_time() - started, 2),
    )

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "case.json").unlink(missing_ok=True)  # written last, so that it marks a finished case
    torch.save(network.state_dict(), case.checkpoint)
    for start, path in enumerate((case.data, case.other_data)):
        test.take(slice(start, None, 2)).take(slice(config.test_rows)).save(path, arguments["ragged"])
    record = {key: value for key, value in asdict(case).items() if key != "folder"}
    (folder / "case.json").write_text(json.dumps(record, indent=1))
    return case


def selected(split: str | None, only: str) -> list[Planned]:
    return [p for p in plan() if split in (None, DATASETS[p.config.dataset].split) and only in p.name]


def train(split: str | None = None, only: str = "") -> Iterator[Case]:
    wanted = {name for planned in selected(split, only) for name in (planned.name, planned.twin)}
    return (train_case(planned) for planned in plan() if planned.name in wanted)


def cases(split: str | None = None, only: str = "", confirmed: bool = True) -> list[Case]:
    """The trained cases of a split whose names contain `only`; by default, those with a confirmed label."""
    folders = (CASES / planned.name for planned in selected(split, only))
    found = [Case.read(folder) for folder in folders if (folder / "case.json").exists()]
    return [case for case in found if not (confirmed and case.unconfirmed)]
