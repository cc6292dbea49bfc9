"""Reported faults and their innocent look-alikes: trained, then examined from Python and the CLI."""

import json
import random
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import lstmdoctor
from tests import own_models as m

ROWS, STEPS = 150, 16


@cache
def dataset(kind):
    """Three classes of noisy sequences that drift in different directions, in several forms."""
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=ROWS)
    x = (0.8 * np.eye(3)[y][:, None] + 0.7 * rng.normal(size=(ROWS, STEPS, 3))).astype("float32")
    data = {"x": x, "y": y}
    if kind in ("right", "left", "sorted"):
        data["lengths"] = rng.integers(4, STEPS + 1, size=ROWS)
        if kind == "sorted":  # as a collate function leaves them
            data["lengths"] = -np.sort(-data["lengths"].reshape(-1, 30)).ravel()
        padding = np.arange(STEPS) >= data["lengths"][:, None]
        x[padding[:, ::-1] if kind == "left" else padding] = 0
    elif kind == "dropouts":  # a sensor that sometimes reads zero
        x[rng.random((ROWS, STEPS)) < 0.1] = 0
    elif kind == "binary":
        data["y"] = (y == 0).astype("float32")
    elif kind == "tags":  # each step's tag is the largest feature of the step before
        data["y"] = np.roll(x.argmax(2), 1, axis=1)
    elif kind == "values":
        data["y"] = 2 + x[:, -4:, 0].mean(1)
    elif kind == "future":
        waves = np.sin(rng.uniform(0, 6.3, (ROWS, 1, 1)) + 0.7 * np.arange(STEPS + 4)[:, None] + np.arange(3))
        data = {"x": waves[:, :STEPS].astype("float32"), "y": waves[:, STEPS:, :1].astype("float32")}
    elif kind in ("text", "stream"):
        text = rng.choice([1, 3], size=ROWS * (STEPS + 1), p=[0.8, 0.2]).cumsum() % m.TOKENS
        starts = np.arange(ROWS) * STEPS
        windows = text[
            (starts if kind == "stream" else rng.permutation(starts))[:, None] + np.arange(STEPS + 1)
        ]
        data = {"x": windows[:, :-1], "y": windows[:, 1:]}
    return {name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in data.items()}


def cross_entropy(out, y):
    return F.cross_entropy(out.reshape(y.numel(), -1), y.flatten())


def plain(model, batch):
    return model(batch["x"])


def with_lengths(model, batch):
    return model(batch["x"], batch["lengths"])


def with_mask(model, batch):
    return model(batch["x"], torch.arange(STEPS) < batch["lengths"][:, None])


def time_major(model, batch):
    out = model(batch["x"].transpose(0, 1))
    return out.transpose(0, 1) if out.ndim == 3 else out


def sorting(model, batch):
    order = batch["lengths"].argsort(descending=True)
    return model(batch["x"][order], batch["lengths"][order])[order.argsort()]


