import pandas as pd
import pytest
import torch
from torch import nn

from lstmdoctor import examine
from tests.trained import Net, changed, classes, faults, fit, saved, values, windows


@pytest.mark.parametrize("scale", [lambda x: 1000 + 300 * x, lambda x: x / 1e5])
def test_unscaled_input_is_the_root_of_its_symptoms(diagnose, scale):
    report = diagnose(fit(Net(), *changed(classes, scale), rate=0.003), changed(classes, scale))
    assert faults(report)[0] == "unscaled-input"
    assert {f.caused_by for f in report.findings[1:] if f.severity != "note"} == {"unscaled-input"}


def test_scaling_inside_forward_counts():
    class Scaling(Net):
        def forward(self, x):
            return super().forward((x - 1000) / 300)

    def raw(x):
        return 1000 + 300 * x

    assert examine(fit(Scaling(), *changed(classes, raw)), changed(classes, raw)).verdict == "healthy"


def test_unscaled_target(diagnose):
    def raw(y):
        return 900 + 300 * y

    report = diagnose(fit(Net(outputs=1), *changed(values, targets=raw)), changed(values, targets=raw))
    assert faults(report)[0] == "unscaled-target"


def test_a_head_at_its_limit_is_reported_only_if_it_tries_to_follow_the_targets_beyond(diagnose):
    x, y = changed(values, targets=lambda y: 10 + 4 * y)
    model = fit(Net(hidden=12, outputs=1), x, y, steps=300, rate=0.01)
    finding = diagnose(model, (x, y)).findings[0]
    assert (finding.rule, finding.evidence["share"] < 0.2) == ("unscaled-target", True)
    with_random_tail = model(x).detach() + 10 * (torch.arange(400) % 10 == 0)[:, None]
    assert "unscaled-target" not in faults(diagnose(model, (x, with_random_tail)))


def test_raw_data_for_a_model_trained_on_scaled_needs_no_retraining(diagnose):
    finding = diagnose(fit(Net(), *classes()), changed(classes, lambda x: 20 + 5 * x)).findings[0]
    assert (finding.rule, finding.retrain) == ("unscaled-input", False)


def test_a_relu_on_the_output_cannot_reach_negative_targets():
    model = fit(
        Net(head=nn.Sequential(nn.Linear(24, 1), nn.ReLU())), *changed(values, targets=torch.abs), steps=5
    )
    finding = examine(fit(model, *values(), rate=0.005), values()).findings[0]
    assert (finding.rule, "Remove the ReLU" in finding.fix) == ("unscaled-target", True)


def test_the_first_non_finite_value_is_named_and_the_rest_still_scored(diagnose):
    x, y = classes()
    x[7, 4, 2], x[90, 0, 0] = torch.nan, torch.inf
    report = diagnose(fit(Net(), *classes()), (x, y))
    assert faults(report) == ["non-finite-input"]
    assert "sequence 7, step 4, feature 2 is nan; 2 of 400" in report.findings[0].message
    assert report.score.samples == 398


@pytest.mark.parametrize(("unit", "verdict"), [(1, "healthy"), (100, "inconclusive")])
def test_a_tables_target_that_training_did_not_scale_like_its_inputs(unit, verdict):
    readings = 50 + 5 * torch.randn(600, 1)
    life = 8 + (readings.roll(1, 0) - 50) / 2
    x, _ = windows((readings[:, 0] - readings.mean()) / readings.std())
    model = fit(Net(1, outputs=1), x, life[12:] if unit == 1 else life[12:] / 4, steps=300)
    table = pd.DataFrame({"reading": readings[:, 0], "life": unit * life[:, 0]})
    assert (
        examine(model, table, window=12, columns="reading", target="life", scale="standard").verdict
        == verdict
    )


def test_data_on_a_smaller_scale_than_in_training_needs_no_retraining(diagnose):
    finding = diagnose(fit(Net(outputs=1), *values()), changed(values, lambda x: x / 20)).findings[0]
    assert (finding.rule, finding.retrain) == ("unscaled-input", False)


def test_large_targets_count_where_an_untrained_layer_does_far_better(diagnose):
    data = changed(values, targets=lambda y: 300 * y)
    assert faults(diagnose(fit(Net(hidden=64, outputs=1), *data, steps=100), data))[0] == "unscaled-target"


def test_moderately_large_input_that_the_model_copes_with_is_a_note(diagnose):
    x, y = changed(classes, lambda x: 15 * x)
    model = fit(Net(), x, y)
    y = torch.where(torch.rand(len(y)) < 0.2, y.roll(1), model(x).argmax(1))
    assert [(f.rule, f.severity) for f in diagnose(model, (x, y)).findings] == [("unscaled-input", "note")]


@pytest.mark.parametrize(("predictable", "found"), [(True, ["unscaled-target"]), (False, [])])
def test_a_target_that_a_larger_one_drowns(diagnose, predictable, found):
    x, y = values(600)
    y = torch.cat([y, 0.001 * (x[:, -1, 2:] if predictable else torch.randn(600, 1))], 1)
    report = diagnose(fit(Net(outputs=2), x, y), (x, y))
    assert faults(report) == found
    assert ("target 1 has a std of only" in str(report)) == predictable


def test_a_lone_target_that_is_lost_in_the_noise_of_training(diagnose):
    x, y = changed(values, targets=lambda y: y / 5000)
    assert faults(diagnose(fit(Net(outputs=1), x, y), (x, y)))[0] == "unscaled-target"


def test_a_guessed_sigmoid_that_cannot_reach_the_targets_bars_a_healthy_verdict(tmp_path):
    model = fit(Net(head=nn.Sequential(nn.Linear(24, 1), nn.Sigmoid())), *values())
    findings = examine(saved(model, tmp_path), values()).findings
    assert [(f.severity, f.unsettled) for f in findings if f.rule == "unscaled-target"] == [("note", True)]
