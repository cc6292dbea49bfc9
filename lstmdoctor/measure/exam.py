"""One model and its data, with every measurement made on demand and at most once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from lstmdoctor.errors import Unavailable, optional
from lstmdoctor.load.layers import Layer
from lstmdoctor.load.rebuild import Rebuilt
from lstmdoctor.load.records import Batch, Data
from lstmdoctor.measure import (
    activity,
    forecast,
    guess,
    inputs,
    linear_fits,
    memory,
    orders,
    padding,
    reservoir,
    sampling,
)
from lstmdoctor.measure.answers import Answers, Problem, problem_of
from lstmdoctor.measure.bare import is_bare
from lstmdoctor.measure.head import Head, Variation, follow_head, variation
from lstmdoctor.measure.lazy import fact
from lstmdoctor.measure.main_pass import MainPass, Progress, main_pass
from lstmdoctor.measure.memory import LossTrend
from lstmdoctor.measure.replay import replaying
from lstmdoctor.measure.rescaling import Rescaling, try_rescaling
from lstmdoctor.measure.runner import Runner
from lstmdoctor.measure.skill import Skill, by_column, skill_of
from lstmdoctor.measure.traces import Recorder
from lstmdoctor.measure.truncation import Truncation
from lstmdoctor.measure.weights import NonFinite, Weights, non_finite
from lstmdoctor.measure.wiring import Wiring
from lstmdoctor.options import Options

NEEDS_DATA = "needs data"
NEEDS_LABELS = "needs labels"
NEEDS_CODE = "needs the model's code (add --model FILE:CLASS)"


@dataclass(eq=False)
class Exam:
    """A fact that is not to be had raises `Unavailable`, which skips the rules that need it."""

    layers: list[Layer]
    tensors: dict[str, Tensor]
    options: Options
    model: nn.Module | None = None  # the user's own, or a rebuilt one
    given: Data | None = None
    obstacle: str | None = None  # why there is data but no model to run on it
    fresh: bool = False  # built by its constructor, never trained
    ordered: frozenset[str] = frozenset()  # modules whose gate order the file's format settles
    unordered: frozenset[str] = frozenset()  # hand-written cells whose gate order could not be found
    progress: Progress = field(default=lambda done, total: None)

    @property
    def rebuilt(self) -> Rebuilt | None:
        return self.model if isinstance(self.model, Rebuilt) else None

    @property
    def own(self) -> bool:
        return self.model is not None and self.rebuilt is None

    # From the weights

    @fact
    def weights(self) -> list[Weights]:
        return [Weights(layer) for layer in self.layers]

    def weights_of(self, name: str) -> Weights:
        return next(weights for weights in self.weights if weights.layer.name == name)

    @fact
    def non_finite_weights(self) -> list[NonFinite]:
        return non_finite(self.tensors, self.layers)

    @fact
    def modules(self) -> dict[str, list[Weights]]:
        """The layers with finite weights, by module."""
        grouped: dict[str, list[Weights]] = {}
        for weights in self.weights:
            if weights.finite:
                grouped.setdefault(weights.layer.module, []).append(weights)
        if not grouped:
            raise Unavailable("the weights are not finite")
        return grouped

    # Running the model

    @property
    def data(self) -> Data:
        if self.given is None:
            raise Unavailable(NEEDS_DATA)
        return self.given

    @fact
    def sample(self) -> np.ndarray:
        """The rows to examine, in random order, so that any first few are a random sample too."""
        return sampling.draw(self.data, self.layers, self.options)

    @fact
    def inputs(self) -> inputs.Inputs:
        return inputs.measure(self.data, self.sample)

    @fact
    def rows(self) -> np.ndarray:
        """The sample without its non-finite sequences, which would spoil every average."""
        if len(self.inputs.non_finite_rows) and self.copes_with_gaps:
            return self.sample
        rows = self.sample[~np.isin(self.sample, self.inputs.non_finite_rows)]
        if not len(rows):
            raise Unavailable("every sequence holds NaN or inf")
        return rows

    @fact
    def runner(self) -> Runner:
        data = self.data
        if self.model is None:
            raise Unavailable(f"{self.obstacle}" + f", so it {NEEDS_CODE}" * (not self.ordered))
        if self.non_finite_weights:
            raise Unavailable("the weights are not finite")
        if self.rebuilt:
            self.rebuilt.guess = self.guessed.guess
            return Runner(self.model, data, lambda model, x, lengths: model(x, lengths))
        runner = Runner(self.model, data, self.options.forward)
        runner(data.batch(np.resize(self.sample, 2)))  # so that the search for how to call it is not recorded
        return runner

    @fact
    def guessed(self) -> guess.Guessed:
        return guess.choose(self, self.rows)

    def runnable(self) -> AbstractContextManager[object]:
        """Needed round a run of the model that is not replayed anyway."""
        if self.model is not None and any(layer.variant == "reset-before" for layer in self.layers):
            return replaying(self.model)
        return nullcontext()

    def run(self, batch: Batch) -> Tensor:
        runner = self.runner
        with torch.no_grad(), self.runnable():
            return runner(batch).float().cpu()

    def batches(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Batch]]:
        return sampling.batches(self.data, rows, self.layers, self.model)

    def record(self, batch: Batch, pick: Callable[[Tensor], Tensor] | None = None) -> Recorder:
        """Traces one batch and, with `pick`, the gradient of the outputs that it picks."""
        runner, recorder = self.runner, Recorder()
        with torch.set_grad_enabled(pick is not None), replaying(runner.model, recorder.observe) as replayer:
            replayer.begin(batch.real)
            output = runner(batch)
            if pick:
                recorder.backpropagate(pick(output))
        return recorder

    @fact
    def main(self) -> MainPass:
        return main_pass(self)

    @fact
    def probe(self) -> Recorder:
        return memory.probe(self)

    # Skill

    def problem_for(self, output: Tensor, batch: Batch) -> Problem:
        if self.data.y is None:
            raise Unavailable(NEEDS_LABELS)
        if is_bare(self.model) and self.data.y.shape[1:] != output.shape[1:]:
            raise Unavailable("a bare layer has no head to score")
        if self.rebuilt and not self.rebuilt.has_head:
            raise Unavailable(f"the head could not be rebuilt, so it {NEEDS_CODE}")
        labels = self.data.y if self.data.y.ndim == 1 else self.data.y[np.sort(self.rows[:2000])]
        return problem_of(output, batch, np.asarray(labels), self.options, self.own)

    @fact
    def problem(self) -> Problem:
        if self.runner and self.rebuilt and self.guessed.problem:
            return self.guessed.problem
        batch = self.data.batch(
            np.resize(self.rows, min(16, sampling.batch_size(self.data, self.layers, self.model)))
        )
        return self.problem_for(self.run(batch), batch)

    @fact
    def answers(self) -> Answers:
        _ = self.problem
        if self.main.answers is None or not len(self.main.answers.row):
            raise Unavailable(NEEDS_LABELS)
        return self.main.answers

    @fact
    def skill(self) -> Skill:
        return skill_of(self.answers, self.problem)

    @fact
    def columns(self) -> tuple[np.ndarray, np.ndarray]:
        return by_column(self.answers, self.skill)

    @fact
    def pooled_input_fit(self) -> linear_fits.Fit:
        return linear_fits.from_pooled_inputs(self)

    @fact
    def state_fit(self) -> linear_fits.Fit:
        return linear_fits.from_final_states(self)

    @fact
    def untrained_fit(self) -> linear_fits.Fit:
        return reservoir.untrained_fit(self)

    def untrained_fit_of(self, column: int) -> linear_fits.Fit:
        return reservoir.untrained_fit(self, column=column)

    @fact
    def untrained_fit_in_reach(self) -> linear_fits.Fit:
        return reservoir.untrained_fit(self, self.truncation.context.steps)

    @fact
    def rescaling(self) -> list[Rescaling]:
        return try_rescaling(self)

    @fact
    def missed_early(self) -> float:
        return linear_fits.missed_early(self, self.truncation.context.steps)

    @fact
    def persistence(self) -> forecast.Persistence | None:
        return forecast.persistence(self)

    # Behaviour

    @fact
    def activity(self) -> dict[str, activity.Activity]:
        return activity.by_layer(self)

    @fact
    def variation(self) -> Variation:
        return variation(self)

    @fact
    def head(self) -> Head:
        return follow_head(self)

    @fact
    def memory(self) -> dict[str, memory.Memory]:
        return memory.by_layer(self)

    @fact
    def truncation(self) -> Truncation:
        return Truncation(self)

    @fact
    def rising_cells(self) -> dict[str, tuple[float, int]]:
        return memory.rising_cells(self)

    @fact
    def loss_trend(self) -> LossTrend:
        return memory.loss_trend(self)

    @fact
    def copes_with_gaps(self) -> bool:
        """Whether the user's own model fills in NaN and inf before they reach a recurrent layer."""
        batch = self.data.batch(np.resize(self.inputs.non_finite_rows, 4))
        recorded = optional(lambda: self.record(batch)) if self.own else None
        return bool(recorded and all(each["x"].isfinite().all() for each in recorded.values()))

    @fact
    def padding(self) -> padding.PaddingEffect:
        return padding.effect(self)

    @fact
    def steps_cut_off(self) -> int:
        return padding.steps_cut_off(self)

    @fact
    def shifted_targets(self) -> bool:
        return forecast.targets_are_next_inputs(self)

    @fact
    def look_ahead(self) -> float:
        return forecast.look_ahead(self)

    def order_trials(
        self, modules: list[str], readings: list[orders.Reading], any_scale: bool = False
    ) -> orders.Trials:
        return orders.trials(self, modules, readings, any_scale)

    @fact
    def wiring(self) -> Wiring:
        if not self.own:
            raise Unavailable(NEEDS_CODE)
        return Wiring(self)
