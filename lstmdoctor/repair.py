"""Repairs that need no retraining: moving gate slices, and setting forget biases."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from lstmdoctor.cells import CELLS, FRAMEWORKS, LSTM
from lstmdoctor.errors import InputError, NoRecurrentLayer
from lstmdoctor.load.checkpoint import read_checkpoint
from lstmdoctor.load.formats.rewrite import Change, check_destination, rewrite
from lstmdoctor.load.formats.state import join
from lstmdoctor.load.layers import Layer, layers_of
from lstmdoctor.load.records import Checkpoint
from lstmdoctor.options import Options
from lstmdoctor.pipeline import diagnose
from lstmdoctor.results import Diagnosis


@dataclass(frozen=True)
class Source:
    """The order that a module's slices are in now."""

    order: str
    forget_offset: float = 0.0


@dataclass
class Repair:
    changes: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    before: Diagnosis | None = None
    after: Diagnosis | None = None


def repair(
    path: Path,
    out: Path,
    options: Options,
    source: str | None = None,
    forget_bias: float | None = None,
    data: Path | None = None,
) -> Repair:
    """Writes a repaired copy of `path` to `out`. `source` is a framework, or an order such as "iofg"."""
    checkpoint = read_checkpoint(path)
    code = Path(options.model.rpartition(":")[0]) if options.model else None
    check_destination(out, path, [one for one in (data, options.scale_from, code) if one])
    if forget_bias is not None and not abs(forget_bias) < torch.finfo(torch.float16).max:
        raise InputError("--forget-bias takes a finite number, such as 1")
    result = Repair()
    layers = _repairable(checkpoint, result)
    if data is not None or source is None:
        result.before = diagnose(path, data, options)
    if source is None:
        assert result.before is not None
        sources = _detected(result.before, layers, result)
    else:
        sources = _stated(source, layers, checkpoint)
    if not sources and forget_bias is None:
        hint = "--data lets labels decide, and " if data is None else ""
        raise InputError(f"nothing to repair: no foreign gate order shows in {path}; {hint}--from names one")

    changes: dict[str, Change] = {}
    for layer in layers:
        now = sources.get(layer.module, Source(layer.cell.letters))
        changes |= _changes(layer, now, forget_bias, checkpoint)
        result.changes += [line for line in _told(layer, now, forget_bias) if line not in result.changes]
    result.remarks += rewrite(path, out, changes)
    if data is not None or forget_bias is not None:
        result.after = diagnose(out, data, options)
        result.remarks += [
            f"in {finding.where}, {finding.message}; the other slices are left as they were"
            for finding in result.after.findings
            if finding.rule == "misplaced-forget-bias"
        ][:1]
    return result


def _repairable(checkpoint: Checkpoint, result: Repair) -> list[Layer]:
    layers = layers_of(checkpoint)
    left = dict(checkpoint.unexamined)
    left |= dict.fromkeys({layer.module for layer in layers if not layer.cell.keep_gate}, "it has no gates")
    left |= {
        name: "it is hand-written, so only its own code decides its gate order"
        for name, origin in checkpoint.origin.items()
        if origin == "handwritten"
    }
    if converted := {"keras", "onnx"} & set(checkpoint.origin.values()):
        title = FRAMEWORKS[converted.pop()].title
        raise InputError(
            f"{checkpoint.source} is in {title}'s own format and order; fix takes PyTorch weights"
        )
    reasons = [f"{name or 'the model'} is left as it is: {why}" for name, why in left.items()]
    layers = [layer for layer in layers if layer.module not in left]
    if not layers:
        raise (
            InputError(reasons[0])
            if reasons
            else NoRecurrentLayer(f"{checkpoint.source} holds no LSTM or GRU")
        )
    result.remarks += reasons
    return layers


