"""Builds the model that `--model` names, and loads a checkpoint into it."""

import inspect
import io
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout, suppress
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from lstmdoctor.errors import InputError
from lstmdoctor.load import guesses
from lstmdoctor.load.fitting import Fitter, Trial, Unfilled, Values, acts_on_output
from lstmdoctor.load.model_spec import locate
from lstmdoctor.load.plain import UNKNOWN
from lstmdoctor.load.records import Checkpoint
from lstmdoctor.load.source import NeedsValue, Project
from lstmdoctor.load.stand_ins import Holder, HoldsMore, Probe
from lstmdoctor.load.user_code import OnDevice, describe
from lstmdoctor.options import Options

SETTINGS = re.compile(
    r"args?|opts?|options|\w*(config|cfg|conf|settings)s?|(h|hyper_?|model_)?params|hps?", re.I
)
PLACEHOLDER = 1  # for an argument of which nothing is known yet
EMPTY = inspect.Parameter.empty


def construct(options: Options, checkpoint: Checkpoint | None) -> tuple[nn.Module, list[str]]:
    """The user's model on the CPU, and what was assumed to build it."""
    # Constructors print, and stdout belongs to the report.
    with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        name, factory, project = locate(options.model or "", options.args)
        tensors = checkpoint.tensors if checkpoint else {}
        builder = Builder(name, factory, project, options.args, tensors, options.window)
        try:
            model, values = builder.fitted(checkpoint) if checkpoint else builder.fresh()
        except (Exception, SystemExit) as error:
            if builder.needs and not isinstance(error, InputError):
                raise builder.needs[-1] from error  # the stand-in for it did not do
            if isinstance(error, InputError):
                raise
            raise InputError(
                f"{builder.spelled(builder.start)} failed: {describe(error)}\n"
                "Fix: give the arguments used in training with --arg NAME=VALUE"
            ) from error
    for key in options.args.keys() - values.keys() - builder.settings.keys():
        if not (builder.open_ended or (project and project.mentions(key.rpartition(".")[2]))):
            raise InputError(f"{name} has no argument `{key}`; it takes: {', '.join(values) or 'none'}")
    return model, [f"the model is built as {builder.spelled(values)} (change with --arg NAME=VALUE)"]


