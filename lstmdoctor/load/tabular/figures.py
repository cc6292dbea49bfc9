"""Reads numbers as people write them: 1,234.5 or 1.234,5 or $ 1 234."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

import numpy as np
import pandas as pd

Decimal = Literal[".", ","]

MISSING = frozenset({"", "na", "n/a", "#n/a", "null", "none", "-", "--", "?", "."})
_DECORATION = r"^[$€£¥]\s*|\s*[$€£¥%]$|(?<=\d)[\s'’](?=\d{3}\b)"
_GROUPED = r"[-+]?[1-9]\d{0,2}(?:M\d{3})+"  # M is the thousands mark
_NUMBER = rf"(?:{_GROUPED}(?:D\d*)?|[-+]?(?:\d+D?\d*|D\d+)(?:e[-+]?\d+)?|[-+]?(?:nan|inf|infinity))"
NUMBER: dict[Decimal, str] = {
    ".": _NUMBER.replace("M", ",").replace("D", r"\."),
    ",": _NUMBER.replace("M", r"\.").replace("D", ","),
}


def tidy(cell: str) -> str:
    text = unicodedata.normalize("NFKC", cell).strip().lower().replace("−", "-")
    return re.sub(_DECORATION, "", text)


def readings(cell: str) -> list[Decimal]:
    """The decimal marks under which this is a number."""
    text = tidy(cell)
    return [mark for mark, pattern in NUMBER.items() if re.fullmatch(pattern, text)]


def decimal_mark(cells: Iterable[str]) -> Decimal | None:
    """The mark that these cells prove. 1,234 proves nothing, while 1,23 and 1,234.5 do."""
    proofs = [marks[0] for marks in map(readings, cells) if len(marks) == 1]
    return max(NUMBER, key=proofs.count) if proofs else None


def to_numbers(column: pd.Series, usual: Decimal | None) -> pd.Series:
    """A column of text as floats if most of it is numbers. Other text stays, and an empty cell is None."""
    codes, found = pd.factorize(column)
    cells = [str(cell).strip() for cell in found]
    sample = [cell for cell in cells[:: len(cells) // 200 + 1] if cell.lower() not in MISSING]
    values: list[object] = [cell or None for cell in cells]
    if not sample or 2 * sum(bool(readings(cell)) for cell in sample) >= len(sample):
        # A comma is ambiguous unless the file shows what it means; a point is a decimal point by default.
        mark = decimal_mark(sample) or usual
        values = [_number(cell, mark) for cell in cells]
    values.append(None)  # code -1
    return pd.Series(np.array(values, object)[codes], column.index, object)


def _number(cell: str, mark: Decimal | None) -> float | str | None:
    text = tidy(cell)
    if text in MISSING:
        return None
    if not re.fullmatch(NUMBER[mark or "."], text) or (mark is None and "," in text):
        return cell
    return float(text.replace(".", "").replace(",", ".") if mark == "," else text.replace(",", ""))
