"""Recognises cells written by hand, fused or with one Linear per gate, and gives them LSTMCell's names."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import product

import torch
from torch import Tensor

from lstmdoctor.cells import GRU, LSTM, RNN, Cell
from lstmdoctor.load.formats.state import join
from lstmdoctor.load.formats.unpickle import Record
from lstmdoctor.load.records import Checkpoint

_CANDIDATE = "candidate|cand|ctilde|cell|memory|new|tanh|c|g"
# What each of PyTorch's slices is called in a per-gate cell
_GATE_NAMES = {
    LSTM: ("input|in|i", "forget|f", f"{_CANDIDATE}|update|u|j|z|a", "output|out|o"),
    GRU: ("reset|r", "update|z|u", f"{_CANDIDATE}|hidden|htilde|n|h"),
}
_RECURRENT_NAME = re.compile(r"(?<![a-z])(w?h{1,2}|u|r)(?![a-z])|hid(den)?|rec(urrent)?(?![a-z])|state")
_INPUT_NAME = re.compile(r"(?<![a-z])(w?(x|i|in|xh|ih))(?![a-z])|input")
_CELL_NAME = re.compile(r"lstm|gru(?![a-z])|grucell|cell|gates")
_UNREAD_NAME = re.compile(r"(?<![^.])_?(conv|bi|[a-z]+_)?(lstm|gru|rnn)(_?cells?)?_?\d*(?=\.)", re.IGNORECASE)
CLEAR_FEEDBACK = 4.0  # a z-score; matrices that do not feed back stay near 1


@dataclass(frozen=True, eq=False)
class _Term:
    """A Linear, or a bare matrix or vector, or several of them stacked in PyTorch's gate order."""

    name: str
    keys: tuple[str, ...]
    weight: Tensor
    bias: Tensor | None = None
    bare: bool = False  # no Linear, so it may be applied as x @ W


@dataclass
class _Found:
    cell: Cell
    matrices: list[_Term]  # two, or one that takes input and state side by side
    vectors: list[_Term]
    fused: bool
    doubts: list[str] = field(default_factory=list)


def adopt_cells(checkpoint: Checkpoint, modules: dict[str, Record]) -> None:
    """Replaces hand-written cells in `checkpoint.tensors`. `modules` are a pickled model's, by name."""
    original = checkpoint.tensors
    replaced: dict[str, dict[str, Tensor]] = {}
    for (owner, digits), terms in _scopes(original, modules).items():
        found = _per_gate(terms) or _fused(owner, terms)
        if not found or not (parts := _parts(found)):
            continue
        keys = [key for term in found.matrices + found.vectors for key in term.keys]
        others = [term for term in terms if term.keys[0] not in keys]
        name = owner if owner and not others and not digits else join(owner, f"cell{digits}")
        rows = len(parts["weight_ih"])
        if others and (_CELL_NAME.search(owner.lower().rpartition(".")[2]) or _has_extras(others, rows)):
            found.doubts.append("it has weights beyond a plain cell's")
        if found.cell is not LSTM:
            found.doubts.append("its equations vary from author to author")
        if found.doubts:
            checkpoint.unrunnable = f"{name} is hand-written, and {found.doubts[0]}"
        checkpoint.origin[name] = "handwritten"
        if found.fused and found.cell is not RNN:
            checkpoint.unknown_order.add(name)
        sources = ", ".join(term.name for term in found.matrices)
        checkpoint.notes.append(
            f"{name} is a hand-written {found.cell.kind.upper()} cell, read from {sources}"
        )
        renamed = {join(name, part): tensor for part, tensor in parts.items()}
        replaced |= dict.fromkeys(keys, renamed)
    if replaced:
        checkpoint.stored = checkpoint.stored or original
        checkpoint.tensors = {}
        for key, tensor in original.items():
            checkpoint.tensors |= replaced.get(key, {key: tensor})
    _list_unread(checkpoint)


def _scopes(tensors: dict[str, Tensor], modules: dict[str, Record]) -> dict[tuple[str, str], list[_Term]]:
    """The terms of each module, set apart by the layer number in their names."""
    scopes: dict[tuple[str, str], list[_Term]] = defaultdict(list)
    for key, tensor in tensors.items():
        path, _, last = key.rpartition(".")
        if tensor.ndim not in (1, 2) or not tensor.is_floating_point() or _built_in(key, tensors, modules):
            continue
        if last == "bias" and path and join(path, "weight") in tensors:
            continue
        linear = last == "weight" and bool(path)
        bias = tensors.get(f"{path}.bias") if linear else None
        match = re.fullmatch(r"(?:(.*?)\.)??([^.]*(?:\.\d+)?)", path if linear else key, re.DOTALL)
        assert match
        keys = (key,) if bias is None else (key, f"{path}.bias")
        digits = "".join(re.findall(r"\d+", re.sub(r"(?<=[a-zA-Z])2(?=[a-zA-Z])", "", match[2])))
        scopes[match[1] or "", digits].append(_Term(match[2], keys, tensor, bias, not linear))
    return scopes


