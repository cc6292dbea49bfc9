import copy
import io
import json
import math
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

from lstmdoctor.options import Options
from lstmdoctor.runs.history import diagnose_run
from lstmdoctor.runs.watching import watch
from tests.runs.loop import Net, quadrants, train
from tests.trained import faults


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 8, 2, batch_first=True, dropout=0.3, bidirectional=True)
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        lengths = 1 + torch.arange(len(x)) % x.shape[1]
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return self.head(self.gru(packed, torch.zeros(4, len(x), 8))[1].sum(0))


class Looped(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(3, 8), nn.Linear(8, 4)

    def forward(self, x):
        state = None
        for step in x.unbind(1):
            state = self.cell(step, state)
        return self.head(state[0])


def sampled(folder, key):
    rows = [
        json.loads(line, parse_constant=pytest.fail)
        for line in (folder / "watch.jsonl").read_text().splitlines()
    ]
    return {row["step"]: row["watch"][key] for row in rows if key in row.get("watch", {})}


def diagnose(folder, **options):
    return diagnose_run(folder, None, Options(**options))


@pytest.fixture
def loop():
    model, (x, y) = Net(), quadrants(32)
    return model, torch.optim.SGD(model.parameters(), 0.1), lambda: functional.cross_entropy(model(x), y)


@pytest.mark.parametrize("build", [lambda: Net(num_layers=2, dropout=0.3), Packed, Looped])
def test_training_is_bit_identical(tmp_path, caplog, build):
    ends = []
    for folder in (None, tmp_path):
        torch.manual_seed(1)
        run = train(build(), epochs=4, watched=folder)
        ends.append([torch.get_rng_state(), *run.model.parameters()])
    assert all(map(torch.equal, *ends))
    assert all(0 < layer["means"]["forget" if build is not Packed else "update"] < 1
               for layer in sampled(tmp_path, "layers")[32].values())  # fmt: skip
    assert not caplog.records


def test_a_parametrization_is_not_run_an_extra_time(tmp_path):
    ends = []
    for folder in (None, tmp_path):
        torch.manual_seed(1)
        model = Net()
        nn.utils.parametrize.register_parametrization(model.lstm, "weight_hh_l0", nn.Dropout(0.5))
        ends.append(list(train(model, epochs=1, watched=folder).model.parameters()))
    assert all(map(torch.equal, *ends))


def test_gate_means_match_a_hand_computed_step(tmp_path):
    model, x = Net(), torch.randn(4, 1, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model, optimizer, tmp_path):
        model(x).sum().backward()
        optimizer.step()
    lstm = model.lstm
    forget = (x @ lstm.weight_ih_l0.T + lstm.bias_ih_l0 + lstm.bias_hh_l0).chunk(4, -1)[1].sigmoid().mean()
    assert sampled(tmp_path, "layers")[1]["lstm.l0"]["means"]["forget"] == pytest.approx(
        forget.item(), abs=1e-6
    )


def test_the_model_can_be_saved_inside_the_block_and_no_hook_outlives_it(tmp_path, loop):
    model, optimizer, loss = loop
    with watch(model, optimizer, tmp_path, every=1), warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            optimizer.zero_grad()
            loss().backward()
            torch.save([model, optimizer, copy.deepcopy(model)], saved := io.BytesIO())
            assert b"lstmdoctor" not in saved.getvalue()
            optimizer.step()
    assert not nn.modules.module._global_forward_hooks
    assert not any(p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters())
    assert not optimizer._optimizer_step_pre_hooks and not optimizer._optimizer_step_post_hooks


@pytest.mark.parametrize(("scale", "fused"), [(None, False), (1024.0, False), (1e38, False), (1e38, True)])
def test_norms_are_from_before_clipping_and_after_unscaling(tmp_path, loop, scale, fused):
    model, _, loss = loop
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", scale or 1, backoff_factor=1e-33, enabled=bool(scale))
    norms = []
    with watch(model, optimizer, tmp_path, every=1) as watcher:
        for _ in range(8):
            optimizer.zero_grad()
            for _ in range(2):
                scaler.scale(1000 * loss()).backward()
            scaler.unscale_(optimizer)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01).item())
            scaler.step(optimizer)
            scaler.update()
    finite = [norm for norm in norms if math.isfinite(norm)]
    assert (len(finite) < 8) == (scale == 1e38)
    assert list(sampled(tmp_path, "gradient_norm").values()) == pytest.approx(finite, rel=1e-4)
    report = watcher.report()
    assert faults(report) == []
    assert 0.9 * min(finite) < report.details["run"]["clip_norm"] < 1.1 * max(finite)


