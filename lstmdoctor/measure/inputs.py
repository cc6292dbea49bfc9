"""What the input data holds, whatever the model."""

from dataclasses import dataclass

import numpy as np

from lstmdoctor.load.records import Data

_SCANNED_VALUES = 2**27  # a larger file is scanned only where it is sampled
_CHUNK_VALUES = 2**20


@dataclass(frozen=True)
class Inputs:
    """Over real steps. Token ids have no mean or std."""

    mean: np.ndarray | None  # (D,)
    std: np.ndarray | None
    non_finite_rows: np.ndarray
    first_non_finite: tuple[int, int, int, float] | None  # row, step, feature and value
    scanned: int


def measure(data: Data, sample: np.ndarray) -> Inputs:
    if data.x.dtype.kind != "f":
        return Inputs(None, None, sample[:0], None, len(data))
    chunk = max(1, _CHUNK_VALUES // data.x[0].size)
    scanned = np.arange(len(data)) if data.x.size <= _SCANNED_VALUES else np.sort(sample)
    bad_rows, first = [], None
    for start in range(0, len(scanned), chunk):
        rows = scanned[start : start + chunk]
        if np.isfinite(data.x[slice(start, start + chunk) if len(scanned) == len(data) else rows]).all():
            continue
        x, real = _values(data, rows)
        bad = ~np.isfinite(x) & real[..., None]
        bad_rows += rows[bad.any((1, 2))].tolist()
        if first is None and bad.any():
            row, step, feature = np.argwhere(bad)[0]
            first = int(rows[row]), int(step), int(feature), float(x[row, step, feature])

    x, real = _values(data, np.sort(sample[: max(chunk, 16)]))
    values = x[real & np.isfinite(x).all(2)].astype(float)
    mean, std = (values.mean(0), values.std(0)) if len(values) else (None, None)
    return Inputs(mean, std, np.array(bad_rows, int), first, len(scanned))


def _values(data: Data, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    batch = data.batch(rows)
    return batch.x.reshape(len(rows), data.steps, -1).numpy(), batch.real.numpy()
