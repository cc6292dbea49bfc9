"""Reads a log file, or finds the log in a run's folder."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lstmdoctor.errors import InputError
from lstmdoctor.load.discover import PACKAGE_FOLDERS, natural_key
from lstmdoctor.load.logs.columns import NoLoss, names_in
from lstmdoctor.load.logs.formats import JSON_SUFFIXES, TABLE_SUFFIXES, is_events, number, read_rows
from lstmdoctor.load.logs.names import AXES, METRIC_COLUMNS, is_training_loss, role_of, split_of, words_of
from lstmdoctor.load.logs.records import WATCH_FILE, WATCH_FORMAT, WATCH_VERSION, Log, Row
from lstmdoctor.load.logs.timeline import ONLY_THE_LAST, continues, log_of

DEEPEST = 4  # folders below the run's own
VERSION = re.compile(r"version_\d+")  # Lightning starts a new one at each resume
LOG_LIKE = re.compile(r"loss|epoch|step|train", re.IGNORECASE)


def is_log(path: Path) -> bool:
    return is_events(path) or path.name.lower().endswith(JSON_SUFFIXES + TABLE_SUFFIXES)


def read_log(files: Sequence[Path], chosen: Sequence[str] = ()) -> Log:
    """One run, from its files in order."""
    notes: list[str] = []
    rows = [row for file in files for row in _named_after(file, read_rows(file, notes), len(files) > 1)]
    source = str(files[0])
    if not any(row.get("format") == WATCH_FORMAT for row in rows[:1]):
        log = log_of(rows, source, chosen)
    else:
        logged, samples = _last_watched_run(rows, source, notes)
        try:
            log = log_of(logged, source, chosen)
        except NoLoss:
            if chosen:
                raise
            log = Log("step")
        log.samples = samples
        if (train := log.curves.get("train")) and log.unit == "step" and "validation" not in log.curves:
            log.by_batch |= bool(train.x[-1] - train.x[0] < 2 * len(train.x))
    log.notes += notes
    return log


def _named_after(file: Path, rows: list[Row], several: bool) -> list[Row]:
    """Takes from a file's or its folder's name what its columns do not say: the split, or the metric."""
    names = names_in(rows)
    renamed = {}
    label = file.parent.name if is_events(file) else file.stem
    if several and (split := split_of(label)):
        renamed = {name: f"{split}/{name}" for name in names if role_of(name) and not split_of(name)}
    elif names == ["0", "1"]:  # a table with no header
        renamed = {"0": "step", "1": label if role_of(label) else "loss"}
    elif not any(role_of(name) or name.casefold() in METRIC_COLUMNS for name in names):
        name = label if role_of(label) else "loss"
        renamed = {bare: name for bare in names if bare.casefold() == "value" or names == ["0"]}
    return [{renamed.get(key, key): cell for key, cell in row.items()} for row in rows] if renamed else rows


def _last_watched_run(rows: list[Row], source: str, notes: list[str]) -> tuple[list[Row], list[Row]]:
    """What the user logged and what `watch` measured, with the steps of resumed blocks counted on."""
    starts = [index for index, row in enumerate(rows) if row.get("format") == WATCH_FORMAT]
    logged: list[Row] = []
    samples: list[Row] = []
    offset = 0
    for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
        header = rows[start]
        if header.get("version") not in range(1, WATCH_VERSION + 1):
            raise InputError(f"{source} is in format version {header.get('version')}; upgrade lstmdoctor")
        block = [row for row in rows[start + 1 : stop] if isinstance(row.get("step"), int)]
        if offset and block and not (header.get("resumed") or _carries_on(logged, block)):
            logged, samples, offset = [], [], 0
            notes[:] = dict.fromkeys([*notes, ONLY_THE_LAST])
        recovered = block and not any("non_finite" in row.get("watch", ()) for row in block)
        if recovered and samples and samples[-1].get("finite") is False:
            # The run went back to a checkpoint, so what followed the first NaN is no part of it.
            broke = next(row["step"] for row in samples if "non_finite" in row or row.get("finite") is False)
            logged, samples = ([row for row in part if row["step"] < broke - 1] for part in (logged, samples))
        for row in block:
            step = row["step"] + offset
            (samples if "watch" in row else logged).append({**row.get("watch", row), "step": step})
        offset += block[-1]["step"] if block else 0
    return logged, samples


def _carries_on(earlier: list[Row], later: list[Row]) -> bool:
    name = next(filter(is_training_loss, names_in(earlier)), "")

    def logged(key: str) -> list[np.ndarray]:
        return [
            np.array([number(row[key]) for row in rows if key in row], float) for rows in (earlier, later)
        ]

    losses, epochs = logged(name), logged("epoch")
    counts_on = all(map(len, epochs)) and epochs[1][0] > epochs[0][0]
    return counts_on or (all(map(len, losses)) and continues(*losses))


def find_log(folder: Path, chosen: Sequence[str] = ()) -> tuple[Log | None, list[Path]]:
    """The fullest log under a folder, and the folders that belong to earlier runs."""
    groups: dict[tuple[str, str], list[Path]] = defaultdict(list)
    for file in sorted(_log_files(folder), key=natural_key):
        groups[_run_of(file, folder)].append(file)
    logs: dict[tuple[str, str], Log] = {}
    earlier: list[Path] = []
    refused: list[InputError] = []
    for key, files in groups.items():
        try:
            logs[key], dropped = _last_version(files, chosen)
            earlier += dropped
        except InputError as error:
            if chosen or not isinstance(error, NoLoss):
                refused.append(error)
    if not logs:
        if refused:
            raise refused[0]
        return None, []

    def fullness(key: tuple[str, str]) -> tuple[bool, bool, int, bool, int]:
        curves = logs[key].curves
        points = max((len(curve.x) for curve in curves.values()), default=0)
        return points > 2, "validation" in curves, len(curves), logs[key].samples is not None, points

    best = max(logs, key=fullness)
    if len(runs := [place for place, kind in logs if kind == best[1]]) > 1:
        raise InputError(
            f"{folder} holds several runs, so name one: {', '.join(str(folder / run) for run in runs[:5])}"
        )
    log = logs.pop(best)
    told = f"the log is {groups[best][-1].relative_to(folder)}"
    others = [groups[key][-1].name for key, other in logs.items() if other.samples is None]
    log.notes.insert(0, told + (f", not {', '.join(others[:3])} (name a file to read it)" if others else ""))
    log.notes += [f"left out: {error}" for error in refused if not isinstance(error, NoLoss)]
    if log.samples is None:
        log.samples = next((other.samples for other in logs.values() if other.samples is not None), None)
    return log, earlier


def _log_files(folder: Path) -> list[Path]:
    found = []
    for parent, folders, files in os.walk(folder):
        deep = len(Path(parent).relative_to(folder).parts) >= DEEPEST
        folders[:] = [
            name for name in folders if not (deep or name.startswith(".") or name in PACKAGE_FOLDERS)
        ]
        paths = (Path(parent, name) for name in files if not name.startswith("."))
        found += [path for path in paths if is_log(path) and path.is_file() and _looks_like_a_log(path)]
    return found


def _looks_like_a_log(path: Path) -> bool:
    """Spares reading the data sets and console transcripts that lie beside a log."""
    suffix, words = path.suffix.lower(), set(words_of(path.stem))
    if is_events(path) or path.name == WATCH_FILE or words & {"loss", "losses", "history"}:
        return True
    if suffix in (".xlsx", ".parquet") and words & {"log", "logs", "metrics"}:  # their text is compressed
        return True
    try:
        with path.open("rb") as file:
            start = file.read(1 << 16).decode("utf-8-sig", "replace")
    except OSError:
        return False
    if suffix in (".txt", ".log"):
        names = [name.strip(' "\r').casefold() for name in re.split(r"[,;\t]", start.partition("\n")[0])]
        counted = any(name in spellings for name in names for spellings in AXES.values())
        return start.startswith("{") or (len(names) > 1 and counted)
    return LOG_LIKE.search(start) is not None


def _run_of(file: Path, folder: Path) -> tuple[str, str]:
    """Files that share a place and a kind are parts of one log: its splits, or its versions."""
    parts = [part for part in file.relative_to(folder).parts[:-1] if not VERSION.fullmatch(part)]
    if is_events(file):
        # Keras and add_scalars() give each split a folder of its own.
        return "/".join(
            parts[:-1] if parts and split_of(parts[-1]) and role_of(parts[-1]) else parts
        ), "events"
    return "/".join(parts), " ".join(word for word in words_of(file.name) if not split_of(word))


def _last_version(files: list[Path], chosen: Sequence[str]) -> tuple[Log, list[Path]]:
    """Goes back through Lightning's versions for as long as each one resumes the one before."""
    versions = list(dict.fromkeys(file.parent for file in files if VERSION.fullmatch(file.parent.name)))
    log = None
    for first in reversed(range(max(len(versions), 1))):
        try:
            log = read_log([file for file in files if file.parent not in versions[:first]], chosen)
        except NoLoss:  # as from a version that only ran a test
            if first == 0:
                raise
            continue
        starts = [curve.x[0] for curve in log.curves.values()] or [0]
        first_epoch = min(starts) if log.unit == "epoch" else log.counters.y[0] if log.counters else 0
        if first_epoch < 1 or first == 0:
            return log, versions[:first]
    raise AssertionError("the first version returns")
