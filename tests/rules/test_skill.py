import numpy as np
import pytest
import torch

from lstmdoctor import examine
from lstmdoctor.measure.answers import Answers, Problem
from lstmdoctor.measure.skill import Measure, Skill, skill_of
from lstmdoctor.options import Options
from lstmdoctor.preparing import Subject, examining
from lstmdoctor.rules import harm
from tests.trained import Net, classes, faults, fit, values, windows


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


def test_notes_never_make_a_model_sick():
    x = torch.randn(200, 520, 3) + 2 * torch.randn(200, 1, 3)
    y = x.mean(1).argmax(1)
    report = examine(fit(Net(hidden=8), x[:, :20], y, steps=60), (x, y))
    assert {f.rule for f in report.findings} == {"long-sequences", "pooling-suffices"}
    assert report.verdict == "healthy"


def test_overlapping_windows_do_not_flatter_the_untrained_layer():
    """Neighbouring windows share their slowly moving target, which the inputs do not tell."""
    x, _ = windows(torch.randn(620), 20)
    y = torch.randn(12).repeat_interleave(50)[:, None]
    with examining(Subject("", module=Net(1, outputs=1)), (x, y), Options()) as exam:
        assert exam.untrained_fit.skill.gain < 0.1


def test_a_head_that_answers_the_mean_has_no_skill_and_no_dead_state(diagnose):
    x, y = values(4000)
    report = diagnose(fit(Net(outputs=1), x, y.mean().expand_as(y), rate=0.003), (x, y))
    assert faults(report)[0] == "no-skill"
    assert "view_as" in report.findings[0].fix


def test_a_mediocre_model_that_an_untrained_layer_far_outdoes_is_not_called_healthy():
    x, y = classes(1000)
    report = examine(fit(Net(), x, x[:, -1].argmax(1)), (x, y))
    assert (report.verdict, report.score.skill) == ("inconclusive", "yes")
    assert "an untrained layer" in report.headline


@pytest.mark.parametrize("place", [0, 1])
def test_the_prediction_is_found_among_quantiles(place):
    model, (x, y) = fit(Net(outputs=1), *values()), values()
    offsets = torch.tensor([0.0, 1, -1]).roll(place)
    report = examine(model, (x, y), forward=lambda model, x: model(x) + offsets)
    assert report.score.value == pytest.approx(examine(model, (x, y)).score.value)
    assert f"regression, from output {place} (change with --task)" in report.assumptions


@pytest.mark.parametrize("link", [torch.exp, torch.clone])
def test_counts_are_scored_against_rates_or_log_rates(link):
    model, (x, y) = fit(Net(outputs=1), *values()), values()
    counts = torch.poisson((2 + y / 2).exp())
    report = examine(model, (x, counts), forward=lambda model, x: link(2 + model(x) / 2))
    errors = (2 + model(x) / 2).exp() - counts
    assert report.score.value == pytest.approx(
        1 - errors.square().mean().item() / counts.var().item(), abs=0.01
    )


def skill(target, predicted, classes):
    rows, zeros = np.arange(len(target)), np.zeros(len(target))
    answers = Answers(rows, zeros, zeros, target, predicted, zeros + 1, zeros)
    return skill_of(answers, Problem("class", False, classes))


def test_balanced_accuracy_has_the_error_that_shuffling_the_labels_gives():
    random = np.random.default_rng(0)
    target, predicted = (random.choice(3, 600, p=p) for p in ([0.8, 0.1, 0.1], [0.9, 0.05, 0.05]))
    shuffled = [skill(random.permutation(target), predicted, 3).measures[0].value for _ in range(300)]
    assert skill(target, predicted, 3).measures[0].stderr == pytest.approx(np.std(shuffled), rel=0.2)


@pytest.mark.parametrize(("recall", "verdict"), [(0.5, "yes"), (0.1, "no")])
def test_class_weights_may_trade_accuracy_for_recall(recall, verdict):
    random = np.random.default_rng(0)
    target = random.integers(10, size=2000) * (random.random(2000) < 0.5)
    predicted = np.where(random.random(2000) < recall, target, random.integers(10, size=2000))
    assert harm.verdict_on(skill(target, predicted, 10)) == verdict


@pytest.mark.parametrize(("baseline", "verdict"), [(6.5, "yes"), (2.5, "unknown")])
def test_a_small_share_of_a_large_vocabularys_loss_is_skill(baseline, verdict):
    measure = Measure("cross-entropy", 0.93 * baseline, 0.01, baseline, "")
    assert harm.verdict_on(Skill([measure], 200, {}, np.zeros(0))) == verdict


def test_an_autoencoder_is_not_held_to_a_layer_without_a_bottleneck():
    x, _ = values()
    model = fit(Net(hidden=2, read=lambda out: out), x, x * torch.tensor([1.0, 1, 0]), steps=250)
    report = examine(model, (x, x))
    assert (report.verdict, report.score.value < 0.67) == ("healthy", True)


def test_several_outputs_of_which_none_is_the_prediction_are_not_blamed():
    model, (x, y) = fit(Net(outputs=1), *values()), values()
    report = examine(model, (x, y.sigmoid()), forward=lambda model, x: 3 * model(x) * torch.tensor([-1.0, 1]))
    assert (report.verdict, "none of them predicts it" in report.headline) == ("inconclusive", True)


def test_ratings_that_were_scaled_for_training_are_not_taken_for_counts():
    model, (x, y) = fit(Net(outputs=1), *values()), values()
    ratings = (2 + y).round().clamp(1, 3)
    assert (
        examine(model, (x, ratings), forward=lambda model, x: (0.5 + model(x) / 2).clamp(0, 1)).score.value
        < 0
    )
