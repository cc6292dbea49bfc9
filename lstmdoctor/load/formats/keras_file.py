"""Keras models in PyTorch's terms."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from lstmdoctor.cells import CELLS, GRU, RNN
from lstmdoctor.load.formats.chain import Chain
from lstmdoctor.load.formats.keras_store import KerasLayer, read_layers
from lstmdoctor.load.formats.sniff import Format
from lstmdoctor.load.records import Checkpoint
from lstmdoctor.options import Activation

_ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu", "tanh": "tanh", "sigmoid": "sigmoid", "gelu": "gelu", "elu": "elu", "silu": "silu",
    "swish": "silu",
}  # fmt: skip
_PASSIVE = re.compile(r"InputLayer|Identity|.*Dropout.*|GaussianNoise|ActivityRegularization")
_PASSIVE_NAME = re.compile(r"input|dropout|activation|masking|noise|flatten|global_")
_STANDARD_CELL = re.compile(r"(CuDNN)?(LSTM|GRU|SimpleRNN)(Cell)?")


def read(path: Path, kind: Format) -> Checkpoint:
    layers = read_layers(path, kind)
    reader = _Reader(path)
    previous = None
    for layer in layers:
        if layer.sources and layer.sources != [previous]:
            reader.refuse(f"its graph branches at {layer.name}")
        previous = layer.name
        reader.add(layer)
    if any(layer.kind is None and layer.store for layer in layers):
        reader.checkpoint.activations.clear()
        reader.checkpoint.readout = None
        reader.checkpoint.notes.append(
            "gates use sigmoid and tanh; the file holds weights but not their settings"
        )
    return reader.finish()


class _Reader(Chain):
    def __init__(self, path: Path) -> None:
        super().__init__(path, "keras")
        self.masked = False
        self.ended: str | None = None  # a final softmax, which changes no prediction

    def add(self, layer: KerasLayer) -> None:
        name, kind, config, arrays = self.fresh(layer.name), layer.kind, layer.config, layer.arrays
        if kind == "TimeDistributed":
            kind, config = config["layer"]["class_name"], config["layer"]["config"]
        kind = kind or _guessed_kind(layer)
        if _PASSIVE.fullmatch(kind) or (kind == "Flatten" and self.checkpoint.readout not in (None, "steps")):
            return
        if self.ended:
            self.refuse(f"{name} follows a softmax")
        if any(array.dtype.kind != "f" for array in arrays) and kind in ("Dense", "Embedding"):
            kind = f"quantised {kind}"
        cells = [
            list(own.values())
            for folder, own in sorted(layer.store.items(), key=lambda item: "backward" in item[0])
            if _is_cell(folder, own)
        ]
        match kind, arrays:
            case _ if cells or re.search("LSTM|GRU|RNN|Bidirectional", kind):
                self._recurrent(name, kind, config, cells)
            case "Embedding", [table] if not self.checkpoint.tensors or layer.kind is None:
                self.put(name, weight=table)
                self.masked = bool(config.get("mask_zero"))
            case "Masking", _:
                self.masked = True
            case "Dense", [kernel, *bias] if len(bias) < 2:
                self.linear(name, kernel.T, bias[0] if bias else None)
                self._activation(config.get("activation"))
            case "Activation", _:
                self._activation(config["activation"])
            case "Softmax", _:
                self._activation("softmax")
            case "ReLU", _ if (
                config.get("max_value") is None
                and not config.get("negative_slope")
                and not config.get("threshold")
            ):
                self._activation("relu")
            case "BatchNormalization", [_, _, _, _]:
                self.batch_norm(name, arrays, config.get("epsilon", 1e-3))
            case "LayerNormalization", [weight, bias]:
                self.layer_norm(name, weight, bias, config.get("epsilon", 1e-3))
            case "GlobalAveragePooling1D", _ if self.checkpoint.readout == "steps" and not self.since_top:
                self.checkpoint.readout = "mean" if self.masked else "mean-padded"
            case "GlobalMaxPooling1D", _ if self.checkpoint.readout == "steps" and not self.since_top:
                self.checkpoint.readout = "max"
            case "Flatten", _ if self.checkpoint.readout == "steps" and not self.since_top:
                self.checkpoint.readout = None  # the head's width shows that it reads all steps
            case _:
                self.refuse(f"its layer {name} ({kind}) is not reproduced")
                self.put(
                    name,
                    **{f"array_{at}": array for at, array in enumerate(arrays) if array.dtype.kind == "f"},
                )

    def _activation(self, given: Any) -> None:
        title = _function_name(given)
        if title in ("softmax", "log_softmax"):
            self.ended = title
        elif title != "linear":
            self.activation(_ACTIVATIONS.get(title), title)

    def _recurrent(self, name: str, kind: str, outer: dict[str, Any], cells: list[list[np.ndarray]]) -> None:
        config, both_ways = outer, kind == "Bidirectional"
        if both_ways and "layer" in outer:
            kind, config = outer["layer"]["class_name"], outer["layer"]["config"]
        settings = [config] * len(cells)
        kinds = [kind] if "name" in config else []
        if kind == "RNN" and "cell" in config:
            described = config["cell"]["config"].get("cells", [config["cell"]])
            kinds = [one["class_name"] for one in described]
            settings = [one["config"] for one in described] * (1 + both_ways)
        if strange := [one for one in kinds if not _STANDARD_CELL.fullmatch(one)]:
            return self.decline(name, f"{strange[0]} is not a standard cell")
        if not cells or len(settings) != len(cells):
            return self.decline(name, "its weights fit no LSTM, GRU or RNN cell")
        if reason := next(filter(None, map(_obstacle, cells, settings)), None):
            return self.decline(name, reason)
        depth = len(cells) // (1 + both_ways)
        for position, (arrays, own) in enumerate(zip(cells, settings, strict=True)):
            self._cell(name, f"l{position % depth}" + "_reverse" * (position >= depth), arrays, own)
        if (
            config.get("go_backwards")
            or outer.get("merge_mode", "concat") != "concat"
            or (both_ways and depth > 1)
        ):
            self.refuse(f"{name} runs or joins its directions in a way that is not reproduced")
        self.checkpoint.batch_first[name] = not config.get("time_major")
        if config.get("return_sequences"):
            self.checkpoint.readout = "steps"
        elif both_ways:
            self.checkpoint.readout = "final" if self.masked else "final-padded"
        else:
            self.checkpoint.readout = "last" if self.masked else "padded"
        return None

    def _cell(self, name: str, suffix: str, arrays: list[np.ndarray], config: dict[str, Any]) -> None:
        kernel, recurrent, *bias = arrays
        cell = next(
            cell for cell in CELLS.values() if len(cell.slices) * len(recurrent) == recurrent.shape[1]
        )
        biases = list(bias[0].reshape(-1, kernel.shape[1])) if bias else []
        if cell is GRU and not config.get("reset_after", len(biases) != 1):
            self.checkpoint.variant[name] = "reset-before"
        if cell is RNN and _function_name(config.get("activation")) == "relu":
            self.checkpoint.variant[name] = "relu"
        if len(biases) == 1:
            biases.append(np.zeros_like(biases[0]))
        self.recurrent(name, suffix, cell, [kernel.T, recurrent.T, *biases])


def _function_name(given: Any) -> str:
    return str(given.get("config") if isinstance(given, dict) else given or "linear")[:50]


def _is_cell(folder: str, arrays: dict[str, np.ndarray]) -> bool:
    return any("recurrent_kernel" in name for name in arrays) or bool(
        re.search(r"/cells?/([^/]+/)?vars$", folder)
    )


def _obstacle(arrays: list[np.ndarray], config: dict[str, Any]) -> str | None:
    """Why a cell's gates cannot be reproduced."""
    if len(arrays) not in (2, 3) or any(array.ndim != 2 for array in arrays[:2]):
        return "its weights fit no LSTM, GRU or RNN cell"
    hidden, rows = arrays[1].shape
    if rows not in (len(cell.slices) * hidden for cell in CELLS.values()) or arrays[0].shape[1] != rows:
        return "its weights fit no LSTM, GRU or RNN cell"
    if arrays[2:] and arrays[2].shape == (2 * rows,):
        return "it is stored in cuDNN's layout; load it into a plain Keras layer and save it again"
    activation = _function_name(config.get("activation", "tanh"))
    if activation != "tanh" and not (rows == hidden and activation == "relu"):
        return f"it uses {activation} in place of tanh"
    gate = _function_name(config.get("recurrent_activation", "sigmoid"))
    return None if gate == "sigmoid" or rows == hidden else f"its gates use {gate} in place of sigmoid"


def _guessed_kind(layer: KerasLayer) -> str:
    """From names and shapes, where the file does not describe the model."""
    names = " ".join(
        [layer.name, *(f"{folder}/{name}" for folder, own in layer.store.items() for name in own)]
    )
    ranks = [array.ndim for array in layer.arrays]
    if not ranks:
        return "Identity" if _PASSIVE_NAME.search(layer.name) else "of unknown kind"
    if "backward" in names:
        return "Bidirectional"
    if ranks == [2] and "embed" in names:
        return "Embedding"
    if ranks in ([2], [2, 1]):
        return "Dense"
    return "BatchNormalization" if ranks == [1] * 4 else "of unknown kind"
