"""The zoo's own class: the ways in which people write a recurrent model, right and wrong."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from benchmarks.accuracy.config import Config

EMBEDDING = 16


class Network(nn.Module):
    """Takes no lengths. `inputs` is the number of features, or of tokens."""

    def __init__(self, config: Config, inputs: int, outputs: int, tokens: bool) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(inputs, EMBEDDING, padding_idx=0) if tokens else None
        directions = 1 + config.bidirectional
        width = config.hidden * directions

        def recurrent(size: int, layers: int) -> nn.Module:
            return (nn.LSTM if config.cell == "lstm" else nn.GRU)(
                size,
                config.hidden,
                layers,
                batch_first=config.batching in ("batch-first", "sorted"),
                bidirectional=config.bidirectional,
                dropout=config.dropout if layers > 1 else 0,
            )

        depth = 1 if config.chained else config.layers
        self.rnn = recurrent(EMBEDDING if tokens else inputs, depth)
        upper = [recurrent(width, 1) for _ in range(config.layers - depth)]
        self.upper = upper if config.unregistered else nn.ModuleList(upper)
        self.state_shape = (depth * directions, 1, config.hidden)
        if config.state == "learned":
            self.initial = nn.Parameter(torch.zeros(self.state_shape))
        self.carried: Any = None
        if config.readout == "attention":
            self.attention = nn.Linear(width, 1)
        if config.readout == "viewed":
            width *= depth
        heads: dict[str, list[nn.Module]] = {
            "linear": [],
            "relu": [nn.ReLU()],
            "mlp": [nn.Linear(width, width), nn.ReLU()],
            "norm": [nn.LayerNorm(width)],
        }
        before = heads[config.head]
        self.dropout = nn.Dropout(config.dropout)
        self.head = nn.Sequential(*before, nn.Linear(width, outputs)) if before else nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.run(x, None)

    def run(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        config = self.config
        if config.batching == "sorted" and lengths is not None:
            lengths, order = lengths.sort(descending=True)
            x = x[order]
        steps, final = self.recur(self.embedding(x) if self.embedding else x, lengths)
        features = self.dropout(self.read(steps, final, lengths))
        if config.always_dropout:
            features = functional.dropout(features, config.always_dropout)
        out = self.head(features)
        if config.predicts_change:
            return out + (x if config.every_step else x[:, -1])[..., :1]
        if config.output == "sigmoid":
            return out.sigmoid()
        if config.output == "logits":
            return out
        return out.softmax(-1) if config.output == "softmax" else out.log_softmax(-1)

    def start(self, rows: int) -> Any:
        config, shape = self.config, (self.state_shape[0], rows, self.state_shape[2])
        if config.state == "zero":
            return None
        if config.state == "carried":
            return self.carried if self.carried is not None and self.carried[0].shape[-2] == rows else None
        if config.state == "learned":
            h, c = self.initial.expand(shape).contiguous(), torch.zeros(shape)
        else:
            h, c = config.state_std * torch.randn(2, *shape)
        return (h, c) if config.cell == "lstm" else h

    def recur(self, x: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        """The top layer's outputs, and the last module's final states."""
        config, (rows, steps, _) = self.config, x.shape
        flow: Any = x
        if config.packed and lengths is not None:
            lengths = (lengths + config.length_shift).clamp(min=0)
            flow = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=config.enforce_sorted)
        elif config.batching in ("permuted", "viewed"):
            flow = x.transpose(0, 1) if config.batching == "permuted" else x.reshape(steps, rows, -1)
        flow, state = self.rnn(flow, self.start(rows))
        if config.state == "carried":
            self.carried = tuple(s.detach() for s in state) if config.cell == "lstm" else state.detach()
        for module in self.upper:
            flow, state = module(flow)
        if config.packed:
            flow = pad_packed_sequence(flow, batch_first=True)[0]
            flow = (
                functional.pad(flow, (0, 0, 0, steps - flow.shape[1])) if config.readout == "steps" else flow
            )
        elif config.batching in ("permuted", "viewed"):
            flow = flow.transpose(0, 1)
        return flow, state[0] if config.cell == "lstm" else state

    def read(self, steps: Tensor, final: Tensor, lengths: Tensor | None) -> Tensor:
        config, readout = self.config, self.config.readout
        if readout == "steps":
            return steps
        if readout == "last" and lengths is not None:
            return steps[torch.arange(len(steps)), lengths - 1]
        if readout in ("last", "position"):
            return steps[:, -1]
        if readout == "final":
            return torch.cat([final[-2], final[-1]], -1) if config.bidirectional else final[-1]
        if readout == "first-layer":
            return final[0]
        if readout == "viewed":
            return final.view(len(steps), -1)
        real = torch.ones(*steps.shape[:2], 1, dtype=torch.bool)
        if lengths is not None and config.masked:
            real = (torch.arange(steps.shape[1]) < lengths[:, None])[..., None]
        if readout == "mean":
            return (steps * real).sum(1) / real.sum(1)
        if readout == "max":
            return steps.masked_fill(~real, -1).amax(1)
        return (steps * self.attention(steps).masked_fill(~real, -torch.inf).softmax(1)).sum(1)


class RaggedNetwork(Network):
    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:  # type: ignore[override]
        return self.run(x, lengths)


def build(design: dict[str, Any], inputs: int, outputs: int, tokens: bool, ragged: bool) -> Network:
    config = Config(**design)
    pools = config.masked and config.readout in ("mean", "max", "attention")
    takes_lengths = ragged and (config.packed or pools or config.readout == "last")
    return (RaggedNetwork if takes_lengths else Network)(config, inputs, outputs, tokens)
