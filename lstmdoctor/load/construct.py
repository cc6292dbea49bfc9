"""Builds the model that `--model` names, and loads a checkpoint into it."""

import ast
import dataclasses
import difflib
import importlib
import inspect
import io
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lstmdoctor.errors import InputError
from lstmdoctor.load import guesses
from lstmdoctor.load.fitting import Fitter, Trial, Values, acts_on_output
from lstmdoctor.load.records import Checkpoint
from lstmdoctor.load.source import Project
from lstmdoctor.load.user_code import OnDevice, describe
from lstmdoctor.options import SEED, Options

SETTINGS = re.compile(r"args?|opts?|options|\w*(config|cfg|conf|params|settings)s?|hp|hps", re.IGNORECASE)
PLACEHOLDER = 1  # for an argument of which nothing is known yet


def construct(options: Options, checkpoint: Checkpoint | None) -> tuple[nn.Module, list[str]]:
    """The user's model on the CPU, and what was assumed to build it."""
    with (
        redirect_stdout(io.StringIO()),  # constructors print, and stdout belongs to the report
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(SEED)
        builder = Builder(options.model or "", options.args, checkpoint.tensors if checkpoint else {})
        try:
            return builder.fitted(checkpoint) if checkpoint else builder.fresh()
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(
                f"{builder.spelled(builder.start)} failed: {describe(error)}\n"
                "Fix: give the arguments used in training with --arg NAME=VALUE"
            ) from error


class Builder:
    def __init__(self, spec: str, given: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self.given, self.tensors = given, tensors
        self.name, self.factory, self.project = _locate(spec, given)
        signature = inspect.signature(self.factory)
        self.parameters = {
            name: p
            for name, p in signature.parameters.items()
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
        self.open_ended = any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values())
        self.from_script = (
            guesses.script_arguments(self.project.main, self.name, signature) if self.project else {}
        )
        self.guessed: set[str] = set()  # arguments that neither the user nor their code gives
        self.start: Values = {}
        self.settings: set[str] = set()  # parameters that hold further arguments, as in `config.hidden_size`
        for name, parameter in self.parameters.items():
            if SETTINGS.fullmatch(name) and parameter.default is parameter.empty:
                self.settings.add(name)
            else:
                self.start[name] = self._first_value(name, parameter.default)

    def fresh(self) -> tuple[nn.Module, list[str]]:
        with suppress(Exception):
            self.build(self.start)  # finds out which settings are read
        if unknown := [name for name in self.start if name in self.guessed and not self._options(name)]:
            flags = " ".join(f"--arg {name}=VALUE" for name in unknown)
            raise InputError(f"{self.name} needs arguments that no checkpoint shows; add {flags}")
        return self._finish(self.start)

    def fitted(self, checkpoint: Checkpoint) -> tuple[nn.Module, list[str]]:
        fitter = Fitter(self.build, tensors := checkpoint.stored or checkpoint.tensors)
        first = self._first_trial(fitter)
        if len(first.shapes.keys() & checkpoint.tensors.keys()) > len(first.shapes.keys() & tensors.keys()):
            fitter = Fitter(
                self.build, tensors := checkpoint.tensors
            )  # the class that was wrapped for saving
        best = fitter.fit(fitter.trial(dict(self.start)), self._options, self.given)
        if any(best.misfit):
            raise InputError(
                f"{checkpoint.source} does not fit {self.spelled(best.values)}: {_misfit(best, fitter)}\n"
                "Fix: name the class it was saved from, and give its arguments with --arg NAME=VALUE"
            )
        for name in sorted(self.guessed):
            other = None if self._options(name) else fitter.varied(best, name, 2 * best.values[name])
            if other and other.shapes == best.shapes and acts_on_output(best.model, other.model):
                raise InputError(f"the weights do not show {self.name}'s `{name}`; add --arg {name}=VALUE")
        model, notes = self._finish(best.values)
        if {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()} == {torch.float64}:
            model.double()
        model.load_state_dict(tensors, strict=True)
        return model, notes

    def build(self, values: Values) -> nn.Module:
        arguments = {name: values[name] for name in self.parameters if name in values}
        arguments |= {name: self._settings(name, values) for name in self.settings}
        if self.open_ended:
            arguments |= {name: value for name, value in self.given.items() if not self._is_global(name)}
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

    def _finish(self, values: Values) -> tuple[nn.Module, list[str]]:
        model = self.build(values)
        for name in self.given.keys() - values.keys() - self.settings:
            if not (self.open_ended or self._is_global(name)):
                raise InputError(
                    f"{self.name} has no argument `{name}`; it takes: {', '.join(values) or 'none'}"
                )
        return model, [f"the model is built as {self.spelled(values)} (change with --arg NAME=VALUE)"]

    def _is_global(self, name: str) -> bool:
        """Whether the user's code uses the name for something other than this constructor's argument."""
        return (
            self.project is not None
            and any(
                name in (getattr(node, "id", None), getattr(node, "attr", None))
                for script in self.project.scripts.values()
                for statement in script.statements
                for node in ast.walk(statement.node)
            )
            and (not self.open_ended or name in self.project.main.bindings)
        )

    def _options(self, name: str) -> list[Any]:
        return (
            guesses.by_name(name, self.tensors)
            if name in self.guessed or name.endswith(("sizes", "dims"))
            else []
        )

    def _first_value(self, name: str, default: Any = inspect.Parameter.empty) -> Any:
        for source in (self.given, self.from_script):
            if name in source:
                return source[name]
        if default is not inspect.Parameter.empty:
            return default
        for value in guesses.script_constant(self.project.main, name) if self.project else ():
            return value
        self.guessed.add(name)
        return next(iter(self._options(name)), PLACEHOLDER)

    def _first_trial(self, fitter: Fitter) -> Trial:
        try:
            return fitter.trial(self.start)
        except Exception:
            for name in [name for name in self.start if name in self.guessed]:
                for value in self._options(name)[1:]:
                    with suppress(Exception):
                        trial = fitter.trial({**self.start, name: value})
                        self.start[name] = value
                        return trial
            raise

    def _settings(self, parameter: str, values: Values) -> "_Settings":
        """The script's own config object where it has a plain one, with what it lacks filled in."""
        sources = [source[parameter] for source in (self.given, self.from_script) if parameter in source]
        if self.project:
            sources += guesses.script_constant(self.project.main, parameter)
            annotation = self.parameters[parameter].annotation
            with suppress(Exception):
                sources += (
                    [self.project.main.value(annotation)()]
                    if dataclasses.is_dataclass(self.project.main.value(annotation))
                    else []
                )

        def setting(name: str, default: Any = inspect.Parameter.empty) -> Any:
            if name not in self.start:
                for source in sources[:1]:
                    default = (
                        source.get(name, default)
                        if isinstance(source, Mapping)
                        else getattr(source, name, default)
                    )
                self.start[name] = self._first_value(name, default)
            return values.setdefault(name, self.start[name])

        return _Settings(setting)


class _Settings:
    """Answers to `config.name`, `config["name"]` and `config.get("name")`."""

    def __init__(self, setting: Callable[..., Any]) -> None:
        self.get = setting

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.get(name)

    def __getitem__(self, name: str) -> Any:
        return self.get(name)

    def __iter__(self) -> Any:
        raise TypeError("the settings cannot be listed")


def _locate(spec: str, given: Mapping[str, Any]) -> tuple[str, Callable[..., Any], Project | None]:
    place, _, name = spec.rpartition(":")
    if not all(part.isidentifier() for part in name.split(".")) or not place:
        place, name = spec.removesuffix(":"), ""
    project = None
    if Path(place).suffix in (".py", ".ipynb") or Path(place).is_file():
        project = Project(Path(place).expanduser(), given)
        found: Any = project.main.module
        classes = [s.node.name for s in project.main.statements if isinstance(s.node, ast.ClassDef)]
    elif name and all(part.isidentifier() for part in place.split(".")):
        found = _imported(place)
        classes = [key for key, value in vars(found).items() if isinstance(value, type)]
    else:
        raise InputError(
            f"--model takes FILE.py:CLASS, FILE.ipynb:CLASS or package.module:name, not {spec!r}"
        )
    try:
        for part in name.split("."):
            found = getattr(found, part)
    except AttributeError:
        listed = ", ".join(difflib.get_close_matches(name, classes, 1) or dict.fromkeys(classes)) or "none"
        problem = f"{place} has no {name}" if name else f"name the class, as in --model {place}:CLASS"
        raise InputError(f"{problem}; its classes: {listed}") from None
    if isinstance(found, nn.Module):
        return name, lambda: found, project
    if not callable(found):
        raise InputError(f"{name} in {place} is neither a class nor a function")
    return name, found, project


def _imported(name: str) -> Any:
    sys.path.append(folder := str(Path.cwd()))  # as `python -m` would find it
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot import {name}: {describe(error)}") from error
    finally:
        sys.path.remove(folder)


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
