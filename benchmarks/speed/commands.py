"""Whole processes: their time against importing torch, and their memory."""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn

from benchmarks.speed.functions import fastest

SAMPLES = Path(__file__).parents[2] / "samples"
COMMAND = [sys.executable, "-m", "lstmdoctor"]


def save_model(path: Path, inputs: int, hidden: int, layers: int) -> Path:
    """A classifier that has had a few steps of training, so that every rule has work to do."""
    model = nn.ModuleDict(
        {"lstm": nn.LSTM(inputs, hidden, layers, batch_first=True), "fc": nn.Linear(hidden, 2)}
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.3 / hidden)
    for _ in range(60 if hidden < 512 else 3):
        x, y = map(torch.from_numpy, sequences(32, 20, inputs))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model["fc"](model["lstm"](x)[0][:, -1]), y).backward()
        optimizer.step()
    torch.save(model.state_dict(), path)
    return path


def sequences(rows: int, steps: int, inputs: int) -> tuple[np.ndarray, np.ndarray]:
    x = torch.randn(rows, steps, inputs).numpy()
    return x, (x[:, -5:, 0].sum(1) > 0).astype(np.int64)


def save_data(path: Path, rows: int, steps: int, inputs: int) -> Path:
    x, y = sequences(rows, steps, inputs)
    np.save(path, x) if path.suffix == ".npy" else np.savez(path, x=x, y=y)
    return path


def run(command: list[object]) -> None:
    finished = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if finished.returncode > 1:
        raise RuntimeError(finished.stderr)


def time_table(folder: Path) -> Iterator[str]:
    large = save_model(folder / "large.pt", 16, 128, 2), save_data(folder / "large.npz", 10_000, 200, 16)
    (many := folder / "many").mkdir()
    for index in range(100):
        (many / f"{index}.pt").write_bytes(large[0].read_bytes())
    commands = {
        "`gates`, the sample": ["gates", SAMPLES / "healthy.pt", SAMPLES / "vowels.npz"],
        "`gates`, 2 × 128 model, 10,000 × 200 steps": ["gates", *large],
        "the same with `--out`": ["gates", *large, "--out", folder / "report"],
        "`check-init`, one checkpoint": ["check-init", large[0]],
        "`check-init`, a folder of 100": ["check-init", many],
        "`--help`": ["--help"],
        "`explain`": ["explain"],
    }
    jobs = [partial(run, COMMAND + arguments) for arguments in commands.values()]
    floor, *times = fastest(partial(run, [sys.executable, "-c", "import torch"]), *jobs, rounds=5)
    yield f"| Command | ÷ `import torch` ({floor:.2f} s) |\n|---|---|"
    yield from (f"| {name} | {taken / floor:.2f} |" for name, taken in zip(commands, times, strict=True))


def time_and_peak(*arguments: object) -> tuple[float, float]:
    """Seconds, and the peak of resident memory in GB without the pages that are mapped from files."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        memory = process.memory_info()
        peak = max(peak, memory.rss - getattr(memory, "shared", 0))
        time.sleep(0.005)
    if process.returncode > 1:
        raise RuntimeError(f"{arguments} could not be examined")
    return time.perf_counter() - start, peak / 1e9


def memory_table(folder: Path) -> Iterator[str]:
    model = save_model(folder / "small.pt", 16, 64, 1)
    cases = {
        f"`--all` on a `.npy` of {rows:,} × 200 steps": (
            model,
            save_data(folder / f"{rows}.npy", rows, 200, 16),
            "--all",
        )
        for rows in (10_000, 100_000)
    }
    cases["3 × 1,024 model, 1,000 × 200 steps"] = (
        save_model(folder / "wide.pt", 16, 1024, 3),
        save_data(folder / "wide.npz", 1000, 200, 16),
    )
    cases["2 × 128 model, one sequence of 100,000 steps"] = (
        save_model(folder / "long.pt", 16, 128, 2),
        save_data(folder / "long.npz", 1, 100_000, 16),
    )
    yield "| `gates` on | Seconds | Peak memory |\n|---|---|---|"
    for name, arguments in cases.items():
        seconds, peak = time_and_peak("gates", *arguments)
        yield f"| {name} | {seconds:.1f} | {peak:.2f} GB |"
