import pytest
import torch

from lstmdoctor import examine
from lstmdoctor.options import Options
from lstmdoctor.preparing import Subject, examining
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
