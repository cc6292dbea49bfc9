"""Helps to run code that was written for another machine, and to say where it failed."""

import os
import sysconfig
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_LIBRARIES = (
    os.path.join(Path(__file__).parent.parent, ""),
    os.path.join(Path(torch.__file__).parent, ""),
    sysconfig.get_path("stdlib"),
)
_FACTORIES = (torch.zeros, torch.ones, torch.empty, torch.full, torch.rand, torch.randn, torch.arange)


class OnDevice(TorchFunctionMode):
    """Sends `.cuda()`, `.to(device)` and new tensors to one device, whichever the code names."""

    def __init__(self, device: torch.device | str) -> None:
        super().__init__()
        self.device = torch.device(device)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda:
            return args[0].to(self.device)
        if func is torch.Tensor.type and len(args) > 1 and getattr(args[1], "is_cuda", False) is True:
            return args[0].to(self.device, args[1].dtype)  # torch.cuda.FloatTensor and the like
        if func is torch.Tensor.to and len(args) > 1 and type(args[1]) in (str, int, torch.device):
            if args[1] != "cpu":  # spelled out, as for the lengths to pack, it is meant
                args = (args[0], self.device, *args[2:])
        elif func in _FACTORIES or kwargs.get("device") not in (None, "cpu"):
            kwargs["device"] = self.device
        return func(*args, **kwargs)


def is_users(filename: str) -> bool:
    return not filename.startswith((*_LIBRARIES, "<frozen")) and "-packages" not in filename


def describe(error: BaseException) -> str:
    """The error in one line, and under it the last line of the user's code that led to it."""
    text = f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:300]}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    if frames:
        text += f"\n  {Path(frames[-1].filename).name}:{frames[-1].lineno}: {frames[-1].line}"
    return text
