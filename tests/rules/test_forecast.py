import pandas as pd
import pytest
import torch

from lstmdoctor import examine
from tests.trained import Net, faults, fit, values, windows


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


def test_a_copy_of_another_feature_than_the_targets_is_a_lagged_copy(diagnose):
    x, y = values()
    assert faults(diagnose(fit(Net(outputs=1), x, x[:, -1, 2:], steps=300), (x, y)))[0] == "lagged-copy"


def test_a_copy_is_found_in_a_forecast_of_several_steps_on_a_scale_of_its_own(diagnose):
    walk = torch.randn(1200).cumsum(0)
    x = ((walk - walk.min()) / (walk.max() - walk.min())).unfold(0, 20, 1)[:-3, :, None]
    y = ((walk - walk.mean()) / walk.std())[20:].unfold(0, 3, 1)
    assert faults(diagnose(fit(Net(1, outputs=3), x, y, steps=300, rate=0.01), (x, y)))[0] == "lagged-copy"


@pytest.mark.parametrize(("shift", "row"), [(0, "its last row"), (1, "the next row")])
def test_a_target_that_is_no_input_is_read_at_the_row_that_the_model_learned(shift, row):
    model, sensors = fit(Net(outputs=1), *values()), torch.randn(500, 3)
    level = (sensors[:, 0] + sensors[:, 0].roll(1) + sensors[:, 0].roll(2) - sensors[:, 1].roll(3)) / 2
    table = pd.DataFrame(sensors.numpy(), columns=list("abc")).assign(level=level.roll(shift).numpy())
    report = examine(model, table, window=10, target="level")
    assert report.verdict == "healthy"
    assert f"a window predicts level at {row} (change with --target)" in report.assumptions


def test_a_lagging_forecast_of_a_column_that_is_no_input_is_not_excused_by_the_last_row():
    level = torch.zeros(1200)
    for step in range(1, 1200):
        level[step] = 0.9 * level[step - 1] + 0.4 * torch.randn(())
    x, _ = windows(level)
    model = fit(Net(1, outputs=1), x, x[:, -1])
    table = pd.DataFrame({"high": level.numpy(), "close": (level + 0.02 * torch.randn(1200)).numpy()})
    assert faults(examine(model, table, window=12, columns=["high"], target="close")) == ["lagged-copy"]


def test_a_forecast_that_trails_a_copy_is_not_excused_by_its_high_r_squared(diagnose):
    x, y = windows((torch.arange(900) / 9).sin() * 1.4)
    report = diagnose(fit(Net(1, outputs=1), x, y, steps=300, rate=0.01, weight_decay=0.04), (x, y))
    assert (faults(report)[0], report.score.value > 0.9) == ("untrained-weights", True)
