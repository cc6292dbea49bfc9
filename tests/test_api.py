import json

import pytest
import torch
from torch import nn

import lstmdoctor
from samples.train import Classifier
from tests.trained import Net, classes, faults, fit


def test_a_report_prints_itself_and_shows_as_a_page(samples, tmp_path):
    report = lstmdoctor.examine(samples / "padded-readout.pt", samples / "vowels.npz")
    assert "error    padded-readout" in str(report)
    assert "<img" in report._repr_html_()
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["verdict"] == "sick"
    assert "padded-readout" in report.save(tmp_path).read_text(encoding="utf-8")


def test_no_call_changes_the_random_state(samples):
    before = torch.get_rng_state()
    lstmdoctor.examine(samples / "healthy.pt", samples / "vowels.npz")
    lstmdoctor.gate_stats(samples / "healthy.pt", samples / "vowels.npz")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(),
        nn.functional.cross_entropy,
        "cross-entropy",
        lambda o, y: nn.functional.cross_entropy(o, y),
    ],
)
def test_the_loss_may_be_an_object_a_function_or_a_name(loss):
    model = fit(Net(head=nn.Sequential(nn.Linear(24, 3), nn.Softmax(1))), *classes(), steps=60)
    assert faults(lstmdoctor.examine(model, classes(), loss=loss)) == ["double-softmax"]


def test_examine_works_under_no_grad_and_inference_mode():
    model, data = fit(Net(), *classes(), steps=60), classes()
    expected = lstmdoctor.examine(model, data)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            report = lstmdoctor.examine(model, data)
        assert report.verdict == "healthy"
        assert report.layers[0].lag.cell == pytest.approx(expected.layers[0].lag.cell)


def test_a_bare_layer_can_be_examined():
    report = lstmdoctor.examine(fit(Net(), *classes(), steps=20).lstm, classes())
    assert (report.verdict, report.layers[0].name) == ("inconclusive", "l0")
    assert 0 < report.layers[0].gates["forget"].mean < 1


@pytest.mark.parametrize(
    "keywords",
    [{"readout": "first"}, {"device": "tpu"}, {"sampels": 3}, {"samples": 0}, {"loss": "cross-entropi"}],
)
def test_a_wrong_keyword_is_named(samples, keywords):
    with pytest.raises(lstmdoctor.InputError, match=next(iter(keywords))):
        lstmdoctor.examine(samples / "healthy.pt", samples / "vowels.npz", **keywords)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
class TestOnCuda:
    def test_statistics_stay_on_the_device_and_match_the_cpus(self):
        module, x = nn.LSTM(8, 64, 2, batch_first=True, bidirectional=True), torch.randn(32, 200, 8)
        on_cpu, on_gpu = (
            lstmdoctor.gate_stats(module, x, device=name)["l1"].forget.mean for name in ("cpu", "cuda")
        )
        assert on_gpu.is_cuda
        assert not module.weight_ih_l0.is_cuda
        torch.testing.assert_close(on_gpu.cpu(), on_cpu, atol=1e-5, rtol=0)

    def test_tf32_and_eval_mode_are_not_taken_for_faults(self, samples, monkeypatch):
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
        model = Classifier()
        model.load_state_dict(torch.load(samples / "healthy.pt"))
        report = lstmdoctor.examine(model, samples / "vowels.npz", device="cuda")
        assert (report.verdict, report.skipped) == ("healthy", [])
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_a_live_models_sizes_pick_a_tables_columns_and_horizon():
    import pandas as pd

    class Forecaster(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.fc = torch.nn.LSTM(2, 8, batch_first=True), torch.nn.Linear(8, 3)

        def forward(self, x):
            return self.fc(self.lstm(x)[0][:, -1])

    table = pd.DataFrame(torch.randn(80, 2).numpy(), columns=["a", "b"])
    assumed = " ".join(lstmdoctor.examine(Forecaster(), table, window=5, target="b").assumptions)
    assert "the inputs are a, b" in assumed and "predicts b at the next 3 rows" in assumed