@pytest.mark.parametrize(
    ("step_every", "zero_every", "to_none", "stale"),
    [
        (1, 1, True, False),
        (1, 1, False, False),
        (4, 4, True, False),
        (1, 999, True, True),
        (1, 10, True, True),
    ],
)
def test_stale_gradients_but_not_accumulation(tmp_path, loop, caplog, step_every, zero_every, to_none, stale):
    model, optimizer, loss = loop
    with watch(model, optimizer, tmp_path) as watcher:
        for batch in range(1, 33):
            loss().backward()
            if batch % step_every == 0:
                optimizer.step()
            if batch % zero_every == 0:
                model.zero_grad(to_none)
    assert faults(watcher.report()) == ["stale-gradients"] * stale
    assert ("zero_grad" in caplog.text) == stale


def test_gradients_left_by_another_loss_and_then_zeroed_are_not_stale(tmp_path, loop):
    model, optimizer, loss = loop
    with watch(model, optimizer, tmp_path) as watcher:
        for _ in range(5):
            loss().backward()  # as a generator's loss does to a discriminator
            optimizer.step(lambda: (optimizer.zero_grad(), loss().backward())[1])
    assert faults(watcher.report()) == []


@pytest.mark.parametrize("case", ["forgotten", "frozen", "another optimizer", "wiped"])
def test_recurrent_weights_that_are_never_updated(tmp_path, loop, case):
    model, whole, loss = loop
    optimizer = whole if case == "wiped" else torch.optim.SGD(model.fc.parameters(), 0.1)
    model.lstm.requires_grad_(case != "frozen")
    with watch(model, optimizer, tmp_path):
        for _ in range(4):
            model.zero_grad()
            loss().backward()
            if case == "wiped":
                model.zero_grad()
            optimizer.step()
            if case == "another optimizer":
                torch.optim.SGD(model.lstm.parameters(), 0.1).step()
    reasons = [(finding.rule, finding.evidence["reason"]) for finding in diagnose(tmp_path).findings]
    expected = {"forgotten": "not in the optimizer", "wiped": "no gradient"}
    assert reasons == ([("untrained-weights", expected[case])] if case in expected else [])
    assert diagnose(tmp_path, ignore=("untrained-weights",)).findings == []


@pytest.mark.parametrize("origin", ["input", "inf input", "layer", "loss", "gradient", "weights"])
def test_the_first_non_finite_value_is_traced_on_any_step(tmp_path, origin):
    model = Net(kind=nn.RNN, nonlinearity="relu") if origin == "layer" else Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch(model, optimizer, tmp_path) as watcher:
        for step in range(1, 15):
            x, y, faulty = torch.randn(32, 8, 3), torch.randn(32, 4), step == 11
            if faulty and "input" in origin:
                x[20, 3, 2] = math.nan if origin == "input" else math.inf
            if faulty and origin in ("layer", "weights"):
                model.lstm.weight_hh_l0.data.fill_(1e9 if origin == "layer" else math.nan)
            if faulty and origin == "loss":
                y[0] = math.nan
            answers = model(x)
            loss = functional.mse_loss(answers, y)
            if faulty and origin == "gradient":
                loss = loss + (0 * answers).sum().sqrt()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            watcher.log(loss=loss)
    root = watcher.report().findings[0]
    assert root.evidence["step"] == 11
    if "input" in origin:
        assert (root.rule, root.evidence["feature"]) == ("non-finite-input", 2)
    else:
        assert (root.rule, root.evidence["origin"]) == ("loss-diverged", origin)


