"""Imports flow one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "lstmdoctor"
RECORDS = {"cells", "errors", "options", "results"}
MAY_IMPORT = {
    "load": {"load"},
    "measure": {"load", "measure"},
    "rules": {"rules"},
    "report": {"report", "rules"},
}


def imports(node):
    """What a module imports when it runs; imports for type checking do not count."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imports(child)


@pytest.mark.parametrize(
    "part", sorted(p.stem for p in PACKAGE.iterdir() if not p.name.startswith(("_", "py.")))
)
def test_imports_flow_one_way(part):
    files = [*(PACKAGE / part).rglob("*.py"), *PACKAGE.glob(f"{part}.py")]
    names = {name for file in files for name in imports(ast.parse(file.read_text(encoding="utf-8")))}
    own = {name.split(".")[1] for name in names if name.startswith("lstmdoctor.")}
    if part in MAY_IMPORT or part in RECORDS:
        assert own <= RECORDS | MAY_IMPORT.get(part, set())
    assert part == "cli" or "cli" not in own
    if part in {"rules", "report", "cli"} | RECORDS:
        assert not any(name.split(".")[0] == "torch" for name in names)
