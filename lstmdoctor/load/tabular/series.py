"""Tells apart the series of a table that holds several, such as engines or patients."""

import re
from itertools import pairwise

import pandas as pd
from pandas.api.types import is_numeric_dtype

SERIES_NAME = re.compile(
    r"(unit|engine|series|sequence|seq|subject|user|patient|participant|machine|device|sensor|station|site|"
    r"store|item|battery|cell|trip|trial|run|episode|session|recording|unique|ticker|symbol)"
    r"[ _]?(id|number|no|nr|name)?|id",
    re.IGNORECASE,
)


def by_series(frame: pd.DataFrame) -> tuple[pd.DataFrame, str | None]:
    """The table with each series' rows together, and the column that names them, if there is one."""
    counted = [a for a, b in pairwise(frame.columns[:4]) if _counts_within(frame[a], frame[b])]
    for name in [*filter(SERIES_NAME.fullmatch, frame), *counted]:
        values = frame[name]
        count, runs = values.nunique(), (values != values.shift()).sum()
        if not 1 < count <= len(values) / 3 or (is_numeric_dtype(values) and (values % 1 != 0).any()):
            continue
        if runs == count:
            return frame, name
        if _take_turns(values):
            return frame.sort_values(name, kind="stable"), name
    return frame, None


def _counts_within(names: pd.Series, counter: pd.Series) -> bool:
    """As cycles do within engines. Days within months and hours within days are equally many."""
    if not is_numeric_dtype(counter) or not 2 < names.nunique() <= len(names) / 3:
        return False
    sizes = names.value_counts(sort=False).iloc[1:-1]
    return bool(
        (counter - counter.groupby(names).cumcount() == counter.min()).all() and sizes.max() - sizes.min() > 3
    )


def _take_turns(names: pd.Series) -> bool:
    """Every series' first row, then every second one, and so on."""
    return bool(names.groupby(names).cumcount().is_monotonic_increasing)
