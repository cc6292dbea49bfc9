import pandas as pd
import pytest
import torch
from torch import nn

from lstmdoctor import examine
from lstmdoctor.options import Options
from lstmdoctor.preparing import Subject, examining
from samples.train import Classifier
from tests.trained import Net, classes, faults, fit, saved, skipped, values, windows


@pytest.fixture(params=["own class", "checkpoint"])
def diagnose(request, tmp_path):
    return lambda model, data: examine(
        model if request.param == "own class" else saved(model, tmp_path), data
    )


def changed(task, inputs=lambda x: x, targets=lambda y: y):
    x, y = task()
    return inputs(x), targets(y)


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


def test_chaotic_weights_explode_the_gradient(diagnose):
    model = Net(hidden=48)
    nn.init.normal_(model.lstm.weight_hh_l0, std=1.5)
    finding = diagnose(fit(model, *classes(steps=60), steps=30, rate=1e-3), classes(steps=60)).findings[0]
    assert finding.rule == "exploding-gradient"
    assert finding.evidence["growth"] > 100


def test_short_memory_is_reported_only_where_the_answer_is_out_of_reach(diagnose):
    def early():
        x = torch.randn(400, 60, 3)
        return x, x[:, 0].argmax(1)

    assert faults(diagnose(fit(Net(), *early(), steps=60, rate=0.003), early()))[0] == "short-memory"
    recent = diagnose(fit(Net(), *classes(steps=60), steps=100), classes(steps=60))
    assert (recent.verdict, recent.effective_context) in [("healthy", 8), ("healthy", 16), ("healthy", 32)]


def test_short_memory_in_a_model_that_has_learned_the_recent_half(diagnose):
    def halves():
        x = torch.randn(500, 50, 3)
        return x, x[:, 0, :1] + 0.8 * x[:, -1, 1:2]

    report = diagnose(fit(Net(outputs=1), *halves(), steps=50, rate=0.005), halves())
    assert (faults(report), report.score.skill) == (["short-memory"], "yes")


def test_lagged_copy_against_a_real_forecast(diagnose):
    walk = torch.randn(1200).cumsum(0)
    walk = windows((walk - walk.mean()) / walk.std())
    report = diagnose(fit(Net(1, outputs=1), *walk), walk)
    assert faults(report) == ["lagged-copy"]
    assert report.score.value > 0.9
    wave = windows((torch.arange(600) / 4).sin() + 0.01 * torch.randn(600))
    assert diagnose(fit(Net(1, outputs=1), *wave), wave).verdict == "healthy"


@pytest.mark.parametrize("seed", range(4))
def test_a_forecaster_on_a_drifting_walk_is_a_lagged_copy_and_not_another_gate_order(diagnose, seed):
    torch.manual_seed(seed)
    walk = (0.05 + torch.randn(900)).cumsum(0)
    walk = (walk - walk[:700].min()) / (walk[:700].max() - walk[:700].min())
    model = fit(Net(1, outputs=1), *windows(walk[:700]), rate=0.005)
    report = diagnose(model, windows(walk[700:]))
    # Far outside the training range R² is negative, for which a guessed head is not blamed.
    excused = report.source.endswith(".pt") and report.score.value < 0
    assert faults(report)[:1] == ([] if excused else ["lagged-copy"])


def test_a_copy_is_found_where_the_targets_have_a_scale_of_their_own(diagnose):
    walk = torch.randn(900).cumsum(0)
    x, y = windows((walk - walk.mean()) / walk.std())
    assert faults(diagnose(fit(Net(1, outputs=1), x, 0.5 * y + 1), (x, 0.5 * y + 1))) == ["lagged-copy"]


def test_a_model_that_was_taught_to_copy_is_a_lagged_copy_even_of_noise(diagnose):
    x, y = windows(torch.randn(600))
    assert faults(diagnose(fit(Net(1, outputs=1), x, x[:, -1]), (x, y)))[0] == "lagged-copy"


def test_a_target_inside_its_own_window(diagnose):
    x, _ = windows(torch.randn(500))
    (finding,) = diagnose(fit(Net(1, outputs=1), x, x[:, -1]), (x, x[:, -1])).findings
    assert (finding.rule, "nothing to forecast" in finding.message) == ("lagged-copy", True)


