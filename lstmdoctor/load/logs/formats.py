"""Each kind of log file, as rows."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lstmdoctor.errors import InputError
from lstmdoctor.load.logs.names import role_of, split_of
from lstmdoctor.load.logs.records import Row

MAX_BYTES = 256 << 20
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".log", ".xlsx", ".parquet")


def is_events(path: Path) -> bool:
    return "tfevents" in path.name


def read_rows(path: Path, notes: list[str]) -> list[Row]:
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise InputError(f"{path} holds {size:,} bytes, and the limit for a log is {MAX_BYTES:,}")
        if is_events(path):
            return _event_rows(path)
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    if path.suffix.lower() in JSON_SUFFIXES or content.lstrip().startswith(b"{"):
        return _json_rows(content.decode("utf-8-sig", "replace"), path, notes)
    return _table_rows(path, notes)


def number(cell: Any) -> float | None:
    """None for anything but one number. `str(tensor)` is a common slip, and is read too."""
    if isinstance(cell, str):
        cell = re.sub(r"^\s*(?:tensor|np\.float\d*)\(\[?([^,)\]]*).*|%\s*$", r"\1", cell)
    try:
        return None if isinstance(cell, bool) else float(cell)
    except (TypeError, ValueError):
        return None
    except OverflowError:
        return math.inf


def _table_rows(path: Path, notes: list[str]) -> list[Row]:
    from lstmdoctor.load.tables import read_table

    table = read_table(path, sparse=True)
    notes += table.attrs["notes"]
    for name in filter(role_of, table):
        for line, cell in table[name].items():
            # A word such as "skipped" is a blank, but a figure that cannot be read must not be taken for one.
            if isinstance(cell, str) and number(cell) is None and re.search(r"\d", cell):
                raise InputError(f"{path}: line {line}: {cell!r} under {name} is not a number")
    return [dict(zip(table, cells, strict=True)) for cells in table.to_numpy(object).tolist()]


def _json_rows(text: str, path: Path, notes: list[str]) -> list[Row]:
    try:
        try:
            return rows_in(json.loads(text))
        except json.JSONDecodeError as error:
            lines = [line for line in text.splitlines() if line.strip()]
            rows = [row for line in lines for row in _line_rows(line)]
            if not rows or len(rows) < len(lines) / 2 - 1 or not lines[0].lstrip().startswith('{"'):
                raise InputError(f"{path} is not valid JSON: line {error.lineno}: {error.msg}") from error
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to be a log") from error
    if lost := len(lines) - len(rows):
        notes.append(f"{path.name}: {lost} cut-off or damaged line{'s are' if lost > 1 else ' is'} left out")
    return rows


def _line_rows(line: str) -> list[Row]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError:
        return []
    if not isinstance(record, dict):
        return []
    return [record if "watch" in record else dict(_flat(record))]


def rows_in(tree: Any) -> list[Row]:
    """The records, or the lists of numbers, anywhere in a JSON document or a checkpoint."""
    records: list[Row] = []
    lists: dict[str, Sequence[Any]] = {}
    for name, values in _lists(tree, ""):
        if all(isinstance(value, dict) for value in values):
            split = split_of(name) if not re.search("(?i)hist|log", name) else None
            for value in values:
                row = dict(_flat(value))
                records.append(row if split is None else {"split": split, **row})
        elif all(isinstance(value, list) and len(value) in (2, 3) for value in values):
            # TensorBoard's export: [time,] step, value
            records += [{"step": value[-2], name or "value": value[-1]} for value in values]
        else:
            lists[name or "value"] = [
                value[0] if isinstance(value, list) and value else value for value in values
            ]
    if any(role_of(name) for name in lists) or not records:
        return _aligned(lists) or ([dict(_flat(tree))] if isinstance(tree, dict) else [])
    return records


def _lists(tree: Any, name: str) -> Iterator[tuple[str, Sequence[Any]]]:
    if isinstance(tree, list) and tree:
        yield name, tree
    elif (
        isinstance(tree, dict)
        and len(tree) > 1
        and all(re.fullmatch(r"(?i)(epoch.?)?\d+", key) for key in tree)
    ):
        numbered = sorted((int(re.sub(r"\D", "", key)), key) for key in tree)
        yield (
            name,
            [{"epoch": n, **tree[key]} if isinstance(tree[key], dict) else tree[key] for n, key in numbered],
        )
    elif isinstance(tree, dict):
        for key, value in tree.items():
            yield from _lists(value, f"{name}/{key}".lstrip("/"))


def _aligned(lists: Mapping[str, Sequence[Any]]) -> list[Row]:
    """Lists of different lengths span the same run: a loss by batch beside one by epoch."""
    for parent in {name.rpartition("/")[0] + "/" for name in lists if role_of(name)}:
        if all(name.startswith(parent) for name in lists if role_of(name)) and "loss" not in parent.lower():
            lists = {name.removeprefix(parent): values for name, values in lists.items()}
    longest = max(
        (len(values) for name, values in lists.items() if role_of(name) or name == "value"), default=0
    )
    rows: list[Row] = [{} for _ in range(longest)]
    for name, values in lists.items():
        if len(values) > longest or (len(values) < longest and not role_of(name)):
            continue
        stride = longest / len(values) if longest >= 1.5 * len(values) else 1
        for index, value in enumerate(values):
            rows[round((index + 1) * stride) - 1][name] = value
    return rows


def _flat(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flat(value, "" if key in ("metrics", "logs") else f"{prefix}{key}/")
        else:
            yield prefix + key, value


def _event_rows(path: Path) -> list[Row]:
    try:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError as error:
        raise InputError(f"reading {path} needs: pip install tensorboard") from error

    rows: list[Row] = []
    for event in EventFileLoader(str(path)).Load():
        for value in event.summary.value:
            if value.HasField("tensor") and not value.tensor.tensor_shape.dim and not value.tensor.string_val:
                # Keras logs each validation figure twice, the second time on another axis.
                if value.tag.endswith("_vs_iterations"):
                    continue
                if not rows or rows[-1]["step"] != event.step or value.tag in rows[-1]:
                    rows.append({"step": event.step})
                rows[-1][value.tag] = float(make_ndarray(value.tensor))
    return rows
