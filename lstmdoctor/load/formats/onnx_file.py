"""ONNX models in PyTorch's terms. The data's path is followed through the graph; nothing is run on it."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import NodeProto

from lstmdoctor.cells import CELLS, GRU, LSTM, RNN
from lstmdoctor.load.formats.chain import Chain
from lstmdoctor.load.formats.onnx_graph import Graph, settings
from lstmdoctor.load.records import Checkpoint
from lstmdoctor.options import Activation, Readout

_ACTIVATIONS: dict[str, Activation] = {
    "Relu": "relu",
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "Gelu": "gelu",
    "Elu": "elu",
    "LeakyRelu": "leaky-relu",
}
_USUAL_ALPHA = {"Elu": 1.0, "LeakyRelu": 0.01}
_LAYOUT = {"Identity", "Dropout", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
_TO_THE_END = 2**31 - 1
_GATE_FUNCTIONS = {LSTM: ["sigmoid", "tanh", "tanh"], GRU: ["sigmoid", "tanh"], RNN: ["tanh"]}


@dataclass(frozen=True)
class _Flow:
    """What a value that depends on the input is."""

    stage: int  # how many layers and activations lie behind it; -1 once the path is lost
    readout: Readout | None = None
    finals: tuple[
        tuple[int, int], ...
    ] = ()  # where it is a stack of final states: each one's stage and direction
    time_axis: int = 0  # of a recurrent layer's output
    transposed: bool = False


def read(path: Path) -> Checkpoint:
    reader = _Reader(Graph(path))
    for node in reader.graph.nodes:
        reader.add(node)
    if not reader.top and not reader.checkpoint.unexamined:
        reader.note_unrolled_cells()
    return reader.finish()


class _Reader(Chain):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.path, "onnx")
        self.graph = graph
        self.flows = {name: _Flow(0) for name in graph.inputs}
        self.learned: set[str] = set()  # values that come from non-zero weights alone
        self.stage = 0
        self.top_finals: tuple[tuple[int, int], ...] = ()
        self.top_layout: tuple[Any, ...] = ()
        self.depth = 0  # of the top module
        self.seen: set[tuple[str, ...]] = set()
        self.needs_bias: str | None = None  # a MatMul's output

    def add(self, node: NodeProto) -> None:
        flows = [self.flows[name] for name in node.input if name in self.flows]
        result: _Flow | None = None
        if node.op_type.lower() in CELLS:
            self._recurrent(node)
        elif re.search("LSTM|GRU", node.op_type):
            self.decline(self.fresh(_name(node)), f"{node.op_type} is not a standard operator")
        elif node.op_type in ("Shape", "Size"):
            return
        elif not flows:
            if node.input and node.op_type != "ConstantOfShape" and self._is_learned(node.input[0]):
                self.learned.update(node.output)
            return
        elif node.op_type == "Concat" and len(flows) == len(node.input) and all(one.finals for one in flows):
            result = replace(flows[-1], finals=tuple(final for one in flows for final in one.finals))
        elif node.op_type == "Concat" and all(one.finals or one.stage < 0 for one in flows):
            result = _Flow(-1)  # states handed back to the caller; refused if a layer reads them
        elif len(flows) == 1:
            result = self._follow(node, flows[0])
        if result is None and node.op_type.lower() not in CELLS:
            self.refuse(f"its {node.op_type} node is not reproduced")
        for name in filter(None, node.output):
            self.flows.setdefault(name, result or _Flow(-1))

    def _is_learned(self, name: str) -> bool:
        if (
            name not in self.graph.stored
            and getattr(self.graph.makers.get(name), "op_type", "") != "Constant"
        ):
            return name in self.learned
        value = self.graph.constant(name)
        return value is not None and value.dtype.kind == "f" and bool(value.any())

    def _follow(self, node: NodeProto, flow: _Flow) -> _Flow | None:
        """The flow after a node with one input that depends on the data, or None if it is not understood."""
        kind, given = node.op_type, settings(node)
        if kind == "Transpose" and flow.time_axis in given.get("perm", ()):
            return replace(flow, transposed=True, time_axis=given["perm"].index(flow.time_axis))
        if kind in _LAYOUT:
            return flow
        fixed: list[Any] = [
            self.graph.constant(name) for name in node.input if name and name not in self.flows
        ]
        if any(value is None for value in fixed):
            return None
        data_first = node.input[0] in self.flows
        match kind, fixed:
            case "Gather", [index] if data_first:
                return _picked(
                    flow, index, np.where(index == -1, _TO_THE_END, index + 1), given.get("axis", 0)
                )
            case "Slice", _:
                bounds: list[Any] = fixed or [
                    given.get(key) for key in ("starts", "ends", "axes")
                ]  # before opset 10
                return _picked(flow, *bounds[:3])
            case "ReduceMean" | "ReduceMax", _ if flow.readout == "steps" and not self.since_top:
                over_time = list(fixed[0] if fixed else given.get("axes", ())) == [flow.time_axis]
                return (
                    replace(flow, readout="max" if kind == "ReduceMax" else "mean-padded")
                    if over_time
                    else None
                )
            case "Softmax" | "LogSoftmax", _:
                return _Flow(-1)  # changes no prediction, so long as nothing follows
            case "Add", [bias] if self.needs_bias in node.input and self.owner:
                if bias.size != len(self.checkpoint.tensors[f"{self.owner}.bias"]):
                    return None
                self.checkpoint.tensors[f"{self.owner}.bias"] += self._tensor(bias.ravel())
                return flow
            case "Gather", [table] if table.ndim == 2 and self.stage == 0:
                self.put(self.fresh(_name(node, "embedding")), weight=table)
            case "MatMul", [weight] if data_first and weight.ndim == 2:
                self.linear(self.fresh(_name(node, "linear")), weight.T, None)
                self.needs_bias = node.output[0]
            case "Gemm", [weight, *bias] if data_first and not given.get("transA"):
                weight = given.get("alpha", 1) * (weight if given.get("transB") else weight.T)
                shift = given.get("beta", 1) * np.broadcast_to(bias[0].ravel(), len(weight)) if bias else None
                self.linear(self.fresh(_name(node, "linear")), weight, shift)
            case "BatchNormalization", [_, _, _, _]:
                self.batch_norm(self.fresh(_name(node, "norm")), fixed, given.get("epsilon", 1e-5))
            case "LayerNormalization", [weight, *bias] if weight.ndim == 1:
                self.layer_norm(
                    self.fresh(_name(node, "norm")),
                    weight,
                    bias[0] if bias else None,
                    given.get("epsilon", 1e-5),
                )
            case _ if kind in _ACTIVATIONS:
                usual = "alpha" not in given or np.isclose(given["alpha"], _USUAL_ALPHA[kind])
                self.activation(_ACTIVATIONS[kind] if usual else None, kind)
            case _:
                return None
        return self._advance(node, flow)

    def _advance(self, node: NodeProto, flow: _Flow) -> _Flow:
        """One more layer, which must read the one before it."""
        if flow.stage != self.stage or flow.finals not in ((), self.top_finals):
            self.refuse(f"its graph branches at {node.name or node.op_type}")
        self.stage += 1
        self.checkpoint.readout = flow.readout
        return replace(flow, stage=self.stage, finals=())

    def _recurrent(self, node: NodeProto) -> None:
        cell, given = CELLS[node.op_type.lower()], settings(node)
        inputs: list[str] = [*node.input] + [""] * 8
        source, w, r, b, lengths, *initial = inputs
        if (w, r) in self.seen:
            return self.refuse(f"it runs one {node.op_type} layer more than once")
        self.seen.add((w, r))
        weights: list[Any] = [self.graph.constant(name) for name in (w, r, b) if name]
        functions = [name.decode().lower() for name in given.get("activations", [])]
        relu = cell is RNN and set(functions) == {"relu"}
        reason = None
        if any(weight is None for weight in weights):
            reason = "its weights are computed at run time"
        elif initial[2] and ((peepholes := self.graph.constant(initial[2])) is None or peepholes.any()):
            reason = "it has peephole connections"
        elif "clip" in given or given.get("input_forget"):
            reason = "it clips its gates" if "clip" in given else "it couples its input and forget gates"
        elif not relu and functions not in ([], _GATE_FUNCTIONS[cell], _GATE_FUNCTIONS[cell] * 2):
            reason = f"it uses {', '.join(functions)} in place of {', '.join(_GATE_FUNCTIONS[cell])}"
        if reason:
            return self.decline(self.fresh(_name(node)), reason)

        flow = self.flows.get(source, _Flow(-1))
        directions, _, hidden = weights[1].shape
        before = cell is GRU and not given.get("linear_before_reset")
        # PyTorch exports each layer of a module as a node of its own.
        layout = (node.name.rpartition("/")[0], cell, directions, hidden, len(weights), before, relu)
        stacked = layout[0] and layout == self.top_layout and flow.stage == self.stage and not self.since_top
        stacked = stacked and weights[0].shape[2] == directions * hidden
        name = self.top if stacked and self.top else self.fresh(_name(node))
        self.depth, self.top_layout = self.depth + 1 if stacked else 0, layout
        for direction in range(directions):
            own = [weight[direction] for weight in weights]
            suffix = f"l{self.depth}" + "_reverse" * direction
            self.recurrent(name, suffix, cell, own[:2] + (np.split(own[2], 2) if b else []))
        if before or relu:
            self.checkpoint.variant[name] = "relu" if relu else "reset-before"
        if given.get("direction") == b"reverse" or flow.readout not in (None, "steps"):
            self.refuse(f"{name} does not read its steps from first to last")
        if any(
            self.flows.get(state, _Flow(0)).stage or self._is_learned(state) for state in initial[:2] if state
        ):
            self.refuse(f"{name} does not start from a zero state")
        if self.stage == 0 or not self.top_finals:
            self.checkpoint.batch_first[name] = bool(given.get("layout")) or flow.transposed
        self._advance(node, flow)
        self.top_finals = tuple((self.stage, direction) for direction in range(directions))
        ends: list[Readout] = ["last", "final"] if lengths in self.flows else ["padded", "final-padded"]
        results = (
            _Flow(self.stage, "steps", (), given.get("layout", 0)),
            _Flow(self.stage, ends[directions - 1], self.top_finals),
            _Flow(-1),
        )
        self.flows.update((name, result) for name, result in zip(node.output, results, strict=False) if name)
        self.checkpoint.readout = None
        return None

    def note_unrolled_cells(self) -> None:
        """A cell exported as plain arithmetic can be read only if its weights kept their PyTorch names."""
        named = {
            name: self.graph.constant(name)
            for name in self.graph.stored
            if re.search(r"\.(weight|bias)_(ih|hh)$", name)
        }
        for name, array in named.items():
            module, _, part = name.rpartition(".")
            if f"{module}.weight_ih" in named and f"{module}.weight_hh" in named:
                self.put(module, **{part: array})
                self.refuse(f"{module} was exported step by step")
        kinds = {node.op_type for node in self.graph.nodes}
        looped = kinds & {"Loop", "Scan"} and "Tanh" in kinds
        if not named and (looped or any("_hh_l" in name for name in self.graph.stored)):
            self.decline("rnn", "it was exported as plain operators, not as an LSTM, GRU or RNN node")


def _picked(flow: _Flow, starts: Any, stops: Any, axes: Any = None) -> _Flow | None:
    """The flow after indexing or slicing."""
    axes = range(np.size(starts)) if axes is None else np.ravel(axes)
    ranges = zip(np.ravel(starts), np.ravel(stops), axes, strict=False)
    match [(start, stop, axis) for start, stop, axis in ranges if start or stop < _TO_THE_END]:
        case _ if np.size(starts) != len(axes):
            return None
        case []:
            return flow
        case [(start, stop, 0)] if flow.finals[start:stop]:
            return replace(flow, finals=flow.finals[start:stop])
        case [(-1, _, flow.time_axis)] if flow.readout == "steps":
            return replace(flow, readout="padded")
    if flow.stage == 0 and not flow.readout:
        return _Flow(0, "last")  # fine for a slice of the initial state, and refused for the sequence
    return None


def _name(node: NodeProto, default: str | None = None) -> str:
    """PyTorch names a node after its module, as in /encoder/lstm/LSTM."""
    scopes = node.name.strip("/").split("/")[:-1]
    kept = [
        scope
        for scope, inner in zip(scopes, [*scopes[1:], ""], strict=False)
        if not inner.startswith(f"{scope}.")
    ]
    return ".".join(kept) or default or node.op_type.lower()
