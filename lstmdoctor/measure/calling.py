"""Carries out one calling convention."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from lstmdoctor.load.records import Batch
from lstmdoctor.load.user_code import OnDevice
from lstmdoctor.measure.borrow import Snapshot
from lstmdoctor.measure.conventions import Convention, call_maker, role_of, state_maker
from lstmdoctor.measure.outputs import Arrange, arrangement, main_output, pad_steps
from lstmdoctor.measure.sampling import last_steps

FORCING_RATIO = re.compile(r"teacher_?forc\w*|tf_ratio")


def rows_of(batch: Batch, rows: Tensor | slice) -> Batch:
    return _mapped(batch, lambda tensor: tensor[rows])._replace(lengths=batch.lengths[rows])


def _mapped(batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    """All but the lengths, changed."""
    extras = {name: change(tensor) for name, tensor in batch.extras.items()}
    return Batch(
        change(batch.x),
        batch.lengths,
        change(batch.real),
        None if batch.y is None else change(batch.y),
        extras,
    )


@dataclass
class Call:
    model: nn.Module
    function: Callable[..., Any]
    convention: Convention
    start: Snapshot
    widths: frozenset[int]
    unchecked: bool
    # Learned from a trial
    arrange: Arrange | None = None
    shape: tuple[int, ...] = field(default=())  # of one row's output
    per_step: bool = False
    by_length: bool = False  # the padding is ours and the model cannot be told of it, so it must see none

    def learn(self, sample: Batch) -> None:
        """Tries the convention on a batch whose first two rows are the longest sequence."""
        if self.unchecked or self.convention.form.one_by_one:
            self(sample)
            return
        output = main_output(self._run(self._sorted(sample)[0], False), self.widths)
        arrange = arrangement(output, len(sample.x), self.convention.form.time_major, twins=True)
        shape = arrange(output, len(sample.x)).shape
        spans = (sample.x.shape[1], int(sample.lengths.max()))
        self.arrange, self.shape = arrange, tuple(shape[1:])
        if len(shape) == 3 and shape[2] in spans and shape[1] not in spans and shape[1] in self.widths:
            # (N, classes, T), as cross_entropy takes it
            self.arrange, self.shape = lambda out, n: arrange(out, n).transpose(1, 2), (shape[2], shape[1])
        stepwise = len(shape) > 2 or (sample.y is not None and sample.y.ndim > 1)
        self.per_step = stepwise and bool(self.shape) and self.shape[0] in spans

    def __call__(self, batch: Batch, keep_state: bool = False) -> Tensor:
        if self.convention.form.one_by_one:
            return torch.cat(
                [self._alone(rows_of(batch, slice(i, i + 1)), keep_state) for i in range(len(batch.x))]
            )
        if self.by_length and not batch.real.all():
            return self._in_groups(batch, keep_state)
        batch, order = self._sorted(batch)
        returned = self._run(batch, keep_state)
        if self.unchecked:
            return returned
        output, (rows, steps) = main_output(returned, self.widths), batch.x.shape[:2]
        if rows == 1 and self.arrange and output.ndim <= len(self.shape):  # the model calls squeeze()
            output = output.reshape(1, -1, *self.shape[1:]) if self.shape else output.reshape(1)
        else:
            output = (self.arrange or arrangement(output, rows, False))(output, rows)
        if not self.arrange and output.ndim == 3 and output.shape[2] == steps != output.shape[1]:
            per_step_targets = batch.y is not None and batch.y.shape[1:] == (steps,)
            output = output.transpose(1, 2) if per_step_targets else output  # from (N, classes, T)
        per_step = self.per_step if self.arrange else output.ndim > 2
        if per_step and output.shape[1] == batch.lengths.max() < steps:  # unpacked without total_length
            output = pad_steps(output, steps)
        if self.convention.delay and batch.y is not None:
            output = torch.cat([torch.zeros_like(output[:, :1]), output], dim=1)[:, : batch.y.shape[1]]
        return output if order is None else output[order.argsort()]

    def _sorted(self, batch: Batch) -> tuple[Batch, Tensor | None]:
        if not self.convention.sort:
            return batch, None
        order = batch.lengths.argsort(descending=True, stable=True)
        return rows_of(batch, order), order

    def _in_groups(self, batch: Batch, keep_state: bool) -> Tensor:
        outputs, steps = [], batch.real.shape[1]
        for length in batch.lengths.unique().tolist():
            output = self(last_steps(rows_of(batch, batch.lengths == length), length), keep_state)
            per_step = self.per_step if self.arrange else output.ndim > 2
            outputs.append(pad_steps(output, steps) if per_step else output)
        return torch.cat(outputs)[batch.lengths.argsort(stable=True).argsort()]

    def _alone(self, row: Batch, keep_state: bool) -> Tensor:
        """A model for single sequences has never seen padding."""
        real = row.real[0]
        trimmed = row._replace(x=row.x[:, real], real=row.real[:, real])
        output = main_output(self._run(trimmed, keep_state), self.widths).squeeze()
        if not self.shape:
            self.shape, self.per_step = (1,), output.ndim > 0 and len(output) == int(real.sum()) > 1
        if not self.per_step:
            return output[None]
        output = output.reshape(int(real.sum()), -1)
        return output.new_zeros(len(real), output.shape[1]).index_put((real,), output)[None]

    def _run(self, batch: Batch, keep_state: bool) -> Any:
        convention = self.convention
        weight = next((p for p in self.model.parameters() if p.is_floating_point()), torch.empty(0))

        def cast(tensor: Tensor) -> Tensor:
            whole = torch.bool if tensor.dtype == torch.bool else torch.int64
            # A copy, as some models work in place on their input
            return tensor.to(weight.device, weight.dtype if tensor.is_floating_point() else whole, copy=True)

        batch = _mapped(batch, cast)._replace(lengths=batch.lengths.clone())
        if convention.mask_marks_padding:
            batch = batch._replace(real=~batch.real)
        if not keep_state:
            self.start.restore()
        with ExitStack() as stack:
            if convention.redirect:
                stack.enter_context(OnDevice(weight.device))
            if convention.resize:
                self._resize(batch, stack, keep_state)
            if "targets" in convention.roles and batch.y is not None:
                y = batch.y if batch.y.is_floating_point() else batch.y.clamp_min(0)  # -100 marks padding
                if convention.start:
                    y = y.roll(1, dims=1)
                    y[:, 0] = convention.start(batch)
                batch = batch._replace(y=y)
                self._override(FORCING_RATIO.fullmatch, float, 1.0, stack)
            arguments = {name: choice.make(batch) for name, choice in convention.arguments.items()}
            first = convention.wrap.make(batch._replace(x=convention.form.make(batch.x)))
            return self.function(first, **arguments)

    def _override(self, wanted: Callable[[str], Any], kind: type, value: Any, stack: ExitStack) -> None:
        """Sets, for one call, the attributes and globals of the user's modules that go by such a name."""
        for module in self.start.modules:
            for names in (vars(module), getattr(type(module).forward, "__globals__", {})):
                for name in [
                    name for name, old in names.items() if type(old) is kind and wanted(name.lower())
                ]:
                    stack.callback(names.__setitem__, name, names[name])
                    names[name] = value

    def _resize(self, batch: Batch, stack: ExitStack, keep_state: bool) -> None:
        self._override(lambda name: role_of(name) == "rows", int, len(batch.x), stack)
        maker = state_maker(self.model)
        if maker and not keep_state and "state" not in self.convention.roles:
            # The training loop's `model.hidden = model.init_hidden()`
            state = call_maker(maker, batch)
            if state is not None and getattr(self.model, "hidden", None) is None:
                vars(self.model)["hidden"] = state
        for module in self.start.modules:
            if isinstance(module, nn.RNNBase | nn.RNNCellBase):
                hook = module.register_forward_pre_hook(
                    lambda m, a: _fit_state(m, a, len(batch.x)), prepend=True
                )
                stack.callback(hook.remove)


def _fit_state(module: nn.Module, arguments: tuple[Any, ...], rows: int) -> tuple[Any, ...] | None:
    """Repeats or cuts a stored state that was made for another batch size."""
    if len(arguments) < 2 or arguments[1] is None:
        return None
    x, state = arguments[:2]
    padded = isinstance(module, nn.RNNBase) and not isinstance(x, PackedSequence)
    if padded and (x.ndim < 3 or x.shape[not module.batch_first] != rows):
        return None  # the layer takes another axis for the batch: a fault, not a size to adapt to

    def fit(part: Tensor) -> Tensor:
        return part.index_select(-2, torch.arange(rows, device=part.device) % part.shape[-2])

    return x, fit(state) if isinstance(state, Tensor) else tuple(map(fit, state))
