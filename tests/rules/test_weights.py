import copy

import numpy as np
import pytest
import torch
from torch import nn

from lstmdoctor import examine
from lstmdoctor.measure import sampling
from lstmdoctor.rules.candidate import candidate_odds
from tests.trained import Net, classes, faults, fit, saved, skipped

H = 24


def filled(rows, value=1.0, names="bias", zero=False, **settings):
    model = Net(**settings)
    for name, parameter in model.lstm.named_parameters():
        if zero and "bias" in name:
            parameter.data.zero_()
        if names in name:
            parameter.data[rows] = value
    return model


def chrono():
    model = Net()
    model.lstm.bias_ih_l0.data[H : 2 * H] = torch.empty(H).uniform_(1, 50).log()
    model.lstm.bias_ih_l0.data[:H] = -model.lstm.bias_ih_l0.data[H : 2 * H]
    return model


FORGET, GRU = slice(H, 2 * H), {"kind": nn.GRU}
BIASES = {
    "default": (Net, None),
    "both vectors": (lambda: filled(FORGET), None),
    "one vector": (lambda: filled(FORGET, 3, "bias_hh"), None),
    "zeroed first": (lambda: filled(FORGET, zero=True, num_layers=2), None),
    "chrono": (chrono, None),
    "small constant": (lambda: filled(slice(None), 0.1), None),
    "update gate": (lambda: filled(FORGET, **GRU), None),
    "input, both vectors": (lambda: filled(slice(H)), "misplaced-forget-bias"),
    "input, zeroed first": (lambda: filled(slice(H), zero=True), "misplaced-forget-bias"),
    "candidate, one vector": (lambda: filled(slice(2 * H, 3 * H), names="bias_ih"), "misplaced-forget-bias"),
    "whole vector": (lambda: filled(slice(None), names="bias_ih"), "misplaced-forget-bias"),
    "GRU in quarters": (lambda: filled(slice(3 * H // 4, 3 * H // 2), **GRU), "misplaced-forget-bias"),
    "first layer": (lambda: filled(FORGET, names="bias_ih_l0", num_layers=2), "partial-forget-bias"),
}


@pytest.mark.parametrize("name", BIASES)
def test_the_initial_fill_is_read_from_trained_biases(name):
    make, expected = BIASES[name]
    assert faults(examine(fit(make(), *classes(), steps=60, rate=0.01))) == [expected] * bool(expected)


@pytest.fixture(scope="module")
def healthy():
    torch.manual_seed(0)
    return fit(Net(hidden=48), *classes(2000), steps=250, rate=0.01)


def stored_as(model, order, own="ifgo"):
    model = copy.deepcopy(model)
    for parameter in model.lstm.parameters():
        parameter.data = parameter.data.unflatten(0, (len(own), -1))[
            [own.index(gate) for gate in order]
        ].flatten(0, 1)
    return model


@pytest.mark.parametrize(
    ("order", "compatible"), [("iofg", ["iofg", "ifog"]), ("ifog", ["iofg", "ifog"]), ("igfo", ["igfo"])]
)
def test_weights_alone_show_the_candidates_slot(healthy, order, compatible):
    assert examine(stored_as(healthy, order)).findings[0].evidence["orders"] == compatible


@pytest.mark.parametrize("order", ["iofg", "igfo", "figo"])
def test_labels_name_the_order_by_either_way_in(healthy, order, tmp_path):
    model, data = stored_as(healthy, order), classes()
    for report in (examine(model, data), examine(saved(model, tmp_path), data)):
        finding = report.findings[0]
        assert (finding.rule, finding.evidence["orders"][0]) == ("gate-order", order)
        assert finding.evidence["score_reordered"] == pytest.approx(
            examine(healthy, data).score.value, abs=0.01
        )


@pytest.mark.parametrize("order", ["ifgo", "igfo", "figo"])
def test_a_model_too_large_to_try_every_order_in_full(healthy, order, monkeypatch):
    monkeypatch.setattr(sampling, "_WORK", 1)
    report = examine(stored_as(healthy, order), classes())
    assert [f.evidence["order"] for f in report.findings if f.rule == "gate-order"] == [order] * (
        order != "ifgo"
    )


def test_swapped_gru_gates_need_labels_and_say_so():
    model = stored_as(fit(Net(**GRU), *classes(2000), steps=250), "zrn", "rzn")
    assert "labelled data" in skipped(examine(model))["gate-order"]
    assert faults(examine(model, classes()))[0] == "gate-order"


@pytest.mark.parametrize("hidden", [1, 2, 4, 8, 32])
def test_random_weights_are_never_taken_for_another_order_or_a_fill(hidden):
    for _ in range(15):
        assert set(faults(examine(nn.LSTM(3, hidden, 2, bidirectional=True)))) <= {"untrained-weights"}


def test_a_nan_is_located_and_silences_what_follows(healthy):
    model = copy.deepcopy(healthy)
    model.lstm.weight_hh_l0.data[50, 3] = torch.nan
    report = examine(model, classes())
    assert faults(report) == ["non-finite-weights"]
    assert (report.findings[0].where, report.findings[0].evidence["gates"]) == ("lstm.l0", ("forget",))
    assert skipped(report)["no-skill"] == "the weights are not finite"


@pytest.mark.parametrize("initialise", [lambda weight: None, nn.init.orthogonal_])
def test_a_frozen_recurrence_is_found_and_a_briefly_trained_one_is_not(initialise):
    frozen, brief = Net(), Net()
    for model in (frozen, brief):
        initialise(model.lstm.weight_hh_l0)
    frozen.lstm.weight_hh_l0.requires_grad_(False)
    assert examine(fit(frozen, *classes(), steps=30)).findings[0].evidence["matrices"] == ["weight_hh"]
    assert faults(examine(fit(brief, *classes(), steps=30, rate=1e-3))) == []


def test_an_untrained_reverse_recurrence_betrays_the_last_step_readout():
    (finding,) = examine(fit(Net(bidirectional=True), *classes(), steps=30)).findings
    assert (finding.rule, finding.where) == ("untrained-weights", "lstm.l0_reverse")
    assert "h_n[-2]" in finding.fix


def test_an_untrained_layer_is_found_whatever_drew_its_weights():
    model = Net()
    for name, parameter in model.lstm.named_parameters():
        (nn.init.zeros_ if "bias" in name else nn.init.xavier_normal_)(parameter)
    assert faults(examine(model)) == ["untrained-weights"]
    assert faults(examine(fit(model, *classes(), steps=3, rate=1e-4))) == []


def test_weights_decayed_to_nothing():
    report = examine(fit(Net(), *classes(), weight_decay=1.0, steps=300, rate=0.005), classes())
    assert faults(report)[0] == "untrained-weights"
    assert "decayed" in report.findings[0].message


def test_a_fresh_model_gets_notes_and_no_complaint_about_training(cli):
    result = cli("check-init", "--model", "tests.trained:Net")
    assert result.status == 0
    assert "no-forget-bias" in result.out
    assert "time scale of 1." in " ".join(result.out.split())
    assert "recurrent-init" in result.out
    assert "note " not in cli("check-init", "--model", "samples.train:Classifier").out


@pytest.mark.parametrize("order", ["iofg", "ifog", "igfo"])
def test_plain_sgd_shows_the_candidate_as_the_slice_that_moved(order):
    model, (x, y) = Net(hidden=48), classes(2000)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for rows in torch.randint(len(x), (100, 48)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    assert faults(examine(model)) == []
    assert order in examine(stored_as(model, order)).findings[0].evidence["orders"]


def test_chrono_biases_in_a_foreign_order_are_no_misplaced_bias():
    model = fit(chrono(), *classes(), steps=5, rate=0.01)
    assert faults(examine(stored_as(model, "iofg")))[0] == "gate-order"


def test_a_bias_missed_in_another_module_is_a_note():
    model = nn.ModuleList(
        [fit(each, *classes(), steps=60, rate=0.01).lstm for each in (filled(FORGET), Net())]
    )
    assert [(f.rule, f.severity, f.where) for f in examine(model).findings] == [
        ("partial-forget-bias", "note", "1.l0")
    ]


def test_a_forget_bias_in_its_place_rules_out_an_order_that_scores_better():
    model, (x, _) = fit(filled(FORGET), *classes()), classes()
    assert "gate-order" not in faults(examine(model, (x, stored_as(model, "figo")(x).argmax(1))))


def test_a_small_layer_that_adamw_has_only_shrunk_is_untrained():
    model = Net(hidden=16, num_layers=2)
    start = {name: value.clone() for name, value in model.lstm.state_dict().items() if name.endswith("l1")}
    fit(model, *classes(), steps=60)
    model.lstm.load_state_dict({name: 0.9 * value for name, value in start.items()}, strict=False)
    assert [(f.rule, f.where) for f in examine(model).findings] == [("untrained-weights", "lstm.l1")]


def test_weights_that_were_clipped_to_one_bound_are_not_untrained():
    model = fit(Net(hidden=16, num_layers=2), *classes(), steps=60)
    for weight in model.lstm.parameters():
        weight.data.clamp_(-0.3, 0.3)
    assert faults(examine(model)) == []


def test_a_module_that_is_plainly_in_order_vouches_for_a_doubtful_one(healthy, monkeypatch):
    doubtful = stored_as(healthy, "iofg").lstm
    odds = np.array([0, 0, 0, 5.0])  # enough by itself, but far from certain
    monkeypatch.setattr(
        "lstmdoctor.rules.order.candidate_odds",
        lambda m: odds if m[0].layer.module == "b" else candidate_odds(m),
    )
    assert faults(examine(nn.ModuleDict({"b": doubtful})))[0] == "gate-order"
    assert "gate-order" not in faults(examine(nn.ModuleDict({"a": healthy.lstm, "b": doubtful})))
