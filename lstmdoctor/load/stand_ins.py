"""Stand-ins for configs, vocabularies and data, of which a constructor reads only a few values."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn


class Holder:
    """`it.name`, `it["name"]`, `it.get("name")` and `len(it)` become arguments, named after `prefix`."""

    def __init__(self, resolve: Callable[[str, Any], Any], source: Any = None, prefix: str = "") -> None:
        self._resolve, self._source, self._prefix = resolve, source, prefix

    def get(self, name: Any, default: Any = None) -> Any:
        lookup = self._source.get if isinstance(self._source, Mapping) else partial(getattr, self._source)
        return self._resolve(f"{self._prefix}{name}", lookup(str(name), default))

    def keys(self) -> list[str]:
        return list(
            self._source if isinstance(self._source, Mapping) else getattr(self._source, "__dict__", ())
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return self["size"] if self._prefix else len(self.keys())

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, name: Any) -> Any:
        return self.get(name, inspect.Parameter.empty)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]


class HoldsMore(BaseException):
    """Stops a constructor that looks inside a probe. Not an Exception, which it might catch."""


class Probe(int):
    """A guessed number, which gives its name away if it is used as a `Holder` would be."""

    _name: str

    def named(self, name: str) -> "Probe":
        self._name = name
        return self

    def __getitem__(self, _: Any = None) -> NoReturn:
        raise HoldsMore(self._name)

    __len__ = __getitem__

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else HoldsMore(self._name)