def halved(model, batch):
    return model(batch["x"], batch["lengths"] // 2)


def broadcast(out, y):
    """What MSELoss makes of (N, 1) against (N,)."""
    return (out - y).square().mean()


class Case(NamedTuple):
    model: type
    data: str = "fixed"
    root: str | None = None  # the root cause; None for a model to be left in peace
    says: str = ""  # in the root cause's message or fix
    call: object = plain
    loss: object = cross_entropy
    told: str | None = None  # --loss
    note: str | None = None
    steps: int = 30

    def __str__(self):
        return f"{self.model.__name__}-{self.data}-{self.root or 'fine'}"


CASES = [
    Case(m.LastStep, "right", "padded-readout"),
    Case(m.FinalState, "right", "padded-readout"),
    Case(m.LastStep),
    Case(m.LastStep, "left"),
    Case(m.UnpackThenLast, "right", "padded-readout", call=with_lengths),
    Case(m.Packed, "right", call=with_lengths),
    Case(m.Gather, "right", call=with_lengths),
    Case(m.MeanPool, "right", "padded-readout"),
    Case(m.Attention, "right", "padded-readout"),
    Case(m.Gather, "left", "padded-readout", call=with_lengths),
    Case(m.MaskedPool, "right", call=with_mask),
    Case(m.MaskedAttention, "right", call=with_lengths),
    Case(m.LastStep, "dropouts"),
    Case(m.NoBatchFirst, "fixed", "batch-mixing", "self.lstm = nn.LSTM(3, 12, ..., batch_first=True)"),
    Case(m.NoBatchFirst, "right", "batch-mixing", "batch_first=True"),
    Case(m.TimeMajorTagger, "tags", "batch-mixing", "batch_first=True"),
    Case(m.ViewOnInput, "fixed", "batch-mixing", "x.transpose(0, 1)"),
    Case(m.ViewBeforePacking, "right", "batch-mixing", "x.transpose(0, 1)", with_lengths),
    Case(m.ViewOnState, "fixed", "batch-mixing", "torch.cat([h_n[-2], h_n[-1]], dim=1)"),
    Case(m.SoftmaxOverBatch, "fixed", "batch-mixing", "after the layer"),
    Case(m.Permutes),
    Case(m.TimeMajor, call=time_major),
    Case(m.TimeMajorTagger, "tags", call=time_major),
    Case(
        m.TimeMajorViewOnState,
        "right",
        "batch-mixing",
        call=lambda model, b: model(b["x"].transpose(0, 1), b["lengths"]),
    ),
    Case(m.NeverUnsorted, "right", "batch-mixing", "never put back in order", with_lengths),
    Case(m.Unsorts, "right", call=with_lengths),
    Case(m.DemandsSorted, "sorted", call=sorting),
    Case(m.DemandsSorted, "right", "pack-lengths", "enforce_sorted=False", sorting),
    Case(m.LengthsTooLong, "right", "pack-lengths", "exceeds the number of steps", halved),
    Case(m.ConvolutionsFirst),
    Case(m.BidirectionalLast, "fixed", "bidirectional-readout", "1 of 16 steps"),
    Case(m.BottomOfStack, "fixed", "unused-layer", "lstm.l1 has no effect"),
    Case(m.OneDirection, "fixed", "unused-layer", "lstm.l0 has no effect"),
    Case(m.PlainList, "fixed", "unused-layer", "156 weights"),
    Case(m.BothDirections),
    Case(m.BidirectionalTagger, "tags"),
    Case(m.AuxiliaryHead),
    Case(m.RandomState, "fixed", "random-state", "self.lstm(x)"),
    Case(m.CarriedState, "fixed", "carried-state", "self.hidden"),
    Case(m.ResetByCaller, note="carried-state"),
    Case(m.LearnedState),
    Case(m.StatePassedIn, call=lambda model, batch: model(batch["x"], None)),
    Case(m.StepLoop, note="slow-path"),
    Case(m.Softmax, "fixed", "double-softmax", "cannot fall below 0.55", told="cross-entropy"),
    Case(m.Softmax, note="double-softmax"),
    Case(m.SoftmaxInEval, told="cross-entropy"),
    Case(m.LogSoftmax, told="cross-entropy"),
    Case(m.Sigmoid, "binary", loss=F.binary_cross_entropy, told="bce"),
    Case(m.Sigmoid, "binary", "double-softmax", loss=F.binary_cross_entropy_with_logits, told="bce-logits"),
    Case(m.DropoutInEval, "fixed", "random-output", "F.dropout(self.lstm(x)"),
    Case(m.DropoutOnOneLayer, note="ineffective-dropout"),
    Case(m.BidirectionalLanguageModel, "text", "future-leak"),
    Case(m.LanguageModel, "text"),
    Case(m.WindowAsOneStep, "fixed", "single-step"),
    Case(
        m.EncoderDecoder, "future", call=lambda model, batch: model(batch["x"], batch["y"]), loss=F.mse_loss
    ),
    Case(m.Regressor, "values", "no-skill", loss=broadcast, steps=150),
]


def train(case):
    random.seed(0)
    model, data = case.model(), dataset(case.data)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(case.steps):
        rows = torch.randperm(ROWS)[:32]
        batch = {name: tensor[rows] for name, tensor in data.items()}
        out = case.call(model, batch)
        optimizer.zero_grad()
        case.loss(out[0] if isinstance(out, tuple) else out, batch["y"]).backward()
        optimizer.step()
    return model, data


def examined(case, cli, folder):
    """The verdict and the findings, from Python and then from the command line."""
    model, data = train(case)
    report = lstmdoctor.examine(model, data, loss=case.told)
    yield report.verdict, [vars(finding) for finding in report.findings]
    torch.save(model.state_dict(), folder / "model.pt")
    lstmdoctor.save_data(folder / "data.npz", data)
    flags = ["--model", f"{m.__file__}:{case.model.__name__}", "--format", "json"]
    flags += ["--loss", case.told] if case.told else []
    run = cli("gates", folder / "model.pt", folder / "data.npz", *flags)
    assert run.status == (1 if case.root else 0), run.err or run.out[:2000]
    (printed,) = json.loads(run.out)["reports"]
    yield printed["verdict"], printed["findings"]


@pytest.mark.filterwarnings("ignore:dropout option adds dropout")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_root_cause_is_found_and_a_sound_model_is_left_in_peace(case, cli, tmp_path):
    for verdict, findings in examined(case, cli, tmp_path):
        roots = [f for f in findings if f["severity"] != "note" and not f["caused_by"]]
        assert {f["rule"] for f in roots} == {case.root} - {None}, findings
        assert verdict == ("sick" if case.root else "healthy")
        assert all(case.says in f["message"] + f["fix"] for f in roots[:1])
        assert case.note in [None, *(f["rule"] for f in findings)]


@pytest.mark.parametrize("model", [m.DeadRelu, m.DeadAfterTwoLayers])
def test_a_dead_final_relu_is_where_the_variation_dies(model, cli, tmp_path):
    case = Case(model, "values", "dead-hidden-state", loss=lambda out, y: F.mse_loss(out[:, 0], y))
    for _, findings in examined(case, cli, tmp_path):
        by_rule = {finding["rule"]: finding for finding in findings}
        assert by_rule[case.root]["where"] == "fc" and "ReLU" in by_rule[case.root]["message"]
        assert "unused-layer" not in by_rule


def test_a_script_that_trains_and_saves_at_top_level_does_neither(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, data = train(Case(m.Softmax))
    torch.save(model.state_dict(), "model.pt")
    lstmdoctor.save_data("data.npz", data)
    (tmp_path / "train.py").write_text("""
import torch, a_plotting_package
from torch import nn

class Net(nn.Module):
    def __init__(self, input_dim, hidden_dim, output_dim):
        super().__init__()
        self.lstm = nn.LSTM(input_dim, hidden_dim, batch_first=True)
        self.fc = nn.Linear(hidden_dim, output_dim)

    def forward(self, x):
        return self.fc(self.lstm(x)[0][:, -1]).softmax(1)

x, y = torch.randn(8, 5, 3), torch.randint(3, (8,))
model = Net(x.shape[2], 12, 3)
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(3):
    nn.CrossEntropyLoss()(model(x), y).backward()
    optimizer.step()
    print("epoch", epoch, file=open("log.txt", "a"))
torch.save(model.state_dict(), "model.pt")
""")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    run = cli("gates", "model.pt", "data.npz", "--model", "train.py:Net", "--format", "json")
    first = json.loads(run.out)["reports"][0]["findings"][0]
    assert (first["rule"], first["severity"]) == ("double-softmax", "warning")  # the script names its loss
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


class StatefulLanguageModel(m.LanguageModel):
    hidden = None

    def forward(self, x):
        out, self.hidden = self.lstm(self.embedding(x), self.hidden)
        return self.fc(out)


@pytest.mark.parametrize(("kind", "is_note"), [("stream", True), ("text", False)])
def test_carried_state_is_right_for_a_stream(kind, is_note):
    report = lstmdoctor.examine(StatefulLanguageModel(), dataset(kind))
    (finding,) = (f for f in report.findings if f.rule == "carried-state")
    assert (finding.severity == "note") == is_note
