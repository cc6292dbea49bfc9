"""`watch`: observes a training loop, and writes a log that `history` reads."""

import functools
import inspect
import io
import logging
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, SupportsFloat

import torch
from rich.console import Console
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lstmdoctor.api import Report
from lstmdoctor.errors import InputError
from lstmdoctor.load.logs.names import is_training_loss
from lstmdoctor.load.logs.records import WATCH_FILE
from lstmdoctor.load.logs.writer import Writer
from lstmdoctor.measure.glimpse import Glimpse
from lstmdoctor.measure.updates import Updates
from lstmdoctor.options import Options
from lstmdoctor.report.history import print_history
from lstmdoctor.runs.history import diagnose_run

FIRST_STEPS = 3  # are all sampled, so that a fault in the loop shows at once
GATES_EVERY = 8  # samples; replaying the gates costs about as much as a small model's whole step
SWELLING = 2  # they are also replayed whenever the weights have grown by this factor

logger = logging.getLogger("lstmdoctor")


def watch(
    model: nn.Module, optimizer: torch.optim.Optimizer, folder: str | os.PathLike[str], every: int = 45
) -> "Watch":
    """Observes training without changing it, and appends what it sees to `folder`/watch.jsonl.

    Gradients and updates are sampled once in `every` optimizer steps. Log the losses with `.log(loss=...)`.
    """
    if not isinstance(model, nn.Module) or not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError("watch takes a torch.nn.Module, a torch.optim.Optimizer and a folder, in that order")
    if every < 1:
        raise InputError(f"every must be at least 1, not {every}")
    return Watch(model, optimizer, Path(folder).expanduser(), every)


class RunReport(Report):
    """Prints as `lstmdoctor history` does."""

    def __str__(self) -> str:
        text = io.StringIO()
        print_history(self, Console(file=text, width=100, color_system=None, force_jupyter=False))
        return text.getvalue().rstrip("\n")

    __repr__ = __str__


def _observer(method: Callable[..., None]) -> Callable[..., None]:
    """An observer's failure, such as a full disk, must not end a training run."""

    @functools.wraps(method)
    def guarded(self: "Watch", *args: Any) -> None:
        try:
            method(self, *args)
        except Exception as error:
            self._tell(method.__name__, f"watch missed a measurement: {error!r}")

    return guarded


