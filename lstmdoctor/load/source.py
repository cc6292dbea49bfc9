"""Takes a class out of a script or notebook without running it.

A top-level statement is executed only when a name that it binds is first used, and only if it is an import,
a definition or a plain constant. The user's other modules are treated in the same way.
"""

import argparse
import ast
import builtins
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from lstmdoctor.errors import InputError
from lstmdoctor.load.plain import ATTEMPT, GUARD, NotPlain, attempt, compile_guarded, is_pure
from lstmdoctor.load.statements import Statement, added_folders, by_name, read_statements
from lstmdoctor.load.user_code import is_users

_PREFIX = "<script>"  # of the modules' names, which thus clash with no real module
_PARENTS = 3  # how far above a file its project's root is looked for


class NeedsValue(InputError):
    """A global that only running the script would give. `wanted` is the name that a function asked for."""

    wanted: tuple[ModuleType, str] | None = None


class Project:
    """The user's file and its siblings. `given` values replace the globals of those names."""

    def __init__(self, path: Path, given: Mapping[str, Any]) -> None:
        self.given = given
        self.scripts: dict[Path, Script] = {}
        self._at_top_level = False
        self._path = path.absolute()
        self.main = self.script(self._path)

    def script(self, path: Path) -> "Script":
        if path not in self.scripts:
            self.scripts[path] = Script(self, path, is_main=path == self._path)
        return self.scripts[path]

    def mentions(self, name: str) -> bool:
        trees = (statement.node for script in self.scripts.values() for statement in script.statements)
        return any(
            name in map(vars(node).get, ("id", "attr", "arg", "value"))
            for tree in trees
            for node in ast.walk(tree)
        )

    @contextmanager
    def top_level(self) -> Iterator[None]:
        before, self._at_top_level = self._at_top_level, True
        try:
            yield
        finally:
            self._at_top_level = before

    def guard(self, function: Any) -> Any:
        if not self._at_top_level or is_pure(function):
            return function
        if function is print:
            return lambda *_, **__: None
        parser = getattr(function, "__self__", None)
        if isinstance(parser, argparse.ArgumentParser) and function.__name__.startswith("parse_"):
            defaults = {action.dest: action.default for action in parser._actions}
            parsed = argparse.Namespace(**{**defaults, **self.given})
            return lambda *_, **__: (parsed, []) if "known" in function.__name__ else parsed
        # The user's own functions are guarded inside, which a library's base class or wrapper is not.
        parts = function.__mro__ if isinstance(function, type) else [function]
        own = all(part in (object, tuple, dict) or str(part.__module__).startswith(_PREFIX) for part in parts)
        if own and not hasattr(function, "__wrapped__"):
            return function
        raise NotPlain

    def find(self, name: str, beside: Path) -> Path | None:
        """The user's module of this name, or None if it is an installed one."""
        if found := _module_in(beside, name, folders=False) or _module_in(
            self._path.parent, name, folders=False
        ):
            return found
        spec = None if name == "__main__" else importlib.util.find_spec(name)
        places = [] if spec is None else list(spec.submodule_search_locations or [spec.origin or ""])
        if places and not (is_users(places[0]) and Path(places[0]).exists()):
            return None
        roots = [*self._path.parents[: _PARENTS + 1], Path.cwd(), *(Path(place).parent for place in places)]
        roots += [self._path.parent / folder for folder in added_folders(self.main.statements)]
        return next(filter(None, (_module_in(root, name) for root in roots)), None)


def _module_in(folder: Path, name: str, folders: bool = True) -> Path | None:
    paths = [folder / name / "__init__.py", folder / f"{name}.py"]
    if found := next((path for path in paths if path.is_file()), None):
        return found
    return paths[0] if folders and (folder / name).is_dir() else None


class _Names(dict[str, Any]):
    def __init__(self, find: Callable[[str], Any], known: Mapping[str, Any]) -> None:
        super().__init__(known)
        self._find = find

    def __missing__(self, name: str) -> Any:
        self[name] = self._find(name)
        return self[name]


