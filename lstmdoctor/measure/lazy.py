"""Measurements that are made once, when first asked for."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from lstmdoctor.errors import Unavailable

Value = TypeVar("Value")


class fact(Generic[Value]):
    """Like `cached_property`, but it also remembers that a measurement was not to be had."""

    def __init__(self, measure: Callable[[Any], Value]) -> None:
        self.measure, self.key = measure, f"_fact_{measure.__name__}"

    def __get__(self, owner: object, kind: type | None = None) -> Value:
        if self.key not in vars(owner):
            try:
                vars(owner)[self.key] = self.measure(owner)
            except Unavailable as reason:
                vars(owner)[self.key] = reason
        value = vars(owner)[self.key]
        if isinstance(value, Unavailable):
            raise value
        return value
