"""Evidence on whether state that a model keeps between calls is meant to be kept."""

import inspect
import linecache
import re

import numpy as np
from torch import nn

from lstmdoctor.load.records import Data
from lstmdoctor.measure.reach import tensors_in

_RESET = re.compile(r"(reset|clear)(?!_param|_weight)\w*|(init|zero)\w*(hidden|state)\w*")
_WIDEST_BATCH, _ROWS = 256, 200


def kept_tensors(model: nn.Module) -> dict[str, list[object]]:
    """Copies of the tensors that hang on the model and are not parameters, by attribute."""
    return {
        f"{path}.{name}".lstrip("."): [tensor.flatten()[:64].tolist() for tensor in tensors_in(value)]
        for path, module in model.named_modules()
        if not isinstance(module, nn.RNNBase)
        for name, value in {**vars(module), **module._buffers}.items()
        if name not in ("_parameters", "_buffers")
    }


def source_of(model: nn.Module) -> str:
    """The file, or notebook cell, that defines the model."""
    return "".join(linecache.getlines(inspect.unwrap(type(model).forward).__code__.co_filename))


def way_to_reset(model: nn.Module, attribute: str) -> str | None:
    """How the caller resets the state, where the code shows it."""
    path, _, name = attribute.rpartition(".")
    for owner in (model, model.get_submodule(path)):
        for method in filter(_RESET.fullmatch, dir(type(owner))):
            code = getattr(getattr(owner, method), "__code__", None)
            by_itself = method in inspect.unwrap(type(owner).forward).__code__.co_names
            if code and name in code.co_names and not by_itself:
                return f"{method}()"
    assigned = re.search(
        rf"\b(?!self\b)(\w+)\.{re.escape(name)} *= *(\1\.\w+\(|\(?torch\.zeros)", source_of(model)
    )
    return f"assigning {assigned[1]}.{name}" if assigned else None


def is_stream(data: Data) -> bool:
    """Whether each row carries on where the row one batch earlier ended, for some batch size."""
    places = np.arange(len(data)) if data.rows is None else data.rows
    order = np.argsort(places)[: _ROWS + _WIDEST_BATCH]
    places, x = places[order], np.asarray(data.x[order][:, [0, 1 % data.steps, -1]], dtype=float)
    first, second, last = x.reshape(len(x), 3, -1).transpose(1, 0, 2)
    if data.padded or len(x) < 4 or np.array_equal(first[1:], second[:-1]):  # the last: overlapping windows
        return False
    if (
        data.y is not None
        and data.y.shape[1:] == data.x.shape[1:]
        and np.array_equal(data.y[order, 0].reshape(second.shape), second)
    ):
        last, allowed = np.asarray(data.y[order, -1]).reshape(last.shape), 0.0  # the next input is on record
    else:
        allowed = 1.5 * np.abs(second - first).mean()
    unrelated = np.abs(first[np.random.default_rng(0).permutation(len(x))] - last).mean()
    for stride in range(1, min(_WIDEST_BATCH, len(x) // 2) + 1):
        earlier, later = np.isin(places + stride, places), np.isin(places - stride, places)
        if earlier.sum() >= 3 and np.abs(first[later] - last[earlier]).mean() <= allowed < 0.5 * unrelated:
            return True
    return False
