"""Catches the calls that a model makes to its recurrent modules."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from lstmdoctor.load.layers import recurrent_modules
from lstmdoctor.load.reset_before import ResetBeforeGRU
from lstmdoctor.load.seeding import EXCLUSIVE

_CLASSES = (nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell, ResetBeforeGRU)


@dataclass
class Call:
    """One call, with its arguments and result just as the model's code sees them."""

    name: str
    module: Any
    input: Tensor | PackedSequence
    state: Any  # None, h, or (h, c)
    native: Callable[[], Any]  # makes the call
    result: Any = None

    @property
    def shape(self) -> tuple[int, int]:
        """Steps and rows, as the module understands them."""
        if isinstance(self.input, PackedSequence):
            return len(self.input.batch_sizes), int(self.input.batch_sizes[0])
        sizes = self.input.shape[:-1]
        if isinstance(self.module, nn.RNNCellBase):
            return 1, sizes[0] if sizes else 1
        if len(sizes) == 1:
            return sizes[0], 1
        return (sizes[1], sizes[0]) if self.module.batch_first else (sizes[0], sizes[1])


@contextmanager
def intercept(model: nn.Module, handle: Callable[[Call], Any]) -> Iterator[None]:
    """Lets `handle` answer each call that this thread makes to one of the model's recurrent modules.

    Hooks would miss `self.lstm.forward(x)` and a subclass's `super().forward(x)`, could not save the native
    call, and would get pickled with the model, so the classes' own `forward` is wrapped instead.
    """
    names, thread = recurrent_modules(model), threading.get_ident()

    def wrap(forward: Callable[..., Any]) -> Callable[..., Any]:
        def intercepted(module: nn.Module, input: Any, hx: Any = None) -> Any:
            if threading.get_ident() != thread or module not in names:
                return forward(module, input, hx)
            return handle(Call(names[module], module, input, hx, lambda: forward(module, input, hx)))

        return intercepted

    with EXCLUSIVE:
        originals = {cls: cls.forward for cls in _CLASSES}
        try:
            for cls, forward in originals.items():
                cls.forward = wrap(forward)  # type: ignore[method-assign]
            yield
        finally:
            for cls, forward in originals.items():
                cls.forward = forward  # type: ignore[method-assign]


@contextmanager
def recording(model: nn.Module) -> Iterator[list[Call]]:
    """Collects the calls made inside the block, and changes none of them."""
    calls: list[Call] = []

    def record(call: Call) -> Any:
        calls.append(call)
        call.result = call.native()
        return call.result

    with intercept(model, record):
        yield calls
