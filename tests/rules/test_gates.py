import pytest
import torch
from torch import nn

from lstmdoctor import examine
from tests.trained import Net, changed, classes, faults, fit, saved, values


def test_too_high_a_rate_is_named_from_the_swollen_weights(diagnose):
    finding = diagnose(fit(Net(), *classes(), rate=3.0), classes()).findings[0]
    assert finding.rule == "saturated-gates"
    assert "learning rate was too high" in finding.fix


def test_too_low_a_rate(diagnose):
    finding = diagnose(fit(Net(), *classes(), rate=1e-5), classes()).findings[0]
    assert finding.rule == "untrained-weights"
    assert "Raise the learning rate" in finding.fix


def test_flat_gates_need_a_poor_score(diagnose):
    model = fit(Net(), *classes())
    for weight in (model.lstm.weight_ih_l0, model.lstm.weight_hh_l0):
        weight.data[:48] *= 0.01
    assert "flat-gates" not in faults(diagnose(fit(model, *classes(), rate=1e-4), classes()))
    model.lstm.weight_ih_l0.data *= 1e-3
    model.lstm.weight_hh_l0.data *= 0.1
    assert faults(diagnose(model, classes()))[0] == "flat-gates"


def test_gates_that_were_zeroed_are_flat_and_not_put_down_to_decay(diagnose):
    model = fit(Net(outputs=1), *values(), steps=60, rate=0.005)
    for weight in model.lstm.parameters():
        weight.data.view(4, -1)[[0, 1, 3]] = 0
    assert faults(diagnose(model, values()))[0] == "flat-gates"


@pytest.mark.parametrize(("rows", "gate"), [(slice(24), "input"), (slice(72, 96), "output")])
def test_a_jammed_gate_is_named_and_not_taken_for_another_order(diagnose, rows, gate):
    model = fit(Net(), *classes())
    model.lstm.bias_ih_l0.data[rows] = -14
    finding = diagnose(model, classes()).findings[0]
    assert (finding.rule, f"its {gate} gate is shut" in finding.message) == ("dead-hidden-state", True)


def test_a_dead_output_relu_needs_no_labels():
    model = fit(Net(head=nn.Sequential(nn.Linear(24, 1), nn.ReLU())), *values(), steps=20)
    model.fc[0].bias.data.fill_(-50)
    (finding,) = examine(model, values()[0]).findings
    assert (finding.rule, finding.where) == ("dead-hidden-state", "fc.0")


def test_a_checkpoint_whose_head_reads_the_first_layer_is_not_blamed_for_its_score(tmp_path):
    class FirstLayer(Net):
        def forward(self, x):
            return self.fc(self.lstm(x)[1][0][0])

    report = examine(saved(fit(FirstLayer(num_layers=2), *classes()), tmp_path), classes())
    assert (faults(report), report.headline) == (["untrained-weights"], "Sick: untrained-weights in lstm.l1")
    assert "h_n[0]" in report.findings[0].fix


def test_mild_saturation_counts_only_where_an_untrained_layer_does_far_better(diagnose):
    def wide(x):
        return (x + 2).repeat(1, 1, 12)

    model = fit(Net(inputs=36, hidden=8), *changed(classes, wide), steps=40, rate=0.002)
    model.lstm.weight_ih_l0.data *= 2.5
    finding = diagnose(model, changed(classes, wide)).findings[0]
    assert finding.rule == "saturated-gates"
    assert finding.evidence["share"] < 0.6 and "an untrained layer" in finding.message
    x = wide(classes()[0])
    assert not faults(diagnose(model, (x, model(x).argmax(1))))  # the same gates, on a task that they serve


def test_a_large_initialisation_is_told_from_weights_that_training_swelled(diagnose):
    model = Net(hidden=48)
    nn.init.normal_(model.lstm.weight_hh_l0, std=0.6)
    assert faults(diagnose(fit(model, *classes(), steps=60, rate=0.003), classes()))[0] == "recurrent-init"
    assert faults(examine(model)) == []
    swollen = diagnose(fit(Net(hidden=48), *classes(), rate=0.3), classes())
    assert "recurrent-init" not in [finding.rule for finding in swollen.findings]


