"""`gate_stats` and `trace`, against a plain forward pass and the hand-written step loop."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import lstmdoctor
from benchmarks.speed import by_hand

ROUNDS = 5


class Shape(NamedTuple):
    rows: int
    steps: int
    inputs: int
    layers: int
    hidden: int
    kind: str = ""  # any of: ragged, bidirectional, GRU

    def __str__(self) -> str:
        return (
            f"{self.rows:,} × {self.steps:,}, {self.inputs}, {self.layers} × {self.hidden} {self.kind}"
        ).strip()


TUNED = [
    Shape(512, 200, 32, 1, 64),
    Shape(256, 200, 128, 2, 256),
    Shape(64, 1000, 8, 2, 32),
    Shape(1, 20_000, 1, 1, 32),
    Shape(512, 200, 32, 1, 64, "ragged"),
    Shape(256, 200, 32, 2, 64, "bidirectional"),
    Shape(512, 200, 32, 1, 64, "GRU"),
    Shape(2000, 30, 5, 2, 50),
    Shape(16, 3000, 3, 1, 100),
    Shape(128, 80, 300, 1, 512),
    Shape(300, 120, 20, 2, 96, "ragged bidirectional GRU"),
    Shape(32, 50, 4, 1, 16),
    Shape(1000, 100, 10, 2, 100),
    Shape(4, 5000, 6, 2, 48),
    Shape(200, 400, 50, 1, 128, "ragged"),
    Shape(800, 60, 24, 1, 80),
    Shape(48, 700, 3, 2, 40, "GRU"),
    Shape(350, 150, 64, 1, 72, "ragged bidirectional"),
    Shape(2, 8000, 12, 1, 64),
    Shape(16, 100, 32, 2, 1024),
    Shape(24, 120, 64, 1, 640, "GRU"),
    Shape(400, 90, 16, 2, 72),
    Shape(20, 1500, 5, 1, 56, "ragged"),
    Shape(96, 500, 12, 3, 44),
    Shape(640, 70, 40, 1, 120, "GRU"),
    Shape(8, 2500, 20, 1, 80, "bidirectional"),
]
# Timed only after the schedules' constants were set.
UNTUNED = [
    Shape(700, 110, 14, 2, 88),
    Shape(220, 260, 48, 2, 150, "GRU"),
]


def fastest(*jobs: Callable[[], object], rounds: int = ROUNDS) -> list[float]:
    """Each job's best time, over rounds that take turns so that all meet the same noise."""
    times = [[] for _ in jobs]
    for _ in range(rounds):
        for job, taken in zip(jobs, times, strict=True):
            start = time.perf_counter()
            job()
            taken.append(time.perf_counter() - start)
    return [min(taken) for taken in times]


@torch.no_grad()
def row(shape: Shape) -> str:
    torch.manual_seed(0)
    kind = nn.GRU if "GRU" in shape.kind else nn.LSTM
    both = "bidirectional" in shape.kind
    module = kind(shape.inputs, shape.hidden, shape.layers, batch_first=True, bidirectional=both)
    x = torch.randn(shape.rows, shape.steps, shape.inputs)
    lengths = (
        torch.randint(shape.steps // 10, shape.steps + 1, (shape.rows,)) if "ragged" in shape.kind else None
    )
    data = x if lengths is None else {"x": x, "lengths": lengths}

    ours, theirs = lstmdoctor.gate_stats(module, data), by_hand.gate_stats(module, x, lengths)
    for name, stats in ours.items():
        torch.testing.assert_close(stats.candidate.mean, theirs[name]["candidate"]["mean"], atol=1e-4, rtol=0)

    floor, stats, loop_stats, trace, loop_trace = fastest(
        lambda: module(x if lengths is None else pack_padded_sequence(x, lengths, True, False)),
        lambda: lstmdoctor.gate_stats(module, data),
        lambda: by_hand.gate_stats(module, x, lengths),
        lambda: lstmdoctor.trace(module, x, lengths),
        lambda: by_hand.trace(module, x, lengths),
    )
    return (
        f"| {shape} | {floor * 1000:.1f} ms | {stats / floor:.2f} | {loop_stats / stats:.1f} | "
        f"{loop_trace / trace:.1f} |"
    )


def table(shapes: list[Shape] = TUNED + UNTUNED) -> Iterator[str]:
    yield (
        "| Sequences × steps, inputs, layers × hidden | Forward pass | `gate_stats` ÷ forward | Loop ÷ "
        "`gate_stats` | Loop ÷ `trace` |"
    )
    yield "|---|---|---|---|---|"
    yield from map(row, shapes)
