"""Joins a run's log and checkpoints into one diagnosis: what went wrong, and when."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lstmdoctor.errors import InputError, NoRecurrentLayer
from lstmdoctor.load.discover import find_checkpoints
from lstmdoctor.load.logs.columns import NoLoss
from lstmdoctor.load.logs.formats import rows_in
from lstmdoctor.load.logs.reader import find_log, is_log, read_log
from lstmdoctor.load.logs.records import Log
from lstmdoctor.load.logs.timeline import log_of
from lstmdoctor.measure.curves import Run
from lstmdoctor.options import Options
from lstmdoctor.results import Curve, Diagnosis, Finding, Skipped, Verdict
from lstmdoctor.rules.engine import arrange, judge, validate
from lstmdoctor.rules.loss import learned
from lstmdoctor.rules.symptoms import symptom_of
from lstmdoctor.rules.verdict import NO_FAULT
from lstmdoctor.rules.watched import SWOLLEN, under_other_rules
from lstmdoctor.rules.wording import figure, number
from lstmdoctor.runs.checkpoints import Stage, examine_all

MOST_POINTS = 1000  # of a curve in the report
SHRUNK = 0.1  # the size of weight_hh; weight decay leaves working models more
CURVE_RULES = {"loss-diverged", "loss-stuck", "loss-plateau"}
SET_IN_DURING_TRAINING = {
    "saturated-gates",
    "non-finite-weights",
    "dead-hidden-state",
    "exploding-gradient",
    "no-skill",
}


def diagnose_run(path: Path, data: Any | None, options: Options, curves: Sequence[str] = ()) -> Diagnosis:
    """`path` is a log, a run's folder, or a checkpoint with its losses. `curves` names the loss columns."""
    validate(options)
    log, stages = _gather(path, data, options, curves)
    model = stages[-1].diagnosis if stages else None
    run = Run(log, model)
    findings, skipped = judge(run, ["training"], options)
    findings = _joined(findings, run, options)
    onset = _onset(findings, stages)
    names = [str(stage.path.relative_to(path) if path.is_dir() else stage.path.name) for stage in stages]
    back = _go_back_to(findings, onset, stages, run)
    if back is not None:
        findings[0].fix = f"Go back to {names[back]}. {findings[0].fix}"

    verdict, headline = _verdict(run, findings, skipped, onset)
    raised = {finding.rule for finding in findings}
    of_the_model = model or Diagnosis("", verdict, "", "")
    return replace(
        of_the_model,
        source=str(path),
        verdict=verdict,
        description=_description(run, len(stages)),
        headline=headline,
        findings=findings,
        skipped=[skip for skip in skipped + of_the_model.skipped if skip.rule not in raised],
        assumptions=log.notes + of_the_model.assumptions,
        details={
            "run": {
                "unit": log.unit,
                "onset": onset,
                "go_back_to": None if back is None else names[back],
                "clip_norm": run.clip_at,
                "curves": {name: _thinned(curve) for name, curve in log.curves.items()},
                "sampled": {name: _thinned(curve) for name, curve in run.sampled_curves().items()},
                "checkpoints": [{"file": name, **s.figures()} for name, s in zip(names, stages, strict=True)],
            }
        },
    )


def _gather(path: Path, data: Any | None, options: Options, curves: Sequence[str]) -> tuple[Log, list[Stage]]:
    log, checkpoints = None, [path]
    if path.is_dir():
        log, earlier_runs = find_log(path, curves)
        try:
            found = [item.path for item in find_checkpoints([path]) if not item.problem]
        except InputError:
            found = []
        checkpoints = [file for file in found if not any(map(file.is_relative_to, earlier_runs))]
    elif not path.exists():
        raise InputError(f"{path}: no such file or folder")
    elif is_log(path):
        log, checkpoints = read_log([path], curves), []

    notes: list[str] = []
    stages = examine_all(checkpoints, log or Log(), data, options, notes) if checkpoints else []
    if (data is not None or options.model) and not stages:
        raise InputError(f"--data and --model need checkpoints, and {path} has none; give the run's folder")
    if log is None and stages:
        fullest = max(stages, key=lambda stage: sum(map(len, stage.losses.values())))
        try:
            log = log_of(rows_in(fullest.losses), str(fullest.path), curves)
            notes.append(f"the losses are those kept in {fullest.path.name}")
        except NoLoss:
            if curves or not path.is_dir():
                raise NoLoss(
                    f"{fullest.path} holds no such list of losses; give the run's folder or log"
                ) from None
            log = Log()
    if log is None:
        kind = NoRecurrentLayer if checkpoints else InputError
        raise kind(f"{path} holds no loss log, and no checkpoint of a recurrent model")
    log.notes += notes
    return log, stages


