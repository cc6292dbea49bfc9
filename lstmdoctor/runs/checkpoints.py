"""A run's checkpoints, in the order of training, each examined."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lstmdoctor.errors import InputError, NoRecurrentLayer
from lstmdoctor.load.discover import natural_key
from lstmdoctor.load.logs.records import Log, Unit
from lstmdoctor.options import Options
from lstmdoctor.results import Diagnosis

MOST = 30  # examined; a longer series is thinned evenly
NAMED_COUNT = re.compile(r"(?<![a-z])(?:(epoch|ep|e)|step|iter|iteration|it)[-_= ]?(\d+)")
BARE_COUNT = re.compile(r"(?<!\d)(?<!\d\.)\d+(?!\.?\d)")  # and not a part of 0.123


@dataclass
class Stage:
    """One checkpoint, examined."""

    path: Path
    position: float | None  # on the log's axis
    diagnosis: Diagnosis
    losses: dict[str, list[float]]

    @property
    def root(self) -> str | None:
        return next((finding.rule for finding in self.diagnosis.findings if finding.severity != "note"), None)

    def figures(self) -> dict[str, Any]:
        layers, score = self.diagnosis.layers, self.diagnosis.score
        pinned = [layer.pinned for layer in layers if layer.pinned is not None]
        scales = [layer.time_scales for layer in layers if layer.time_scales is not None]
        return {
            "position": self.position,
            "verdict": self.diagnosis.verdict,
            "fault": self.root,
            "weight_growth": float(np.max([layer.weight_growth for layer in layers])) if layers else None,
            "pinned": float(np.max(pinned)) if pinned else None,
            "time_scale": float(np.median(np.concatenate(scales))) if scales else None,
            "score": score.value if score else None,
        }


def examine_all(
    paths: Sequence[Path], log: Log, data: Any | None, options: Options, notes: list[str]
) -> list[Stage]:
    from lstmdoctor.load.checkpoint import read_checkpoint
    from lstmdoctor.pipeline import diagnose

    paths = sorted(paths, key=lambda path: _order(path, _named_position(path, log)))
    if len(paths) > MOST:
        notes.append(f"{MOST} of the {len(paths):,} checkpoints, evenly spaced, stand for the rest")
        paths = [paths[round(index)] for index in np.linspace(0, len(paths) - 1, MOST)]
    found, failures = [], []
    for path in paths:
        try:
            checkpoint = read_checkpoint(path)
        except NoRecurrentLayer:
            continue
        except InputError as error:  # as when the process was killed while saving
            failures.append(error)
            continue
        position = _named_position(path, log)
        if checkpoint.epoch is not None and (log.unit == "epoch" or position is None):
            position = log.place(checkpoint.epoch, "epoch")
        found.append((path, position, checkpoint.losses))
    if failures and not found:
        raise failures[0]
    notes += [f"left out: {error}" for error in failures]

    found.sort(key=lambda item: _order(*item[:2]))
    # Numbers far below the log's steps are epochs, which it does not record.
    last_step = max((curve.x[-1] for curve in log.curves.values()), default=0) * (log.unit == "step")
    placed = any((position or 0) >= last_step / 10 for _, position, _ in found)
    stages = []
    for path, position, losses in found:
        own = replace(options, pictures=options.pictures and path == found[-1][0])
        stages.append(Stage(path, position if placed else None, diagnose(path, data, own), losses))
    return stages


def _order(path: Path, position: float | None) -> tuple[float, list[tuple[str, int]]]:
    """A checkpoint such as best.pt, which does not say where it belongs, must not be taken for the last."""
    if re.search(r"last|final", path.name, re.IGNORECASE) and position is None:
        position = math.inf
    return -1 if position is None else position, natural_key(path)


def _named_position(path: Path, log: Log) -> float | None:
    """From a name such as epoch=3-step=400.ckpt, model_12.pt or checkpoint-500/model.safetensors."""
    folder = path.parent.name if re.match(r"(?i)checkpoint|ckpt|epoch|step", path.parent.name) else ""
    name = re.sub(r"(\.[a-z]\w*)+$", "", f"{folder} {path.name}".casefold())
    counts: dict[Unit, int] = {"epoch" if epoch else "step": int(n) for epoch, n in NAMED_COUNT.findall(name)}
    if not counts and (bare := BARE_COUNT.findall(name)) and not re.search("best|last|final", name):
        count = int(bare[-1])
        is_epoch = count <= log.counters.y[-1] + 1 if log.counters else log.unit == "epoch"
        counts["epoch" if is_epoch else "step"] = count
    unit = log.unit if log.unit in counts else next(iter(counts), None)
    return None if unit is None else log.place(counts[unit], unit) if log.curves else counts[unit]
