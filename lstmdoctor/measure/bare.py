"""Runs a recurrent module that is given on its own, with no model round it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lstmdoctor.options import Options


def is_bare(model: nn.Module) -> bool:
    recurrent = isinstance(model, nn.RNNBase | nn.RNNCellBase)
    return recurrent and type(model).forward.__module__.startswith("torch.")


def adapted(model: nn.Module, options: Options) -> Options:
    return replace(options, forward=run_bare) if is_bare(model) and not options.forward else options


def run_bare(model: Any, x: Tensor, lengths: Tensor, state: Any = None) -> Tensor:
    """Takes and returns batch-first sequences, and packs those that are padded on the right."""
    x = x.reshape(*x.shape[:2], -1).to(next(model.parameters()))
    if isinstance(model, nn.RNNCellBase):
        outputs = []
        for step in x.unbind(1):
            state = model(step, state)
            outputs.append(state if isinstance(state, Tensor) else state[0])
        return torch.stack(outputs, 1)
    if int(lengths.min()) < x.shape[1]:
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(model(packed, state)[0], batch_first=True, total_length=x.shape[1])[0]
    return model(x, state)[0] if model.batch_first else model(x.transpose(0, 1), state)[0].transpose(0, 1)
