"""Runs a caller's model and hands it back as it was."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lstmdoctor.load.seeding import seeded

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"_buffers"}
_TABLE = 1000  # a container with more entries is a vocabulary or the like, and is not searched for state


class Snapshot:
    """All that hangs on a model, to be put back in place: objects keep their identity.

    With `state_only`, just what forward() may keep between calls: not parameters, hooks, modes or methods.
    """

    def __init__(self, model: nn.Module, state_only: bool = False) -> None:
        self._state_only = state_only
        self._home = {type(module).__module__ for module in model.modules()}
        self._seen: set[int] = set()
        self._undo: list[Callable[[], Any]] = []
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []  # also those kept in a plain list, which torch does not know of
        self._visit(model)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            self._keep_tensor(value)
        elif isinstance(value, nn.Module):
            self.modules.append(value)
            if not (self._state_only and type(value).__module__.startswith("torch.")):
                self._keep_attributes(vars(value))
            for child in value.children():
                self._visit(child)
        elif isinstance(value, dict | list | set | deque | tuple):
            self._keep_container(value)
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            saved = value.copy()
            self._undo.append(lambda: np.copyto(value, saved))
        elif isinstance(value, torch.Generator):
            state = value.get_state()
            self._undo.append(lambda: value.set_state(state))
        elif hasattr(value, "__dict__") and self._is_holder(value):
            self._keep_attributes(vars(value))

    def _is_holder(self, value: Any) -> bool:
        """Whether it is the user's own kind of object, and not, say, a trainer or a logger."""
        kind = type(value)
        return kind is SimpleNamespace or is_dataclass(kind) or kind.__module__ in self._home

    def _keep_attributes(self, attributes: dict[str, Any]) -> None:
        def ours() -> dict[str, Any]:
            if not self._state_only:
                return dict(attributes)
            return {k: v for k, v in attributes.items() if k not in _BOOKKEEPING and not callable(v)}

        def undo() -> None:
            for name in ours().keys() - saved.keys():
                del attributes[name]
            attributes.update(saved)

        saved = ours()
        self._undo.append(undo)
        for value in saved.values():
            self._visit(value)

    def _keep_container(self, container: Any) -> None:
        is_dict = isinstance(container, dict)
        saved = dict(container) if is_dict else list(container)

        def entries(of: Any) -> list[Any]:
            return [*of, *of.values()] if is_dict else list(of)

        def undo() -> None:
            unchanged = len(container) == len(saved) and (
                (self._state_only and len(saved) > _TABLE)
                or all(a is b for a, b in zip(entries(container), entries(saved), strict=True))
            )
            if not unchanged:
                container.clear()
                (container.extend if hasattr(container, "extend") else container.update)(saved)

        if not isinstance(container, tuple):
            self._undo.append(undo)
        if len(saved) <= _TABLE:
            for value in entries(saved):
                self._visit(value)

    def _keep_tensor(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.layout != torch.strided:
            return
        if self._state_only and isinstance(tensor, nn.Parameter):
            return
        # Through .data, so that a graph which the caller has yet to backpropagate stays valid.
        data, values = tensor.data, tensor.data.clone()
        leaf = tensor.is_leaf and not self._state_only
        grad, requires_grad = tensor.grad if leaf else None, tensor.requires_grad

        def undo() -> None:
            tensor.data = data
            if not torch.equal(data, values):
                with torch.inference_mode(data.is_inference()):
                    data.copy_(values)
            if leaf:
                tensor.grad = grad
                if tensor.requires_grad != requires_grad:
                    tensor.requires_grad_(requires_grad)

        self.tensors.append(tensor)
        self._undo.append(undo)


@contextmanager
def borrowed(model: nn.Module, device: torch.device | str | None = None) -> Iterator[nn.Module]:
    """The model in eval mode, on `device` if given, with seeded randomness. Everything is undone on exit."""
    with seeded():
        snapshot = Snapshot(model)
        try:
            for tensor in snapshot.tensors:
                if tensor.is_leaf:
                    tensor.grad = None  # backward() would add to the caller's gradients in place
            model.eval()
            for module in snapshot.modules:
                if device is not None:
                    module.to(device)
                if not isinstance(module, nn.RNNBase):
                    for name, value in vars(module).items():
                        vars(module)[name] = _loose(value, device)
            yield model
        finally:
            snapshot.restore()


def _loose(value: Any, device: torch.device | str | None) -> Any:
    """State kept on self, moved along with the model and cut from the graph of the last training step."""
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        return (value if value.is_leaf else value.detach()).to(device or value.device)
    if type(value) in (tuple, list) and value and isinstance(value[0], Tensor | tuple):
        return type(value)(_loose(item, device) for item in value)
    return value
