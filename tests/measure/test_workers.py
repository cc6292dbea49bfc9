import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import lstmdoctor
from lstmdoctor.measure import stats
from lstmdoctor.measure.workers import cores, side_by_side
from tests.trained import Net, classes


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_threads_share_a_large_batch_and_change_no_statistic(kind, monkeypatch):
    model = kind(20, 64, 2, batch_first=True, bidirectional=True)
    data = {"x": torch.randn(400, 40, 20), "lengths": torch.randint(20, 41, (400,))}
    with cores(1):
        alone = lstmdoctor.gate_stats(model, data)
    folders, fold = set(), stats.Tally.fold
    monkeypatch.setattr(stats.Tally, "fold", lambda *args: (folders.add(threading.get_ident()), fold(*args)))
    with cores(2):
        shared = lstmdoctor.gate_stats(model, data)
    assert len(folders) > 1
    for name, expected in alone.items():
        torch.testing.assert_close(vars(shared[name].candidate), vars(expected.candidate), atol=1e-4, rtol=0)
        torch.testing.assert_close(shared[name].hidden_norm, expected.hidden_norm)


def test_a_workers_failure_is_raised_and_the_thread_count_is_put_back():
    with cores(3):
        with pytest.raises(ZeroDivisionError):
            side_by_side(lambda job: 1 / job, [1, 2, 0], 3)
        with ThreadPoolExecutor(1) as later:
            assert (torch.get_num_threads(), later.submit(torch.get_num_threads).result()) == (3, 3)


def test_the_callers_autocast_does_not_round_the_gates():
    model, x = nn.GRU(4, 8, batch_first=True), torch.randn(3, 9, 4)
    with torch.autocast("cpu", torch.bfloat16):
        traced = lstmdoctor.trace(model, x)["l0"].hidden
    torch.testing.assert_close(traced, model(x)[0])


def test_a_thread_that_starts_during_a_call_gets_the_usual_cores():
    with cores(3), cores(1), ThreadPoolExecutor(1) as bystander:
        assert bystander.submit(torch.get_num_threads).result() == 3


def test_overlapping_calls_leave_the_model_and_the_random_state_alone():
    model, x = Net(), classes(2000, 50)[0]
    before = torch.get_rng_state(), list(warnings.filters)
    with ThreadPoolExecutor(3) as callers:
        means = list(callers.map(lambda _: lstmdoctor.gate_stats(model, x)["lstm.l0"].forget.mean, range(6)))
    torch.testing.assert_close(means, means[:1] * 6)
    assert model.training and torch.get_rng_state().equal(before[0]) and warnings.filters == before[1]