def test_one_negative_logit_is_no_dead_relu():
    model = fit(Net(outputs=1), *values())
    model.fc.weight.data *= 1e-7
    model.fc.bias.data.fill_(-0.01)
    assert not any("ReLU" in finding.message for finding in examine(model, values()).findings)


@pytest.mark.parametrize(
    ("stuck", "every", "verdict"),
    [(0, 5, "healthy"), (9, 600, "healthy"), (9, 7, "inconclusive"), (9, 2, "sick")],
)
def test_saturated_gates_that_switch_are_excused_and_stuck_ones_need_a_good_score(
    diagnose, stuck, every, verdict
):
    """`stuck` of the 24 units are jammed, and one label in `every` is redrawn."""
    x, y = classes(600, steps=4)
    model = fit(Net(), x, y)
    for weight in model.lstm.parameters():
        weight.data *= 5
    model.lstm.bias_ih_l0.data.view(4, 24)[:, :stuck] = 40 * torch.randn(4, stuck).sign()
    answers = model(x).argmax(1)
    report = diagnose(model, (x, torch.where(torch.arange(600) % every == 0, answers.roll(1), answers)))
    assert report.verdict == verdict
    assert ("saturated-gates" in report.headline) == (verdict != "healthy")


def test_weight_decay_that_leaves_some_skill_is_named(diagnose):
    report = diagnose(fit(Net(outputs=1), *values(), steps=300, rate=0.01, weight_decay=0.05), values())
    assert (report.score.skill, faults(report)[0]) == ("yes", "untrained-weights")
    assert "spectral norm" in report.findings[0].message


def test_small_weights_are_not_put_down_to_decay_where_the_biases_show_none(diagnose):
    model = Net(outputs=1)
    nn.init.normal_(model.lstm.weight_hh_l0, std=0.005)
    report = diagnose(fit(model, *values(), steps=22, rate=0.003), values())
    assert report.layers[0].weight_growth < 0.5
    assert not any("decayed" in finding.message for finding in report.findings)


def test_a_doubt_about_decay_does_not_hide_a_reverse_layer_that_has_decayed_to_nothing(diagnose):
    x, y = classes(600)
    model = fit(Net(bidirectional=True), x, y)
    model.lstm.weight_hh_l0.data = torch.zeros(96, 24).index_fill_(0, torch.tensor([50]), 0.3)
    model.lstm.weight_hh_l0_reverse.data *= 1e-6
    model.lstm.bias_hh_l0.data = model.lstm.bias_ih_l0.data.clone()
    answers = model(x).argmax(1)
    report = diagnose(model, (x, torch.where(torch.arange(600) % 2 == 0, answers.roll(1), answers)))
    severities = {f.where: f.severity for f in report.findings if f.rule == "untrained-weights"}
    assert severities == {"lstm.l0": "note", "lstm.l0_reverse": "warning"}


def test_weights_alone_give_a_note_on_too_high_a_rate():
    (finding,) = [
        f for f in examine(fit(Net(), *classes(), rate=3.0)).findings if f.rule == "saturated-gates"
    ]
    assert (finding.severity, "times its default size" in finding.message) == ("note", True)


def test_reading_the_first_position_is_named_before_the_untrained_recurrence():
    report = examine(fit(Net(read=lambda out: out[:, 0]), *classes(), steps=40), classes())
    assert faults(report)[:2] == ["single-step", "untrained-weights"]
    assert "out[:, -1]" in report.findings[0].fix


def test_a_double_sigmoid_is_the_cause_of_the_dead_state_that_it_trains():
    model, (x, y) = Net(head=nn.Sequential(nn.Linear(24, 1), nn.Sigmoid())), values()
    y, optimizer = (y > 1.2).float(), torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(x), y).backward()
        optimizer.step()
    report = examine(model, (x, y), loss="bce-logits")
    assert faults(report)[0] == "double-softmax"
    assert {f.rule: f.caused_by for f in report.findings}["dead-hidden-state"] == "double-softmax"
