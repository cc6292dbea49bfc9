"""Training runs with faults planted in the loop, and what `history` makes of their logs."""

import json
import math
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import lstmdoctor
from benchmarks.accuracy import tables, training, zoo
from benchmarks.accuracy.config import CACHE, Config
from benchmarks.accuracy.datasets import DATASETS
from benchmarks.accuracy.faults import Changes, fits
from benchmarks.accuracy.labels import Performance
from benchmarks.accuracy.network import build
from benchmarks.accuracy.plan import plain
from benchmarks.accuracy.prepare import prepare
from lstmdoctor.options import Options
from lstmdoctor.runs.history import diagnose_run

RUNS = CACHE / "runs"
EPOCHS = 25
WAYS = {"Loss log": "losses.csv", "`watch` log": "watch.jsonl"}
OVERFIT, SETTLED = 1.3, 1.1  # the last validation loss over the lowest
TOO_FAST = ("loss-stuck", "loss-diverged", "loss-plateau", "saturated-gates")


class Recipe(NamedTuple):
    shape: str
    changes: Changes | None = None
    roots: tuple[str, ...] = ()  # none for a healthy run
    needs: str = ""
    zeroes: bool = True  # the gradients
    rows: int | None = None  # of the training set
    schedule: str = "constant"


RECIPES = {
    "lstm": Recipe("lstm"),
    "gru": Recipe("gru"),
    "sgd": Recipe("sgd"),
    "noisy": Recipe("small", {"noise": 0.25}),
    "restarts": Recipe("lstm", schedule="restarts"),
    "warm-up": Recipe("deep", schedule="warm-up"),
    "low-rate": Recipe("lstm", {"rate": 1e-6}, ("loss-stuck",)),
    "high-rate": Recipe("lstm", {"rate": 3.0}, TOO_FAST),
    "high-rate-sgd": Recipe("sgd", {"rate": 50.0, "clip": None}, TOO_FAST),
    "rate-jumps": Recipe("gru", {"clip": None}, ("loss-diverged",), schedule="jump"),
    "gaps": Recipe("lstm", {"train_gaps": 0.002}, ("loss-diverged", "non-finite-input"), "-tokens"),
    "no-long-memory": Recipe(
        "lstm", {"chrono": False}, ("loss-plateau", "loss-stuck", "overfitting"), "chrono"
    ),
    "few-rows": Recipe("lstm", {"noise": 0.2, "steps": 600}, ("overfitting",), rows=64),
    "never-zeroed": Recipe("lstm", {"clip": None}, ("stale-gradients", *TOO_FAST), zeroes=False),
}
SCHEDULES = {  # the rate's factor, by the share of the run that is done
    "constant": lambda done: 1.0,
    "restarts": lambda done: (1 + math.cos(math.pi * (3 * done % 1))) / 2,
    "warm-up": lambda done: min(1.0, 0.01 + 4 * done),
    "jump": lambda done: 1.0 if done < 0.6 else 300.0,
}


def run(config: Config, recipe: Recipe, folder: Path) -> tuple[Performance, list[float]]:
    """Trains, writes both logs, and returns the last performance and the validation losses."""
    train, test = prepare(config)
    torch.manual_seed(config.seed)
    network, train = build(**training.arguments(config, train, test)), train.take(slice(recipe.rows))
    optimizer, steps = training.optimizer_for(network, train), config.steps // EPOCHS
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda s: SCHEDULES[recipe.schedule](s / config.steps)
    )
    lines, held = ["epoch,loss,val_loss"], []
    with lstmdoctor.watch(network, optimizer, folder) as watch:
        for epoch in range(1, EPOCHS + 1):
            losses = []
            for rows in torch.randint(len(train.x), (steps, training.BATCH)):
                losses.append(training.step(network.train(), optimizer, train, rows, recipe.zeroes))
                schedule.step()
                watch.log(loss=losses[-1])
            with torch.no_grad():
                held.append(float(training.loss_on(network.eval(), test, torch.arange(len(test.x)))))
            watch.log(epoch=epoch, val_loss=held[-1])
            lines.append(f"{epoch},{np.mean(losses)},{held[-1]}")
    (folder / WAYS["Loss log"]).write_text("\n".join(lines) + "\n")
    return zoo.measure(network, test), held


def train_dataset(dataset: str) -> None:
    """A healthy run must beat the baseline and end near its best. A fault must hurt against its twin."""
    twins: dict[str, Performance] = {}
    for name, recipe in RECIPES.items():
        folder, config = RUNS / f"{dataset}.{name}", plain(dataset, recipe.shape)
        if not fits(recipe.needs, config):
            continue
        shutil.rmtree(folder, ignore_errors=True)
        own, held = run(config.but(**recipe.changes or {}), recipe, folder)
        twin, rise = twins.setdefault(recipe.shape, own), held[-1] / min(held)
        if not recipe.roots:
            confirmed = own.skilled and rise < SETTLED
        else:
            confirmed = rise > OVERFIT if recipe.rows else twin.skilled and own.hurt(twin)
        (folder / "run.json").write_text(json.dumps({"confirmed": bool(confirmed)}))


def outcomes_of(dataset: str) -> list[dict[str, Any]]:
    """Trains the dataset's runs unless they are in the cache, and diagnoses those with a confirmed label."""
    if not (RUNS / f"{dataset}.{list(RECIPES)[-1]}" / "run.json").exists():
        train_dataset(dataset)
    outcomes = []
    for name, recipe in RECIPES.items():
        label = RUNS / f"{dataset}.{name}" / "run.json"
        for way, log in WAYS.items() if label.exists() and json.loads(label.read_text())["confirmed"] else ():
            report = diagnose_run(label.with_name(log), None, Options())
            rules = [finding.rule for finding in report.findings if finding.severity != "note"]
            outcomes.append(
                {
                    "run": label.parent.name,
                    "way": way,
                    "roots": recipe.roots,
                    "rules": rules,
                    "report": report,
                }
            )
    return outcomes


def datasets_in(split: str) -> list[str]:
    return [name for name, dataset in DATASETS.items() if dataset.split == split]


def summary(outcomes: list[dict[str, Any]]) -> str:
    faulty, healthy = ([o for o in outcomes if bool(o["roots"]) == planted] for planted in (True, False))
    measures = {
        "Faults found": (faulty, lambda o: bool(o["rules"])),
        "True root cause listed first": (faulty, lambda o: bool(o["rules"]) and o["rules"][0] in o["roots"]),
        "Healthy runs with a warning or error": (healthy, lambda o: bool(o["rules"])),
        "Faulty runs called healthy": (faulty, lambda o: o["report"].verdict == "healthy"),
        "Healthy runs called healthy": (healthy, lambda o: o["report"].verdict == "healthy"),
    }
    rows = (
        [title, *(tables.share(holds(o) for o in group if o["way"] == way) for way in WAYS)]
        for title, (group, holds) in measures.items()
    )
    slips = (
        f"- {o['way']} `{o['run']}` → {', '.join(o['rules'])} {o['report'].headline}"
        for o in outcomes
        if (o["rules"][0] not in o["roots"] if o["rules"] else o["roots"])
    )
    return "\n".join((tables.table("Training runs", ("", *WAYS), rows), *slips))
