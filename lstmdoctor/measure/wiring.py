"""Experiments on the user's own forward(). Each changes one thing and holds the random numbers still."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from lstmdoctor.errors import InputError, Unavailable, optional
from lstmdoctor.load.layers import recurrent_modules
from lstmdoctor.load.records import Batch
from lstmdoctor.measure import sampling, script, state
from lstmdoctor.measure.borrow import Snapshot
from lstmdoctor.measure.calling import rows_of
from lstmdoctor.measure.capture import Call, intercept, recording
from lstmdoctor.measure.experiments import differ, outputs
from lstmdoctor.measure.failures import PackingFailed
from lstmdoctor.measure.lazy import fact
from lstmdoctor.measure.mixing import Mixing, find_mixing
from lstmdoctor.measure.operations import Operation, Operations
from lstmdoctor.measure.outputs import tensors_in
from lstmdoctor.measure.reach import Reach, reach
from lstmdoctor.measure.slowness import SlowPath, slow_paths
from lstmdoctor.options import LOSS_NAMES, SEED

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam

_FEW, _MOST = 8, 64  # rows
_RANDOM = r"(\w+_)?dropout\w*|rand\w*|(normal|uniform|bernoulli)_?|multinomial|gumbel_softmax|rrelu"


@dataclass(frozen=True)
class Shift:
    """How far the outputs move."""

    moved: float  # root mean square, over the outputs' own spread
    changed: int | None  # predicted classes; None for other tasks
    compared: int


@dataclass(frozen=True)
class Carried:
    module: str
    attribute: str | None
    shift: Shift
    stream: bool  # the data's rows do follow on from each other
    reset_by: str | None


class Wiring:
    def __init__(self, exam: Exam) -> None:
        assert exam.model is not None
        self.exam, self.model = exam, exam.model
        self.modules: dict[Any, str] = recurrent_modules(exam.model)

    @fact
    def batch(self) -> Batch:
        """Never as many rows as steps, so that the two axes can be told apart."""
        exam = self.exam
        count = min(sampling.affordable(exam.data, exam.layers, 0.03, _FEW, _MOST), len(exam.rows))
        count = min(
            count, _FEW if exam.runner.one_by_one else sampling.batch_size(exam.data, exam.layers, self.model)
        )
        return exam.data.batch(np.resize(exam.rows, max(count + (count == exam.data.steps), 3)))

    @fact
    def base(self) -> tuple[Tensor, list[Call]]:
        return self.recorded(self.batch)

    @fact
    def repeatable(self) -> Tensor:
        """The outputs, provided that a seed fixes them."""
        if differ(self.base[0], outputs(self.exam.runner, self.batch)):
            raise Unavailable("the outputs differ between calls even under one seed")
        return self.base[0]

    @fact
    def mixing(self) -> Mixing | None:
        return find_mixing(self)

    @fact
    def reach(self) -> list[Reach]:
        few = self.repeatable[:_FEW]
        if not few.isfinite().all() or not differ(few, few.roll(1, 0)):
            raise Unavailable("the outputs do not vary, so nothing shows what they depend on")
        return list(reach(self.exam.runner, rows_of(self.batch, slice(_FEW)), self.base[1]))

    @fact
    def unregistered(self) -> list[tuple[str, int]]:
        """Modules that run but that `parameters()` misses: their class, and how many weights that hides."""
        known = set(self.model.parameters())
        ran: dict[nn.Module, None] = {}
        hidden = [
            m
            for m in Snapshot(self.model, state_only=True).modules
            if any(p.requires_grad and p not in known for p in m.parameters(False))
        ]
        hooks = [module.register_forward_pre_hook(lambda m, _: ran.update({m: None})) for module in hidden]
        try:
            if hooks:
                outputs(self.exam.runner, self.batch)
        finally:
            for hook in hooks:
                hook.remove()
        return [
            (self.modules.get(m, f"nn.{type(m).__name__}"), sum(p.numel() for p in m.parameters(False)))
            for m in ran
        ]

    @fact
    def reseeded(self) -> tuple[Tensor, list[Call]]:
        return self.recorded(self.batch, SEED + 1)

    @fact
    def random_states(self) -> dict[int, Call]:
        """Calls, by their place, whose initial state is drawn afresh rather than computed by the network."""
        pairs = enumerate(zip(self.base[1], self.reseeded[1], strict=False))
        suspects = {
            at: a
            for at, (a, b) in pairs
            if not all(map(torch.equal, tensors_in(a.state), tensors_in(b.state)))
        }
        if not suspects:
            return {}
        # A decoder's state also differs when it comes from an encoder with dropout left on.
        for parameter in self.model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        with torch.enable_grad(), recording(self.model) as calls:
            self.exam.runner(self.batch)
        return {
            at: call
            for at, call in suspects.items()
            if at < len(calls) and not state.is_computed(calls[at].state, self.model)
        }

    @fact
    def random_shift(self) -> Shift:
        return self.shift(self.base[0], self.reseeded[0])

    @fact
    def random_output(self) -> tuple[Shift, Operation | None] | None:
        """What randomness is left once the random initial states are zeroed, and where it is drawn."""
        if not differ(self.base[0], self.reseeded[0]):
            return None
        results, random_states = [], self.random_states
        for seed in (SEED, SEED + 1):
            with (
                intercept(self.model, partial(_from_zeros, random_states, [])),
                Operations(_RANDOM) as operations,
            ):
                results.append(outputs(self.exam.runner, self.batch, seed))
        if not differ(*results):
            return None
        draws = sorted(operations.found, key=lambda operation: "dropout" not in operation.name)
        return self.shift(*results), next(iter(draws), None)

    @fact
    def carried(self) -> Carried | None:
        runner, batch, (fresh, fresh_calls) = self.exam.runner, self.batch, self.base
        _ = self.repeatable
        unrelated = rows_of(batch, torch.arange(len(batch.x)).roll(1))
        outputs(runner, unrelated)
        with recording(self.model) as calls:
            after = outputs(partial(runner, keep_state=True), batch)
        # The state itself shows it even where the layer has forgotten it by the last step.
        starts = [[t for call in made[:1] for t in tensors_in(call.state)] for made in (fresh_calls, calls)]
        if not differ(fresh, after) and state.same(*starts):
            return None
        attribute = state.attribute_fed(self.model, lambda: outputs(partial(runner, keep_state=True), batch))
        reset_by = script.way_to_reset(self.model, attribute) if attribute else None
        return Carried(
            calls[0].name if calls else "",
            attribute,
            self.shift(fresh, after),
            state.is_stream(self.exam.data),
            reset_by,
        )

    @fact
    def squashing(self) -> Operation | None:
        """The softmax or sigmoid that gives the outputs, if it also runs in training."""
        output = self.base[0]
        if not output.is_floating_point() or output.min() < 0 or output.max() > 1:
            return None
        # `if not self.training` round a softmax is right. torch's own modules stay in eval mode.
        users = [
            module for module in self.model.modules() if not type(module).__module__.startswith("torch.")
        ]
        try:
            for module in users:
                module.training = True
            with Operations("softmax|sigmoid") as operations:
                output = outputs(self.exam.runner, self.batch)
        except InputError:
            return None  # training takes other arguments
        finally:
            for module in users:
                module.training = False
        values = output[output != 0][:100]
        sources = (op for op in reversed(operations.found) if torch.isin(values, op.result.cpu()).all())
        return next(sources, None) if len(values) else None

    @property
    def head(self) -> str | None:
        linear = [name for name, module in self.model.named_modules() if isinstance(module, nn.Linear)]
        return linear[-1] if linear else None

    @fact
    def loss(self) -> str | None:
        """As given, or the only one that the model holds or that its `--model` file names."""
        names = {type(module).__name__ for module in self.model.modules()}
        names |= script.names_used(script.script_of(self.model)) if self.exam.options.model else set()
        named = list({LOSS_NAMES[name] for name in names & LOSS_NAMES.keys()})
        return self.exam.options.loss or (named[0] if len(named) == 1 else None)

    @fact
    def packing_error(self) -> tuple[str, str] | None:
        """Its cause, and the error with the user's line."""
        try:
            _ = self.exam.main
        except PackingFailed as error:
            return error.cause, error.detail
        return None

    @fact
    def unsorted_share(self) -> float:
        """For a model that takes only sorted batches: the share of the changes in length that go up."""
        data = self.exam.data
        if not self.exam.runner.call.convention.sort:
            return 0.0
        places = np.arange(len(data)) if data.rows is None else data.rows
        order = np.argsort(places)
        steps = np.diff(data.lengths[order])[np.diff(places[order]) == 1]
        return float((steps > 0).sum() / max((steps != 0).sum(), 1))

    @fact
    def slow_paths(self) -> list[SlowPath]:
        # A decoder that feeds on its own output has to loop.
        return [] if self.exam.runner.takes_targets else list(slow_paths(self.base[1], self.exam.data.steps))

    def recorded(self, batch: Batch, seed: int = SEED) -> tuple[Tensor, list[Call]]:
        runner = self.exam.runner
        with recording(self.model) as calls:
            return outputs(runner, batch, seed), calls

    def shift(self, before: Tensor, after: Tensor) -> Shift:
        batch, problem = self.batch, optional(lambda: self.exam.problem)
        if before.shape != after.shape:
            return Shift(1.0, None, len(before))
        per_step = before.ndim > 2 and before.shape[:2] == batch.real.shape
        a, b = (
            (out[batch.real] if per_step else out).double().nan_to_num(0, 0, 0) for out in (before, after)
        )
        moved = float((a - b).square().mean().sqrt() / (torch.cat([a, b]).var(0).mean().sqrt() + 1e-30))
        if problem is None or problem.kind == "regression":
            return Shift(moved, None, len(a))
        old, new = (problem.answers(out, batch, np.arange(len(out))).predicted for out in (before, after))
        return Shift(moved, int((old != new).sum()), len(old))


def _from_zeros(places: dict[int, Call], made: list[Call], call: Call) -> Any:
    if len(made) in places:
        for tensor in tensors_in(call.state):
            tensor.data.zero_()
    made.append(call)
    return call.native()