def _built_in(key: str, tensors: dict[str, Tensor], modules: dict[str, Record]) -> bool:
    """Whether the tensor belongs to one of PyTorch's own recurrent modules."""
    module, _, last = key.rpartition(".")
    if not re.match(r"(weight|bias)_(ih|hh|hr)", last) or re.search(r"_l\d", last):
        return bool(re.match(r"(weight|bias)_(ih|hh|hr)_l\d", last))
    if module in modules:
        return "torch.nn." in modules[module].kind or "torch.ao." in modules[module].kind
    recurrent = tensors.get(join(module, "weight_hh"))
    upright = recurrent is not None and recurrent.ndim == 2 and len(recurrent) >= recurrent.shape[1]
    paired = (join(module, "bias_ih") in tensors) == (join(module, "bias_hh") in tensors)
    return upright and paired and join(module, "bias") not in tensors


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _per_gate(terms: list[_Term]) -> _Found | None:
    for cell, spellings in _GATE_NAMES.items():
        # Names that differ only in their gate: W_xi, W_xf, W_xc and W_xo all fit "wx*".
        families: dict[tuple[str, torch.Size], dict[int, _Term]] = defaultdict(dict)
        for term in terms:
            name = re.sub(r"gate|layer|linear|(?<=cell)_?state|[\W_]", "", term.name.lower())
            for slot, words in enumerate(spellings):
                for word in words.split("|"):
                    for match in re.finditer(f"(?={word})", name):
                        pattern = f"{name[: match.start()]}*{name[match.start() + len(word) :]}"
                        families[pattern, term.weight.shape].setdefault(slot, term)
        whole = {
            tuple(family[slot] for slot in range(len(spellings))): pattern
            for (pattern, _), family in families.items()
            if len(set(family.values())) == len(spellings)
        }
        matrices = [family for family in whole if family[0].weight.ndim == 2]
        if len(matrices) not in (1, 2):
            continue
        shapes = [tuple(family[0].weight.shape) for family in matrices]
        found = _Found(cell, [], [_stacked(f, whole[f], False) for f in whole if f not in matrices], False)
        if len(shapes) == 1:
            turned = matrices[0][0].bare and shapes[0][0] > shapes[0][1]
        else:
            turned = matrices[0][0].bare and shapes[0][1] == shapes[1][1]
            if turned and shapes[0] == shapes[1]:
                found.doubts.append("its square matrices may be applied from either side")
        found.matrices = [_stacked(family, whole[family], turned) for family in matrices]
        return found
    return None


def _stacked(family: tuple[_Term, ...], pattern: str, turned: bool) -> _Term:
    weights = [term.weight.T if turned else term.weight for term in family]
    biases = [
        weight.new_zeros(len(weight)) if term.bias is None else term.bias
        for term, weight in zip(family, weights, strict=True)
    ]
    bias = torch.cat(biases) if any(term.bias is not None for term in family) else None
    return _Term(pattern, tuple(key for term in family for key in term.keys), torch.cat(weights), bias)


