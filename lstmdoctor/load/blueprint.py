"""Works out from a state dict's shapes what feeds what."""

import re
from dataclasses import dataclass, field
from itertools import groupby, pairwise, permutations

from torch import Tensor

from lstmdoctor.load.layers import Layer
from lstmdoctor.load.records import Checkpoint, Expects

_NOT_THE_MODEL = re.compile(r"criterion|loss|class_weight|pos_weight|metric", re.IGNORECASE)
_INITIAL_STATE = re.compile(r"(.*\.)?([hc]_?(0|init)|init(ial)?_?(h|c|hidden|cell|state))", re.IGNORECASE)
_POOLING = re.compile(r"att(n|ention)|(^|[._])att($|[._\d])|query", re.IGNORECASE)
_MOST_TO_CHAIN = 6  # every ordering is tried


@dataclass(frozen=True, eq=False)
class Part:
    """A module that is not recurrent."""

    name: str
    tensors: dict[str, Tensor]

    @property
    def kind(self) -> str:
        weight = self.tensors.get("weight")
        if "running_var" in self.tensors and "running_mean" in self.tensors:
            return "batch-norm"
        if weight is None or self.tensors.keys() - {"weight", "bias"}:
            return "unknown"
        if self.tensors.get("bias", weight).shape[:1] != weight.shape[:1]:
            return "unknown"
        return {1: "layer-norm", 2: "linear"}.get(weight.ndim, "unknown")

    @property
    def shape(self) -> tuple[int, ...]:
        """Outputs first, inputs last."""
        main = self.tensors.get("weight", next(iter(self.tensors.values())))
        return tuple(main.shape) or (0,)


@dataclass
class Blueprint:
    stacks: list[list[Layer]]  # the recurrent modules, in running order
    embedding: Part | None = None
    head: list[Part] = field(default_factory=list)
    attention: list[Part] = field(default_factory=list)  # linear layers that score each step for pooling
    unused: list[str] = field(default_factory=list)  # weights that have no place in the rebuilt model
    second_head: bool = False  # whether one of them reads the states too
    obstacle: str | None = None  # why the recurrent layers' input cannot be known

    @property
    def width(self) -> int:
        return _width(self.stacks[-1])

    @property
    def flattens(self) -> bool:
        """Whether the head reads all steps side by side."""
        return bool(self.head) and self.head[0].shape[-1] != self.width

    def expects(self, checkpoint: Checkpoint) -> Expects:
        features, size, pad_id = None, None, None
        if self.embedding:
            weight = self.embedding.tensors["weight"]
            zero_rows = (~weight.any(1)).nonzero()
            size, pad_id = len(weight), int(zero_rows) if len(zero_rows) == 1 else None
        elif not self.obstacle:
            features = self.stacks[0][0].input_size
        outputs = self.head[-1].shape[0] if self.head and not self.unused else None
        return Expects(features, size, pad_id, outputs, checkpoint.scaler, checkpoint.target_scaler)


