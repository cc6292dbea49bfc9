"""Reads the layers of a Keras file, in any of its layouts, without Keras."""

import json
import os
import posixpath
import re
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lstmdoctor.errors import InputError, NoRecurrentLayer
from lstmdoctor.load.discover import natural_key
from lstmdoctor.load.formats.limits import HDF5_SECONDS, MIB, check_parts
from lstmdoctor.load.formats.sniff import SWAPPED, Format
from lstmdoctor.load.formats.torch_file import read_bytes

Store = dict[str, dict[str, np.ndarray]]  # arrays in their layer's own order, by folder and name
_PLUMBING = re.compile(r"layers?|vars|cells?|functional|.*_cell(_\d+)?|(forward|backward)(_.*)?")


@dataclass
class KerasLayer:
    name: str
    kind: str | None  # its class; None where the file holds weights only
    config: dict[str, Any] = field(default_factory=dict)
    store: Store = field(default_factory=dict)
    sources: list[str] | None = None  # the layers that feed it, in a functional model

    @property
    def arrays(self) -> list[np.ndarray]:
        return [array for folder in self.store.values() for array in folder.values()]


def read_layers(path: Path, kind: Format) -> list[KerasLayer]:
    file = _read_in_child(path, kind)
    lists, arrays = file["lists"], file["arrays"]
    root = "model_weights" if "model_weights" in lists else ""
    listed = list(dict.fromkeys(lists[root]))
    store = _listed_store(root, listed, lists, arrays) if listed else _numbered_store(arrays)
    if not store and not listed and not file["description"]:
        raise NoRecurrentLayer(f"{path} is an HDF5 file with no Keras weights; if it is the data, {SWAPPED}")
    layers = list(_described(json.loads(file["description"] or "{}"), "", store, bool(listed), path))
    if not layers:
        old = re.fullmatch(r"2\.[0-2]\.\d+", file["version"])  # not tf.keras, whose versions end in -tf
        defaults = {"recurrent_activation": "hard_sigmoid (the default before Keras 2.3)"} if old else {}
        numbered = [posixpath.basename(group) for group in lists if posixpath.dirname(group) == "layers"]
        layers = [KerasLayer(name, None, defaults) for name in listed or sorted(numbered, key=natural_key)]
    return _with_undescribed(layers, store)


def _read_in_child(path: Path, kind: Format) -> dict[str, Any]:
    command = [sys.executable, "-P", "-m", f"{__package__}.hdf5_worker", str(path), kind]
    settings = {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "HDF5_PLUGIN_PRELOAD": "::",
    }  # no plugins
    seconds = HDF5_SECONDS + path.stat().st_size / (10 * MIB)
    try:
        child = subprocess.run(command, env=os.environ | settings, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"reading it did not end in {seconds:.0f} s") from None
    if child.returncode:
        raise ValueError(child.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    answer = read_bytes(path, child.stdout)
    if "refusal" in answer:
        raise InputError(answer["refusal"])
    return answer


def _listed_store(
    root: str, layers: list[str], lists: dict[str, list[str]], arrays: dict[str, np.ndarray]
) -> Store:
    """The .h5 layout: each layer has a group, which lists its weights in order."""
    store: Store = defaultdict(dict)
    for layer in layers:
        group = posixpath.join(root, layer)
        for weight in lists[group]:
            folder, name = posixpath.split(f"{layer}/{weight}")
            if f"{group}/{weight}" in arrays:  # not so for a table of strings
                store[folder][name] = arrays[f"{group}/{weight}"]
    return store


def _numbered_store(arrays: dict[str, np.ndarray]) -> Store:
    """The .keras and .weights.h5 layout: layers/<class>_<count>/vars/<position>."""
    store: Store = defaultdict(dict)
    for key in sorted(arrays, key=natural_key):
        spelled = key.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")
        folder, name = posixpath.split(spelled)
        if folder.endswith("vars") and "seed_generator" not in folder:
            store[folder][name] = arrays[key]
    return store


def _described(
    model: dict[str, Any], folder: str, store: Store, listed: bool, path: Path
) -> Iterator[KerasLayer]:
    """The described layers, nested models flattened. Takes their arrays from `store`."""
    config = model.get("config", {})
    counts: Counter[str] = Counter()
    entries = config if isinstance(config, list) else config.get("layers", [])
    check_parts(len(entries), path)
    for entry in entries:
        kind, name = entry["class_name"].rpartition(">")[2], entry["config"].get("name", "")
        snake = re.sub("([a-z])([A-Z])", r"\1_\2", re.sub("(.)([A-Z][a-z]+)", r"\1_\2", kind)).lower()
        own = f"{folder}layers/{snake}{f'_{counts[snake]}' if counts[snake] else ''}/"
        counts[snake] += 1
        if listed:
            own = folder or f"{name}/"
        if "layers" in entry["config"]:
            inner = list(_described(entry, own, store, listed, path))
            yield from inner
            yield KerasLayer(name, "Identity", sources=[])
            continue
        keys = [key for key in store if f"{key}/".startswith(own) and (not listed or name in key.split("/"))]
        sources = _sources(entry["inbound_nodes"]) if "inbound_nodes" in entry and not folder else None
        yield KerasLayer(name, kind, entry["config"], {key: store.pop(key) for key in keys}, sources or None)


def _sources(inbound: Any) -> list[str]:
    """Both Keras 2 and 3 point at an output as [layer, node, output, ...]."""
    match inbound:
        case [str() as layer, int(), int() as output, *rest]:
            return [layer if output == 0 else f"{layer}:{output}", *_sources(rest)]
        case dict():
            return _sources([value for key, value in inbound.items() if key != "mask"])
        case list():
            return [source for item in inbound for source in _sources(item)]
    return []


def _with_undescribed(layers: list[KerasLayer], store: Store) -> list[KerasLayer]:
    """Weights that no description claims, as in a weights-only file or a subclassed model."""
    by_name = {layer.name: layer for layer in layers if layer.kind is None}
    for folder, arrays in store.items():
        parts = folder.split("/")
        top = by_name.get(parts[0])
        own = [
            part
            for part in parts[bool(top) :]
            if not _PLUMBING.fullmatch(part) and not (top and part == top.name)
        ]
        # Keras 3 puts the model's name between a listed layer's name and its repeat.
        nested = top and own and parts.count(top.name) < 2
        name = top.name if top and not nested else ".".join([*parts[: bool(top)], *own]) or "model"
        if name not in by_name:
            by_name[name] = KerasLayer(name, None)
            layers.append(by_name[name])
        by_name[name].store[folder] = arrays
    return layers
