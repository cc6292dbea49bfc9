"""How much longer training takes under `watch`: python -m benchmarks.speed watch"""

import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import nullcontext

import torch
from torch import nn

from lstmdoctor.runs.watching import watch

# sequences, steps, inputs, hidden size, layers; optimizer steps in one timing; timings
MODELS = {
    "small": ((32, 30, 12, 32, 1), 400, 31),
    "larger": ((32, 100, 32, 128, 2), 50, 9),
}


def _seconds(shape: tuple[int, ...], steps: int, folder: str | None) -> float:
    sequences, length, inputs, hidden, layers = shape
    torch.manual_seed(0)
    model = nn.ModuleList([nn.LSTM(inputs, hidden, layers, batch_first=True), nn.Linear(hidden, 9)])
    optimizer = torch.optim.Adam(model.parameters())
    x, y = torch.randn(sequences, length, inputs), torch.randint(9, (sequences,))
    start = time.perf_counter()
    with watch(model, optimizer, folder) if folder else nullcontext() as watcher:
        for _ in range(steps):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model[1](model[0](x)[0][:, -1]), y)
            loss.backward()
            optimizer.step()
            if watcher:
                watcher.log(loss=loss)
    return time.perf_counter() - start


def overhead() -> dict[str, float]:
    """Time with `watch` over time without, logging every step: the median of interleaved pairs."""
    ratios = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, (shape, steps, timings) in MODELS.items():
            _seconds(shape, 5, folder)
            pairs = [
                {
                    where: _seconds(shape, steps, where)
                    for where in ((None, folder), (folder, None))[timing % 2]
                }
                for timing in range(timings)
            ]
            ratios[name] = statistics.median(pair[folder] / pair[None] for pair in pairs)
    return ratios


def table() -> Iterator[str]:
    yield "| Training | Time with `watch` ÷ without |\n|---|---|"
    for name, ratio in overhead().items():
        rows, steps, inputs, hidden, layers = MODELS[name][0]
        yield f"| batches of {rows} × {steps}, {inputs}, {layers} × {hidden} | {ratio:.3f} |"