def _fused(owner: str, terms: list[_Term]) -> _Found | None:
    """Shapes alone would take in feed-forward and attention layers, so the names must agree."""
    in_cell = bool(_CELL_NAME.search(_words(owner).rstrip(".0123456789").rpartition(".")[2]))
    matrices = [term for term in terms if term.weight.ndim == 2]
    by_rows: dict[int, list[_Term]] = defaultdict(list)
    for term in matrices + [replace(term, weight=term.weight.T) for term in matrices if term.bare]:
        by_rows[len(term.weight)].append(term)
    widths_read = {term.weight.shape[1] for term in matrices if not term.bare}  # no layer reads raw gates
    for rows, group in by_rows.items():
        vectors = [term for term in terms if term.weight.shape == (rows,) and term.bare]
        if len(group) > 2:  # such as an embedding with as many rows
            group = [term for term in group if _state_clue(term.name)]
        if len(group) == 2 and group[0].keys != group[1].keys:
            cell = _cell_of_pair(group, in_cell)
            if cell is RNN or (cell and rows not in widths_read):
                return _Found(cell, group, vectors, True)
        elif len(group) == 1 and rows % 4 == 0 and rows not in widths_read and "gru" not in owner.lower():
            called_gates = re.search(r"gates|ifgo|ifog|iofg", _words(group[0].name))
            alone = len(terms) - len(vectors) == 1
            if (in_cell and (called_gates or alone)) or (called_gates and rows // 4 in widths_read):
                return _Found(LSTM, group, vectors, True)
    return None


def _cell_of_pair(pair: list[_Term], in_cell: bool) -> Cell | None:
    for cell, term in product((LSTM, GRU, RNN), pair):
        if term.weight.shape[1] * len(cell.slices) == len(term.weight):
            name = _words(term.name)
            if re.search("h2h|hh|h_to_h", name) or (cell is not RNN and (in_cell or _state_clue(name) > 0)):
                return cell
    return None


def _parts(found: _Found) -> dict[str, Tensor] | None:
    first = found.matrices[0]
    hidden = len(first.weight) // len(found.cell.slices)
    if len(found.matrices) == 1:
        size = first.weight.shape[1] - hidden
        if size < 1:
            return None
        readings = [
            (first.weight[:, :size], first.weight[:, size:]),
            (first.weight[:, hidden:], first.weight[:, :hidden]),
        ]
        doubt = "the state may come before or after the input"
    else:
        clues = {term: _state_clue(term.name) for term in found.matrices}
        pair = sorted(found.matrices, key=clues.__getitem__)
        readings = [
            (a.weight, b.weight) for a, b in (pair, pair[::-1]) if b.weight.shape == (len(a.weight), hidden)
        ]
        if clues[pair[1]] - clues[pair[0]] > 1:
            readings = readings[:1]
        doubt = "either of its square matrices may be the recurrent one"
    if not readings:
        return None
    if len(readings) == 2:
        clear = [reading for reading in readings if _self_feedback(reading[1]) > CLEAR_FEEDBACK]
        if len(clear) == 1:
            readings = clear
        else:
            found.doubts.append(doubt)
    parts = {"weight_ih": readings[0][0].contiguous(), "weight_hh": readings[0][1].contiguous()}
    ordered = sorted(found.matrices, key=lambda term: term.weight is readings[0][1])
    biases = [term.bias for term in ordered if term.bias is not None] + [
        term.weight for term in found.vectors
    ]
    if len(biases) > 2 or any(bias.shape != (len(first.weight),) for bias in biases):
        return None
    if biases:
        parts |= {"bias_ih": biases[0], "bias_hh": biases[1] if biases[1:] else torch.zeros_like(biases[0])}
    return parts


def _state_clue(name: str) -> int:
    """How surely the name means the recurrent matrix. Authors disagree on which of U and W that is."""
    words = _words(name)
    if _INPUT_NAME.search(words):
        return -2
    if re.search(r"(?<![a-z])u(?![a-z])", words):
        return 1
    return 2 if _RECURRENT_NAME.search(words) else 0


def _self_feedback(weight: Tensor) -> float:
    """Training gives a unit's weight to itself a common sign, which shows on a recurrent block's diagonal."""
    hidden = weight.shape[1]
    diagonals = weight.reshape(-1, hidden, hidden).diagonal(dim1=1, dim2=2).double()
    score = float((diagonals.sum(1).abs() / diagonals.norm(dim=1)).max())
    return 0.0 if math.isnan(score) else score


def _has_extras(others: list[_Term], rows: int) -> bool:
    """Peepholes, or a norm over the gates."""
    peephole = re.compile(r"peep|^[wpv]_?c?[ifo]$|^[wpv]_?[ifo]c$")
    return any(term.weight.shape == (rows,) or peephole.search(term.name.lower()) for term in others)


def _list_unread(checkpoint: Checkpoint) -> None:
    """Modules that are named as recurrent, and hold no cell that could be read."""
    named: dict[str, list[str]] = defaultdict(list)
    for key in checkpoint.tensors:
        if match := _UNREAD_NAME.search(key):
            named[key[: match.end()]].append(key)
    for module, keys in named.items():
        if any("weight_hh" in key for key in keys) or re.search(
            r"(fc|linear|post|pre|to|after)_[^.]*$", module
        ):
            continue
        if any(checkpoint.tensors[key].ndim > 2 for key in keys):
            checkpoint.unexamined[module] = "its gates are convolutions"
        elif any(checkpoint.tensors[key].ndim == 2 for key in keys):
            checkpoint.unexamined[module] = "its weights fit no LSTM, GRU or RNN cell"
