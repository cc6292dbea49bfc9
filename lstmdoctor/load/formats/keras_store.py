"""Reads the layers of a Keras file, in any of its layouts, without Keras."""

import io
import json
import posixpath
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lstmdoctor.errors import InputError
from lstmdoctor.load.formats.limits import check_nesting, check_parts, check_unpacked
from lstmdoctor.load.formats.sniff import SWAPPED
from lstmdoctor.load.formats.state import natural_key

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


def read_layers(path: Path, zipped: bool) -> list[KerasLayer]:
    source: Any = path
    description = None
    if zipped:
        with zipfile.ZipFile(path) as archive:
            check_unpacked(sum(entry.file_size for entry in archive.infolist()), path)
            description, source = archive.read("config.json"), io.BytesIO(archive.read("model.weights.h5"))
    with h5py.File(source, "r") as file:
        datasets = _datasets(file, path)
        listing = _own_group(file, "model_weights") or file
        listed = _names(listing, "layer_names")
        version = str(np.asarray(file.attrs.get("keras_version", "")).astype(str))
        description = description or file.attrs.get("model_config")
        store = _listed_store(listing, listed, datasets) if listed else _numbered_store(datasets)
        numbered = sorted(_own_group(file, "layers") or (), key=natural_key)
        if not store and not listed and description is None:
            raise InputError(f"{path} is an HDF5 file with no Keras weights; if it is the data, {SWAPPED}")
    model = json.loads(description) if description is not None else {}
    layers = list(_described(model, "", store, bool(listed), path))
    if not layers:
        old = re.fullmatch(r"2\.[0-2]\.\d+", version)  # not tf.keras, whose versions end in -tf
        defaults = {"recurrent_activation": "hard_sigmoid (the default before Keras 2.3)"} if old else {}
        layers = [KerasLayer(name, None, defaults) for name in listed or numbered]
    return _with_undescribed(layers, store)


def _own_group(file: h5py.File, name: str) -> h5py.Group | None:
    """Not a link, which could lead to another file."""
    return file[name] if isinstance(file.get(name, getlink=True), h5py.HardLink) else None


def _datasets(file: h5py.File, path: Path) -> dict[str, h5py.Dataset]:
    """The visit follows no links, and data kept in other files is refused."""
    found: dict[str, h5py.Dataset] = {}

    def note(name: str, item: Any) -> None:
        check_nesting(name.count("/"), path)
        check_parts(len(found), path)
        if isinstance(item, h5py.Dataset) and not name.startswith(("optimizer", "metrics")):
            if item.is_virtual or item.external:
                raise InputError(f"{path} keeps {name} in another file, which is not read")
            found[name] = item

    file.visititems(note)
    check_unpacked(sum(dataset.nbytes for dataset in found.values()), path)
    return found


def _names(group: h5py.Group, attribute: str) -> list[str]:
    """Long lists are split over numbered attributes."""
    keys = sorted((key for key in group.attrs if re.fullmatch(rf"{attribute}\d*", key)), key=natural_key)
    return [
        name.decode() if isinstance(name, bytes) else str(name) for key in keys for name in group.attrs[key]
    ]


def _array(dataset: h5py.Dataset) -> np.ndarray:
    if dataset.attrs.get("dtype") == "bfloat16":  # the upper half of a float32
        return (dataset[()].view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.asarray(dataset[()])


def _listed_store(listing: h5py.Group, layers: list[str], datasets: dict[str, h5py.Dataset]) -> Store:
    """The .h5 layout: each layer has a group, which lists its weights in order."""
    store: Store = defaultdict(dict)
    root = listing.name.strip("/")
    for layer in dict.fromkeys(layers):
        owned = [name for name in datasets if name.startswith(posixpath.join(root, layer, ""))]
        for weight in dict.fromkeys(_names(listing[layer], "weight_names") if owned else ()):
            folder, name = posixpath.split(f"{layer}/{weight}")
            store[folder][name] = _array(datasets[posixpath.join(root, layer, weight)])
    return store


def _numbered_store(datasets: dict[str, h5py.Dataset]) -> Store:
    """The .keras and .weights.h5 layout: layers/<class>_<count>/vars/<position>."""
    store: Store = defaultdict(dict)
    for key in sorted(datasets, key=natural_key):
        spelled = key.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")
        folder, name = posixpath.split(spelled)
        if folder.endswith("vars") and "seed_generator" not in folder and datasets[key].dtype.kind in "fiuV":
            store[folder][name] = _array(datasets[key])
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