class Watch:
    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path, every: int) -> None:
        self.path, self.step = folder / WATCH_FILE, 0
        self._optimizer, self._every, self._glimpse = optimizer, every, Glimpse(model)
        weights = {
            f"{prefix}.{name}".lstrip("."): weight
            for module, prefix in self._glimpse.names.items()
            for name, weight in module.named_parameters()
            if weight.ndim > 1
        } or {name: weight for name, weight in model.named_parameters() if weight.ndim > 1}
        optimized = self._optimized()
        if not optimized:
            raise InputError("the optimizer has no parameter that requires a gradient")
        # Whatever goes wrong above the first recurrent layer reaches its gradient, so it tells for all.
        self._sentinel = next(
            (w for w in weights.values() if id(w) in optimized), next(iter(optimized.values()))
        )

        self._told: set[str] = set()
        self._updates = Updates(weights)
        self._norms: dict[int, Tensor] = {}
        self._started_from_zero: list[bool] = []
        self._suspect: dict[str, Any] | None = None  # a non-finite gradient that a GradScaler may yet skip
        self._applied = False  # the suspect gradient has reached the weights
        self._broken = False
        self._gates_at, self._gates_size = 0, 0.0  # the step and the weights' norm at the last replay
        self._sample_hooks: list[RemovableHandle] = []

        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        silent = distributed and torch.distributed.get_rank() > 0
        self._log = Writer(Path(os.devnull) if silent else self.path, resumed=bool(optimizer.state))
        self._hooks = [
            self._sentinel.register_post_accumulate_grad_hook(self._check_gradient),
            optimizer.register_step_post_hook(self._after_step),
        ]
        if self._glimpse.names and not hasattr(model, "_orig_mod"):  # a compiled model shows no calls
            self._hooks.append(nn.modules.module.register_module_forward_hook(self._glimpse.keep))
        self._start_sample()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def log(self, **values: SupportsFloat | str | None) -> None:
        """Records numbers, such as `loss=`, `val_loss=`, `val_accuracy=` and `epoch=`, at this step."""
        row: dict[str, Any] = {"step": self.step}
        for name, value in values.items():
            if value is None:
                continue
            try:
                cell: Any = value.item() if isinstance(value, Tensor) else value
                cell = cell if isinstance(cell, str) else float(cell)
            except (TypeError, ValueError, RuntimeError):  # no reason to end a training run
                self._tell(f"log {name}", f"{name} is not one number, and is not logged")
                continue
            row[f"logged_{name}" if name in ("step", "watch", "format") else name] = cell
            if isinstance(cell, float) and not math.isfinite(cell) and is_training_loss(name):
                self._loss_broke()
        self._append(row)

    def report(self, **options: Any) -> Report:
        """What `lstmdoctor history` says about the log so far."""
        self._log.flush()
        return RunReport(**vars(diagnose_run(self.path, None, Options.of(options))))

    def close(self) -> None:
        for hook in (*self._hooks, *self._sample_hooks):
            hook.remove()
        if self._hooks:
            self._finish()
            self._log.close()
        self._hooks = []
        self._glimpse.calls.clear()

    def _optimized(self) -> dict[int, Tensor]:
        return {
            id(p): p for group in self._optimizer.param_groups for p in group["params"] if p.requires_grad
        }

    @_observer
    def _start_sample(self) -> None:
        """An optimizer hook sees gradients only after clipping, so they are read as they accumulate."""
        self._norms, self._started_from_zero = {}, []
        self._sample_hooks = [
            p.register_post_accumulate_grad_hook(self._measure) for p in self._optimized().values()
        ]
        self._sample_hooks.append(self._optimizer.register_step_pre_hook(self._before_step))
        if self.step and self._sentinel.requires_grad:
            self._sample_hooks.append(self._sentinel.register_hook(self._check_zeroed))

    @_observer
    def _measure(self, parameter: Any) -> None:
        self._norms[id(parameter)] = parameter.grad.detach().norm()

    @_observer
    def _check_zeroed(self, _: Tensor) -> None:
        held = self._sentinel.grad
        self._started_from_zero.append(held is None or not bool(held.any()))

    @_observer
    def _check_gradient(self, parameter: Any) -> None:
        if self._applied:
            self._report_suspect()
        if not self._broken:
            self._suspect = None if math.isfinite(parameter.grad.sum().item()) else self._locate()
            if self._suspect and self._suspect["origin"] not in ("gradient", "unknown"):
                self._report_suspect()

    @_observer
    def _loss_broke(self) -> None:
        if not self._broken:
            self._suspect = self._suspect or self._locate()
            if self._suspect["origin"] == "gradient":
                self._suspect["origin"] = "loss"
            self._report_suspect()

    def _locate(self) -> dict[str, Any]:
        return {"step": self.step + 1, **self._glimpse.origin()}

    def _report_suspect(self) -> None:
        event, self._suspect, self._applied = self._suspect, None, False
        if event:
            self._broken, step = True, event.pop("step")
            self._write(step, non_finite=event)
            self._tell("non-finite", f"NaN or inf at step {step}; run `lstmdoctor history {self.path}`")

    @_observer
    def _before_step(self, *_: Any) -> None:
        self._updates.before_step()

    @_observer
    def _after_step(self, *_: Any) -> None:
        self.step += 1
        self._glimpse.release_results()
        if self._suspect:
            self._applied = not bool(self._sentinel.isfinite().all())
        if hooks := self._sample_hooks:
            self._sample_hooks = []
            for hook in hooks:
                hook.remove()
            self._write_sample()
        if self.step < FIRST_STEPS or (self.step + 1) % self._every == 0:
            self._start_sample()

    @_observer
    @torch.no_grad()
    def _write_sample(self) -> None:
        sample: dict[str, Any] = {"rate": float(self._optimizer.param_groups[0].get("lr") or 0)}
        skipped = getattr(self._optimizer, "found_inf", None)  # a fused optimizer is stepped all the same
        if self._norms and not skipped:
            sample["gradient_norm"] = math.hypot(*map(float, self._norms.values())) / _loss_scale()
        moved, size = self._updates.after_step()
        sample["update"] = moved / (size or 1)
        if self._started_from_zero:
            sample["stale"] = not any(self._started_from_zero)
            if sample["stale"]:
                self._tell(
                    "stale", f"gradients were not zeroed before step {self.step}; call optimizer.zero_grad()"
                )
        if self.step >= FIRST_STEPS:
            sample["finite"] = math.isfinite(self._sentinel.sum())
            sample["unchanged"] = self._updates.unchanged(self._optimized())
        self._write(self.step, **sample)
        if size > SWELLING * self._gates_size or self.step % (GATES_EVERY * self._every) == 0:
            self._gates_size = size
            self._write_gates()

    @_observer
    def _write_gates(self) -> None:
        if self._glimpse.names and not self._broken and self.step > self._gates_at:
            self._gates_at = self.step
            self._write(self.step, layers=self._glimpse.layers())

    @_observer
    @torch.no_grad()
    def _finish(self) -> None:
        if self._applied:
            self._report_suspect()
        if self.step:
            self._write_gates()
            self._write(self.step, finite=math.isfinite(self._sentinel.sum()))
        self._log.flush()

    def _write(self, step: int, **measured: Any) -> None:
        self._append({"step": step, "watch": measured})

    @_observer
    def _append(self, row: dict[str, Any]) -> None:
        self._log.append(row)

    def _tell(self, topic: str, message: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            logger.warning("lstmdoctor: %s", message)


def _loss_scale() -> float:
    """An optimizer holds no reference to its GradScaler, but the scaler's step() is what calls it."""
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        if frame.f_code.co_name == "step" and isinstance(
            scaler := frame.f_locals.get("self"), torch.amp.GradScaler
        ):
            return scaler.get_scale()
    return 1.0