def test_raw_data_for_a_model_trained_on_scaled_needs_no_retraining(diagnose):
    finding = diagnose(fit(Net(), *classes()), changed(classes, lambda x: 20 + 5 * x)).findings[0]
    assert (finding.rule, finding.retrain) == ("unscaled-input", False)


def test_a_relu_on_the_output_cannot_reach_negative_targets():
    model = fit(
        Net(head=nn.Sequential(nn.Linear(24, 1), nn.ReLU())), *changed(values, targets=torch.abs), steps=5
    )
    finding = examine(fit(model, *values(), rate=0.005), values()).findings[0]
    assert (finding.rule, "Remove the ReLU" in finding.fix) == ("unscaled-target", True)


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


def test_rounding_in_bfloat16_is_no_padded_readout(samples):
    model = Classifier()
    model.load_state_dict(torch.load(samples / "healthy.pt"))
    assert examine(model.bfloat16(), samples / "vowels.npz").verdict == "healthy"


def test_cell_growth_on_sequences_longer_than_in_training(diagnose):
    wave = (torch.arange(900) / 4).sin()
    model = Net(1, outputs=1)
    model.lstm.bias_ih_l0.data[24:48] = 8
    fit(model, *windows(wave, 8), rate=0.01)
    assert diagnose(model, windows(wave, 8)).verdict == "healthy"
    assert faults(diagnose(model, windows(wave, 200)))[0] == "cell-growth"


def test_a_counting_cell_is_left_in_peace(diagnose):
    def counts():
        x = torch.rand(400, 40, 1).round()
        return x, (x.sum(1) - 20) / 3

    model = Net(1, outputs=1)
    model.lstm.bias_ih_l0.data[24:48] = 8
    assert diagnose(fit(model, *counts(), steps=250), counts()).verdict == "healthy"


def test_the_first_non_finite_value_is_named_and_the_rest_still_scored(diagnose):
    x, y = classes()
    x[7, 4, 2], x[90, 0, 0] = torch.nan, torch.inf
    report = diagnose(fit(Net(), *classes()), (x, y))
    assert faults(report) == ["non-finite-input"]
    assert "sequence 7, step 4, feature 2 is nan; 2 of 400" in report.findings[0].message
    assert report.score.samples == 398


def test_no_skill_is_said_of_the_own_class_and_never_on_a_few_samples():
    model, (x, y) = fit(Net(), *classes()), classes()
    assert faults(examine(model, (x, y.roll(1)))) == ["no-skill"]
    assert examine(model, (x[:9], y[:9].roll(1))).verdict == "inconclusive"
    assert examine(model, x).verdict == "inconclusive"


def test_skewed_classes_are_scored_by_auc_as_counted_over_pairs():
    def rare():
        x, y = values(1500)
        return x, (y[:, 0] + torch.randn(1500) > 2).long()

    model, (x, y) = fit(Net(outputs=2), *rare()), rare()
    margin = model(x).diff()[:, 0]
    report = examine(model, (x, y))
    assert (report.verdict, report.score.metric) == ("healthy", "AUC")
    assert report.score.value == pytest.approx(
        (margin[y == 1][:, None] > margin[y == 0]).float().mean().item(), abs=1e-4
    )


def test_a_tie_over_the_padding_is_skipped_with_its_stake(tmp_path):
    def ragged():
        x, lengths = torch.randn(300, 8, 3), torch.randint(7, 9, (300,))
        x[lengths == 7, 7] = 0
        return x, lengths, x.sum(1).argmax(1)

    x, _, y = ragged()
    report = examine(
        saved(fit(Net(), x, y), tmp_path), dict(zip(("x", "lengths", "y"), ragged(), strict=True))
    )
    assert faults(report) == []
    assert "predictions depend on the padding" in skipped(report)["padded-readout"]


def test_unpadded_sequences_are_run_unpadded():
    model, (x, y) = fit(Net(), *classes()), classes(steps=30)
    sequences = [row[-int(length) :] for row, length in zip(x, torch.randint(8, 31, (400,)), strict=True)]
    right = torch.stack([model(row[None])[0].argmax() for row in sequences]) == y
    report = examine(model, list(zip(sequences, y, strict=True)))
    assert report.verdict == "healthy"
    assert report.score.value == pytest.approx(right.float().mean().item())


