"""Works out the task, and lines a model's outputs up with the targets."""

import math
from dataclasses import dataclass, fields, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lstmdoctor.errors import Unavailable
from lstmdoctor.load.records import Batch
from lstmdoctor.options import Options

_WORST_LOSS = 30.0
_MOST_QUANTILES = 21


@dataclass(frozen=True)
class Answers:
    """One entry for each scored value: a sequence, a step, or a column of either."""

    row: np.ndarray
    step: np.ndarray
    column: np.ndarray
    target: np.ndarray
    predicted: np.ndarray  # a class id, or a value
    loss: np.ndarray  # cross-entropy, or squared error
    margin: np.ndarray  # with two classes, the logit of class 1

    @staticmethod
    def join(parts: list["Answers"]) -> "Answers":
        return Answers(
            *(np.concatenate([getattr(p, field.name) for p in parts]) for field in fields(Answers))
        )

    def where(self, kept: np.ndarray) -> "Answers":
        return Answers(*(getattr(self, field.name)[kept] for field in fields(self)))

    def rescaled(self) -> "Answers":
        """A regression's answers at their best offset and scale, which drifting test data often puts out."""
        centred, mean = self.predicted - self.predicted.mean(), self.target.mean()
        predicted = mean + centred * max(0.0, centred @ (self.target - mean)) / (centred @ centred + 1e-300)
        return replace(self, predicted=predicted, loss=(predicted - self.target) ** 2)

    def by_row(self, values: np.ndarray) -> np.ndarray:
        """Sums within each sequence, whose steps are not independent; or within stretches of a few."""
        groups = self.row
        if len(groups) >= 400 and np.count_nonzero(np.bincount(groups)) < 20:
            groups = np.arange(len(groups)) * 20 // len(groups)
        return np.bincount(groups, values)[np.bincount(groups) > 0]


@dataclass(frozen=True)
class Problem:
    kind: Literal["class", "binary", "regression"]
    per_step: bool
    classes: int
    probabilities: bool = False  # the outputs are probabilities, not logits
    first_label: int = 0
    picked: int | None = None  # the prediction, among a regression's quantiles or parameters
    log_rate: bool = False  # of counts

    def describe(self) -> str:
        task = {"class": f"{self.classes} classes", "binary": "binary targets", "regression": "regression"}
        counted = ", labelled from 1" if self.first_label else ""
        read = f", from output {self.picked}" * (self.picked is not None) + ", of log rates" * self.log_rate
        return task[self.kind] + counted + " at every step" * self.per_step + read

    def answers(self, output: Tensor, batch: Batch, rows: np.ndarray, sharpen: float = 1.0) -> Answers:
        assert batch.y is not None
        output, y = output.detach().cpu().to(torch.promote_types(output.dtype, torch.float32)), batch.y
        output = output if self.per_step else at_last_step(output, batch, y[0].numel())
        steps = y.shape[1] if self.per_step else 1
        y = y.reshape(len(y), steps, -1)
        scored = y.isfinite() & ((y >= (0 if self.kind == "class" else -1)) | (self.kind == "regression"))
        if self.per_step and steps == batch.real.shape[1]:
            scored &= batch.real[..., None]
        row, step, column = at = scored.nonzero(as_tuple=True)
        target, output = y[at], output.reshape(len(y), steps, -1)

        if self.kind == "regression":
            output = output if self.picked is None else output[..., [self.picked]]
            output = output.exp() if self.log_rate else output
            predicted = margin = output[at].double().nan_to_num(1e30, 1e30, -1e30)
            target = target.double()
            loss = (predicted - target) ** 2
        elif self.kind == "binary":
            margin = (output[at].logit(1e-7) if self.probabilities else output[at]).nan_to_num() * sharpen
            target, predicted = (target > 0.5).long(), (margin > 0).long()
            loss = functional.softplus(margin * (1 - 2 * target)).clamp_max(_WORST_LOSS)
        else:
            logits = output[row, step]
            logits = (logits.clamp_min(1e-12).log() if self.probabilities else logits).nan_to_num() * sharpen
            target, predicted = target.long() - self.first_label, logits.argmax(1)
            loss = functional.cross_entropy(logits, target, reduction="none").clamp_max(_WORST_LOSS)
            margin = logits[:, 1] - logits[:, 0]
        parts = (step.int(), column.int(), target, predicted, loss, margin)
        return Answers(rows[row.numpy()], *(part.numpy() for part in parts))


