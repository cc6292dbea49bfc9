"""Finds a text table's separator, header and first row of data from its first lines."""

import csv
from statistics import mode
from typing import NamedTuple

from lstmdoctor.load.tabular.figures import MISSING, readings

SEPARATORS = "\t;|, "  # on a tie the first, since commas and spaces also occur within numbers
PROBE_COLUMNS = 50


class Layout(NamedTuple):
    separator: str
    header: list[str]  # empty where the columns have no names
    start: int  # how many lines come before the data
    body: list[list[str]]  # the first rows of data


def layout_of(lines: list[str]) -> Layout:
    separator = _separator([line for line in lines if line.strip() and not line.startswith("#")])
    rows = [_cells(line, separator) for line in lines]
    header, start = _header(rows) if any(map(any, rows)) else ([], 0)
    return Layout(separator, header, start, rows[start:])


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split()
    reader = csv.reader([line], delimiter=separator, skipinitialspace=separator != "\t")
    return [cell.strip() for cell in next(reader, [])]


def _separator(lines: list[str]) -> str:
    if not lines or ("," not in lines[0] and not readings(lines[0]) and all(map(readings, lines[1:]))):
        return "\t"  # one named column, so any comma is within a number

    def splits(separator: str) -> bool:
        rows = [_cells(line, separator) for line in lines]
        if separator == " " and not all(readings(cell) for cell in rows[len(rows) // 2][-2:]):
            return False
        share = sum(len(row) > 1 for row in rows[len(rows) // 2 :]) / (len(rows) - len(rows) // 2)
        return share > 0.6 and mode(map(len, rows[::-1])) > 1

    return max(SEPARATORS, key=splits)


def _header(rows: list[list[str]]) -> tuple[list[str], int]:
    """A header has words where the rows below have numbers."""
    filled = [i for i, row in enumerate(rows) if any(row)]
    present = [
        {j for j, cell in enumerate(row[:PROBE_COLUMNS]) if cell.lower() not in MISSING} for row in rows
    ]
    numbers = [{j for j in cells if readings(row[j])} for row, cells in zip(rows, present, strict=True)]
    words = [cells - found for cells, found in zip(present, numbers, strict=True)]
    tail = filled[len(filled) // 2 :]
    numeric = {
        j
        for j in set().union(*(numbers[i] for i in tail))
        if sum(j in numbers[i] for i in tail) >= sum(j in words[i] for i in tail)
    }
    width = mode(len(rows[i]) for i in tail)
    if not numeric:
        top = next(i for i in filled if len(rows[i]) == width)
        return rows[top], top + 1
    dated = all(rows[i][0][:1].isdigit() for i in tail[: len(tail) // 2 + 1])

    def is_data(i: int) -> bool:
        """Lines of export details hold numbers too, but they differ in width or start with a word."""
        fits = max(numeric) < len(rows[i]) <= width and not (dated and rows[i][0][:1].isalpha())
        return fits and bool(numbers[i] & numeric) and not words[i] & numeric

    first = next((i for i in filled if is_data(i)), tail[0])
    above = [i for i in filled if i < first and len(rows[i]) >= max(numeric) + (width == 2) and words[i]]
    top = max(above, key=lambda i: (len(rows[i]) <= width, len({rows[i][j] for j in words[i]})), default=-1)
    if top >= 0 and (width == 1 or not rows[top][0].startswith("#") or len(rows[top]) >= width):
        return rows[top], next(
            i for i in [*filled, len(rows)] if i > top and (i >= first or numbers[i] & numeric)
        )
    labels = [cell for cell in rows[first] if cell]
    if labels == [str(j) for j in range(len(labels))]:  # as pandas names unnamed columns
        return rows[first], first + 1
    return [], first
