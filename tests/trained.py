"""Small models, really trained, and the tasks that they learn."""

from copy import deepcopy

import torch
from torch import nn


def last_step(out):
    return out[:, -1]


class Net(nn.Module):
    def __init__(self, inputs=3, hidden=24, outputs=3, kind=nn.LSTM, head=None, read=None, **settings):
        super().__init__()
        self.lstm = kind(inputs, hidden, batch_first=True, **settings)
        self.fc = head or nn.Linear(hidden * (1 + self.lstm.bidirectional), outputs)
        self.read = read or last_step

    def forward(self, x):
        return self.fc(self.read(self.lstm(x)[0]))


def classes(rows=400, steps=10):
    """Which of three features rose the most: it takes both memory and order."""
    x = torch.randn(rows, steps, 3)
    return x, (x[:, -3:].sum(1) - x[:, -6:-3].sum(1)).argmax(1)


def values(rows=400, steps=10):
    x = torch.randn(rows, steps, 3)
    return x, (x[:, -3:, :1].sum(1) - x[:, -4, 1:2]) / 2


def windows(series, steps=12):
    cut = series.unfold(0, steps + 1, 1)
    return cut[:, :-1, None].contiguous(), cut[:, -1:].contiguous()


FITTED = {}


def fit(model, x, y, steps=150, rate=0.02, **adam):
    """Most tests run once for each way in. The same training, from the same start, is done only once."""
    with torch.no_grad(), torch.random.fork_rng():
        start = [*model.state_dict().values(), x, y, torch.get_rng_state(), model(x[:48])]
    trainable = [p.requires_grad for p in model.parameters()]
    key = (*(hash(part.detach().numpy().tobytes()) for part in start), str([steps, rate, adam, trainable]))
    if key not in FITTED:
        _train(model, x, y, steps, rate, **adam)
        FITTED[key] = deepcopy(model.state_dict()), torch.get_rng_state()
    weights, random_state = FITTED[key]
    model.load_state_dict(weights)
    torch.set_rng_state(random_state)
    return model


def _train(model, x, y, steps, rate, **adam):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate, fused=True, **adam)
    for _ in range(steps):
        rows = torch.randint(len(x), (48,))
        optimizer.zero_grad()
        output = model(x[rows])
        if y.is_floating_point():
            nn.functional.mse_loss(output, y[rows]).backward()
        else:
            nn.functional.cross_entropy(output.flatten(0, -2), y[rows].flatten()).backward()
        optimizer.step()


def saved(model, folder):
    torch.save(model.state_dict(), path := folder / "model.pt")
    return path


def faults(report):
    """The rules of the warnings and errors, in the report's order."""
    return list(dict.fromkeys(finding.rule for finding in report.findings if finding.severity != "note"))


def skipped(report):
    return {each.rule: each.reason for each in report.skipped}


def changed(task, inputs=lambda x: x, targets=lambda y: y):
    x, y = task()
    return inputs(x), targets(y)
