"""Finds the constructor arguments that give a checkpoint's shapes, by building the model and comparing."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Shapes = dict[str, tuple[int, ...]]
Values = dict[str, Any]
_MAX_LAYERS = 8


class Unfilled(TorchFunctionMode):
    """Skips initialisation, so that a trial costs neither time nor memory.

    The meta device would do the same, but its first use imports torch._dynamo, which takes over a second.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.uniform_, Tensor.normal_) or getattr(func, "__module__", "") == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


class Trial(NamedTuple):
    values: Values
    model: nn.Module
    shapes: Shapes
    misfit: tuple[int, int]  # tensors that one side lacks, then axes of the wrong size


class Fitter:
    def __init__(self, build: Callable[[Values], nn.Module], tensors: Mapping[str, Tensor]) -> None:
        self._build = build
        self.wanted = {key: tuple(tensor.shape) for key, tensor in tensors.items()}

    def trial(self, values: Values) -> Trial:
        with Unfilled():
            model = self._build(values)
        shapes = {
            key: self.wanted.get(key, ()) if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
            for key, tensor in model.state_dict(keep_vars=True).items()
            if isinstance(tensor, Tensor)
        }
        misfit = len(shapes.keys() ^ self.wanted.keys()), len(list(self._wrong_axes(shapes)))
        return Trial(values, model, shapes, misfit)

    def varied(self, trial: Trial, name: str, value: Any) -> Trial | None:
        try:
            return self.trial({**trial.values, name: value})
        except Exception:
            return None  # the constructor refuses this value

    def fit(self, best: Trial, options: Callable[[str], list[Any]], fixed: Mapping[str, Any]) -> Trial:
        """Makes the one change that helps most, until none does."""
        while any(best.misfit):
            trials = [
                trial
                for name in best.values.keys() - fixed.keys()
                for value in (*options(name), *self._candidates(best, name))
                if (trial := self.varied(best, name, value))
            ]
            better = min(trials, key=lambda t: (t.misfit, _changed(best, t)), default=best)
            if better.misfit >= best.misfit:
                break
            best = better
        return best

    def _wrong_axes(self, shapes: Shapes) -> Iterator[tuple[str, int]]:
        for key, shape in shapes.items():
            for axis, size in enumerate(shape):
                if key in self.wanted and self.wanted[key][axis : axis + 1] != (size,):
                    yield key, axis

    def _candidates(self, trial: Trial, name: str) -> list[Any]:
        value = trial.values[name]
        if isinstance(value, bool):
            return [not value]
        if value is None:
            return [True, *sorted({size for shape in self.wanted.values() for size in shape})][
                : 30 * any(trial.misfit[:1])
            ]
        if isinstance(value, str):
            return (
                ["lstm", "gru", "rnn", "LSTM", "GRU", "RNN"]
                if value.lower() in ("lstm", "gru", "rnn")
                else []
            )
        if isinstance(value, list | tuple):
            return [
                type(value)([*value[:place], size, *value[place + 1 :]])
                for place, old in enumerate(value)
                if type(old) is int
                for size in self._sizes(
                    trial, name, old, lambda new, at=place: [*value[:at], new, *value[at + 1 :]]
                )
            ]
        return self._sizes(trial, name, value, lambda new: new) if isinstance(value, int) else []

    def _sizes(self, trial: Trial, name: str, size: int, put: Callable[..., Any]) -> list[int]:
        """Sees how fast each wrong axis grows with this size, and solves for the size that rights it."""
        step = size or 1  # doubling keeps it divisible by whatever divided it
        grown = self.varied(trial, name, put(size + step))
        if grown is None:
            return []
        found = set(range(_MAX_LAYERS + 1)) if grown.shapes.keys() != trial.shapes.keys() else set()
        for key, axis in self._wrong_axes(trial.shapes):
            now, then, goal = (
                shapes.get(key, ())[axis : axis + 1] for shapes in (trial.shapes, grown.shapes, self.wanted)
            )
            if then and goal and then != now:
                found.add(size + round((goal[0] - now[0]) * step / (then[0] - now[0])))
        return sorted(new for new in found if new >= 0 and new != size)


def _changed(old: Trial, new: Trial) -> int:
    """The place of the argument that differs, so that ties do not depend on the order of a set."""
    return next((at for at, name in enumerate(old.values) if new.values[name] is not old.values[name]), 0)


def acts_on_output(one: nn.Module, other: nn.Module) -> bool:
    """Whether two builds differ in a setting that their code goes on to read."""
    for module, twin in zip(one.modules(), other.modules(), strict=False):
        read = _names_read(type(module), [inspect.unwrap(type(module).forward).__code__])
        for name, value in vars(module).items():
            differs = isinstance(value, int | float | tuple | torch.Size) and repr(value) != repr(
                vars(twin).get(name)
            )
            if differs and (name in read or type(module).__module__.startswith("torch.")):
                return True
    return False


def _names_read(owner: type, codes: list[CodeType]) -> set[str]:
    """The names used by this code, and by the methods that it calls."""
    names: set[str] = set()
    for code in codes:
        methods = [getattr(owner, name, None) for name in set(code.co_names) - names]
        names.update(code.co_names)
        codes += [inspect.unwrap(method).__code__ for method in methods if inspect.isfunction(method)]
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return names
