"""Finds the line of the user's code that performs an operation."""

import inspect
import linecache
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch.overrides import TorchFunctionMode

from lstmdoctor.load.user_code import is_users


class Operation(NamedTuple):
    name: str
    line: str  # "model.py:31: x = F.dropout(x)"
    result: Any


class Operations(TorchFunctionMode):
    """Collects the torch calls whose names match, except those made with training=False."""

    def __init__(self, pattern: str) -> None:
        super().__init__()
        self._wanted = re.compile(pattern).fullmatch
        self.found: list[Operation] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if self._wanted(name) and (kwargs or {}).get("training", True):
            self.found.append(Operation(name, _users_line(), result))
        return result


def _users_line() -> str:
    frame = inspect.currentframe()
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return ""
    filename = frame.f_code.co_filename
    return f"{Path(filename).name}:{frame.f_lineno}: {linecache.getline(filename, frame.f_lineno).strip()}"