class Script:
    """One file, as a module whose globals come into being on first use."""

    def __init__(self, project: Project, path: Path, is_main: bool) -> None:
        self.project, self.path, self._is_main = project, path, is_main
        self.statements = read_statements(path) if is_main or path.exists() else []
        self.bindings = by_name(self.statements)
        self._results: dict[Statement, dict[str, Any]] = {}
        self._running: set[Statement] = set()
        self.module = ModuleType(f"{_PREFIX}{path}")
        sys.modules[self.module.__name__] = self.module  # dataclasses look there
        # Python asks the builtins for any global that it does not find.
        known = {name: value for name, value in vars(builtins).items() if name not in self.bindings}
        names = _Names(
            self._global, {**known, "__import__": self._import, GUARD: project.guard, ATTEMPT: attempt}
        )
        vars(self.module).update(__builtins__=names, __file__=str(path), __getattr__=self._attribute)

    def value(self, name: str, before: int = sys.maxsize) -> Any:
        """What `name` holds ahead of the statement at `before`. Raises KeyError if nothing sets it."""
        if name in self.project.given:
            return self.project.given[name]
        if name.lower() == "device":
            return torch.device("cpu")  # the model is built there, and moved as a whole
        for statement in reversed(self.bindings.get(name, [])):
            if statement.place < before and statement not in self._running:
                try:
                    if self._is_reached(statement):
                        return self._execute(statement)[name]
                except (NotPlain, Exception) as error:
                    raise _cannot_give(name, statement, error) from None
        for statement in reversed(self.bindings.get("*", [])):
            if statement not in self._running and not name.startswith("_"):
                node: Any = statement.node
                with suppress(ImportError, AttributeError), self._busy_with(statement):
                    return getattr(self._import(node.module or "", fromlist=["*"], level=node.level), name)
        raise KeyError(name)

    def evaluate(self, expression: ast.expr, at: Statement) -> Any:
        with self.project.top_level():
            return eval(compile_guarded(expression, at.filename), vars(self.module), self._scope(at))

    def _is_reached(self, statement: Statement) -> bool:
        try:
            return all(bool(self.evaluate(test, statement)) == taken for test, taken in statement.conditions)
        except (NotPlain, Exception):
            if isinstance(statement.node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef):
                return True
            raise

    def _scope(self, statement: Statement) -> _Names:
        known = {"__name__": "__main__"} if self._is_main else {}
        return _Names(lambda name: self.value(name, statement.place), known)

    @contextmanager
    def _busy_with(self, statement: Statement) -> Iterator[None]:
        self._running.add(statement)
        try:
            yield
        finally:
            self._running.remove(statement)

    def _execute(self, statement: Statement) -> dict[str, Any]:
        if statement not in self._results:
            if any(isinstance(node, ast.For | ast.While | ast.With) for node in _blocks(statement.node)):
                raise NotPlain
            scope = self._scope(statement)
            with self.project.top_level(), self._busy_with(statement):
                exec(compile_guarded(statement.node, statement.filename), vars(self.module), scope)
            self._results[statement] = scope
        return self._results[statement]

    def _global(self, name: str) -> Any:
        with self._wanting(name):
            try:
                vars(self.module)[name] = self.value(name)
            except KeyError:
                if hasattr(builtins, name):
                    return getattr(builtins, name)
                raise NeedsValue(
                    f"{self.path.name} uses `{name}` and never sets it; give it with --arg {name}=VALUE"
                ) from None
        return vars(self.module)[name]

    @contextmanager
    def _wanting(self, name: str) -> Iterator[None]:
        try:
            yield
        except NeedsValue as error:
            error.wanted = self.module, name
            raise

    def _attribute(self, name: str) -> Any:
        if not name.startswith("__"):
            with suppress(KeyError), self._wanting(name):
                return self.value(name)
            if self.path.name == "__init__.py" and (found := _module_in(self.path.parent, name)):
                return self.project.script(found).module
        raise AttributeError(f"{self.path.name} has no {name!r}")

    def _import(self, name: str, scope: Any = None, _: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        parts = name.split(".") if name else []
        if level:
            path = self.path.parents[level - 1] / "__init__.py"
        elif found := self.project.find(parts.pop(0), self.path.parent):
            path = found
        else:
            return builtins.__import__(name, fromlist=fromlist)
        top = path
        for part in parts:
            if not (found := _module_in(path.parent, part)):
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            path = found
        return self.project.script(path if fromlist else top).module


def _blocks(node: ast.stmt) -> Iterator[ast.AST]:
    return ast.walk(node) if isinstance(node, ast.Try) else iter([node])


def _cannot_give(name: str, statement: Statement, error: BaseException) -> InputError:
    definition = isinstance(statement.node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef)
    if isinstance(error, ModuleNotFoundError):
        return InputError(f"the model needs the package {error.name}, which is not installed\n  {statement}")
    if definition and isinstance(error, InputError):
        return error
    if definition and not isinstance(error, NotPlain):
        return InputError(f"cannot load `{name}`: {type(error).__name__}: {error}\n  {statement}")
    return NeedsValue(
        f"the model needs `{name}`, which only running the script would give\n  {statement}\n"
        f"Fix: give it with --arg {name}=VALUE, or call lstmdoctor.examine(model, data) from the script"
    )
