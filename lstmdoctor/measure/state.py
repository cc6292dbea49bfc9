"""Where a model's initial state comes from, and evidence on whether it is meant to carry over."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lstmdoctor.load.layers import layers_in
from lstmdoctor.load.records import Data
from lstmdoctor.measure.capture import recording
from lstmdoctor.measure.outputs import tensors_in

_WIDEST_BATCH, _ROWS = 256, 200


def state_like(model: nn.Module) -> dict[str, list[Tensor]]:
    """By attribute, the tensors on the model that are as wide as a recurrent state and are not parameters."""
    widths = {size for layer in layers_in(model) for size in (layer.hidden_size, layer.output_size)}
    found = {
        f"{path}.{name}".lstrip("."): tensors_in(value)
        for path, module in model.named_modules()
        for name, value in {**vars(module), **module._buffers}.items()
        if not name.startswith(("_parameters", "_buffers", "_flat_weights"))
    }
    return {
        name: tensors
        for name, tensors in found.items()
        if tensors
        and all(t.ndim > 1 and t.shape[-1] in widths and not isinstance(t, nn.Parameter) for t in tensors)
    }


def attribute_fed(model: nn.Module, run: Callable[[], object]) -> str | None:
    """The attribute whose tensor `run` gives to a recurrent module as its initial state."""
    held = {name: tensors[0].clone() for name, tensors in state_like(model).items()}
    with recording(model) as calls:
        run()
    fed = [tensor for call in calls for tensor in tensors_in(call.state)]
    return next((name for name, kept in held.items() if any(map(kept.equal, fed))), None)


def same(one: list[Tensor], other: list[Tensor]) -> bool:
    """No state is a state of zeros."""
    if len(one) != len(other):
        return not any(tensor.any() for tensor in (*one, *other))
    return all(
        a.shape == b.shape and torch.allclose(a, b, equal_nan=True) for a, b in zip(one, other, strict=True)
    )


def is_computed(initial: Any, model: nn.Module) -> bool:
    """Whether a state depends on the model's weights."""
    weights, nodes = set(model.parameters()), [tensor.grad_fn for tensor in tensors_in(initial)]
    seen = set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            if getattr(node, "variable", None) in weights:
                return True
            seen.add(node)
            nodes += [parent for parent, _ in node.next_functions]
    return False


def is_stream(data: Data) -> bool:
    """Whether each row carries on where the row one batch earlier ended, for some batch size."""
    places = np.arange(len(data)) if data.rows is None else data.rows
    order = np.argsort(places)[: _ROWS + _WIDEST_BATCH]
    places, x = places[order], np.asarray(data.x[order][:, [0, 1 % data.steps, -1]], dtype=float)
    first, second, last = x.reshape(len(x), 3, -1).transpose(1, 0, 2)
    next_up = np.diff(places) == 1
    overlapping = next_up.any() and np.array_equal(first[1:][next_up], second[:-1][next_up])
    if data.padded or overlapping:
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
