"""A runnable model from a checkpoint alone: embedding, recurrent stack and head."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lstmdoctor.errors import InputError, Unavailable
from lstmdoctor.load.blueprint import Blueprint, Part
from lstmdoctor.load.layers import Layer
from lstmdoctor.load.records import Checkpoint, Data
from lstmdoctor.load.reset_before import ResetBeforeGRU
from lstmdoctor.options import Activation, Readout

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "gelu": functional.gelu,
    "leaky-relu": functional.leaky_relu,
    "elu": functional.elu,
    "silu": functional.silu,
}
READOUTS: dict[Readout, str] = {
    "last": "the last real step",
    "padded": "the last position, padding included",
    "final": "the final state of each direction",
    "final-padded": "the final state of each direction, padding included",
    "mean": "the mean over real steps",
    "mean-padded": "the mean over all positions, padding included",
    "max": "the maximum over real steps",
    "sum": "the sum over real steps",
    "attention": "attention over real steps",
    "attention-padded": "attention over all positions, padding included",
    "steps": "every step",
}


@dataclass(frozen=True)
class Guess:
    """What a state dict does not record."""

    readout: Readout
    first: Activation = "none"  # between the recurrent layer and the head
    between: Activation = "relu"  # between the head's linear layers
    last: Activation = "none"
    adds: range | None = None  # the features whose last values are added to the output

    @property
    def reads_padding(self) -> bool:
        return self.readout.endswith("padded")


class Rebuilt(nn.Module):
    def __init__(self, plan: Blueprint, data: Data, checkpoint: Checkpoint) -> None:
        super().__init__()
        if plan.obstacle:
            raise Unavailable(plan.obstacle)
        self.plan, self.recorded, self.recorded_readout = plan, checkpoint.activations, checkpoint.readout
        self.left_padded = data.pad_side == "left"
        self.bidirectional = any(layer.reverse for stack in plan.stacks for layer in stack)
        self.guess = Guess("final" if plan.stacks[-1][-1].reverse else "last")
        self.has_head = bool(plan.head) and plan.head[0].shape[-1] in (plan.width, plan.width * data.steps)
        self.size = plan.stacks[0][0].input_size
        _check_fit(plan, data, self.size)
        with torch.random.fork_rng(devices=[]):  # constructors draw initial weights
            self.stacks = nn.ModuleList(_recurrent(stack) for stack in plan.stacks)
            self.head = nn.ModuleList(_dense(part) for part in plan.head)
            self.attention = nn.ModuleList(_dense(part) for part in plan.attention)
        self.table = nn.Parameter(plan.embedding.tensors["weight"]) if plan.embedding else None
        self.to(plan.stacks[0][0].weight_ih.dtype).requires_grad_(False).eval()

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        packs = not (self.guess.reads_padding or self.plan.flattens)
        pooled = self.pool(self.states(x, lengths, packs), lengths, self.guess.readout)
        return self.answer(pooled, self.guess) + self.added(x, lengths, self.guess)

    def added(self, x: Tensor, lengths: Tensor, guess: Guess) -> Tensor | int:
        if guess.adds is None:
            return 0
        x = x.reshape(*x.shape[:2], -1)[..., guess.adds].to(next(self.stacks.parameters()))
        return x if guess.readout == "steps" else x[range(len(x)), -1 if self.left_padded else lengths - 1]

    def states(self, x: Tensor, lengths: Tensor, packs: bool) -> Tensor:
        """The top layer's output, (N, T, width). Left padding is always run through."""
        like = next(self.stacks.parameters())
        x, steps = x.to(like.device), x.shape[1]
        if self.table is not None:
            x = functional.embedding(x.long().clamp(0, len(self.table) - 1), self.table)
        elif x.ndim == 2 and self.size > 1:
            x = functional.one_hot(x.long().clamp(0, self.size - 1), self.size)
        flow: Any = x.to(like.dtype).reshape(len(x), steps, -1).nan_to_num()
        packs = packs and not self.left_padded and int(lengths.min()) < steps
        if packs:
            flow = pack_padded_sequence(flow, lengths.cpu(), batch_first=True, enforce_sorted=False)
        for stack in self.stacks:
            flow = stack(flow)[0]
        return pad_packed_sequence(flow, batch_first=True, total_length=steps)[0] if packs else flow

    def pool(self, states: Tensor, lengths: Tensor, readout: Readout) -> Tensor:
        rows, steps, width = states.shape
        if self.plan.flattens and self.has_head:
            return states.flatten(1)
        if readout == "steps":
            return states
        lengths = lengths.to(states.device)
        lengths = torch.full_like(lengths, steps) if readout.endswith("padded") else lengths
        first = steps - lengths if self.left_padded else torch.zeros_like(lengths)
        if readout.startswith(("mean", "max", "sum", "attention")):
            at = torch.arange(steps, device=states.device) - first[:, None]
            padding = ((at < 0) | (at >= lengths[:, None]))[..., None]
            if readout == "max":
                return states.masked_fill(padding, -torch.inf).amax(1)
            if readout == "sum":
                return states.masked_fill(padding, 0).sum(1)
            scores = states if readout.startswith("attention") else torch.zeros_like(states[..., :1])
            for index, scorer in enumerate(self.attention if scores is states else []):
                scores = scorer(scores.tanh() if index else scores)
            return (states * scores.masked_fill(padding, -torch.inf).softmax(1)).sum(1)
        every_row = torch.arange(rows, device=states.device)
        last = states[every_row, first + lengths - 1]
        if readout.startswith("final") and self.plan.stacks[-1][-1].reverse:
            return torch.cat([last[:, : width // 2], states[every_row, first, width // 2 :]], 1)
        return last

    def answer(self, pooled: Tensor, guess: Guess) -> Tensor:
        if not self.has_head:
            return pooled
        x = pooled.flatten(0, -2)
        for stage in self._stages(guess):
            x = self.head[stage](x) if isinstance(stage, int) else ACTIVATIONS[stage](x)
        return x.unflatten(0, pooled.shape[:-1])

    def describe_head(self) -> list[str]:
        stages = (self.plan.head[s].name if isinstance(s, int) else s for s in self._stages(self.guess))
        added = "plus the last input" if self.guess.adds else "none"
        return [stage for stage in (*stages, added) if stage != "none"]

    def _stages(self, guess: Guess) -> Iterator[int | Activation]:
        """The head's parts, by their index, and the activations between them."""
        first = next(part for part in self.plan.head if part.kind == "linear")
        waiting: Part | None = None  # the linear layer whose activation is yet to come
        for index, (part, following) in enumerate(zip_longest(self.plan.head, self.plan.head[1:])):
            yield guess.first if part is first else "none"
            yield index
            waiting = part if part.kind == "linear" else waiting
            if waiting and (following is None or _activated(part, following)):
                yield self.recorded.get(waiting.name, guess.between if following else guess.last)
                waiting = None


def _activated(part: Part, following: Part) -> bool:
    """Whether the activation comes here. It usually follows a norm, unless a Sequential's numbers say not."""
    a, b = (each.name.rpartition(".")[2] for each in (part, following))
    if a.isdecimal() and b.isdecimal() and following.kind != "linear":
        return int(b) - int(a) > 1
    return following.kind == "linear"


def _check_fit(plan: Blueprint, data: Data, size: int) -> None:
    tokens = data.x.ndim == 2 and data.x.dtype.kind in "iu"
    if plan.embedding and not tokens:
        raise InputError(
            f"the model embeds token ids of shape (N, T), but x is {data.x.dtype} {data.x.shape}"
        )
    if not plan.embedding and not tokens and data.x[0, 0].size != size:
        raise InputError(f"the model takes {size} features a step, but x has shape {data.x.shape}")


def _recurrent(stack: list[Layer]) -> nn.Module:
    first = stack[0]
    kind: Any = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}[first.cell.kind]
    extra: dict[str, Any] = {"nonlinearity": "relu"} if first.variant == "relu" else {}
    if first.weight_hr is not None:
        extra["proj_size"] = first.output_size
    module = (ResetBeforeGRU if first.variant == "reset-before" else kind)(
        first.input_size,
        first.hidden_size,
        num_layers=stack[-1].index + 1,
        bias=first.bias_ih is not None,
        batch_first=True,
        bidirectional=stack[-1].reverse,
        dtype=first.weight_ih.dtype,
        **extra,
    )
    weights = {f"{part}_{layer.suffix}": tensor for layer in stack for part, tensor in layer.tensors.items()}
    try:
        module.load_state_dict(weights)
    except RuntimeError:
        raise InputError(f"the layers of {first.module or 'the model'} do not fit one another") from None
    module.lstmdoctor_name = first.module
    return module


def _dense(part: Part) -> nn.Module:
    biased = "bias" in part.tensors
    module: nn.Module
    if part.kind == "linear":
        module = nn.Linear(part.shape[1], part.shape[0], bias=biased)
    elif part.kind == "layer-norm":
        module = nn.LayerNorm(part.shape[0], bias=biased)
    else:
        module = nn.BatchNorm1d(part.shape[0], affine=biased)
    module.load_state_dict(part.tensors, strict=False)  # a batch norm's step counter is left out
    module.lstmdoctor_name = part.name  # type: ignore[assignment]
    return module
