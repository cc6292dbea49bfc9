import copy
from argparse import Namespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import parametrizations

from tests.load.formats.builders import Net, assert_same, keras_cell, write_keras

TOKENS = torch.arange(12).reshape(2, 6) % 7


def stored_as(order, tensor, letters="ifgo"):
    slices = dict(zip(letters, tensor.chunk(len(letters)), strict=True))
    return torch.cat([slices[letter] for letter in order])


def scrambled(state, order, letters="ifgo", module="rnn."):
    return {
        k: stored_as(order, t, letters) if module in k and "_hr" not in k else t for k, t in state.items()
    }


@pytest.fixture
def fix(cli, tmp_path):
    """Saves the content, repairs it, and adds what was written as .content."""

    def run(content, *arguments):
        source, out = tmp_path / "old.pt", tmp_path / "new.pt"
        torch.save(content, source)
        original = source.read_bytes()
        result = cli("fix", source, "--out", out, *arguments)
        assert source.read_bytes() == original
        assert set(tmp_path.iterdir()) == ({source, out} if result.status == 0 else {source})
        with torch.serialization.safe_globals([Namespace]):
            result.content = torch.load(out, weights_only=True) if out.exists() else None
        return result

    return run


def test_the_sample_becomes_its_healthy_twin(cli, samples, tmp_path):
    out = tmp_path / "new.pt"
    result = cli(
        "fix", samples / "gate-order.pt", "--out", out, "--from", "onnx", "--data", samples / "vowels.npz"
    )
    assert result.status == 0
    assert_same(*(torch.load(path, weights_only=True) for path in (out, samples / "healthy.pt")))
    before, after = (float(word) for word in result.out.split() if word.startswith("0."))
    assert before < 0.9 < after


def test_an_order_that_the_weights_single_out_needs_no_flag(fix, samples):
    state = torch.load(samples / "healthy.pt", weights_only=True)
    result = fix(scrambled(state, "igfo", module="lstm."))
    assert "i g f o to i f g o" in result.out
    assert result.content["lstm.weight_hh_l1"].equal(state["lstm.weight_hh_l1"])


def test_a_misplaced_fill_that_remains_is_pointed_out(fix, samples):
    state = torch.load(samples / "misplaced-bias.pt", weights_only=True)
    assert "candidate slice" in fix(state, "--forget-bias", "1").out


@pytest.mark.parametrize(
    ("name", "message"), [("gate-order", "--from onnx or --from caffe"), ("healthy", "nothing to repair")]
)
def test_it_does_not_guess(cli, samples, tmp_path, name, message):
    result = cli("fix", samples / f"{name}.pt", "--out", tmp_path / "new.pt")
    assert result.status == 2
    assert message in result.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("source", "order", "settings"),
    [
        ("onnx", "iofg", {"num_layers": 2, "bidirectional": True}),
        ("Caffe", "ifog", {"proj_size": 2}),
        ("f,i,c,o", "figo", {"bias": False}),
        ("keras", "zrn", {"recurrent": nn.GRU}),
    ],
)
def test_a_stated_order(fix, source, order, settings):
    state = Net(**settings).half().state_dict()
    assert_same(
        fix(scrambled(state, order, "ifgo" if len(order) == 4 else "rzn"), "--from", source).content, state
    )


def test_tf1s_run_time_one_goes_into_the_bias(fix):
    state = Net().state_dict()
    ported = copy.deepcopy(state)
    ported["rnn.bias_ih_l0"][4:8] -= 1
    assert_same(fix(scrambled(ported, "igfo"), "--from", "tf1").content, state, tolerance=1e-6)


def test_the_forget_bias_is_set_everywhere_and_nothing_else_changes(fix):
    state = Net(num_layers=2, bidirectional=True).state_dict()
    repaired = fix(state, "--forget-bias", "1.5", "--from", "pytorch").content
    for name in state:
        if "bias_ih" in name:
            other = name.replace("_ih", "_hh")
            assert (repaired[name] + repaired[other])[4:8].tolist() == [1.5] * 4
            repaired[name][4:8], repaired[other][4:8] = state[name][4:8], state[other][4:8]
    assert_same(repaired, state)


def trained_a_step(net, groups):
    optimizer = torch.optim.Adam(groups)
    net(TOKENS).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


def test_optimizer_state_and_copies_move_along_and_the_rest_stays(fix):
    net = Net()
    net.head = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 2))  # shaped like the gates, and not to be moved
    optimizer = trained_a_step(net, net.parameters())
    foreign = copy.deepcopy(optimizer)
    for number, (name, _) in enumerate(net.named_parameters()):
        if name.startswith("rnn."):
            foreign["state"][number] = scrambled(foreign["state"][number], "iofg", module="exp_avg")
    state = scrambled(net.state_dict(), "iofg")
    content = {"model": state, "alias": dict(state), "ema": copy.deepcopy(state), "optimizer": foreign}
    repaired = fix(content | {"args": Namespace(rate=0.1), "epoch": 4}, "--from", "onnx").content
    for key in ("model", "alias", "ema"):
        assert_same(repaired[key], net.state_dict())
    torch.testing.assert_close(repaired["optimizer"]["state"], optimizer["state"], rtol=0, atol=0)
    assert (repaired["args"], repaired["epoch"]) == (Namespace(rate=0.1), 4)


