"""For each row of the symptom table, a model is trained with that fault and the product names it."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import lstmdoctor
from lstmdoctor.options import Options
from lstmdoctor.rules.symptoms import SYMPTOMS
from lstmdoctor.runs.history import diagnose_run
from tests.runs.loop import Net, quadrants, save_rows, train

CASES = {}


def row(symptom, *rules):
    """The first rule is the root cause, unless there are only notes."""
    return lambda case: CASES.setdefault(case.__name__, (symptom, rules, case))


def history(folder):
    return diagnose_run(folder, None, Options())


def examined(run, *lengths):
    return lstmdoctor.examine(
        run.model, {"x": run.x, "y": run.y} | ({"lengths": lengths[0]} if lengths else {})
    )


@row("Loss never leaves its starting value", "saturated-gates", "loss-stuck")
def rate_too_high(folder):
    train(rate=10.0, watched=folder)
    return history(folder)


@row("Loss never leaves its starting value", "stale-gradients")
def never_zeroed(folder):
    train(zero=False, epochs=4, watched=folder)
    return history(folder)


@row("Loss swings, then NaN", "loss-diverged")
def exploding(folder):
    model, (x, _) = Net(outputs=1, kind=nn.RNN, nonlinearity="relu"), quadrants(384)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    save_rows(folder / "log.csv", train(model, (x, x.sum(1)[:, :1]), optimizer=optimizer, epochs=5).rows)
    return history(folder)


@row("Loss swings, then NaN", "non-finite-input", "loss-diverged")
def missing_value(folder):
    x, y = quadrants(384)
    x[7, 2, 1] = torch.nan
    train(data=(x, y), epochs=2, watched=folder)
    return history(folder)


@row("Good on training data, poor on validation", "overfitting")
def memorising(folder):
    run = train(Net(48), quadrants(192, noise=0.4), epochs=40, rate=0.02)
    save_rows(folder / "log.csv", run.rows)
    report = history(folder)
    assert (
        report.findings[0].evidence["best_epoch"] == min(run.rows, key=lambda row: row["val_loss"])["epoch"]
    )
    return report


@row("Accuracy sits on a plateau", "loss-plateau")
def only_the_recent_half_is_learned(folder):
    x = torch.randn(1536, 40, 3)
    run = train(Net(4), (x, 2 * (x[:, 0, 0] > 0) + (x[:, -1, 1] > 0)), 16, 0.03, batch=128, held_out=384)
    save_rows(folder / "log.csv", run.rows)
    torch.save(run.model.state_dict(), folder / "last.pt")
    return diagnose_run(folder, (run.x, run.y), Options())


@row("Accuracy sits on a plateau", "short-memory")
def first_step_out_of_reach(folder):
    x = torch.randn(768, 40, 3)
    return examined(train(Net(4, 2), (x, (x[:, 0, 0] > 0).long()), 5, batch=128, held_out=256))


@row("Results differ wildly between batches", "padded-readout")
def reads_the_padding(folder):
    (x, y), lengths = quadrants(384, 16), torch.randint(4, 17, (384,))
    x[torch.arange(16) >= lengths[:, None]] = 0
    return examined(train(data=(x, y)), lengths[-128:])


@row("Training is very slow", "slow-path")
def python_loop(folder):
    class Looped(Net):
        def forward(self, x):
            state = None
            for step in x.split(1, 1):
                out, state = self.lstm(step, state)
            return self.fc(out[:, 0])

    return examined(train(Looped(), quadrants(256, 20), epochs=3, rate=0.03))


@row("Gate means stay near 0.5", "untrained-weights", "flat-gates")
def decayed_to_nothing(folder):
    model = Net()
    return examined(
        train(model, optimizer=torch.optim.Adam(model.parameters(), 0.01, weight_decay=1), epochs=10)
    )


@row("Gate means stay near 0.5", "untrained-weights")
def left_out_of_the_optimizer(folder):
    model = Net()
    train(model, optimizer=torch.optim.Adam(model.fc.parameters(), 0.01), watched=folder)
    return history(folder)


@row("Packing raises an error", "pack-lengths")
def unsorted_lengths(folder):
    class Packs(Net):
        def forward(self, x, lengths=None):
            lengths = torch.full((len(x),), x.shape[1]) if lengths is None else lengths
            return self.fc(self.lstm(pack_padded_sequence(x, lengths, batch_first=True))[1][0][-1])

    return examined(train(Packs(), epochs=3), torch.randint(4, 9, (128,)))


@row("Every input gives the same state", "saturated-gates", "dead-hidden-state")
def state_stuck_at_the_rails(folder):
    x, y = quadrants(384, 20)
    model = Net(4, num_layers=2)
    return examined(train(model, (x, y[torch.randperm(384)]), rate=1.0))


@row("No better than a trivial guess", "unscaled-input", "no-skill")
def raw_readings(folder):
    x, y = quadrants(384)
    return examined(train(data=(10 * x + 1000, y), rate=0.001))


@row("The score is too good to be true", "lagged-copy")
def random_walk(folder):
    walks = torch.rand(640, 1) * 2 - 1 + 0.05 * torch.randn(640, 9).cumsum(1)
    x = torch.stack([walks[:, :-1], *0.1 * torch.randn(2, 640, 8)], 2)
    return examined(train(Net(outputs=1), (x, walks[:, -1:]), held_out=256))


@row("No better than a model without memory", "single-step")
def sequences_of_one_step(folder):
    return examined(train(data=quadrants(384, 1)))


def test_every_row_has_a_case():
    assert {symptom for symptom, *_ in CASES.values()} == {row.symptom for row in SYMPTOMS}


@pytest.mark.parametrize("name", CASES)
def test_the_fault_is_named(tmp_path, name):
    symptom, rules, case = CASES[name]
    findings = case(tmp_path).findings
    assert {finding.rule for finding in findings} >= set(rules)
    assert findings[0].rule == rules[0] or all(finding.severity == "note" for finding in findings)
    assert symptom in [finding.symptom for finding in findings if finding.rule in rules]
