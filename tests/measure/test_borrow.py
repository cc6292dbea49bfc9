import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from lstmdoctor.measure.borrow import borrowed


class Untidy(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 4, max_norm=0.1)  # rewrites its weights in forward()
        self.lstm, self.norm = nn.LSTM(4, 4, batch_first=True), nn.BatchNorm1d(4)
        self.register_buffer("calls", torch.zeros(()))
        self.seen, self.cache, self.total = [], SimpleNamespace(last=None), np.zeros(1)

    def forward(self, x):
        out, self.hidden = self.lstm(self.embedding(x))
        self.calls += 1
        self.seen.append(x)
        self.cache.last = out
        self.total += 1
        return self.norm(out[:, -1])


def random_numbers():
    return random.random(), np.random.rand(), torch.rand(()).item()


def test_everything_is_put_back_even_after_an_exception():
    model = Untidy()
    model.norm.eval().weight.requires_grad_(False)
    model.lstm.weight_hh_l0.grad = gradient = torch.ones(16, 4)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    with pytest.raises(ZeroDivisionError), borrowed(model, "cpu"):
        assert not any(module.training for module in model.modules())
        model.lstm.register_forward_hook(lambda *_: None)
        model.train().requires_grad_().double()
        model(torch.randint(5, (3, 6))).square().sum().backward()
        raise ZeroDivisionError

    assert (model.training, model.norm.training, model.norm.weight.requires_grad) == (True, False, False)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert model.lstm.weight_hh_l0.grad is gradient and gradient.eq(1).all()
    assert model.lstm.weight_ih_l0.grad is None
    assert (model.seen, model.cache.last, model.total[0]) == ([], None, 0)
    assert not hasattr(model, "hidden") and not model.lstm._forward_hooks
    assert model(torch.randint(5, (3, 6))).dtype == torch.float32


def test_randomness_repeats_inside_and_is_undisturbed_outside():
    def draws(seed, borrow):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        if not borrow:
            return None, random_numbers()
        with borrowed(nn.Identity()):
            inside = random_numbers()
        return inside, random_numbers()

    assert draws(1, True)[0] == draws(2, True)[0]
    assert draws(1, True)[1] == draws(1, False)[1]


def test_a_pending_backward_pass_still_works():
    model = nn.LSTM(2, 3)
    loss = model(torch.randn(4, 1, 2))[0].sum()
    with borrowed(model):
        model(torch.randn(4, 1, 2))[0].sum().backward()
    loss.backward()
    assert model.weight_hh_l0.grad.any()
