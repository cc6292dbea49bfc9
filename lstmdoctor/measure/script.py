"""What the code round a model shows of how it is trained. It is parsed, never run."""

import ast
import inspect
import linecache
import re
from collections.abc import Iterator

from torch import nn

_RESET = re.compile(r"(reset|clear)(?!_param|_weight)\w*|(init|zero)\w*(hidden|state)\w*")


def script_of(model: nn.Module) -> ast.AST:
    """The file, or notebook cell, that defines the model."""
    try:
        return ast.parse(
            "".join(linecache.getlines(inspect.unwrap(type(model).forward).__code__.co_filename))
        )
    except SyntaxError:  # a cell with magics
        return ast.parse("")


def names_used(tree: ast.AST) -> set[str]:
    """Not those that are only imported, or that stand in comments and strings."""
    return {getattr(node, "id", None) or getattr(node, "attr", "") for node in ast.walk(tree)}


def way_to_reset(model: nn.Module, attribute: str) -> str | None:
    """How the caller resets the state before each batch, where the code shows that or leaves it open."""
    path, _, name = attribute.rpartition(".")
    methods = {
        method
        for owner in (model, model.get_submodule(path))
        for method in filter(_RESET.fullmatch, dir(type(owner)))
        if name in getattr(getattr(getattr(owner, method), "__code__", None), "co_names", ())
    }
    tree, ours = script_of(model), type(model).__name__
    selves = {  # what the methods call their instance
        method.args.args[0].arg
        for owner in ast.walk(tree)
        if isinstance(owner, ast.ClassDef)
        for method in owner.body
        if isinstance(method, ast.FunctionDef) and method.name == "__init__" and method.args.args
    } | {"self"}

    def resets(node: ast.AST, by_self: bool = False) -> Iterator[str]:
        for each in ast.walk(node):
            if isinstance(each, ast.Attribute) and (ast.unparse(each.value) in selves) == by_self:
                if each.attr in methods:
                    yield f"{each.attr}()"
                elif each.attr == name and isinstance(each.ctx, ast.Store) and not by_self:
                    yield f"assigning {ast.unparse(each)}"

    instances = {"model", "net"} | {
        ast.unparse(node.targets[0])
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and ours in names_used(node.value)
    }

    def runs_model(node: ast.AST) -> bool:
        return any(
            isinstance(each, ast.Call) and ast.unparse(each.func) in instances for each in ast.walk(node)
        )

    loops = [node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While) and runs_model(node)]
    innermost = [
        loop for loop in loops if not any(each in loops for each in ast.walk(loop) if each is not loop)
    ]
    if innermost:
        return next((way for loop in innermost for way in resets(loop)), None)
    # With no loop in sight, a method that the class itself never calls is there for its caller.
    spare = {f"{method}()" for method in methods} - set(resets(tree, by_self=True))
    return next(resets(tree), min(spare, default=None))
