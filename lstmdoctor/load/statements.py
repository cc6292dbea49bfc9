"""Reads a script or notebook into its top-level statements, by the names they bind. Nothing is run."""

import ast
import json
import linecache
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path

from lstmdoctor.errors import InputError

_MUTATORS = {"append", "extend", "insert", "add", "update", "setdefault", "add_argument", "set_defaults"}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_MAGIC = re.compile(r"^(\s*)(?:([\w, ]+=)\s*[%!]|[%!?]|(?:pip|conda|cd|ls) (?!=)).*$", re.MULTILINE)


@dataclass(frozen=True, eq=False)
class Statement:
    node: ast.stmt
    filename: str
    place: int
    conditions: tuple[tuple[ast.expr, bool], ...]  # the tests of the `if`s around it, and the branch taken

    def __str__(self) -> str:
        line = linecache.getline(self.filename, self.node.lineno).strip()
        return f"{Path(self.filename).name}:{self.node.lineno}: {line}"


def read_statements(path: Path) -> list[Statement]:
    try:
        trees = (
            _cells(path)
            if path.suffix == ".ipynb"
            else {str(path): _parsed(decode_source(path.read_bytes()))}
        )
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except SyntaxError as error:
        raise InputError(f"{path}:{error.lineno}: not valid Python: {error.msg}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is neither a Python file nor a notebook") from error
    linecache.checkcache(str(path))
    flat = [(node, name, conditions) for name, tree in trees.items() for node, conditions in _flat(tree.body)]
    return [Statement(node, name, place, conditions) for place, (node, name, conditions) in enumerate(flat)]


def by_name(statements: list[Statement]) -> dict[str, list[Statement]]:
    """For each name, the statements that set it or change its value. Star imports go by "*"."""
    found: dict[str, list[Statement]] = defaultdict(list)
    imported: set[str] = set()
    for statement in statements:
        bound, changed = set(), set()
        for node in _top_level(statement.node):
            if isinstance(node, ast.alias):
                bound.add(name := node.asname or node.name.partition(".")[0])
                imported.add(name)
            elif isinstance(node, _DEFINITIONS):
                bound.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                bound.add(node.id)
            elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.value, ast.Name):
                changes = isinstance(node.ctx, ast.Store) or getattr(node, "attr", "") in _MUTATORS
                changed |= {node.value.id} if changes else set()
        for name in bound | (changed - imported):
            found[name].append(statement)
    return dict(found)


def added_folders(statements: list[Statement]) -> Iterator[str]:
    """The folders that lines such as `sys.path.append("src")` spell out."""
    for node in (statement.node for statement in statements):
        if isinstance(node, ast.Expr) and ast.unparse(node).startswith("sys.path."):
            words = (part.value for part in ast.walk(node) if isinstance(part, ast.Constant))
            yield "/".join(word for word in words if isinstance(word, str))


def _cells(path: Path) -> dict[str, ast.Module]:
    trees = {}
    cells = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
    for number, cell in enumerate(cells, 1):
        name, text = f"{path}[cell {number}]", "".join(cell["source"])
        linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
        if re.match(r"\s*%%(?!time|capture|writefile)", text):
            continue  # a cell in another language
        with suppress(SyntaxError):  # Jupyter could not have run this cell either
            trees[name] = _parsed(text)
    return trees


def _parsed(text: str) -> ast.Module:
    """Without magics and shell lines, which a script exported from Colab has too."""
    try:
        return ast.parse(text)
    except SyntaxError:
        return ast.parse(_MAGIC.sub(lambda m: f"{m[1]}{m[2] or ''}magic()", text))


def _flat(
    body: list[ast.stmt], conditions: tuple[tuple[ast.expr, bool], ...] = ()
) -> Iterator[tuple[ast.stmt, tuple[tuple[ast.expr, bool], ...]]]:
    for node in body:
        if isinstance(node, ast.If):
            yield from _flat(node.body, (*conditions, (node.test, True)))
            yield from _flat(node.orelse, (*conditions, (node.test, False)))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:  # one at a time, as the others may not be installed
                single = type(node)(**{**dict(ast.iter_fields(node)), "names": [alias]})
                yield ast.copy_location(single, node), conditions
        elif not (isinstance(node, ast.AnnAssign) and node.value is None):
            yield node, conditions


def _top_level(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, (*_DEFINITIONS, ast.Lambda, ast.comprehension)):
        for child in ast.iter_child_nodes(node):
            yield from _top_level(child)