def _joined(findings: list[Finding], run: Run, options: Options) -> list[Finding]:
    """Adds what `watch` saw and what the last checkpoint shows. Where both show a fault, it is told once."""
    of_the_model = [replace(finding) for finding in run.model.findings] if run.model else []
    learning = learned(run) and all(finding.severity == "note" for finding in findings)
    watched = [
        replace(finding, symptom=symptom_of(finding.rule))
        for finding in under_other_rules(run, learning)
        if options.runs(finding.rule)
    ]
    seen = {finding.rule for finding in watched}
    return arrange(findings + watched + [finding for finding in of_the_model if finding.rule not in seen])


def _onset(findings: list[Finding], stages: list[Stage]) -> float | None:
    """When the root cause set in: by the log, or else by the checkpoints."""
    if not findings or findings[0].severity == "note":
        return None
    root = findings[0].rule
    family = [finding for finding in findings if root in (finding.rule, finding.caused_by)]
    if onsets := [at for finding in family if (at := finding.evidence.get("onset")) is not None]:
        return min(onsets)
    shown = [any(finding.rule == root for finding in stage.diagnosis.findings) for stage in stages]
    if root in SET_IN_DURING_TRAINING and not all(shown) and shown[-1]:
        return stages[len(shown) - shown[::-1].index(False)].position
    return None


def _go_back_to(findings: list[Finding], onset: float | None, stages: list[Stage], run: Run) -> int | None:
    """The best checkpoint from before the fault: by validation loss, else by score, else the latest."""
    if onset is None and not (findings and findings[0].rule == "overfitting"):
        return None
    held = run.shapes.get("validation")

    def merit(index: int) -> tuple[float, int]:
        position, score = stages[index].position, stages[index].diagnosis.score
        if held and position is not None:
            return -float(np.interp(position, held.x, held.y)), index
        return (0 if score is None else score.sign * score.value), index

    sound = [
        index
        for index, stage in enumerate(stages)
        if stage.position is not None
        and (onset is None or stage.position < (int(onset) if run.log.unit == "epoch" else onset))
        and stage.root not in SET_IN_DURING_TRAINING
        and (stage.figures()["weight_growth"] or 0) < SWOLLEN.value
    ]
    best = max(sound, key=merit, default=None)
    return None if best == len(stages) - 1 and onset is None else best


def _verdict(
    run: Run, findings: list[Finding], skipped: list[Skipped], onset: float | None
) -> tuple[Verdict, str]:
    told = []
    for name, title in (("train", "loss"), ("validation", "validation loss")):
        if name in run.breaks:
            told.append(f"{title} not finite from {run.log.label(run.breaks[name])}")
        elif shape := run.shapes.get(name):
            told.append(f"{title} {number(shape.start)} → {number(shape.end)}")
    if run.model and (score := run.model.score):
        told.append(f"{score.metric} {figure(score.value)} at the last checkpoint")
    summary = ", ".join(told) or "no loss was logged"

    if any(finding.severity != "note" for finding in findings):
        return "sick", f"Sick{'' if onset is None else ' since ' + run.log.label(onset)}: {summary}"
    in_doubt = CURVE_RULES & (
        {skip.rule for skip in skipped} | {f.rule for f in findings if f.rule != "loss-diverged"}
    )
    if run.model and run.model.score:
        healthy = run.model.verdict == "healthy"
    else:
        healthy = learned(run) and not in_doubt and SHRUNK < (run.weight_growth or 1) < SWOLLEN.value
    if healthy:
        return "healthy", f"Healthy: {summary}"
    return "inconclusive", f"Inconclusive: {NO_FAULT}. {summary[0].upper()}{summary[1:]}"


def _description(run: Run, checkpoints: int) -> str:
    parts = [run.model.description] if run.model else []
    if spans := [curve.x for curve in run.log.curves.values()]:
        first, last = min(x[0] for x in spans), max(x[-1] for x in spans)
        parts.append(f"{run.log.unit}s {int(first):,}–{int(last):,}")
    if run.log.samples:
        parts.append(f"watched for {run.log.samples[-1]['step']:,} steps")
    if checkpoints > 1:
        parts.append(f"{checkpoints} checkpoints")
    return " · ".join(parts)


def _thinned(curve: Curve) -> dict[str, np.ndarray]:
    """Means of neighbours. Whatever is not finite becomes NaN, which JSON shows as null."""
    starts = np.linspace(0, len(curve.x), min(len(curve.x), MOST_POINTS), endpoint=False).astype(int)
    finite = np.isfinite(curve.y)
    with np.errstate(all="ignore"):
        means = np.add.reduceat(np.where(finite, curve.y, 0), starts) / np.add.reduceat(
            finite, starts, dtype=int
        )
    return {"x": curve.x[starts], "y": means}