def at_last_step(output: Tensor, batch: Batch, wanted: int) -> Tensor:
    """Where a model answers at every step and there is one target, its training loop picked the last."""
    if output.ndim < 3 or output.shape[1] != batch.real.shape[1] or output[0].numel() == wanted:
        return output
    return output[torch.arange(len(output)), last_real(batch.real)]


def last_real(real: Tensor) -> Tensor:
    """Each row's last real position in an (N, T) mask."""
    return (real * torch.arange(real.shape[1], device=real.device)).argmax(1)


def problem_of(output: Tensor, batch: Batch, labels: np.ndarray, options: Options, own: bool) -> Problem:
    """`labels` are the targets of the whole sample. Only the user's `own` model can end in a softmax."""
    assert batch.y is not None
    output, wanted, shape = output.detach().cpu().float(), batch.y[0].numel(), tuple(batch.y.shape[1:])
    along_time = bool(shape) and output.ndim > 1 and output.shape[1] == shape[0] > 1
    per_step = along_time and (
        output.ndim > 2 or (shape[0] == batch.real.shape[1] and not bool(batch.real.all()))
    )
    output = output if per_step else at_last_step(output, batch, wanted)
    given = output[0].numel()
    if given % wanted or (given > wanted > 1 and not per_step):
        raise Unavailable(f"outputs of shape {tuple(output.shape[1:])} do not match targets of shape {shape}")

    values = labels[np.isfinite(labels)]
    if not values.size:
        raise Unavailable("every target is NaN")
    classes, whole = given // wanted, bool((values == np.round(values)).all())
    ids = values[values >= 0]
    if classes > 1:
        first = int(ids.size > 0 and ids.min() >= 1 and ids.max() == classes)
        if not whole or not ids.size or options.task == "regression":
            if not own or classes > _MOST_QUANTILES or options.task == "class":
                raise Unavailable(
                    f"the model gives {classes} values for each target, which is not a class id"
                )
            trials = (Problem("regression", per_step, 0, picked=index) for index in range(classes))
            return min(
                trials, key=lambda each: each.answers(output, batch, np.arange(len(output))).loss.sum()
            )
        if ids.max() - first >= classes:
            raise Unavailable(f"the targets go up to {ids.max():g}, but the model has {classes} classes")
        sums = output.reshape(-1, classes).sum(1)
        probabilities = bool((output >= 0).all()) and math.isclose(float(sums.median()), 1, abs_tol=0.01)
        return Problem("class", per_step, classes, probabilities, first)

    two_valued = whole and ids.size > 0 and ids.max() <= 1 and bool(np.isin(values, (-100, -1, 0, 1)).all())
    two_valued &= not (0 in values and -1 in values)
    said_regression = options.task == "regression" or (
        options.task is None and options.loss in ("mse", "mae")
    )
    if options.task in ("binary", "class") or (two_valued and not said_regression):
        # Trained with squared error, a model answers near 0 and 1 without keeping between them.
        inside = own and bool(((output >= 0) & (output <= 1)).all())
        low, high = np.quantile(output.numpy(), [0.1, 0.9])
        near = -0.3 < low < 0.25 and 0.75 < high < 1.3
        stated = options.loss == "mse" or (own and options.loss == "bce")
        return Problem("binary", per_step, 2, stated or ((inside or near) and options.loss in (None, "nll")))
    # Counts whose rate varies have a variance above their mean. Under a Poisson loss, the outputs lie well
    # below that mean, and their exponentials meet it.
    mean = float(values.mean())
    counts = own and whole and ids.size == values.size and values.var() > mean and not said_regression
    log_rate = counts and float(output.mean()) < mean - 0.7 and 0.6 < float(output.exp().mean()) / mean < 1.7
    return Problem("regression", per_step, 0, log_rate=bool(log_rate))
