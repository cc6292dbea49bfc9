"""Saves a checkpoint again with some weights changed, and everything else as it was."""

import pickle
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from lstmdoctor.cells import Cell
from lstmdoctor.errors import InputError
from lstmdoctor.load.checkpoint import interpret, read_pickled
from lstmdoctor.load.formats import sniff
from lstmdoctor.load.formats.chain import reordered
from lstmdoctor.load.formats.effective import in_torch_terms, piece_of
from lstmdoctor.load.formats.state import Weights, as_tensor, choose, find_weights, members, walk
from lstmdoctor.load.formats.unpickle import NotSaveable
from lstmdoctor.load.writing import writing

Edit = tuple[Tensor, Tensor]  # a stored tensor, and its new values
_PLAIN = "wrote a plain state dict, without the rest of the file"


@dataclass(frozen=True)
class Change:
    """What happens to one weight or bias: its slices move, then its keep gate's slice is raised or set."""

    cell: Cell
    order: str  # that its slices are in now
    add: float = 0.0
    fill: float | None = None

    def moved(self, tensor: Tensor) -> Tensor:
        return reordered(tensor, self.order, self.cell)

    def applied(self, tensor: Tensor) -> Tensor:
        result = self.moved(tensor)
        keep = result.chunk(len(self.cell.slices))[self.cell.slices.index(self.cell.keep_gate)]
        if self.fill is not None:
            keep.fill_(self.fill)
        elif self.add:
            keep += self.add
        return result


def check_destination(out: Path, checkpoint: Path, other_inputs: list[Path]) -> None:
    if out.exists() and any(given.exists() and out.samefile(given) for given in (checkpoint, *other_inputs)):
        raise InputError(f"--out {out} is one of the inputs; name a new file")
    if out.exists() and not out.is_file():
        raise InputError(f"--out {out} is not a regular file; name a new file")
    if not out.parent.is_dir():
        raise InputError(f"--out {out}: there is no folder {out.parent}")
    foreign = {".h5", ".keras", ".onnx", ".npz"} | ({".safetensors"} - {f".{sniff.format_of(checkpoint)}"})
    if out.suffix.lower() in foreign - {checkpoint.suffix.lower()}:
        raise InputError(
            f"--out {out}: the copy keeps the format of {checkpoint.name}, so give it a like name"
        )


def rewrite(path: Path, out: Path, changes: dict[str, Change]) -> list[str]:
    """Writes the file to `out`, with `changes` made to the model's tensors. Returns remarks for the user."""
    root, kind = read_pickled(path), sniff.format_of(path)
    found = find_weights(root, path)
    model, _ = choose(found, path)
    current = interpret(root, path).tensors
    wanted = {name: changes[name].applied(t) if name in changes else t.clone() for name, t in current.items()}

    copies = [other for other in found if other.spare or other.outline == model.outline]
    edits = [edit for weights in {model, *copies} for edit in _weight_edits(weights, changes, current)]
    own = set(map(id, model.values.values()))
    strangers = [
        other for other in found if other not in copies and own.isdisjoint(map(id, other.values.values()))
    ]
    moved, dropped = _optimizer_edits(root, model, strangers, changes)
    for target, values in edits + moved:  # all are computed before any is stored, as copies may share memory
        if 0 not in target.stride():
            target.copy_(values)

    result = interpret(root, path).tensors
    if not all(_same(result[name], tensor) for name, tensor in wanted.items()):
        _save(wanted, out, kind, path)
        return [f"{_PLAIN}: its quantised, tied or parametrised weights cannot take the change in that form"]
    try:
        _save(root, out, kind, path)
    except NotSaveable as error:
        state = in_torch_terms(model.values, path)
        _save(state.stored or state.tensors, out, kind, path)
        return [f"{_PLAIN}: it holds an object ({error}) that cannot be saved again without its code"]
    remarks = ["optimizer state moved along with its weights"] if moved else []
    if dropped:
        remarks.append(
            f"optimizer state that could belong to any of several tensors starts afresh ({dropped})"
        )
    return remarks


