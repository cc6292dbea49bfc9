"""Tells you what is wrong with your trained LSTM."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lstmdoctor.errors import InputError

if TYPE_CHECKING:
    from lstmdoctor.api import Report, examine, save_data
    from lstmdoctor.runs.watching import watch
    from lstmdoctor.tracing import gate_stats, trace

__all__ = ["InputError", "Report", "examine", "gate_stats", "save_data", "trace", "watch"]

# Imported on first use, so that `lstmdoctor --help` does not wait for torch.
_HOMES = {
    "Report": "api",
    "examine": "api",
    "save_data": "api",
    "gate_stats": "tracing",
    "trace": "tracing",
    "watch": "runs.watching",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lstmdoctor' has no attribute {name!r}")
    return getattr(import_module(f"lstmdoctor.{_HOMES[name]}"), name)
