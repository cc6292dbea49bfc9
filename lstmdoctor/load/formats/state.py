"""Finds the model's weights among everything else that a file holds."""

import re
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lstmdoctor.errors import NoRecurrentLayer, listed
from lstmdoctor.load.formats.limits import check_nesting, check_parts
from lstmdoctor.load.formats.revive import QUANTIZED
from lstmdoctor.load.formats.unpickle import Record

Keys = tuple[Any, ...]
SPARE_COPY = re.compile(r"(?<![a-z])(ema|swa|callbacks?|teacher|target|shadow|init(ial)?|old|prev)(?![a-z])")
_RECURRENT = re.compile(r"(^|\.)(_packed_)?weight_hh|_all_weight_values\.")
_WEIGHT = re.compile(r"\.|weight|bias|kernel|^[wu]_?[a-z]{0,3}$", re.IGNORECASE)
_WHOLE_MODEL = re.compile(r"((model|net(work)?)_?)?(state)?_?(dict)?|weights|module")
_NOT_A_PART = re.compile(r"optim|sched|loss|criterion|grad")
_SCRIPT_OBJECTS = ("torch.ScriptObject", "__torch__.torch.classes.")


@dataclass(eq=False)
class Weights:
    """One state dict or pickled module, flattened."""

    place: Keys  # the keys that lead to it
    values: dict[str, Any] = field(default_factory=dict)  # tensors, arrays and packed int8 weights
    modules: dict[str, Record] = field(default_factory=dict)  # of a pickled module, by name

    @cached_property
    def title(self) -> str:
        return title_of(self.place)

    @cached_property
    def recurrent(self) -> bool:
        return any(_RECURRENT.search(name) for name in self.values)

    @cached_property
    def spare(self) -> bool:
        return bool(SPARE_COPY.search(self.title.lower()))

    @cached_property
    def outline(self) -> frozenset[tuple[str, tuple[int, ...]]]:
        """Equal for two copies of one model, however each is wrapped."""
        return frozenset(
            (bare_name(name), tuple(value.shape))
            for name, value in self.values.items()
            if getattr(value, "ndim", 0) > 0
        )

    @cached_property
    def has_matrix(self) -> bool:
        return self.recurrent or any(len(shape) > 1 for _, shape in self.outline)


def bare_name(name: str) -> str:
    """Without what DataParallel, torch.compile and weight-drop wrappers add."""
    return re.sub(r"(?<![^.])(module|_orig_mod)\.", "", name)


def as_tensor(value: Tensor | np.ndarray) -> Tensor:
    """Shares the value's memory."""
    return torch.as_tensor(value).detach()


def title_of(place: Keys) -> str:
    return ".".join(str(key) for key in place if isinstance(key, str | int))


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def members(item: Any) -> dict[Any, Any]:
    """What a container or record holds, by key, attribute or position."""
    if isinstance(item, Record):
        item = item.entries or item.elements or (item.args if item.state is None else item.state)
    if isinstance(item, dict):
        return item
    if isinstance(item, Namespace):
        return vars(item)
    return dict(enumerate(item)) if isinstance(item, list | tuple | deque) else {}


def walk(root: Any) -> Iterator[tuple[Keys, Any]]:
    """Each container, record and array outside of modules, shallowest first, with its keys."""
    queue: deque[tuple[Keys, Any]] = deque([((), root)])
    seen = {id(root)}
    while queue:
        place, item = queue.popleft()
        yield place, item
        for key, member in ({} if is_module(item) else members(item)).items():
            if not isinstance(member, str | int | float | None) and id(member) not in seen:
                seen.add(id(member))
                queue.append(((*place, key), member))


def is_module(item: Any) -> bool:
    return isinstance(item, Record) and (
        isinstance(item.attributes.get("_modules"), dict)
        or (item.kind.startswith("__torch__.") and not item.kind.startswith(_SCRIPT_OBJECTS))
    )


def _is_weight(item: Any) -> bool:
    if isinstance(item, tuple):  # a quantised Linear's weight and bias
        return len(item) == 2 and isinstance(item[0], Tensor | Record) and isinstance(item[1], Tensor | None)
    if isinstance(item, Record):
        return item.kind == QUANTIZED or item.kind.startswith(_SCRIPT_OBJECTS)
    return isinstance(item, Tensor) or (isinstance(item, np.ndarray) and item.dtype.kind in "fiub")


def find_weights(root: Any, path: Path) -> list[Weights]:
    """Every state dict and pickled module in the file."""
    found, parts = [], 0
    for place, item in walk(root):
        check_nesting(len(place), path)
        weights = Weights(place)
        if is_module(item):
            _flatten(item, "", weights, (), path)
        elif isinstance(item, dict | Record):
            values = {k: v for k, v in members(item).items() if isinstance(k, str) and _is_weight(v)}
            if any(_WEIGHT.search(name) for name in values):
                weights.values = values
        parts += len(weights.values) + len(weights.modules)
        check_parts(parts, path)
        if weights.values:
            found.append(weights)
    return found


def _flatten(module: Record, prefix: str, into: Weights, above: tuple[Record, ...], path: Path) -> None:
    check_nesting(len(above), path)
    check_parts(len(into.modules) + len(into.values), path)
    into.modules[prefix] = module
    own = module.attributes
    if "_modules" in own:
        unsaved = own.get("_non_persistent_buffers_set", ())
        registered = members(own.get("_parameters")) | members(own.get("_buffers")) | own["_modules"]
        packed = {
            name: value for name, value in own.items() if isinstance(value, Record) and _is_weight(value)
        }
        own = {name: value for name, value in registered.items() if name not in unsaved} | packed
    for name, value in own.items():
        if _is_weight(value):
            into.values[join(prefix, str(name))] = value
        elif is_module(value) and value is not module and value not in above:
            _flatten(value, join(prefix, str(name)), into, (*above, module), path)


def choose(found: list[Weights], path: Path) -> tuple[Weights, list[str]]:
    """The model, joined from its parts where they were saved side by side, and notes on the choice."""
    found = [weights for weights in found if weights.has_matrix]
    if not found:
        raise NoRecurrentLayer(f"{path} holds no model weights")
    best = min(found, key=lambda one: (not one.recurrent, one.spare, not (one.place and _is_whole(one))))
    parts = {best.outline: best}
    if not _is_whole(best):
        for other in found:
            beside = other.place and other.place[:-1] == best.place[:-1]
            if beside and not other.spare and not _NOT_A_PART.search(other.title.lower()):
                parts.setdefault(other.outline, other)
    used = [one for one in found if parts.get(one.outline) is one]
    left = [one.title for one in found if parts.get(one.outline) is not one and one.recurrent]
    notes = []
    if left:
        others = listed(left, 3)
        notes.append(
            f"the weights under {best.title or 'the top level'} are the model, not those under {others}"
        )
    if len(used) == 1:
        return best, notes
    whole = Weights(best.place[:-1])
    for part in used:
        prefix = re.sub(r"_?state(_?dict)?$", "", title_of(part.place[-1:]))
        whole.values |= {join(prefix, name): value for name, value in part.values.items()}
        whole.modules |= {join(prefix, name): module for name, module in part.modules.items()}
    return whole, notes


def _is_whole(weights: Weights) -> bool:
    return bool(_WHOLE_MODEL.fullmatch(title_of(weights.place[-1:]).lower()))