class Builder:
    """An argument comes from the user, else the script's own call, its default, a global or its name.

    All but the user's are then changed until the shapes are the checkpoint's. Globals that only running
    the script would give, and what is read from a config or a vocabulary, count as arguments too.
    """

    def __init__(
        self,
        name: str,
        factory: Callable[..., Any],
        project: Project | None,
        given: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        window: int | None = None,
    ) -> None:
        self.name, self.factory, self.given, self.tensors = name, factory, given, tensors
        self.script, self.window = project.main if project else None, window
        signature = inspect.signature(factory)
        every = signature.parameters.values()
        self.parameters = {p.name: p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self.open_ended = any(p.kind == p.VAR_KEYWORD for p in every)
        self.from_script = guesses.script_arguments(self.script, name, signature)
        self.guessed: set[str] = set()  # arguments that neither the user nor their code gives
        self.start: Values = {}
        self.settings: dict[str, Any] = {}  # parameters that hold further arguments, as `config` does
        self.holders: set[str] = set()  # guessed arguments that turned out to do so, as in `len(vocab)`
        self.needs: list[NeedsValue] = []
        self.globals: list[tuple[ModuleType, str]] = []
        self.probing = self.built = False
        for key, parameter in self.parameters.items():
            default = EMPTY if parameter.default is UNKNOWN else parameter.default
            if default is EMPTY and SETTINGS.fullmatch(key):
                own = {**self.from_script, **given}
                self.settings[key] = own.get(key) or guesses.script_settings(self.script, parameter)
            else:
                self.start[key] = self._first_value(key, default)

    def fresh(self) -> tuple[nn.Module, Values]:
        with suppress(Exception), Unfilled():
            self.build(self.start)  # finds out which settings are read
        if unknown := [name for name in self.start if name in self.guessed and not self._options(name)]:
            flags = " ".join(f"--arg {name}=VALUE" for name in unknown)
            raise InputError(f"{self.name} needs arguments that no checkpoint shows; add {flags}")
        model, self.built = self.build(self.start), True
        return model, self.start

    def fitted(self, checkpoint: Checkpoint) -> tuple[nn.Module, Values]:
        tensors = checkpoint.stored or checkpoint.tensors
        keys = self._first_trial(Fitter(self.build, tensors)).shapes.keys()
        if len(keys & checkpoint.tensors.keys()) > len(keys & tensors.keys()):
            tensors = checkpoint.tensors  # this class was saved inside a wrapper
        fitter = Fitter(self.build, tensors)
        best = fitter.fit(fitter.trial(dict(self.start)), self._options, self.given)
        if any(best.misfit):
            raise InputError(
                f"{checkpoint.source} does not fit {self.spelled(best.values)}: {_misfit(best, fitter)}\n"
                "Fix: name the class it was saved from, and give its arguments with --arg NAME=VALUE"
            )
        for name, value in best.values.items():
            if name in self.guessed and type(value) is int and not guesses.SAFE.search(name.lower()):
                other = fitter.varied(best, name, 2 * value or 1)
                anywhere = any(name.partition(".")[0] == key for _, key in self.globals)  # may read it
                if (
                    other
                    and other.shapes == best.shapes
                    and (anywhere or acts_on_output(best.model, other.model))
                ):
                    raise InputError(
                        f"the weights do not show {self.name}'s `{name}`; add --arg {name}=VALUE"
                    )
        model, self.built = self.build(best.values), True
        if {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()} == {torch.float64}:
            model.double()
        model.load_state_dict(tensors, strict=True)
        return model, best.values

    def build(self, values: Values) -> nn.Module:
        resolve = partial(self._value, values)
        arguments = {name: resolve(name) for name in self.parameters if name not in self.settings}
        arguments |= {name: Holder(resolve, source) for name, source in self.settings.items()}
        for module, name in self.globals:
            vars(module)[name] = resolve(name)
        if self.open_ended:
            taken = self.script.bindings if self.script else {}
            arguments = self.from_script | {k: v for k, v in self.given.items() if k not in taken} | arguments
        with OnDevice("cpu"):
            model = self.factory(**arguments)
        if isinstance(model, tuple):  # a factory may return the optimizer too
            model = next((part for part in model if isinstance(part, nn.Module)), model)
        if not isinstance(model, nn.Module):
            raise InputError(f"{self.name}() gives a {type(model).__name__}, not a torch.nn.Module")
        return model

    def spelled(self, values: Values) -> str:
        def brief(value: Any) -> str:
            return repr(value) if len(repr(value)) < 30 and "\n" not in repr(value) else "…"

        defaults = {name: parameter.default for name, parameter in self.parameters.items()}
        shown = (f"{k}={brief(v)}" for k, v in values.items() if v is not defaults.get(k, ...))
        return f"{self.name}({', '.join(shown)})"

    def _options(self, name: str) -> list[Any]:
        named = guesses.by_name(name, self.tensors)
        if name in self.guessed:
            return named
        if isinstance(self.start[name], str):  # a mode that may decide which layers there are
            code = getattr(getattr(self.factory, "__init__", None), "__code__", None)
            return [word for word in (code.co_consts if code else ()) if isinstance(word, str)]
        return [value for value in named if isinstance(value, list)]

    def _value(self, values: Values, name: str, default: Any = EMPTY) -> Any:
        if name in self.holders:
            return Holder(partial(self._value, values), prefix=f"{name}.")
        if name not in self.start:
            first = self._first_value(name, default)
            if self.built and name in self.guessed and not self._options(name):
                raise InputError(f"the weights do not show {self.name}'s `{name}`; add --arg {name}=VALUE")
            self.start[name] = first
        value = values.setdefault(name, self.start[name])
        if self.probing and name in self.guessed and type(value) is int:
            return Probe(value).named(name)
        return value

    def _first_value(self, name: str, default: Any) -> Any:
        if name in (known := {**self.from_script, **self.given}):
            return known[name]
        if default is not EMPTY:
            return default
        if (part := self._part(name)) is not None:
            return part
        for value in guesses.script_constant(self.script, name):
            return value
        if self.window and guesses.WINDOW.fullmatch(name):
            return self.window
        self.guessed.add(name)
        return next(iter(self._options(name)), PLACEHOLDER)

    def _part(self, name: str) -> nn.Module | None:
        """For `Seq2Seq(encoder, decoder)`: the script's class that fits the weights under that name."""
        inner = {k.removeprefix(f"{name}."): t for k, t in self.tensors.items() if k.startswith(f"{name}.")}
        if not inner or not self.script:
            return None
        for key in self.script.bindings:
            if key[0].isupper() and name.lower()[:3] in key.lower() and key != self.name:
                with suppress(Exception):
                    if issubclass(kind := self.script.value(key), nn.Module):
                        builder = Builder(key, kind, self.script.project, self.given, inner)
                        return builder.fitted(Checkpoint(name, inner))[0]
        return None

    def _explore(self) -> None:
        """Builds until the constructor asks for nothing new."""
        self.probing = True
        while self.probing:
            try:
                with Unfilled():
                    self.build(self.start)
                self.probing = False
            except HoldsMore as found:
                self.holders.add(found.args[0])
                del self.start[found.args[0]]
            except Exception as error:
                key = error.args[0] if isinstance(error, KeyError) and error.args else None
                if isinstance(error, NeedsValue) and error.wanted and error.wanted not in self.globals:
                    self.needs.append(error)
                    self.globals.append(error.wanted)
                elif (
                    self.open_ended
                    and isinstance(key, str)
                    and key.isidentifier()
                    and key not in self.parameters
                ):
                    self.parameters[key] = inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY)
                else:
                    self.probing = False

    def _first_trial(self, fitter: Fitter) -> Trial:
        self._explore()
        try:
            return fitter.trial(self.start)
        except Exception:
            for name in [name for name in self.start if name in self.guessed]:
                first = self.start.get(name)
                for value in self._options(name)[1:]:
                    self.start[name] = value
                    self._explore()
                    with suppress(Exception):
                        return fitter.trial(self.start)
                    self.start[name] = first
            raise


def _misfit(trial: Trial, fitter: Fitter) -> str:
    def some(keys: list[str]) -> str:
        return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")

    have, want = trial.shapes, fitter.wanted
    if missing := [key for key in have if key not in want]:
        return f"the file lacks {some(missing)}"
    if extra := [key for key in want if key not in have]:
        return f"the model lacks {some(extra)}"
    key = next(key for key in want if have[key] != want[key])
    return f"{key} is {want[key]} in the file and {have[key]} in the model"
