"""The ways in which people call their models, likeliest first."""

import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from lstmdoctor.errors import InputError
from lstmdoctor.load.layers import layers_in, recurrent_modules
from lstmdoctor.load.records import Batch

# By parameter name; the first match decides.
ROLES = {
    "forcing": r"teach|forc|^tf(_|r|$)",
    "horizon": r"(targ|trg|tgt|pred|out|max|dec|forecast|^y_).*(len|steps)|horizon|future|^(n_|num_)?steps",
    "rows": r"^(batch_?size|bsz?)$",
    "lengths": r"len(gth)?s?($|_)|^(ls?|sl|sizes)$",
    "mask": r"mask",
    "state": r"hid|state|^(prev_|init_)?(h|c|hc|cell|mem|memory|carry)_?[0-9nxst]?(_prev|_in)?$",
    "targets": r"^y|targ|trg|tgt|^dec|label|caption",
    "device": r"^device$",
}
STATE_MAKER = re.compile(r"_?(init|zero|begin|reset|get_init|blank)\w*?(hidden|state)\w*", re.IGNORECASE)
MAX_CALLS = 24  # ways to fill the other arguments, for each form of the input


class Choice(NamedTuple):
    """One way to make an argument from a batch, whose `x` is still batch first."""

    role: str
    make: Callable[[Batch], Any]
    note: str = ""


class Form(NamedTuple):
    """One way to shape the input."""

    make: Callable[[Tensor], Tensor] = lambda x: x
    note: str = ""
    time_major: bool = False
    one_by_one: bool = False


@dataclass(frozen=True)
class Convention:
    form: Form
    wrap: Choice  # the first argument, from a batch whose `x` has its form
    arguments: dict[str, Choice]
    resize: bool = False  # the model has a fixed batch size, which is overridden
    sort: bool = False
    redirect: bool = False  # the code names a device that the model is not on
    mask_marks_padding: bool = False
    delay: bool = False  # the output at one step answers to the target of the next
    start: Callable[[Batch], Tensor | int] | None = None  # the decoder's first input, ahead of the targets

    @property
    def roles(self) -> set[str]:
        return {choice.role for choice in (self.wrap, *self.arguments.values())}


TIME_MAJOR = "the model takes (steps, batch, ...), so the data is transposed for it"
PLAIN = Choice("x", lambda b: b.x)


def role_of(name: str) -> str | None:
    return next((role for role, pattern in ROLES.items() if re.search(pattern, name.lower())), None)


def forms(model: nn.Module, x: Tensor, dtype: torch.dtype) -> Iterator[Form]:
    bases = [Form()]
    embeds = any(isinstance(module, nn.Embedding) for module in model.modules())
    if x.is_floating_point() and embeds and x.equal(x.round()):
        bases.append(Form(Tensor.long))
    if not x.is_floating_point() and not embeds:
        bases.append(Form(lambda x: x.to(dtype)))
        width = next((layer.input_size for layer in layers_in(model)), 0)
        if x.ndim == 2 and 0 <= x.min() <= x.max() < width:
            one_hot = Form(
                lambda x: nn.functional.one_hot(x, width).to(dtype), "token ids are one-hot encoded"
            )
            bases.append(one_hot)
    for base in list(bases):
        shaped = base.make(x)
        if shaped.ndim == 2 and shaped.is_floating_point():
            bases.append(_then(base, Form(lambda x: x[..., None])))
        elif shaped.shape[2:] == (1,):
            bases.append(_then(base, Form(lambda x: x[..., 0])))
        elif shaped.ndim > 3:
            bases.append(_then(base, Form(lambda x: x.flatten(2), "each step is flattened")))
    alone = "the model takes one sequence at a time"
    for layout in (
        Form(),
        Form(lambda x: x.transpose(0, 1).contiguous(), TIME_MAJOR, time_major=True),
        Form(lambda x: x.transpose(1, 2).contiguous(), "the model takes (batch, features, steps)"),
        Form(lambda x: x[0], alone, one_by_one=True),
        Form(lambda x: x, alone, one_by_one=True),
        Form(lambda x: x.transpose(0, 1), alone, time_major=True, one_by_one=True),
    ):
        yield from (_then(base, layout) for base in bases)


def _then(first: Form, second: Form) -> Form:
    note = "; ".join(filter(None, (first.note, second.note)))
    return second._replace(make=lambda x: second.make(first.make(x)), note=note)


