"""Saves an exam's traces for use elsewhere."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from lstmdoctor.errors import InputError, Unavailable
from lstmdoctor.load.writing import writing
from lstmdoctor.measure.exam import Exam

_MARK = "lstmdoctor_traces"
_EXPORTED_VALUES = 2**27  # half a gigabyte, unless --samples or --all asks for more


def check_destination(path: Path) -> None:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if f"{_MARK}.npy" in archive.namelist():
                return
    if path.exists():
        raise InputError(f"{path} exists and is not an earlier export; choose another name")


def export_traces(exam: Exam, path: Path) -> None:
    """Saves the sample's traces as `<layer>.<gate>`, with each layer's `real` mask and the data's `rows`."""
    try:
        size = exam.data.steps * sum(6 * layer.hidden_size for layer in exam.layers)
        asked = exam.options.all or exam.options.samples
        rows = np.sort(exam.rows if asked else exam.rows[: max(1, _EXPORTED_VALUES // size)])
        recorder = exam.record(exam.data.batch(np.resize(rows, max(2, len(rows)))))
    except Unavailable as reason:
        raise InputError(f"there are no traces to export: {reason}") from None
    arrays: dict[str, Any] = {_MARK: 1, "rows": rows, "lengths": exam.data.lengths[rows]}
    for name, recording in recorder.items():
        traced = recording.trace(exam.data.steps)
        for gate, values in (traced.values | {"real": traced.real}).items():
            arrays[f"{name}.{gate}"] = values[: len(rows)].cpu().numpy()
    with writing(path) as file:
        np.savez(file, **arrays)