def test_notes_never_make_a_model_sick():
    x = torch.randn(200, 520, 3) + 2 * torch.randn(200, 1, 3)
    y = x.mean(1).argmax(1)
    report = examine(fit(Net(hidden=8), x[:, :20], y, steps=60), (x, y))
    assert {f.rule for f in report.findings} == {"long-sequences", "pooling-suffices"}
    assert report.verdict == "healthy"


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


def test_overlapping_windows_do_not_flatter_the_untrained_layer():
    """Neighbouring windows share their slowly moving target, which the inputs do not tell."""
    x, _ = windows(torch.randn(620), 20)
    y = torch.randn(12).repeat_interleave(50)[:, None]
    with examining(Subject("", module=Net(1, outputs=1)), (x, y), Options()) as exam:
        assert exam.untrained_fit.skill.gain < 0.1


def test_a_large_initialisation_is_told_from_weights_that_training_swelled(diagnose):
    model = Net(hidden=48)
    nn.init.normal_(model.lstm.weight_hh_l0, std=0.6)
    assert faults(diagnose(fit(model, *classes(), steps=60, rate=0.003), classes()))[0] == "recurrent-init"
    assert faults(examine(model)) == []
    swollen = diagnose(fit(Net(hidden=48), *classes(), rate=0.3), classes())
    assert "recurrent-init" not in [finding.rule for finding in swollen.findings]


def test_a_head_that_answers_the_mean_has_no_skill_and_no_dead_state(diagnose):
    x, y = values(4000)
    report = diagnose(fit(Net(outputs=1), x, y.mean().expand_as(y), rate=0.003), (x, y))
    assert faults(report)[0] == "no-skill"
    assert "view_as" in report.findings[0].fix


def test_a_copy_of_another_feature_than_the_targets_is_a_lagged_copy(diagnose):
    x, y = values()
    assert faults(diagnose(fit(Net(outputs=1), x, x[:, -1, 2:], steps=300), (x, y)))[0] == "lagged-copy"


def test_a_copy_is_found_in_a_forecast_of_several_steps_on_a_scale_of_its_own(diagnose):
    walk = torch.randn(1200).cumsum(0)
    x = ((walk - walk.min()) / (walk.max() - walk.min())).unfold(0, 20, 1)[:-3, :, None]
    y = ((walk - walk.mean()) / walk.std())[20:].unfold(0, 3, 1)
    assert faults(diagnose(fit(Net(1, outputs=3), x, y, steps=300, rate=0.01), (x, y)))[0] == "lagged-copy"


def test_one_negative_logit_is_no_dead_relu():
    model = fit(Net(outputs=1), *values())
    model.fc.weight.data *= 1e-7
    model.fc.bias.data.fill_(-0.01)
    assert not any("ReLU" in finding.message for finding in examine(model, values()).findings)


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


def test_a_mediocre_model_that_an_untrained_layer_far_outdoes_is_not_called_healthy():
    x, y = classes(1000)
    report = examine(fit(Net(), x, x[:, -1].argmax(1)), (x, y))
    assert (report.verdict, report.score.skill) == ("inconclusive", "yes")
    assert "an untrained layer" in report.headline


@pytest.mark.parametrize(("short", "found"), [(0, []), (1, ["padded-readout"])])
def test_lengths_that_are_packed_one_short(short, found):
    class Packing(Net):
        def forward(self, x, lengths):
            packed = nn.utils.rnn.pack_padded_sequence(x, lengths - short, True, False)
            return self.fc(self.lstm(packed)[1][0][-1])

    x, lengths = torch.randn(300, 10, 3), torch.randint(4, 11, (300,))
    x[torch.arange(10) >= lengths[:, None]] = 0
    model = Packing()
    model.load_state_dict(fit(Net(), *classes()).state_dict())
    assert faults(examine(model, {"x": x, "lengths": lengths, "y": model(x, lengths).argmax(1)})) == found


def test_moderately_large_input_that_the_model_copes_with_is_a_note(diagnose):
    x, y = changed(classes, lambda x: 15 * x)
    model = fit(Net(), x, y)
    y = torch.where(torch.rand(len(y)) < 0.2, y.roll(1), model(x).argmax(1))
    assert [(f.rule, f.severity) for f in diagnose(model, (x, y)).findings] == [("unscaled-input", "note")]
