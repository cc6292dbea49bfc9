"""The ways in which an examination, or a part of one, can stop."""

from collections.abc import Callable, Iterable
from typing import TypeVar

Value = TypeVar("Value")


class InputError(Exception):
    """Input that cannot be examined. The message names the cause, and the command exits with 2."""


class NoRecurrentLayer(InputError):
    """A readable checkpoint with nothing to examine. Folder searches list it and go on."""


class Unavailable(Exception):
    """A measurement is not to be had. The rules that need it are skipped with this reason."""


def optional(measure: Callable[[], Value]) -> Value | None:
    """The measurement, or None where it is not to be had."""
    try:
        return measure()
    except Unavailable:
        return None


def listed(names: Iterable[object], most: int = 12) -> str:
    shown = [str(name)[:40] for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")