def test_optimizer_state_that_cannot_be_placed_starts_afresh(fix):
    net = Net()
    net.head = nn.Linear(4, 16, bias=False)
    rest = [parameter for parameter in net.parameters() if parameter is not net.head.weight]
    optimizer = trained_a_step(net, [{"params": [net.head.weight]}, {"params": rest}])
    result = fix({"model": net.state_dict(), "optimizer": optimizer}, "--from", "onnx")
    assert optimizer["state"].keys() - result.content["optimizer"]["state"].keys() == {0, 3}
    assert "starts afresh" in result.out


@pytest.mark.parametrize(
    "apply", [parametrizations.weight_norm, parametrizations.spectral_norm, parametrizations.orthogonal]
)
def test_parametrised_weights_keep_their_form(fix, apply):
    net = Net().eval()
    apply(net.rnn, "weight_hh_l0").eval()
    before = net.rnn.weight_hh_l0.detach().clone()
    net.load_state_dict(fix(net.state_dict(), "--from", "onnx").content)
    torch.testing.assert_close(stored_as("iofg", net.rnn.weight_hh_l0.detach()), before)


def test_a_pickled_module_becomes_a_plain_state_dict(fix):
    net = Net()
    state = copy.deepcopy(net.state_dict())
    net.load_state_dict(scrambled(state, "iofg"))
    result = fix(net, "--from", "onnx")
    assert_same(result.content, state)
    assert "plain state dict" in result.out


def test_biases_that_share_memory_are_set_apart(fix):
    state = Net().state_dict()
    state["rnn.bias_hh_l0"] = state["rnn.bias_ih_l0"]
    repaired = fix(state, "--forget-bias", "1").content
    assert (repaired["rnn.bias_ih_l0"] + repaired["rnn.bias_hh_l0"])[4:8].tolist() == [1] * 4


def test_safetensors_stay_safetensors(cli, tmp_path):
    state, source, out = Net().state_dict(), tmp_path / "old.safetensors", tmp_path / "new.safetensors"
    save_file(scrambled(state, "iofg"), source, {"author": "us"})
    assert cli("fix", source, "--out", out, "--from", "onnx").status == 0
    torch.testing.assert_close(load_file(out), dict(state), rtol=0, atol=0)
    with safe_open(out, "pt") as opened:
        assert opened.metadata() == {"author": "us"}


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (Net(), ["--from", "iiff"], "--from takes"),
        (Net(), ["--forget-bias", "nan"], "finite"),
        (Net(nn.GRU), ["--from", "tf1"], "no GRU order"),
        (Net(bias=False), ["--from", "tf1"], "has no biases"),
        (nn.ModuleDict({"Wx": nn.Linear(3, 16), "Wh": nn.Linear(4, 16)}), ["--from", "onnx"], "hand-written"),
        (nn.Linear(2, 2), ["--from", "onnx"], "no LSTM or GRU"),
    ],
)
def test_what_cannot_be_repaired_is_refused(fix, model, arguments, message):
    result = fix(model.state_dict(), *arguments)
    assert result.status == 2
    assert message in result.err


def test_a_keras_file_is_not_reordered_twice(cli, tmp_path):
    source = write_keras(tmp_path / "old.h5", [("GRU", {"name": "gru"}, keras_cell(2, 3, 3))], "h5")
    assert "Keras's own format" in cli("fix", source, "--out", tmp_path / "new.pt", "--from", "keras").err


def test_the_input_is_never_the_output(cli, tmp_path):
    source = tmp_path / "old.pt"
    torch.save(Net().state_dict(), source)
    (tmp_path / "link.pt").symlink_to(source)
    for out in (source, tmp_path / "link.pt"):
        assert "is one of the inputs" in cli("fix", source, "--out", out, "--from", "onnx").err


def test_a_failed_write_leaves_the_old_output(cli, tmp_path, monkeypatch):
    source, out = tmp_path / "old.pt", tmp_path / "new.pt"
    torch.save(Net().state_dict(), source)
    out.write_bytes(b"earlier")

    def fill_the_disk(_, stream, **__):
        stream.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", fill_the_disk)
    assert "No space left" in cli("fix", source, "--out", out, "--from", "onnx").err
    assert out.read_bytes() == b"earlier"
    assert set(tmp_path.iterdir()) == {source, out}