def _same(a: Tensor, b: Tensor) -> bool:
    """To the precision of the narrowest format."""
    return torch.equal(a, b) or torch.allclose(a, b, rtol=2**-7, atol=1e-7, equal_nan=True)


def _weight_edits(weights: Weights, changes: dict[str, Change], current: dict[str, Tensor]) -> Iterator[Edit]:
    for stored_name, value in weights.values.items():
        name, piece = piece_of(stored_name)
        while name and name not in current:  # a copy may sit under a prefix
            name = name.partition(".")[2]
        if name not in changes or not isinstance(value, Tensor | np.ndarray):
            continue
        tensor, shape = as_tensor(value), current[name].shape
        if tensor.shape == shape and piece in ("", "raw", "orig"):
            yield tensor, changes[name].applied(tensor)
        elif tensor.shape[:1] == shape[:1] and (piece != "v" or tensor.shape == shape):  # masks, norms, bases
            yield tensor, changes[name].moved(tensor)


def _optimizer_edits(
    root: Any, model: Weights, strangers: list[Weights], changes: dict[str, Change]
) -> tuple[list[Edit], int]:
    """Optimizers number their parameters, so each is found by its shape and its place among like shapes.

    State that cannot be placed is removed and counted. The optimizer then starts it again.
    """
    named: dict[str, Change | None] = {}
    by_shape: dict[tuple[int, ...], dict[int, Change | None]] = defaultdict(dict)
    for weights in (model, *strangers):
        for name, value in weights.values.items():
            change = changes.get(piece_of(name)[0]) if weights is model else None
            moves = change and change.order != change.cell.letters
            named.setdefault(name, Change(change.cell, change.order) if change and moves else None)
            if isinstance(value, Tensor) and not piece_of(name)[1].endswith("mask"):
                by_shape[value.shape].setdefault(value.data_ptr(), named[name] if weights is model else None)

    edits, dropped = [], 0
    for groups, state in _parameter_states(root):
        entries: dict[tuple[int, ...], list[tuple[Any, ...]]] = defaultdict(list)
        for number, group in enumerate(groups):
            names = group.get("param_names") or [None] * len(group["params"])
            for key, name in zip(group["params"], names, strict=True):
                if tensors := [
                    t for t in members(state.get(key)).values() if isinstance(t, Tensor) and t.ndim
                ]:
                    shape = tuple(
                        map(max, zip(*(t.shape for t in tensors), strict=False))
                    )  # Adafactor's are thin
                    entries[shape].append((number, key, name, tensors))
        for shape, own in entries.items():
            candidates = list(by_shape[shape].values()) or [None]
            in_order = len(own) == len(candidates) and len({entry[0] for entry in own}) == 1
            for place, (_, key, name, tensors) in enumerate(own):
                if name in named or in_order or len(set(candidates)) == 1:
                    move = named[name] if name in named else candidates[place if in_order else 0]
                    edits += [
                        (t.detach(), move.moved(t.detach())) for t in tensors if move and len(t) == shape[0]
                    ]
                else:
                    del state[key]
                    dropped += 1
    return edits, dropped


def _parameter_states(root: Any) -> Iterator[tuple[list[dict[str, Any]], dict[Any, Any]]]:
    """Each optimizer's parameter groups and state. An average kept as a bare list is given the same form."""
    for place, item in list(walk(root)):
        if isinstance(item, dict) and isinstance(item.get("state"), dict) and "param_groups" in item:
            yield item["param_groups"], item["state"]
        elif isinstance(item, list) and place[-1:] in (("shadow_params",), ("collected_params",)):
            yield [{"params": range(len(item))}], {at: [tensor] for at, tensor in enumerate(item)}


def _save(content: Any, out: Path, kind: sniff.Format, original: Path) -> None:
    with writing(out, as_private_as=original) as stream:
        if kind == "safetensors":
            with safe_open(original, "pt") as opened:
                stream.write(save(content, opened.metadata()))
        elif kind == "pickle":
            pickle.dump(content, stream)
        else:
            torch.save(content, stream, _use_new_zipfile_serialization=kind != "legacy")
