"""Calls a model on batch-first data, whatever its forward() takes and returns."""

import inspect
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lstmdoctor.errors import InputError
from lstmdoctor.load.records import Batch, Data
from lstmdoctor.load.seeding import seeded
from lstmdoctor.measure import doubts
from lstmdoctor.measure.borrow import Snapshot
from lstmdoctor.measure.calling import Call
from lstmdoctor.measure.conventions import PLAIN, Arguments, Choice, Convention, Form, forms, role_of
from lstmdoctor.measure.experiments import spread_rows
from lstmdoctor.measure.failures import WRONG_DEVICE, PackingFailed, explained, packing_cause
from lstmdoctor.measure.state import state_like

_KNOW_PADDING = {"lengths", "mask", "dict"}


class Runner:
    """`runner(batch)` gives the model's main output, batch first. Make it inside `borrowed`.

    The calling convention is found on first use, by trials on a few rows. Read `notes` before capturing
    the model's calls, so that the trials are not captured too.
    """

    def __init__(
        self, model: nn.Module, data: Data, forward: Callable[..., Any] | None = None, as_given: bool = False
    ) -> None:
        self.model, self.data = model, data
        self._forward, self._as_given = forward, as_given
        self._start = Snapshot(model, state_only=True)
        self.layout_in_doubt = False  # the model runs time-major, and nothing shows whether that was meant

    def __call__(self, batch: Batch, keep_state: bool = False) -> Tensor:
        """With `keep_state`, the call starts from whatever the last one left on the model."""
        call = self.call
        try:
            return call(batch, keep_state)
        except Exception as error:
            if not call.convention.sort and packing_cause(error) == "unsorted" and not self._as_given:
                call.convention = replace(call.convention, sort=True)
                return self(batch, keep_state)
            raise explained(error, batch.x.shape[1:]) from error

    @property
    def notes(self) -> list[str]:
        convention = self.call.convention
        notes = [choice.note for choice in (convention.wrap, *convention.arguments.values())]
        notes += [
            convention.form.note,
            "the model's fixed batch size is overridden" * convention.resize,
            "each batch is sorted by length, as the model's packing demands" * convention.sort,
            "the mask is True at padded steps" * convention.mask_marks_padding,
            "the decoder's input lags the targets by one step" * bool(convention.delay or convention.start),
        ]
        return [f"{note} (change with forward=, in Python)" for note in notes if note]

    @property
    def takes_lengths(self) -> bool:
        """Whether the model is told where the padding is, by lengths or by a mask."""
        return bool(self.call.convention.roles & _KNOW_PADDING)

    @property
    def takes_targets(self) -> bool:
        return "targets" in self.call.convention.roles

    @property
    def one_by_one(self) -> bool:
        """Whether forward() is called once for each row of a batch, so that hooks see one row at a time."""
        return self.call.convention.form.one_by_one

    @cached_property
    def call(self) -> Call:
        call = self._found_call()
        call.by_length = self.data.ragged and not call.convention.roles & _KNOW_PADDING
        return call

    def _found_call(self) -> Call:
        if self._forward:
            return self._call_through(self._forward)
        if self._as_given and not Arguments(self.model, self.data.batch(slice(1)), False).required:
            return self._new_call(Convention(Form(), PLAIN, {}))  # a trial would double the cost of a trace
        with seeded(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            return self._search()

    def _new_call(self, convention: Convention, function: Callable[..., Any] | None = None) -> Call:
        return Call(self.model, function or self.model, convention, self._start, self._widths, self._as_given)

    def _call_through(self, forward: Callable[..., Any]) -> Call:
        parameters = inspect.signature(forward).parameters.values()
        names = [p.name for p in parameters if p.default is p.empty or role_of(p.name) == "lengths"]
        second = role_of(names[1]) if len(names) > 1 else None
        takes_model = len(names) > 2 or (len(names) == 2 and second not in ("lengths", "mask"))
        arguments = {}
        if len(names) > 1 + takes_model:
            mask = role_of(names[-1]) == "mask"
            arguments["more"] = Choice("lengths", lambda b: b.real if mask else b.lengths)
        first = (self.model,) * takes_model
        convention = Convention(Form(), PLAIN, arguments)
        return self._new_call(convention, lambda x, **more: forward(*first, x, *more.values()))

    @cached_property
    def _widths(self) -> frozenset[int]:
        """The widths that an output for these targets may have."""
        y = self.data.y
        if y is None or self._forward:
            return frozenset()
        if y.dtype.kind == "f":
            return frozenset({y.shape[-1] if y.ndim > 1 else 1})
        return frozenset({1, 2} if y.max() <= 1 else {int(y.max()) + 1})

    @property
    def _batch_first(self) -> bool:
        return all(getattr(module, "batch_first", True) for module in self.model.modules())

    def _sample(self) -> Batch:
        """Rows to try on. Their number is no other size in sight, so that the batch axis can be told."""
        if self._as_given:
            return self.data.batch(slice(None))
        sizes = {size for p in self.model.parameters() if not nn.parameter.is_lazy(p) for size in p.shape}
        sizes |= {*self.data.x.shape[1:], *(() if self.data.y is None else self.data.y.shape[1:])}
        longest = int(self.data.lengths.argmax())
        spans = (self.data.steps, self.data.lengths[longest])
        count = next(n for n in itertools.count(5, 2) if n not in sizes and all(span % n for span in spans))
        others = np.resize(spread_rows(self.data, count), count - 2)
        if self.data.padded:
            others[-1] = self.data.lengths.argmin()
        return self.data.batch(np.array([longest, longest, *others]))

    def _conventions(self, sample: Batch) -> Iterator[Convention]:
        arguments = Arguments(self.model, sample, self.data.padded)
        dtype = next((p.dtype for p in self.model.parameters()), torch.float32)
        shapes = [Form()] if self._as_given else list(forms(self.model, sample.x, dtype))
        together = [form for form in shapes if not form.one_by_one]
        plans = [(form, PLAIN) for form in together]
        plans += [(form, wrap) for form in together for wrap in arguments.wraps(form)]
        plans += [(form, PLAIN) for form in shapes if form.one_by_one]
        for (form, wrap), resize in itertools.product(plans, (False, True)):
            for call in arguments.calls(form):
                yield Convention(form, wrap, call, resize)

    def _try(self, convention: Convention, sample: Batch) -> Call:
        call = self._new_call(convention)
        try:
            call.learn(sample)
        except Exception as error:
            if packing_cause(error) == "unsorted" and not (convention.sort or self._as_given):
                return self._try(replace(convention, sort=True), sample)
            if WRONG_DEVICE.search(str(error)) and not convention.redirect:
                return self._try(replace(convention, redirect=True), sample)
            raise
        return call

    def _first(self, conventions: Iterable[Convention], sample: Batch) -> Call:
        errors: list[Exception] = []
        for convention in conventions:
            # Packing lets many a wrong layout through, so only a time-major model is excused.
            bad_lengths = bool(errors) and packing_cause(errors[0]) in ("zero", "beyond")
            if bad_lengths and (convention.form.one_by_one or not convention.form.time_major):
                continue
            try:
                call = self._try(convention, sample)
                if not (bad_lengths and self._batch_first and doubts.mixes_rows(call, sample)):
                    return call
            except InputError:
                raise
            except Exception as error:
                errors += [error] if convention.wrap is PLAIN else []
        packing = (error for error in errors if packing_cause(error) in ("zero", "beyond", "device"))
        cause = next(packing, errors[0])
        raise explained(cause, self.data.x.shape[1:]) from cause

    def _search(self) -> Call:
        sample = self._sample()
        call = self._first(self._conventions(sample), sample)
        if self._as_given:
            return call
        self._zero_stale_state(call)
        if call.convention.form.one_by_one:
            return call
        try:
            call = self._with_right_layout(call, sample)
            call = doubts.with_right_mask(call, sample) if self.data.padded else call
            return doubts.with_honest_teacher(call, sample, self.data)
        except Exception as error:
            raise explained(error, self.data.x.shape[1:]) from error

    def _zero_stale_state(self, call: Call) -> None:
        """What the last training batch left on the model would otherwise colour every measurement."""
        after = {name: tensors[0].clone() for name, tensors in state_like(self.model).items()}
        self._start.restore()
        for name, tensors in state_like(self.model).items():
            if name in after and not tensors[0].equal(after[name]):
                for tensor in tensors:
                    tensor.data = torch.zeros_like(tensor)
        self._start = call.start = Snapshot(self.model, state_only=True)

    def _with_right_layout(self, call: Call, sample: Batch) -> Call:
        """A time-major tagger and one that forgot batch_first are the same code. Only training differs."""
        if call.convention.form.time_major or self._batch_first:
            return call
        if not doubts.mixes_rows(call, sample):
            return call
        others = (c for c in self._conventions(sample) if c.form.time_major and not c.form.one_by_one)
        try:
            turned = self._first(others, sample)
        except (InputError, PackingFailed):
            return call
        if doubts.mixes_rows(turned, sample):
            return call
        better = doubts.fits_better(turned, call, self.data)
        self.layout_in_doubt = better is None
        return call if better is False else turned
