"""Initialises and trains one network, and damages its weights afterwards where the case says so."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.accuracy.config import Config
from benchmarks.accuracy.datasets import DATASETS
from benchmarks.accuracy.network import Network
from benchmarks.accuracy.prepare import Part

BATCH = 32
# Written out here, so that a slip in the product's own table would show.
ORDERS = {"onnx": "iofg", "tf1": "igfo", "caffe": "ifog", "textbook": "figo", "keras": "zrn"}


def arguments(config: Config, train: Part, test: Part) -> dict[str, Any]:
    """For `network.build`."""
    dataset = DATASETS[config.dataset]
    inputs = int(max(train.x.max(), test.x.max())) + 1 if dataset.tokens else train.x.shape[-1]
    outputs = int(max(train.y.max(), test.y.max())) + 1 if train.classes and not config.one_logit else 1
    shape = {"inputs": inputs, "outputs": outputs, "tokens": dataset.tokens, "ragged": dataset.ragged}
    return {"design": config.settings(), **shape}


def loss_name(config: Config, classes: bool) -> str:
    if not classes:
        return "mse"
    if config.one_logit:
        return "bce" if config.output == "sigmoid" else "bce-logits"
    return "nll" if config.output == "log-softmax" else "cross-entropy"


def loss(name: str, out: Tensor, y: Tensor) -> Tensor:
    if name in ("cross-entropy", "nll"):
        return getattr(functional, "nll_loss" if name == "nll" else "cross_entropy")(
            out.flatten(0, -2), y.flatten()
        )
    if name == "mse":
        return functional.mse_loss(out[..., 0], y)
    binary = functional.binary_cross_entropy if name == "bce" else functional.binary_cross_entropy_with_logits
    return binary(out[..., 0].nan_to_num(), y.float())


def recurrent_parameters(network: Network) -> dict[str, Tensor]:
    return {name: value for name, value in network.named_parameters() if name.startswith(("rnn.", "upper."))}


@torch.no_grad()
def initialise(network: Network, steps: int) -> None:
    config, hidden = network.config, network.config.hidden
    for name, value in recurrent_parameters(network).items():
        value.requires_grad_(not (config.frozen and re.search(config.frozen, name)))
        if "weight_hh" in name and config.recurrent_init == "orthogonal":
            nn.init.orthogonal_(value)
        elif "weight_hh" in name and config.recurrent_init != "default":
            value.normal_(0, float(config.recurrent_init))
        if "bias" in name and (config.zero_biases or config.chrono):
            value.zero_()
        if "bias_ih" in name and config.chrono:
            value[hidden : 2 * hidden] = torch.empty(hidden).uniform_(1, steps - 1).log()
            if config.cell == "lstm":
                value[:hidden] = -value[hidden : 2 * hidden]
        if config.fill and re.search(config.fill_in, name):
            (value if config.fill_slot is None else value.chunk(4)[config.fill_slot]).fill_(config.fill)


def optimizer_for(network: Network, train: Part) -> torch.optim.Optimizer:
    """Initialises the network too."""
    config = network.config
    initialise(network, train.x.shape[1])
    parameters = [value for value in network.parameters() if value.requires_grad]
    kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[config.optimizer]
    momentum = {"momentum": 0.9} if config.optimizer == "sgd" else {}
    return kind(parameters, lr=config.rate, weight_decay=config.decay, fused=True, **momentum)


def loss_on(network: Network, part: Part, rows: Tensor) -> Tensor:
    x, lengths, y = (torch.from_numpy(values)[rows] for values in (part.x, part.lengths, part.y))
    return loss(loss_name(network.config, part.classes), answer(network, x, lengths), y)


def step(
    network: Network, optimizer: torch.optim.Optimizer, train: Part, rows: Tensor, zero: bool = True
) -> float:
    if zero:
        optimizer.zero_grad()
    (value := loss_on(network, train, rows)).backward()
    if network.config.clip:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], network.config.clip)
    optimizer.step()
    return value.item()


def fit(network: Network, train: Part) -> None:
    optimizer = optimizer_for(network, train)
    for rows in torch.randint(len(train.x), (network.config.steps, BATCH)):
        step(network, optimizer, train, rows)


def answer(network: Network, x: Tensor, lengths: Tensor) -> Tensor:
    return network(x) if type(network) is Network else network(x, lengths)


@torch.no_grad()
def damage(network: Network) -> None:
    config, parameters = network.config, recurrent_parameters(network)
    if config.order in ("tf1", "caffe"):  # these store one bias, and TF1 adds the forget gate's 1 at run time
        for name in [name for name in parameters if "bias_ih" in name]:
            second = parameters[name.replace("bias_ih", "bias_hh")]
            parameters[name].add_(second).chunk(4)[1].sub_(float(config.order == "tf1"))
            second.zero_()
    if config.order:
        own = "ifgo" if config.cell == "lstm" else "rzn"
        for value in parameters.values():
            slices = dict(zip(own, value.chunk(len(own)), strict=True))
            value.copy_(torch.cat([slices[letter] for letter in ORDERS[config.order]]))
    if config.poison == "all":
        for value in network.parameters():
            value.fill_(torch.nan)
    elif config.poison:
        matrix = [value for name, value in parameters.items() if "weight_hh" in name][-1]
        row = matrix[config.seed % len(matrix)]
        (row if config.poison == "unit" else row[:1]).fill_(
            torch.inf if config.poison == "one-inf" else torch.nan
        )
