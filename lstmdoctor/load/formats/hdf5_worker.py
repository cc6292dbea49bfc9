"""Prints what a Keras file holds. It is run as a child process, as a damaged file can hang libhdf5."""

import io
import pickle
import re
import sys
import zipfile
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lstmdoctor.errors import InputError
from lstmdoctor.load.formats.limits import check_nesting, check_parts, check_unpacked


def contents(path: Path, zipped: bool) -> dict[str, Any]:
    source: Any = path
    description = None
    if zipped:
        with zipfile.ZipFile(path) as archive:
            check_unpacked(sum(entry.file_size for entry in archive.infolist()), path)
            description, source = archive.read("config.json"), io.BytesIO(archive.read("model.weights.h5"))
    with h5py.File(source, "r") as file:
        groups, datasets = _visit(file, path)
        return {
            "description": description or next(iter(_texts(file, "model_config")), None),
            "version": "".join(_texts(file, "keras_version")),
            "lists": {name: _texts(group, "layer_names|weight_names") for name, group in groups.items()},
            "arrays": {name: _array(dataset) for name, dataset in datasets.items()},
        }


def _visit(file: h5py.File, path: Path) -> tuple[dict[str, h5py.Group], dict[str, h5py.Dataset]]:
    """The visit follows no links, and data kept in other files is refused."""
    groups = {"": file}
    datasets: dict[str, h5py.Dataset] = {}

    def note(name: str, item: Any) -> None:
        check_nesting(name.count("/"), path)
        check_parts(len(groups) + len(datasets), path)
        if isinstance(item, h5py.Group):
            groups[name] = item
        elif isinstance(item, h5py.Dataset) and not re.match(r"(optimizer(_weights)?|metrics)[/\\]", name):
            if item.is_virtual or item.external:
                raise InputError(f"{path} keeps {name} in another file, which is not read")
            if item.dtype.kind in "fiuV" and item.shape is not None:
                datasets[name] = item

    file.visititems(note)
    check_unpacked(sum(dataset.nbytes for dataset in datasets.values()), path)
    return groups, datasets


def _texts(group: h5py.Group, attribute: str) -> list[str]:
    """Long lists are split over numbered attributes."""
    keys = [key for key in group.attrs if re.fullmatch(rf"({attribute})\d*", key)]
    values = (
        value
        for key in sorted(keys, key=lambda key: (len(key), key))
        for value in np.array(group.attrs[key], object).flat
    )
    return [value.decode() if isinstance(value, bytes) else str(value) for value in values]


def _array(dataset: h5py.Dataset) -> np.ndarray:
    if dataset.attrs.get("dtype") == "bfloat16":  # the upper half of a float32
        return (dataset[()].view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.asarray(dataset[()])


if __name__ == "__main__":
    try:
        answer = contents(Path(sys.argv[1]), zipped=sys.argv[2] == "keras")
    except InputError as error:
        answer = {"refusal": str(error)}
    pickle.dump(answer, sys.stdout.buffer, protocol=4)
