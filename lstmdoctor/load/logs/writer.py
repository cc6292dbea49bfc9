"""Appends to the log that `watch` keeps."""

import json
import os
import time
from pathlib import Path

from lstmdoctor.errors import InputError
from lstmdoctor.load.logs.records import WATCH_FORMAT, WATCH_VERSION, Row

PATIENCE = 0.05  # seconds of per-step rows that are written together, and that a kill can lose

_encode = json.JSONEncoder(allow_nan=False).encode


class Writer:
    def __init__(self, path: Path, resumed: bool) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self.file = path.open("a+b", buffering=0)
            if size := self.file.seek(0, os.SEEK_END):
                self.file.seek(size - 1)
                if self.file.read(1) != b"\n":  # the last writer was killed mid-line
                    self.file.write(b"\n")
            self.rows: list[Row] = [{"format": WATCH_FORMAT, "version": WATCH_VERSION, "resumed": resumed}]
            self.flush()
        except OSError as error:
            raise InputError(f"{path} cannot be written: {error.strerror}") from error

    def append(self, row: Row) -> None:
        self.rows.append(row)
        if "watch" in row or time.monotonic() > self.due:
            self.flush()

    def flush(self) -> None:
        rows, self.rows, self.due = self.rows, [], time.monotonic() + PATIENCE
        if rows:
            self.file.write("".join(map(_line, rows)).encode())

    def close(self) -> None:
        self.file.close()


def _line(row: Row) -> str:
    try:
        return _encode(row) + "\n"
    except ValueError:  # strict JSON has no NaN or Infinity, so they are written as strings
        return _line(json.loads(json.dumps(row), parse_constant=str))