def test_a_log_cut_off_by_a_kill_is_read_and_resumed(tmp_path):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    train(model, optimizer=optimizer, epochs=7, watched=tmp_path)
    with (tmp_path / "watch.jsonl").open("a") as file:
        file.write('{"step": 57, "lo')
    assert diagnose(tmp_path).verdict == "healthy"
    train(model, optimizer=optimizer, epochs=2, watched=tmp_path)
    assert diagnose(tmp_path).details["run"]["curves"]["train"]["x"].tolist() == list(range(1, 73))


def test_a_new_run_in_the_same_folder_is_not_blamed_for_the_old_one(tmp_path):
    train(epochs=7, zero=False, watched=tmp_path)
    assert "stale-gradients" in faults(diagnose(tmp_path))
    train(epochs=7, watched=tmp_path)
    assert diagnose(tmp_path).verdict == "healthy"


def test_version_1_logs_stay_readable(tmp_path):
    (tmp_path / "watch.jsonl").write_text(
        '{"format": "lstmdoctor-watch", "version": 1, "resumed": false}\n'
        '{"step": 1, "loss": 1.4}\n'
        '{"step": 2, "watch": {"rate": 0.1, "gradient_norm": 0.5, "update": 0.01, "stale": true}}\n'
        '{"step": 2, "loss": "NaN"}\n'
    )
    assert faults(diagnose(tmp_path)) == ["stale-gradients", "loss-diverged"]


def test_an_error_in_the_loop_passes_through(tmp_path, loop):
    model, optimizer, _ = loop
    with pytest.raises(KeyError), watch(model, optimizer, tmp_path):
        raise KeyError
    assert not nn.modules.module._global_forward_hooks
    assert diagnose(tmp_path).verdict == "inconclusive"


def test_epochs_that_count_on_continue_a_run_whose_optimizer_has_no_state(tmp_path, loop):
    model, optimizer, loss = loop
    for epochs in (range(3), range(3, 6)):
        with watch(model, optimizer, tmp_path) as watcher:
            for epoch in epochs:
                optimizer.zero_grad()
                loss().backward()
                optimizer.step()
                watcher.log(epoch=epoch, loss=1.0)
    assert len(diagnose(tmp_path).details["run"]["curves"]["train"]["y"]) == 6


def test_the_report_shows_the_curve_and_a_clipping_norm(tmp_path, loop):
    model, optimizer, loss = loop
    with watch(model, optimizer, tmp_path) as watcher:
        for _ in range(5):
            optimizer.zero_grad()
            (value := loss()).backward()
            optimizer.step()
            watcher.log(loss=value)
    report = watcher.report()
    advice = f"Suggested clipping norm: {report.details['run']['clip_norm']:g}"
    assert advice in str(report) == repr(report) and "• training" in str(report)
    assert advice in report._repr_html_()


def test_labels_are_logged_and_other_values_do_not_end_the_run(tmp_path, loop, caplog):
    model, optimizer, _ = loop
    with watch(model, optimizer, tmp_path) as watcher:
        watcher.log(epoch=1, split="train", loss=2, by_class=torch.ones(4))
        watcher.log(epoch=1, split="val", loss=3, by_class=[1, 2])
    curves = watcher.report().details["run"]["curves"]
    assert {name: curve["y"].tolist() for name, curve in curves.items()} == {"train": [2], "validation": [3]}
    assert caplog.text.count("by_class is not one number") == 1


def test_no_output_is_held_beyond_its_step(tmp_path):
    model = nn.LSTM(3, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model, optimizer, tmp_path):
        output = model(torch.randn(5, 2, 3))[0]
        output.sum().backward()
        output = weakref.ref(output)
        assert output() is not None
        optimizer.step()
        assert output() is None
