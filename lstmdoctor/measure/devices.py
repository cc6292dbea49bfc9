"""Where the model runs."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from lstmdoctor.errors import InputError


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"--device takes cpu, cuda, cuda:N or mps, not {name!r}") from None
    present = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": torch.backends.mps.is_available()}
    if (device.index or 0) >= present.get(device.type, 0):
        raise InputError(f"this machine has no {name} device")
    return device


@contextmanager
def cpu_by_default() -> Iterator[None]:
    """Our own masks and indices are made on the CPU, whatever default device the caller has set."""
    with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
        yield


@contextmanager
def full_precision(device: torch.device | None) -> Iterator[None]:
    """Turns TF32 off. It rounds to three digits, which comparisons between runs would take for a fault."""
    backends = torch.backends
    settings: list[Any] = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]  # type: ignore[attr-defined]
    before: dict[Any, str] = {
        setting: setting.fp32_precision for setting in settings if device and device.type == "cuda"
    }
    try:
        for setting in before:
            setting.fp32_precision = "ieee"
        yield
    finally:
        for setting, precision in before.items():
            setting.fp32_precision = precision
