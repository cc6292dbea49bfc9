"""Runs a recurrent module that is given on its own, with no model round it."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lstmdoctor.load.records import Data
from lstmdoctor.options import Options


def is_bare(model: nn.Module | None) -> bool:
    recurrent = isinstance(model, nn.RNNBase | nn.RNNCellBase)
    return recurrent and type(model).forward.__module__.startswith("torch.")  # type: ignore[union-attr]


def adapted(model: nn.Module, data: Data | None, options: Options) -> Options:
    if data is None or options.forward or not is_bare(model):
        return options
    return replace(options, forward=partial(_run, packs=data.pad_side == "right"))


def _run(model: Any, x: Tensor, lengths: Tensor, packs: bool = True) -> Tensor:
    """Takes and returns batch-first sequences."""
    x = x.reshape(*x.shape[:2], -1).to(next(model.parameters()))
    if isinstance(model, nn.RNNCellBase):
        outputs, state = [], None
        for step in x.unbind(1):
            state = model(step, state)
            outputs.append(state if isinstance(state, Tensor) else state[0])
        return torch.stack(outputs, 1)
    if packs:
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(model(packed)[0], batch_first=True, total_length=x.shape[1])[0]
    return model(x)[0] if model.batch_first else model(x.transpose(0, 1))[0].transpose(0, 1)
