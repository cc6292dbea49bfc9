"""First values for a constructor's arguments: from the script, and from their names."""

import ast
import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lstmdoctor.load.plain import NotPlain
from lstmdoctor.load.source import Script

_PAD = r"pad.*(id|index|token)|(^|\W)pad\W*$"
# Arguments whose guessed value cannot make a right model look wrong
SAFE = re.compile(rf"{_PAD}|(^|\.)(batch_?size|bs)$")
WINDOW = re.compile(r"(seq|sequence|window)_?(len|length|size)|window|look_?back|(n_)?time_?steps", re.I)


def script_settings(script: Script | None, parameter: inspect.Parameter) -> Any:
    """The script's config of this name, or else its class of settings, where that is plain."""
    for value in script_constant(script, parameter.name):
        return value
    for name in (parameter.annotation, parameter.name.capitalize()) if script else ():
        with suppress(NotPlain, Exception), script.project.top_level():  # type: ignore[union-attr]
            return script.project.guard(script.value(name))()  # type: ignore[union-attr]
    return None


def script_arguments(script: Script | None, name: str, signature: inspect.Signature) -> dict[str, Any]:
    """The plain values on which all of the script's own calls of `name` agree."""
    if script is None:
        return {}
    calls = []
    for statement in script.statements:
        local = {
            node.id if isinstance(node, ast.Name) else node.arg
            for node in ast.walk(statement.node)
            if isinstance(node, ast.arg) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        }
        for call in ast.walk(statement.node):
            if isinstance(call, ast.Call) and getattr(call.func, "id", None) == name:
                values: dict[str, Any] = {}
                named = [(keyword.arg, keyword.value) for keyword in call.keywords]
                for key, node in [*zip(signature.parameters, call.args, strict=False), *named]:
                    if isinstance(node, ast.Starred):
                        break
                    if not local & {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}:
                        with suppress(NotPlain, Exception):
                            value = script.evaluate(node, statement)
                            values.update({key: value} if key else value)
                calls.append(values)
    first = calls[0] if calls else {}
    return {k: v for k, v in first.items() if all(k in call and repr(call[k]) == repr(v) for call in calls)}


def script_constant(script: Script | None, name: str) -> Iterator[Any]:
    """The script's global that goes by an argument's name, if it is plain."""
    if script is None:
        return
    for key in script.bindings:
        if key.lower() == name.lower():
            with suppress(Exception):
                if not callable(value := script.value(key)) and not inspect.ismodule(value):
                    yield value


def by_name(name: str, tensors: Mapping[str, Tensor]) -> list[Any]:
    """Values to try for an argument, likeliest first; none if its name says nothing."""
    inputs = [t for key, t in tensors.items() if re.search(r"weight_ih(_l\d+)?$", key)]
    hidden = [t.shape[1] for key, t in tensors.items() if re.search(r"weight_hh(_l0)?$", key)]
    layers = [int(match[1]) + 1 for key in tensors if (match := re.search(r"weight_ih_l(\d+)$", key))]
    matrices = {key: t for key, t in tensors.items() if t.ndim == 2 and not re.search("weight_[ih]h", key)}
    tables = [t for key, t in matrices.items() if key.removesuffix("weight") + "bias" not in tensors][:1]
    outputs = [len(t) for t in matrices.values()]
    blank = [int(row) for table in tables for row in (~table.any(dim=1)).nonzero()[:1]]
    guesses: dict[str, list[Any]] = {
        r"^device$": [torch.device("cpu")],
        r"drop|^p$": [0.1],  # not 0, which would hide dropout that stays on in eval mode
        _PAD: blank or [0],
        r"^batch_first$": [True],
        r"^(use|with|is|has)_": [False, True] if tensors else [],
        r"^(batch_?size|bs)$": [1],
        r"bidir|^bi$": [any(key.endswith("_reverse") for key in tensors)] if tensors else [],
        r"matrix|pretrained|vectors|weights?$|embeddings$": [
            v for t in tables for v in (t.clone(), t.numpy())
        ],
        r"(rnn|cell|model)_?(type|name)|^(cell|mode|rnn)$": ["LSTM", "lstm", "GRU", "gru"] if tensors else [],
        r"(sizes|dims)$": [hidden, outputs[:-1]] if tensors else [],
        r"layers$": [max(layers, default=1)] if tensors else [],
        r"vocab|n_?(tok|words|chars)|num_emb": [len(t) for t in tables] + outputs[-1:],
        r"emb": [t.shape[1] for t in tables],
        r"hid|units|(lstm|rnn)_(size|dim)|d_model": hidden[:1],
        r"layer|depth": [max(layers, default=1)] if tensors else [],
        r"out|class|label|tag|target": outputs[-1:],
        r"^n?_?in|feat": [t.shape[1] for t in inputs[:1]],
    }
    words = (name.lower().rpartition(".")[2], name.lower())  # `config.hidden`, else `vocab.size`
    return next((v for word in words for pattern, v in guesses.items() if re.search(pattern, word)), [])