class Arguments:
    """Fills forward()'s parameters from their names."""

    def __init__(self, model: nn.Module, sample: Batch, padded: bool) -> None:
        self.model, self.sample, self.padded = model, sample, padded
        parameters = inspect.signature(_unwrapped(model).forward).parameters.values()
        self.parameters = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)][1:]
        self.required = any(p.default is p.empty for p in self.parameters)
        self.states = [p.name for p in self.parameters if role_of(p.name) == "state"]
        self.spare = [name for name in sample.extras if name not in {p.name for p in self.parameters}]

    def calls(self, form: Form) -> Iterator[dict[str, Choice]]:
        choices = [self._choices(parameter, form) for parameter in self.parameters]
        # Fewest departures from the first choices first
        picks = sorted(itertools.islice(itertools.product(*map(enumerate, choices)), 4096), key=_departures)
        for pick in picks[:MAX_CALLS]:
            yield {p.name: choice for p, (_, choice) in zip(self.parameters, pick, strict=True) if choice}

    def wraps(self, form: Form) -> list[Choice]:
        """First arguments that hold more than x."""
        batch_first = not form.time_major

        def packed(b: Batch) -> Any:
            return pack_padded_sequence(b.x, b.lengths, batch_first, enforce_sorted=False)

        def ragged(b: Batch) -> list[Tensor]:
            return [row[real] for row, real in zip(b.x, b.real, strict=True)]

        return [
            Choice("dict", _ByName, "forward() is given a dict"),
            Choice("lengths", lambda b: (b.x, b.lengths), "forward() is given the pair (x, lengths)"),
            Choice("extras", lambda b: (b.x, *b.extras.values()), "forward() is given a tuple of the inputs"),
            Choice("lengths", packed, "forward() is given a PackedSequence"),
            Choice("lengths", ragged, "forward() is given a list of sequences"),
        ]

    def _choices(self, parameter: inspect.Parameter, form: Form) -> list[Choice | None]:
        name, role = parameter.name, role_of(parameter.name)

        def given(make: Callable[[Batch], Any], what: str, role: str | None = role) -> Choice:
            return Choice(role or "", make, f"`{name}` is given {what}")

        def laid_out(tensor: Any) -> Tensor:
            return tensor.transpose(0, 1).contiguous() if form.time_major and tensor.ndim > 1 else tensor

        def extra(key: str) -> list[Choice | None]:
            as_is = Choice(
                "extras", lambda b: b.extras[key], "" if key == name else f"`{name}` is given {key}"
            )
            turned = as_is._replace(make=lambda b: laid_out(b.extras[key]))
            return [turned, as_is] if form.time_major else [as_is]

        if name in self.sample.extras:
            return extra(name)
        lengths = given(lambda b: b.lengths, "the lengths", "lengths")
        targets = given(lambda b: laid_out(b.y), "the targets (teacher forcing)", "targets")
        y = self.sample.y
        options: list[Choice | None] = []
        if role == "lengths":
            options = [lengths, lengths._replace(make=lambda b: b.lengths.to(b.x.device))]
            options.append(given(lambda b: b.x.shape[1], "the number of steps", "steps"))
        elif role == "mask":
            real = given(lambda b: laid_out(b.real), "a mask of the padding")
            options = [real, real._replace(make=lambda b: laid_out(b.real).float())]
            options.append(real._replace(make=lambda b: b.real[..., None].float()))
        elif role == "state":
            options = self._state_choices(name, given)
        elif role == "forcing":
            return [given(lambda b: 1.0, "1, so that it is no matter of chance"), given(lambda b: 0.0, "0")]
        elif role == "rows":
            options = [Choice(role, lambda b: len(b.x))]
        elif role == "device":
            options = [Choice(role, lambda b: b.x.device)]
        elif role == "horizon" and y is not None and y.ndim > 1:
            options = [given(lambda b: y.shape[1], f"{y.shape[1]}, the targets' steps")]
        elif role == "targets" and y is not None:
            options = [targets, targets._replace(make=lambda b: laid_out(b.y)[..., None])]
        spare = [choice for key in self.spare for choice in extra(key)]
        options = spare + options if role in (None, "targets") else options
        if parameter.default is not parameter.empty:
            wanted = role in ("lengths", "mask") and self.padded and parameter.default is None
            return [*options, None] if wanted else [None, *options]
        nothing = given(lambda b: None, "None", "")
        if role is None:
            return [*options, nothing, lengths] + ([] if y is None else [targets])
        if not options and role in ("targets", "horizon"):
            raise InputError(f"forward() takes `{name}`, so the data needs the targets that go with x")
        return options

    def _state_choices(self, name: str, given: Callable[..., Choice]) -> list[Choice | None]:
        place, parts = self.states.index(name), len(self.states)

        def part(state: Any) -> Any:
            return state[place] if parts > 1 and isinstance(state, tuple | list) else state

        def zeros(b: Batch) -> Any:
            layer: Any = next(iter(recurrent_modules(self.model)))
            depth = (layer.num_layers * (1 + layer.bidirectional),) if isinstance(layer, nn.RNNBase) else ()
            h = next(layer.parameters()).new_zeros(*depth, len(b.x), layer.hidden_size)
            return part((h, h.clone()) if isinstance(layer, nn.LSTM | nn.LSTMCell) else h)

        options: list[Choice | None] = [given(lambda b: None, "None"), given(zeros, "zeros")]
        if maker := state_maker(self.model):
            options.insert(0, given(lambda b: part(call_maker(maker, b)), f"{maker.__name__}()"))
        return options


def _departures(pick: tuple[tuple[int, Any], ...]) -> int:
    return sum(place for place, _ in pick)


def _unwrapped(model: nn.Module) -> nn.Module:
    """What DataParallel, torch.compile and the like pass their arguments on to."""
    inner = dict(model.named_children())
    wraps = type(model).__module__.startswith("torch.") and inner.keys() in ({"module"}, {"_orig_mod"})
    return _unwrapped(*inner.values()) if wraps else model


def state_maker(model: nn.Module) -> Callable[..., Any] | None:
    """The model's init_hidden(), under whatever name."""
    model = _unwrapped(model)
    methods = (getattr(model, name) for name in dir(type(model)) if STATE_MAKER.fullmatch(name))
    return next((method for method in methods if callable(method)), None)


def call_maker(maker: Callable[..., Any], batch: Batch) -> Any:
    values: dict[str, Any] = {}
    for name, parameter in inspect.signature(maker).parameters.items():
        if name == "device":
            values[name] = batch.x.device
        elif name in ("x", "input", "inputs"):
            values[name] = batch.x
        elif parameter.default is parameter.empty or role_of(name) == "rows":
            values[name] = len(batch.x)
    return maker(**values)


class _ByName(dict[str, Any]):
    """A batch as a dict that answers to whichever keys the model uses."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch.extras)
        self._x, self._by_role = batch.x, {"lengths": batch.lengths, "mask": batch.real, "targets": batch.y}

    def __missing__(self, key: str) -> Any:
        return self._by_role.get(role_of(key) or "", self._x)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self or role_of(key) in ("lengths", "mask") else default
