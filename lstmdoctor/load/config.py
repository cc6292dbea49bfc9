"""Reads `[tool.lstmdoctor]` from pyproject.toml."""

import difflib
import glob
import math
import os
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from lstmdoctor.errors import InputError
from lstmdoctor.options import Activation, FailOn, Loss, Options, Readout, Scale, Task

Expectation = tuple[str, Callable[[Any], bool]]  # in words, and as a test


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and not math.isnan(value)


def _table_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(test, value.values()))


def _one_of(*choices: str) -> Expectation:
    return f"one of {', '.join(choices)}", lambda value: value in choices


TEXT: Expectation = "a string", _is_text
LIST: Expectation = "a list of strings", lambda value: isinstance(value, list) and all(map(_is_text, value))
COUNT: Expectation = "a whole number above 0", lambda value: type(value) is int and value > 0
KEYS: dict[str, Expectation] = {
    **dict.fromkeys(("data", "model", "baseline", "device", "target", "scale-from"), TEXT),
    **dict.fromkeys(("paths", "select", "columns"), LIST),
    **dict.fromkeys(("samples", "window"), COUNT),
    "all": ("true or false", lambda value: isinstance(value, bool)),
    "args": ("a table, such as { hidden_size = 64 }", lambda value: isinstance(value, dict)),
    "ignore": ('a table of rules and reasons, such as { lagged-copy = "why" }', _table_of(_is_text)),
    "thresholds": ("a table of numbers for each rule", _table_of(_table_of(_is_number))),
    "fail-on": _one_of(*get_args(FailOn)),
    "readout": _one_of(*get_args(Readout)),
    "activation": _one_of(*get_args(Activation)),
    "task": _one_of(*get_args(Task)),
    "loss": _one_of(*get_args(Loss)),
    "scale": _one_of(*get_args(Scale)),
    "pad-side": _one_of("left", "right", "none"),
    "pad-value": ("a number", lambda value: type(value) in (int, float)),
}


@dataclass(frozen=True)
class Config:
    file: Path | None = None
    paths: tuple[Path, ...] = ()
    data: Path | None = None
    baseline: Path | None = None
    fail_on: FailOn = "warning"
    reasons: dict[str, str] = field(default_factory=dict)  # by ignored rule
    options: Options = field(default_factory=Options)

    def under(self, flags: Options) -> Options:
        """Flags win. --ignore and --arg add to the file's, and --select brings back an ignored rule."""
        given = {name: value for name, value in vars(flags).items() if value != getattr(Options(), name)}
        given["ignore"] = (*(rule for rule in self.reasons if rule not in flags.select), *flags.ignore)
        if flags.model is None:  # the file's arguments are for the file's model
            given["args"] = {**self.options.args, **flags.args}
        else:
            given["args"] = flags.args
        if flags.samples is not None or flags.all:  # two ways to say one thing
            given.update(samples=flags.samples, all=flags.all)
        return replace(self.options, **given)


def read_config(named: Path | None = None) -> Config:
    """From `named`, or else the nearest pyproject.toml that has the table, up to the repository's root."""
    if named is not None:
        if (table := _table_in(named)) is None:
            raise InputError(f"{named} has no [tool.lstmdoctor] table")
        return _config(named, table)
    for folder in (Path.cwd(), *Path.cwd().parents):
        file = Path(os.path.relpath(folder / "pyproject.toml"))
        if file.is_file() and (table := _table_in(file)) is not None:
            return _config(file, table)
        if (folder / ".git").exists():
            break
    return Config()


def _table_in(file: Path) -> dict[str, Any] | None:
    try:
        tools = tomllib.loads(file.read_text(encoding="utf-8-sig")).get("tool")
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{file} is not valid TOML: {error}") from error
    table = tools.get("lstmdoctor") if isinstance(tools, dict) else None
    if not isinstance(table, dict | None):
        raise InputError(f"{file}: [tool.lstmdoctor] must be a table")
    return table


def _config(file: Path, table: dict[str, Any]) -> Config:
    values: dict[str, Any] = {}
    for spelled, value in table.items():
        key = spelled.replace("_", "-")
        if key not in KEYS:
            close = difflib.get_close_matches(key, KEYS, n=1)
            hint = f"did you mean {close[0]}?" if close else f"it takes {', '.join(sorted(KEYS))}"
            raise InputError(f"{file}: [tool.lstmdoctor] has no key {spelled!r}; {hint}")
        if KEYS[key] is LIST and isinstance(value, str):
            value = [value]
        expected, accepts = KEYS[key]
        if not accepts(value):
            raise InputError(f"{file}: {spelled} in [tool.lstmdoctor] must be {expected}")
        values[key.replace("-", "_")] = tuple(value) if isinstance(value, list) else value

    for key in values.keys() & {"data", "baseline", "scale_from"}:
        values[key] = file.parent / os.path.expanduser(values[key])
    source, _, name = values.get("model", "").rpartition(":")
    if (source or name).endswith((".py", ".ipynb")):  # otherwise it names a module
        values["model"] = str(file.parent / os.path.expanduser(values["model"]))
    values["paths"] = tuple(_pattern(file.parent, text) for text in values.get("paths", ()))
    own = {key: values.pop(key) for key in values.keys() & {"paths", "data", "baseline", "fail_on"}}
    return Config(file, reasons=values.pop("ignore", {}), options=Options(**values), **own)


def _pattern(folder: Path, text: str) -> Path:
    """Brackets in the folder's own name must not become part of a glob."""
    path = folder / os.path.expanduser(text)
    return (
        path
        if path.exists() or glob.escape(text) == text
        else glob.escape(str(folder)) / Path(text).expanduser()
    )