def draft(checkpoint: Checkpoint, layers: list[Layer]) -> Blueprint:
    stacks = [list(stack) for _, stack in groupby(layers, lambda layer: layer.module)]
    before, after = _parts(checkpoint, {stack[0].module for stack in stacks})
    chain = _chain(stacks)
    plan = Blueprint(chain or stacks[:1], obstacle=checkpoint.unrunnable)
    size = plan.stacks[0][0].input_size

    tables = [
        part
        for part in before + after
        if part.tensors.keys() == {"weight"} and part.kind == "linear" and part.shape[1] == size
        if "emb" in part.name.lower() or (part in before and size != 1)
    ]
    plan.embedding = tables[0] if tables else None
    before, after = ([part for part in parts if part is not plan.embedding] for parts in (before, after))
    if chain:
        # Files that sort their keys, and some classes, put the head first.
        movable = [part for part in before if part.shape[0] != size or part.shape[-1] == plan.width != size]
        scoring = [part for part in before + after if _POOLING.search(part.name)]
        plan.head = _head([p for p in after if p not in scoring], plan.width)
        plan.head = plan.head or _head([p for p in after + movable if p not in scoring], plan.width)
        rest = _head([p for p in after if p not in scoring + plan.head], plan.width)
        # Of two heads, one that gives a lone number without a bias scores the steps: a softmax needs none.
        if rest and not scoring and plan.head[-1].shape[0] == 1 and "bias" not in plan.head[-1].tensors:
            scoring, plan.head = plan.head, rest
        scorer = _head(scoring, plan.width)
        whole = scorer and len(scorer) == len(scoring)
        if whole and scorer[0].shape[-1] == plan.width and scorer[-1].shape[0] == 1:
            plan.attention = scorer

    left = [part for part in before + after if part not in plan.head + plan.attention]
    plan.unused = [part.name for part in left] + [
        stack[0].module for stack in stacks if stack not in plan.stacks
    ]
    plan.second_head = any(part.kind == "linear" and part.shape[1] == plan.width for part in left)
    in_front = [
        part.name
        for part in left
        if (part in before and plan.width not in part.shape[1:])
        or (size in (part.shape[0], part.shape[-1]) and (part in before or size not in (1, plan.width)))
        if not _is_initial_state(part, plan.stacks)
        if part in before or part.shape[0] == size or "bias" not in part.tensors
    ]
    if not chain:
        plan.obstacle = plan.obstacle or "its recurrent modules do not form one chain"
    if checkpoint.unexamined:
        plan.obstacle = plan.obstacle or f"{', '.join(checkpoint.unexamined)} could not be read"
    if in_front:
        plan.obstacle = plan.obstacle or f"{', '.join(in_front[:3])} may change the recurrent layer's input"
    return plan


def _is_initial_state(part: Part, stacks: list[list[Layer]]) -> bool:
    """By its name, or by a shape that fits a module's state and could not be added to the input."""
    shapes = [(len(stack), 1, stack[0].hidden_size) for stack in stacks]
    fits = part.shape[-3:] in shapes and part.shape[-1] != stacks[0][0].input_size
    return part.kind == "unknown" and (fits or bool(_INITIAL_STATE.fullmatch(part.name)))


def _width(stack: list[Layer]) -> int:
    return stack[-1].output_size * (1 + stack[-1].reverse)


def _parts(checkpoint: Checkpoint, recurrent: set[str]) -> tuple[list[Part], list[Part]]:
    """The other modules: those defined before the first recurrent one, and the rest."""
    sides: tuple[dict[str, Part], dict[str, Part]] = ({}, {})
    passed = False
    for key, tensor in checkpoint.tensors.items():
        module, _, name = key.rpartition(".")
        if module in recurrent and name.startswith(("weight_", "bias_")):
            passed = True
        elif tensor.is_floating_point() and not _NOT_THE_MODEL.search(key):
            module = module if name.startswith(("weight", "bias", "running_")) and module else key
            sides[passed].setdefault(module, Part(module, {})).tensors[name] = tensor
    return list(sides[0].values()), list(sides[1].values())


def _chain(stacks: list[list[Layer]]) -> list[list[Layer]] | None:
    orderings = permutations(stacks) if len(stacks) <= _MOST_TO_CHAIN else [tuple(stacks)]
    for ordering in orderings:
        if all(_width(a) == b[0].input_size for a, b in pairwise(ordering)):
            return list(ordering)
    return None


def _head(parts: list[Part], width: int) -> list[Part]:
    """Follows the widths from the recurrent output, in the file's order where there is a choice."""
    free = [part for part in parts if part.kind != "unknown"]
    linear = [part for part in free if part.kind == "linear"]
    if not any(part.shape[1] == width for part in linear):
        # Two or three times the width is joined poolings or layers, whose order cannot be known.
        width = next(
            (p.shape[1] for p in linear if p.shape[1] % width == 0 and p.shape[1] > 3 * width), width
        )
    head: list[Part] = []
    while fitting := [part for part in free if part.shape[-1] == width and part not in head]:
        # A layer that changes the width would strand one that keeps it.
        keeping = [part for part in fitting if part.shape[0] == width]
        part = keeping[0] if keeping and fitting[0].shape[0] != width else fitting[0]
        head.append(part)
        width = part.shape[0]
    return head if any(part.kind == "linear" for part in head) else []
