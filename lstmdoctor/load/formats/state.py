"""Finds the model's weights among everything else that a file holds."""

import re
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from lstmdoctor.load.formats.limits import check_nesting, check_parts
from lstmdoctor.load.formats.revive import QUANTIZED
from lstmdoctor.load.formats.unpickle import Record

Keys = tuple[Any, ...]
RECURRENT = re.compile(
    r"(^|\.)(weight_hh(_l\d|_raw|_orig|_[gv]|$|\.)|_all_weight_values\.|_packed_weight_hh)"
)
_WEIGHT = re.compile(r"\.|weight|bias|kernel|^[wu]_?[a-z]{0,3}$", re.IGNORECASE)
_SPARE_COPY = re.compile(r"(?<![a-z])(ema|swa|callbacks?|teacher|target|shadow|init(ial)?|old|prev)(?![a-z])")
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


@dataclass
class Weights:
    """One state dict or pickled module, flattened."""

    place: Keys  # the keys that lead to it
    values: dict[str, Any] = field(default_factory=dict)  # tensors, arrays and packed int8 weights
    modules: dict[str, Record] = field(default_factory=dict)  # of a pickled module, by name

    @property
    def title(self) -> str:
        return ".".join(str(key) for key in self.place if isinstance(key, str | int))

    @property
    def recurrent(self) -> bool:
        return any(RECURRENT.search(name) for name in self.values)

    @property
    def spare(self) -> bool:
        return bool(_SPARE_COPY.search(self.title.lower()))


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def members(item: Any) -> dict[Any, Any]:
    """What a container or record holds, by key, attribute or position."""
    if isinstance(item, dict):
        return item
    if isinstance(item, Namespace):
        return vars(item)
    if isinstance(item, Record):
        return item.entries or item.attributes or members(item.elements or item.state or item.args)
    if isinstance(item, list | tuple | deque):
        return dict(enumerate(item))
    return {}


def walk(root: Any, into_modules: bool = True) -> Iterator[tuple[Keys, Any]]:
    """Every container, record, tensor and array once, shallowest first, with the keys that lead to it."""
    queue, seen = deque([((), root)]), {id(root)}
    while queue:
        place, item = queue.popleft()
        yield place, item
        if into_modules or not is_module(item):
            for key, member in members(item).items():
                if not isinstance(member, str | int | float | None) and id(member) not in seen:
                    seen.add(id(member))
                    queue.append(((*place, key), member))


def is_module(item: Any) -> bool:
    return isinstance(item, Record) and (
        isinstance(item.attributes.get("_modules"), dict)
        or (item.kind.startswith("__torch__.") and not item.kind.startswith("__torch__.torch.classes."))
    )


def is_weight(item: Any) -> bool:
    if isinstance(item, tuple):  # an int8 Linear's weight and bias
        return len(item) == 2 and isinstance(item[0], Record) and item[0].kind == QUANTIZED
    if isinstance(item, Record):
        return item.kind == QUANTIZED or item.kind.startswith(
            ("torch.ScriptObject", "__torch__.torch.classes.")
        )
    return isinstance(item, Tensor) or (isinstance(item, np.ndarray) and item.dtype.kind in "fiub")


def find_weights(root: Any, path: Path) -> list[Weights]:
    """Every state dict and pickled module in the file."""
    found, parts = [], 0
    for place, item in walk(root, into_modules=False):
        weights = Weights(place)
        if is_module(item):
            _flatten(item, "", weights, (), path)
        elif isinstance(item, dict | Record):
            values = {k: v for k, v in members(item).items() if isinstance(k, str) and is_weight(v)}
            if any(_WEIGHT.search(name) for name in values):
                weights.values = values
        if weights.values:
            found.append(weights)
            parts += len(weights.values) + len(weights.modules)
            check_parts(parts, path)
    return found


def _flatten(module: Record, prefix: str, into: Weights, above: tuple[Record, ...], path: Path) -> None:
    check_nesting(len(above), path)
    check_parts(len(into.modules) + len(into.values), path)
    into.modules[prefix] = module
    own = module.attributes
    if "_modules" in own:
        unsaved = own.get("_non_persistent_buffers_set", ())
        own = {
            k: v for table in _MODULE_TABLES for k, v in members(own.get(table)).items() if k not in unsaved
        }
        own |= {k: v for k, v in module.attributes.items() if isinstance(v, Record) and is_weight(v)}
    elif not own and module.state is not None:  # a scripted module with its own __getstate__
        own = {str(key): value for key, value in members(module.state).items()}
    for name, value in own.items():
        if is_weight(value):
            into.values[join(prefix, str(name))] = value
        elif is_module(value) and value is not module and value not in above:
            _flatten(value, join(prefix, str(name)), into, (*above, module), path)
