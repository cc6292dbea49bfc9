import pytest
import torch
from torch import nn

from lstmdoctor import examine
from tests.trained import Net, classes, faults, fit, saved, skipped, values, windows


def mlp(*middle):
    return nn.Sequential(nn.Linear(24, 16), *middle, nn.Linear(16, 1))


class Attending(Net):
    def __init__(self):
        super().__init__(outputs=1)
        self.attention = nn.Sequential(nn.Linear(24, 8), nn.Tanh(), nn.Linear(8, 1, bias=False))

    def forward(self, x):
        out = self.lstm(x)[0]
        return self.fc((out * self.attention(out).softmax(1)).sum(1))


class NamelessAttention(Net):
    def __init__(self):
        super().__init__(outputs=1)
        del self.fc
        self.w, self.v, self.fc = nn.Linear(24, 24), nn.Linear(24, 1, bias=False), nn.Linear(24, 1)

    def forward(self, x):
        out = self.lstm(x)[0]
        return self.fc((out * self.v(self.w(out).tanh()).softmax(1)).sum(1))


class PredictsChange(Net):
    def forward(self, x):
        return super().forward(x) + x[:, -1, :1]


class Chained(nn.Module):
    """Defined in the reverse of its running order."""

    def __init__(self):
        super().__init__()
        self.out, self.upper, self.lower = nn.Linear(12, 1), nn.GRU(20, 12), nn.LSTMCell(3, 20)

    def forward(self, x):
        state, steps = None, []
        for step in x.unbind(1):
            state = self.lower(step, state)
            steps.append(state[0])
        return self.out(self.upper(torch.stack(steps))[0][-1])


MODELS = {
    "relu before the head": lambda: Net(outputs=1, read=lambda out: out[:, -1].relu()),
    "mean": lambda: Net(outputs=1, read=lambda out: out.mean(1)),
    "max": lambda: Net(outputs=1, read=lambda out: out.amax(1)),
    "sum": lambda: Net(outputs=1, read=lambda out: out.sum(1)),
    "flattened": lambda: Net(head=nn.Linear(240, 1), read=lambda out: out.flatten(1)),
    "tanh inside": lambda: Net(head=mlp(nn.Tanh())),
    "batch norm inside": lambda: Net(head=mlp(nn.BatchNorm1d(16), nn.ReLU())),
    "batch norm after the relu": lambda: Net(head=mlp(nn.ReLU(), nn.BatchNorm1d(16))),
    "layer norm first": lambda: Net(head=nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 1))),
    "projected": lambda: Net(head=nn.Linear(8, 1), proj_size=8),
    "both final states": lambda: Net(
        outputs=1, bidirectional=True, read=lambda out: torch.cat([out[:, -1, :24], out[:, 0, 24:]], 1)
    ),
    "relu RNN": lambda: Net(outputs=1, kind=nn.RNN, nonlinearity="relu"),
    "attention": Attending,
    "attention by its shapes": NamelessAttention,
    "last input added": lambda: PredictsChange(outputs=1),
    "chained": Chained,
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", MODELS)
def test_the_rebuilt_model_scores_as_the_real_one(name, tmp_path):
    model, (x, y) = (
        fit(fit(MODELS[name](), *values(1500)), *values(1500), steps=60, rate=0.002).eval(),
        values(),
    )
    report = examine(saved(model, tmp_path), (x, y))
    assert report.score.value == pytest.approx(
        1 - ((model(x) - y) ** 2).mean().item() / y.var(correction=0).item(), abs=1e-3
    )
    assert report.verdict == "healthy"


def test_token_ids_for_a_model_without_an_embedding_are_one_hot(tmp_path):
    tokens = torch.randint(7, (400, 10))
    model = fit(Net(7, outputs=7), nn.functional.one_hot(tokens).float(), tokens[:, -2])
    assert examine(saved(model, tmp_path), (tokens, tokens[:, -2])).score.value > 0.99


def test_a_head_that_cannot_be_guessed_is_inconclusive_and_never_blamed(tmp_path):
    model = fit(Net(read=lambda out: -out[:, -1].roll(5, 1)), *classes())
    report = examine(saved(model, tmp_path), data := classes())
    assert (report.verdict, faults(report)) == ("inconclusive", [])
    assert "--model" in skipped(report)["no-skill"]
    assert examine(model, data).verdict == "healthy"


@pytest.mark.parametrize("front", [nn.Conv1d(3, 3, 3), nn.Linear(3, 3), nn.BatchNorm1d(3)], ids=repr)
def test_weights_in_front_of_the_layer_ask_for_the_class_even_where_the_shapes_fit(front, tmp_path):
    model = nn.ModuleDict({"front": front, **dict(fit(Net(), *classes(), steps=40).named_children())})
    report = examine(saved(model, tmp_path), classes())
    assert (report.verdict, report.score, report.layers[0].gates) == ("inconclusive", None, {})
    assert "front may change" in report.headline
    assert "--model" in report.headline


def test_overrides_replace_the_assumptions(tmp_path):
    path, data = saved(fit(Net(), *classes()), tmp_path), classes()
    assumed, told = examine(path, data), examine(path, data, readout="mean", task="class")
    assert any("--readout" in line for line in assumed.assumptions)
    assert not any("--readout" in line or "--task" in line for line in told.assumptions)
    assert told.score.value < assumed.score.value - 0.1


def test_a_sample_of_a_file_sorted_by_class_holds_every_class(tmp_path):
    path, (x, y) = saved(fit(Net(), *classes()), tmp_path), classes(900)
    report = examine(path, (x[y.argsort()], y.sort().values), samples=90)
    assert report.score.samples == 90
    assert report.score.baseline < 0.5


def test_targets_on_another_scale_are_not_blamed_on_a_guessed_model(tmp_path):
    path, (x, y) = saved(fit(Net(outputs=1), *values()), tmp_path), values()
    report = examine(path, (x, 125 * y + 40))
    assert report.verdict == "inconclusive"
    assert [f.severity for f in report.findings if f.rule == "unscaled-target"] == ["note"]


def test_a_dead_head_is_not_taken_for_one_that_predicts_no_change(tmp_path):
    x, y = windows((torch.arange(600) / 9).sin())
    report = examine(saved(fit(Net(1, outputs=1), x, 0 * y), tmp_path), (x, y))
    assert report.score.value < 0.1


def test_the_last_input_is_not_added_where_it_only_helps_a_little(tmp_path):
    x, y = windows((torch.arange(900) / 9).sin())
    model = fit(Net(1, outputs=1), x, y)
    model.fc.weight.data *= 10
    report = examine(saved(model, tmp_path), (x, 16 * y))
    assert not any("plus the last input" in line for line in report.assumptions)


def test_a_learned_state_is_known_by_its_shape(tmp_path):
    model = fit(Net(1, outputs=1), *(data := windows((torch.arange(600) / 4).sin())))
    model.start = nn.Parameter(torch.zeros(1, 1, 24))
    assert examine(saved(model, tmp_path), data).verdict == "healthy"


def test_a_sum_over_steps_is_not_guessed_for_a_mediocre_score(tmp_path):
    x, _ = classes(800)
    model = fit(Net(read=lambda out: out.sum(1)), x, y := x.sum(1).argmax(1))
    model.fc.weight.data /= 4
    model.fc.bias.data = torch.tensor([1.0, 0, -1])
    data = x, torch.where(torch.arange(800) % 3 == 0, y.roll(1), y)
    guessed, told = (examine(saved(model, tmp_path), data, readout=readout) for readout in (None, "sum"))
    assert (guessed.verdict, told.verdict) == ("inconclusive", "healthy")
