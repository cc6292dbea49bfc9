"""A record of accepted findings and scores, so that CI fails only on what is new or worse."""

import json
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from numbers import Real
from pathlib import Path

from lstmdoctor.errors import InputError
from lstmdoctor.load.writing import writing
from lstmdoctor.results import SEVERITY_RANK, Diagnosis, Finding, Skipped

MARK, VERSION = "lstmdoctor_baseline", 1
SCORE_DROP = "score-drop"
SHARE_GROWTH = 0.1  # retraining alone moves a finding's share by a few points
STANDARD_ERRORS = 2.0  # a drop this large comes by chance about once in 40 retrainings
LEAST_DROP = 0.01  # on a large data set even a trivial drop is significant
MAX_BYTES = 50_000_000


@dataclass(frozen=True)
class KnownFinding:
    rule: str
    where: str
    severity: str
    share: float | None

    def covers(self, finding: Finding) -> bool:
        share = _share(finding)
        return (
            (self.rule, self.where) == (finding.rule, finding.where)
            and SEVERITY_RANK[finding.severity] <= SEVERITY_RANK[self.severity]
            and (share is None or self.share is None or share <= self.share + SHARE_GROWTH)
        )


@dataclass(frozen=True)
class KnownScore:
    metric: str
    value: float
    stderr: float


@dataclass(frozen=True)
class Entry:
    findings: list[KnownFinding]
    score: KnownScore | None


@dataclass
class Baseline:
    path: Path
    entries: dict[str, Entry]  # by the checkpoint's path from this file's folder

    def compare(self, diagnosis: Diagnosis) -> None:
        """Marks the findings that are known, and adds one if the score has dropped."""
        own = self.entries.get(self._key(diagnosis))
        for entry in [own] if own else self.entries.values():  # a new name may be any of them, retrained
            for finding in diagnosis.findings:
                finding.known |= any(known.covers(finding) for known in entry.findings)
        earlier = [own] if own else [e for key, e in self.entries.items() if not self._exists(key)]
        _compare_score(diagnosis, [e.score for e in earlier or self.entries.values() if e.score])

    def update(self, diagnoses: Sequence[Diagnosis]) -> None:
        """Entries for checkpoints outside this run stay, for as long as their files do."""
        self.entries = {key: entry for key, entry in self.entries.items() if self._exists(key)}
        self.entries |= {self._key(diagnosis): _entry(diagnosis) for diagnosis in diagnoses}
        content = {MARK: VERSION, "checkpoints": {key: asdict(e) for key, e in sorted(self.entries.items())}}
        target = self.path.resolve()
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror}") from error
        with writing(target) as file:
            file.write(json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")

    def _key(self, diagnosis: Diagnosis) -> str:
        return Path(os.path.relpath(diagnosis.source, self.path.parent)).as_posix()

    def _exists(self, key: str) -> bool:
        return os.path.exists(os.path.normpath(self.path.parent / key))


def read_baseline(path: Path, may_be_new: bool = False) -> Baseline:
    """Refuses any other file, which also keeps an update from overwriting one."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES)
        if may_be_new and not text:
            return Baseline(path, {})
        content = json.loads(text)
        if content[MARK] > VERSION:
            raise InputError(f"{path} was written by a newer lstmdoctor; upgrade to read it")
        return Baseline(path, {key: _parse(entry) for key, entry in content["checkpoints"].items()})
    except FileNotFoundError as error:
        if may_be_new:
            return Baseline(path, {})
        raise InputError(f"there is no baseline {path}; create it with --update-baseline") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path} is not an lstmdoctor baseline, or is damaged; it was left as it is"
        ) from error


def _parse(entry: dict) -> Entry:
    findings = [
        KnownFinding(
            f["rule"], f["where"], f["severity"], None if f.get("share") is None else float(f["share"])
        )
        for f in entry["findings"]
    ]
    if any(finding.severity not in SEVERITY_RANK for finding in findings):
        raise ValueError("unknown severity")
    score = entry.get("score")
    return Entry(
        findings, score and KnownScore(score["metric"], float(score["value"]), float(score["stderr"]))
    )


def _entry(diagnosis: Diagnosis) -> Entry:
    faults = [f for f in diagnosis.findings if f.severity != "note"]
    findings = [KnownFinding(f.rule, f.where, f.severity, _share(f)) for f in faults]
    score = diagnosis.score
    if score is None or not math.isfinite(score.value + score.stderr):
        return Entry(findings, None)
    return Entry(
        findings, KnownScore(score.metric, round(float(score.value), 4), round(float(score.stderr), 4))
    )


def _share(finding: Finding) -> float | None:
    share = finding.evidence.get("share")
    return round(float(share), 3) if isinstance(share, Real) and math.isfinite(share) else None


def _compare_score(diagnosis: Diagnosis, earlier: Iterable[KnownScore]) -> None:
    """Where several entries could be this checkpoint's, it must have dropped below the worst of them."""
    earlier, score = list(earlier), diagnosis.score
    comparable = [known for known in earlier if score and known.metric == score.metric]
    if score is None or not comparable:
        if earlier:
            diagnosis.skipped.append(Skipped(SCORE_DROP, f"this run measured no {earlier[0].metric}"))
        return
    sign = score.sign
    before = min(comparable, key=lambda known: sign * known.value)
    margin = max(LEAST_DROP, STANDARD_ERRORS * math.hypot(before.stderr, score.stderr))
    if sign * (before.value - score.value) > margin:
        change = f"{score.metric} went from {before.value:.3f} in the baseline to {score.value:.3f}"
        drop = Finding(
            "error",
            "model",
            f"{change}, where chance allows {margin:.3f}",
            "Find what changed in the data or the training, or accept the new score with --update-baseline.",
            {"metric": score.metric, "before": before.value, "after": score.value, "margin": margin},
            rule=SCORE_DROP,
        )
        if diagnosis.verdict != "sick":
            diagnosis.verdict, diagnosis.headline = "sick", f"Sick: {change}"
        diagnosis.findings.insert(
            sum(f.severity != "note" or bool(f.caused_by) for f in diagnosis.findings), drop
        )
