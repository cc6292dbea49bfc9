"""Looks at the calls that a training step made to the recurrent modules, after the fact."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from lstmdoctor.load.layers import module_layers, recurrent_modules
from lstmdoctor.measure.activity import PINNED
from lstmdoctor.measure.capture import Call
from lstmdoctor.measure.replay import Replayer
from lstmdoctor.measure.traces import Recorder
from lstmdoctor.measure.weights import Weights

ROWS, STEPS = 4, 200  # of a call that are replayed
CALLS = 2  # that are replayed; and kept, where a call takes a whole sequence
SINGLE_STEPS = 512  # calls kept of a module that takes one step at a time


class Glimpse:
    """Keeps references to the latest calls. It copies nothing until it is asked a question."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.names = model, recurrent_modules(model)
        self.calls: dict[nn.Module, deque[tuple[tuple[Any, ...], Any]]] = {}

    def keep(self, module: nn.Module, args: tuple[Any, ...], result: Any) -> None:
        """A forward hook for all modules. One on the module itself would be pickled with it."""
        if (
            torch.compiler.is_compiling()
            or module not in self.names
            or not torch.is_grad_enabled()
            or not args
        ):
            return
        if module not in self.calls:
            if not isinstance(args[0], Tensor | PackedSequence):
                return
            steps, _ = Call("", module, args[0], None, tuple).shape
            self.calls[module] = deque(maxlen=SINGLE_STEPS if steps == 1 else CALLS)
        elif len(args) == 1:
            self.calls[module].clear()
        self.calls[module].append((args, result))

    def release_results(self) -> None:
        """Held through the next forward pass, they would make it take fresh memory."""
        for calls in self.calls.values():
            for _ in range(len(calls)):
                calls.append((calls.popleft()[0], None))

    @torch.no_grad()
    def layers(self) -> dict[str, dict[str, Any]]:
        """By layer: its weights' growth, each gate's mean, and the share of gate values at the rails."""
        found: dict[str, dict[str, Any]] = {}
        for module, name in self.names.items():
            if is_parametrized(module):  # reading its weights could draw random numbers, or move its state
                continue
            traces = [
                trace
                for args, _ in list(self.calls.get(module, ()))[-CALLS:]
                for trace in _replay(name, module, args)
            ]
            for layer in module_layers(name, module):
                found[layer.name] = {"weight_growth": Weights(layer).recurrent.growth}
                if layer.cell.gates and (own := [gates for traced, gates in traces if traced == layer.name]):
                    gates = torch.cat(own, 1)
                    found[layer.name]["pinned"] = float(((gates - 0.5).abs() > 0.5 - PINNED).float().mean())
                    found[layer.name]["means"] = dict(
                        zip(layer.cell.gates, gates.mean((1, 2)).tolist(), strict=True)
                    )
        return found

    @torch.no_grad()
    def origin(self) -> dict[str, Any]:
        """Where the latest step's NaN or inf came from. Ask before the weights are updated."""
        for name, parameter in self.model.named_parameters():
            if not parameter.isfinite().all():
                return {"origin": "weights", "where": name}
        for module, calls in self.calls.items():
            where = self.names[module] or "the model"
            for args, result in calls:
                if (bad := ~_first_tensor(args[0]).isfinite()).any():
                    return {"origin": "input", "where": where, "feature": int(bad.nonzero()[0, -1])}
                if result is not None and not _first_tensor(result).isfinite().all():
                    return {"origin": "layer", "where": where}
        return {"origin": "gradient" if self.calls else "unknown", "where": "the model"}


def _first_tensor(value: Any) -> Tensor:
    while not isinstance(value, Tensor):
        value = value[0]
    return value


def _replay(name: str, module: Any, args: tuple[Any, ...]) -> Iterator[tuple[str, Tensor]]:
    """Each gated layer's (gates, real steps, H), on a few rows."""
    given, state = args[0], next((arg for arg in args[1:2] if isinstance(arg, Tensor | tuple | list)), None)
    if isinstance(given, PackedSequence):
        padded, lengths = pad_packed_sequence(given)
        given = pack_padded_sequence(
            padded[:STEPS, :ROWS], lengths[:ROWS].clamp_max(STEPS), enforce_sorted=False
        )
    elif isinstance(module, nn.RNNCellBase):
        given = given[:ROWS] if given.ndim == 2 else given
    elif given.ndim == 3:
        given = given[:ROWS, :STEPS] if module.batch_first else given[:STEPS, :ROWS]
    else:
        given = given[:STEPS]
    if state is not None and (
        isinstance(given, PackedSequence) or given.ndim == 3 - isinstance(module, nn.RNNCellBase)
    ):
        state = [part[..., :ROWS, :] for part in ([state] if isinstance(state, Tensor) else state)]

    recorder = Recorder()
    with torch.autocast(_first_tensor(given).device.type, enabled=False):
        # A call that does not fit the module's weights is a subclass's own affair, and is not made.
        Replayer(recorder.observe, lambda layer: layer)(Call(name, module, given, state, tuple))
    for layer, recording in recorder.items():
        if gates := recording.layer.cell.gates:
            yield layer, torch.stack([recording[gate] for gate in gates])[:, recording["real"]]
