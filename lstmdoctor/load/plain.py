"""What counts as a plain constant: a value that is worked out without files, data or training."""

import __future__

import ast
import copy
import enum
import os
import pathlib
import re
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

GUARD, ATTEMPT = "__lstmdoctor_guard__", "__lstmdoctor_attempt__"
UNKNOWN = object()  # a parameter's default that is not plain

_PURE = re.compile(
    r"builtins\.(abs|all|any|bool|chr|dict|divmod|enumerate|float|frozenset|getattr|hasattr|int|isinstance|len"
    r"|list|max|min|ord|pow|property|range|reversed|round|set|setattr|slice|sorted|str|sum|super|tuple|type|zip)"
    r"|(math|typing|collections|dataclasses|enum|functools|types|easydict)\.\w+"
    r"|torch\.(device|tensor|Tensor|FloatTensor|LongTensor|zeros|ones|arange|eye)"
    r"|torch\.(cuda|backends\.mps|accelerator)\.(is_available|device_count)"
    r"|torch\.nn\.modules\.(activation|loss|dropout|pooling)\.\w+|torch\.nn\.modules\.linear\.Identity"
    r"|numpy\.(array|arange|zeros|ones|sqrt|log|prod|float32)"
    r"|(posixpath|ntpath)\.\w+|pathlib[\w.]*\.Path|os\.(getenv|getcwd)|logging\.getLogger|re\.compile"
    r"|argparse\.(ArgumentParser|Namespace|add_argument|add_argument_group|set_defaults)"
)
_VALUES = (str, bytes, int, float, tuple, list, dict, set, frozenset, enum.Enum)


class NotPlain(BaseException):
    """Stops a statement before it does anything. Not an Exception, which the script might catch."""


def is_pure(function: Any) -> bool:
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if isinstance(owner, _VALUES) or (owner is os.environ and name == "get"):
        return True
    if isinstance(owner, pathlib.PurePath):
        return name in ("resolve", "absolute", "joinpath")
    module = owner.__name__ if isinstance(owner, ModuleType) else getattr(function, "__module__", None)
    return bool(_PURE.fullmatch(f"{module}.{name}"))


def attempt(default: Callable[[], Any]) -> Any:
    """`def fit(self, loader=train_loader)` must not stand in the way of its class."""
    try:
        return default()
    except (NotPlain, Exception):
        return UNKNOWN


def compile_guarded(node: ast.stmt | ast.expr, filename: str) -> CodeType:
    """Every `f(x)` becomes `GUARD(f)(x)`, so that a call can be refused before it is made."""
    guarded = _Guards().visit(copy.deepcopy(node))
    tree = ast.Expression(guarded) if isinstance(node, ast.expr) else ast.Module([guarded], [])
    mode = "eval" if isinstance(node, ast.expr) else "exec"
    flags = __future__.annotations.compiler_flag  # annotations would pull in imports that nothing needs
    return compile(ast.fix_missing_locations(tree), filename, mode, flags, dont_inherit=True)


class _Guards(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        node.func = ast.copy_location(ast.Call(ast.Name(GUARD, ast.Load()), [node.func], []), node.func)
        return node

    def visit_arguments(self, node: ast.arguments) -> ast.arguments:
        def attempted(default: Any) -> Any:
            if default is None or isinstance(default, ast.Constant):
                return default
            later = ast.Lambda(ast.arguments([], [], None, [], [], None, []), self.visit(default))
            return ast.copy_location(ast.Call(ast.Name(ATTEMPT, ast.Load()), [later], []), default)

        node.defaults, node.kw_defaults = (
            [*map(attempted, node.defaults)],
            [*map(attempted, node.kw_defaults)],
        )
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.ClassDef) -> ast.stmt:
        # Compiling changes no result, and needs every global up front.
        decorators = [
            d for d in node.decorator_list if not ast.unparse(d).startswith(("torch.jit.", "torch.compile"))
        ]
        node.decorator_list = []  # @torch.no_grad() and @dataclass(...) are part of the definition
        self.generic_visit(node)
        node.decorator_list = decorators
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.stmt:
        """A class of settings is still of use when one of them, say the data, is not plain."""
        self.visit_FunctionDef(node)
        for place, line in enumerate(node.body):
            if not isinstance(line, ast.FunctionDef | ast.AnnAssign | ast.Pass):
                tried = ast.Try([line], [ast.ExceptHandler(None, None, [ast.Pass()])], [], [])
                node.body[place] = ast.copy_location(tried, line)
        return node
