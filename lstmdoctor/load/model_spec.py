"""Finds the class or factory that `--model` names."""

import ast
import difflib
import importlib
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from lstmdoctor.errors import InputError
from lstmdoctor.load.source import Project, Script
from lstmdoctor.load.user_code import describe


def locate(spec: str, given: Mapping[str, Any]) -> tuple[str, Callable[..., Any], Project | None]:
    place, _, name = spec.rpartition(":")
    if not all(part.isidentifier() for part in name.split(".")) or not place:
        place, name = spec.removesuffix(":"), ""
    project = None
    if Path(place).suffix in (".py", ".ipynb") or Path(place).is_file():
        project = Project(Path(place).expanduser(), given)
        found: Any = project.main.module
        classes = [s.node.name for s in project.main.statements if isinstance(s.node, ast.ClassDef)]
        if maker := _maker(project.main, name, classes):
            return *maker, project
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


def _maker(script: Script, name: str, classes: list[str]) -> tuple[str, Callable[..., Any]] | None:
    """What builds `model = Net(...)`. An `nn.Sequential(...)` has no class of its own, so that call does."""
    for statement in reversed(script.bindings.get(name, [])):
        for call in ast.walk(statement.node) if isinstance(statement.node, ast.Assign) else ():
            called = ast.unparse(call.func) if isinstance(call, ast.Call) else ""
            if called in classes:
                return called, script.value(called)
            if isinstance(call, ast.Call) and called.rpartition(".")[2] == "Sequential":
                code = compile(ast.Expression(call), statement.filename, "eval")
                return name, partial(lambda code: eval(code, vars(script.module)), code)
    return None


def _imported(name: str) -> Any:
    sys.path.append(folder := str(Path.cwd()))  # as `python -m` would find it
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot import {name}: {describe(error)}") from error
    finally:
        sys.path.remove(folder)
