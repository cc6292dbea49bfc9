"""What counts as a plain constant: a value that is worked out without files, data or training."""

import __future__

import ast
import copy
import enum
import os
import pathlib
import re
from types import CodeType, ModuleType
from typing import Any

GUARD = "__lstmdoctor_guard__"

_PURE = re.compile(
    r"builtins\.(abs|all|any|bool|chr|dict|divmod|enumerate|float|frozenset|getattr|hasattr|int|isinstance|len"
    r"|list|max|min|ord|pow|property|range|reversed|round|set|setattr|slice|sorted|str|sum|super|tuple|type|zip)"
    r"|(math|typing|collections|dataclasses|enum|functools|types|easydict)\.\w+"
    r"|torch\.(device|tensor|Tensor|FloatTensor|LongTensor|zeros|ones|arange|eye)"
    r"|torch\.(cuda|backends\.mps|accelerator)\.(is_available|device_count)"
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

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.ClassDef) -> ast.stmt:
        decorators, node.decorator_list = node.decorator_list, []  # such as @torch.no_grad()
        self.generic_visit(node)
        node.decorator_list = decorators
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.stmt:
        """A class of settings is still of use when one of them, say the data, is not plain."""
        self.visit_FunctionDef(node)
        for place, line in enumerate(node.body):
            if not isinstance(line, ast.FunctionDef | ast.AnnAssign | ast.Pass):
                attempt = ast.Try([line], [ast.ExceptHandler(None, None, [ast.Pass()])], [], [])
                node.body[place] = ast.copy_location(attempt, line)
        return node