def _detected(diagnosis: Diagnosis, layers: list[Layer], result: Repair) -> dict[str, Source]:
    modules = dict.fromkeys(layer.module for layer in layers)
    sources = {}
    for finding in diagnosis.findings:
        module = finding.where if finding.where in modules or len(modules) > 1 else next(iter(modules))
        if finding.rule != "gate-order" or module not in modules:
            continue
        if (order := finding.evidence["order"]) is None:
            choices = " or ".join(_choice(one, finding.evidence) for one in finding.evidence["orders"][:4])
            labels = "" if diagnosis.score else ", or give labelled --data"
            raise InputError(
                f"the evidence does not single out {finding.where}'s gate order; choose {choices}{labels}"
            )
        sources[module] = Source(order, finding.evidence["forget_offset"] or 0.0)
    if sources and (rest := [name for name in modules if name not in sources]):
        result.remarks.append(f"no foreign order shows in {', '.join(rest)}; --from reorders every module")
    return sources


def _choice(order: str, evidence: dict[str, Any]) -> str:
    name = next((name for name, known in FRAMEWORKS.items() if order in known.orders.values()), order)
    score = evidence.get("scores", {}).get(order)
    return f"--from {name}" + ("" if score is None else f" ({evidence['metric']} {score:.3f})")


def _stated(source: str, layers: list[Layer], checkpoint: Checkpoint) -> dict[str, Source]:
    name = source.lower()
    if name in FRAMEWORKS:
        orders, offset = FRAMEWORKS[name].orders, FRAMEWORKS[name].forget_offset
    else:
        letters = "".join(filter(str.isalpha, name))
        spelled = {"lstm": letters.replace("c", "g").replace("j", "g"), "gru": letters.replace("h", "n")}
        orders = {
            kind: order for kind, order in spelled.items() if sorted(order) == sorted(CELLS[kind].letters)
        }
        offset = 0.0
    if not orders:
        raise InputError(
            f"--from takes {', '.join(FRAMEWORKS)}, or an order such as iofg or zrn, not {source!r}"
        )
    sources = {
        layer.module: Source(orders[layer.cell.kind], offset if layer.cell is LSTM else 0.0)
        for layer in layers
        if layer.cell.kind in orders
    }
    if not sources:
        kind = layers[0].cell.kind.upper()
        raise InputError(f"--from {source} gives no {kind} order, and {checkpoint.source} holds only {kind}s")
    return sources


def _changes(
    layer: Layer, now: Source, forget_bias: float | None, checkpoint: Checkpoint
) -> dict[str, Change]:
    def names(*parts: str) -> list[str]:
        spellings = (
            join(layer.module, part + suffix) for part in parts for suffix in (f"_{layer.suffix}", "")
        )
        return [name for name in spellings if name in checkpoint.tensors]

    biases = names("bias_ih", "bias_hh")
    if not biases and (now.forget_offset or forget_bias is not None):
        raise InputError(f"{layer.module or 'the model'} has no biases, so it cannot hold a forget bias")
    changes = dict.fromkeys(names("weight_ih", "weight_hh"), Change(layer.cell, now.order))
    # PyTorch adds the two vectors, so the first takes the value and the second none of it.
    changes |= dict.fromkeys(biases[:1], Change(layer.cell, now.order, now.forget_offset, forget_bias))
    return changes | dict.fromkeys(
        biases[1:], Change(layer.cell, now.order, fill=None if forget_bias is None else 0.0)
    )


def _told(layer: Layer, now: Source, forget_bias: float | None) -> list[str]:
    cell, told = layer.cell, []
    if now.order != cell.letters:
        told.append(f"gates moved from {' '.join(now.order)} to {' '.join(cell.letters)}")
    if forget_bias is not None:
        told.append(f"{cell.keep_gate} bias set to {forget_bias:g} in every layer and direction")
    elif now.forget_offset:
        told.append(f"the {now.forget_offset:+g} that was added at run time is now in the forget bias")
    return [f"{layer.module or 'the model'}: {line}" for line in told or ["unchanged"]]
