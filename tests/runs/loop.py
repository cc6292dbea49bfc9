"""A training loop that keeps a log, with or without a fault."""

import csv
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.nn import functional

from lstmdoctor.runs.watching import watch
from tests import trained


class Net(trained.Net):
    """Sized for `quadrants`."""

    def __init__(self, hidden=16, outputs=4, **settings):
        super().__init__(3, hidden, outputs, **settings)


def quadrants(count, steps=8, noise=0.0):
    """Each class drifts towards its own quadrant. `noise` is the share of labels drawn at random."""
    y = torch.randint(4, (count,))
    drift = torch.stack([y // 2, y % 2, 0.5 + 0 * y], 1) * 2 - 1
    x = torch.randn(count, steps, 3) + 0.8 * drift[:, None]
    return x, torch.where(torch.rand(count) < noise, torch.randint(4, (count,)), y)


def train(
    model=None,
    data=None,
    epochs=12,
    rate=0.01,
    batch=32,
    held_out=128,
    optimizer=None,
    schedule=None,
    zero=True,
    watched=None,
    after_epoch=lambda epoch, model, optimizer: None,
):
    """Returns the model, the held-out data, a row for each epoch and the loss of each step."""
    model = model or Net()
    x, y = data or quadrants(384)
    count = len(x) - held_out
    optimizer = optimizer or torch.optim.Adam(model.parameters(), rate)
    scheduler = schedule and schedule(optimizer)
    criterion = functional.mse_loss if y.is_floating_point() else functional.cross_entropy
    rows, steps = [], []
    with watch(model, optimizer, watched) if watched else nullcontext() as watcher:
        for epoch in range(1, epochs + 1):
            batches = torch.randperm(count).split(batch)
            for picked in batches:
                if zero:
                    optimizer.zero_grad()
                loss = criterion(model(x[picked]), y[picked])
                loss.backward()
                optimizer.step()
                steps.append(loss.item())
                if scheduler:
                    scheduler.step()
                if watcher:
                    watcher.log(loss=loss)
            with torch.no_grad():
                answers = model(x[count:])
            row = {"epoch": epoch, "val_loss": criterion(answers, y[count:]).item()}
            if not y.is_floating_point():
                row["val_accuracy"] = (answers.argmax(1) == y[count:]).float().mean().item()
            if watcher:
                watcher.log(**row)
            rows.append({"epoch": epoch, "loss": sum(steps[-len(batches) :]) / len(batches)} | row)
            after_epoch(epoch, model, optimizer)
    return SimpleNamespace(model=model, x=x[count:], y=y[count:], rows=rows, steps=steps)


def save_rows(path, rows, **dialect):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path
