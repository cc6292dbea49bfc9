import torch
from torch import nn

from tests.trained import Net, classes, faults, fit, windows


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
    assert (recent.verdict, 8 <= recent.effective_context <= 32) == ("healthy", True)


def test_short_memory_in_a_model_that_has_learned_the_recent_half(diagnose):
    def halves():
        x = torch.randn(500, 50, 3)
        return x, x[:, 0, :1] + 0.8 * x[:, -1, 1:2]

    report = diagnose(fit(Net(outputs=1), *halves(), steps=50, rate=0.005), halves())
    assert (faults(report), report.score.skill) == (["short-memory"], "yes")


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


def test_short_memory_behind_a_few_latched_units(diagnose):
    def early():
        x = torch.randn(400, 60, 3)
        return x, x[:, 0].argmax(1)

    model = fit(Net(), *early(), steps=60, rate=0.003)
    biases = model.lstm.bias_ih_l0.data.view(4, -1)
    biases[[0, 3], :2], biases[1, :2] = -15, 15  # two units keep everything, but take and show nothing
    finding = next(f for f in diagnose(model, early()).findings if f.rule == "short-memory")
    assert finding.evidence["forget_reach"] == 60
    assert "forget gates" not in finding.message


def test_weights_that_sgd_left_near_their_start_are_a_symptom_where_nothing_is_in_reach(diagnose):
    model, x = Net(), torch.randn(500, 60, 3)
    y = x[:, 0].argmax(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for rows in torch.randint(500, (40, 48)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    assert faults(diagnose(model, (x, y)))[:2] == ["short-memory", "untrained-weights"]


def test_a_huge_cell_is_a_doubt_where_an_untrained_layer_does_better(diagnose):
    x = torch.randn(400, 60, 3)
    y = x[:, -1, :1] + 0.6 * x[:, -2, 1:2]
    model = Net(outputs=1)
    model.lstm.bias_ih_l0.data.view(4, 24)[:3, :8] = 9
    report = diagnose(fit(model, x, x[:, -1, :1] + 0.15 * x[:, -2, 1:2], steps=60), (x, y))
    assert (report.verdict, "cell-growth could not be ruled out" in report.headline) == ("inconclusive", True)


def test_later_steps_that_are_harder_do_not_make_a_rising_cell_a_fault(diagnose):
    x = torch.randn(400, 16, 3)
    y = (x + 3 * torch.randn_like(x) * (torch.arange(16) > 7)[:, None]).argmax(2)
    model = Net(read=lambda out: out)
    model.lstm.bias_ih_l0.data.view(4, 24)[:3, :10] = 9
    assert diagnose(fit(model, x, y, steps=60), (x, y)).verdict == "healthy"
