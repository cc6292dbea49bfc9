import collections
import pickle
import random
import sys
import types
import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx.helper import make_node
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import parametrizations, prune

from lstmdoctor.errors import InputError, NoRecurrentLayer
from lstmdoctor.load.checkpoint import read_checkpoint, read_pickled
from tests.load.formats.builders import (
    Net,
    assert_same,
    keras_dense,
    onnx_weights,
    write_keras,
    write_onnx,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning",
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore::UserWarning",
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.bin"


@pytest.fixture
def reread(path):
    def save_and_read(content, **settings):
        torch.save(content, path, **settings)
        return read_checkpoint(path)

    return save_and_read


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


WRAPPINGS = {
    "bare": lambda net: net.state_dict(),
    "nested": lambda net: {"epoch": 3, "run": {"net": net.state_dict()}, "class_weights": torch.ones(2)},
    "parallel and compiled": lambda net: prefixed("_orig_mod.module.", net.state_dict()),
    "average first": lambda net: {"ema": Net().state_dict(), "weights": net.state_dict()},
    "average inside": lambda net: net.state_dict() | prefixed("ema.module.", Net().state_dict()),
    "parts": lambda net: {f"{name}_state_dict": part.state_dict() for name, part in net.named_children()},
    "arrays": lambda net: {name: tensor.numpy() for name, tensor in net.state_dict().items()},
    "whole": lambda net: net,
    "whole and parallel": lambda net: {"model": nn.DataParallel(net)},
    "in a tuple": lambda net: (net.state_dict(), 0.5),
}


@pytest.mark.parametrize("wrap", WRAPPINGS.values(), ids=WRAPPINGS)
def test_finds_the_weights_however_they_are_wrapped(reread, wrap):
    net = Net()
    assert_same(reread(wrap(net)).tensors, net.state_dict())


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [1, 2, 4, 5])
def test_values_survive_every_container_and_protocol(path, zipped, protocol):
    grid = torch.arange(12.0).reshape(3, 4)
    tensors = {"view": grid.T[1:], "empty": torch.zeros(0, 2), "half": grid.bfloat16(), "mask": grid > 3}
    plain = {
        "args": Namespace(rate=0.1),
        "counts": collections.Counter("aab"),
        "groups": collections.defaultdict(list, a=[1]),
        "recent": collections.deque([1, 2], 5),
        "others": [
            {1, 2},
            b"\xff",
            np.float32(0.5),
            np.str_("é"),
            torch.Size([2]),
            torch.float16,
            Path("a/b"),
        ],
    }
    array = np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3))
    torch.save((tensors, plain, array), path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    read = read_pickled(path)
    assert_same(read[0], tensors)
    assert read[1] == plain
    assert read[2].tolist() == array.tolist()


def test_plain_pickles_torchscript_and_safetensors(path):
    net = Net()
    path.write_bytes(pickle.dumps(net.state_dict()))
    assert_same(read_checkpoint(path).tensors, net.state_dict())
    for scripted in (torch.jit.script(net), torch.jit.trace(net.eval(), torch.zeros(1, 2, dtype=torch.long))):
        scripted.save(path)
        assert_same(read_checkpoint(path).tensors, net.state_dict())
    save_file(net.state_dict(), path)
    assert_same(read_checkpoint(path).tensors, dict(sorted(net.state_dict().items())))


def test_a_file_saved_on_a_gpu_and_without_checksums(reread, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
    state = Net().state_dict()
    torch.serialization.set_crc32_options(False)
    try:
        assert_same(reread(state).tensors, state)
    finally:
        torch.serialization.set_crc32_options(True)


def test_half_precision_is_widened_and_double_kept(reread):
    half = reread(Net().half().state_dict())
    assert half.tensors["rnn.weight_hh_l0"].dtype == torch.float32
    assert "float16" in half.notes[0]
    assert reread(Net().double().state_dict()).tensors["rnn.weight_hh_l0"].dtype == torch.float64


@pytest.mark.parametrize(
    "apply",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        lambda module, name: prune.l1_unstructured(module, name, 0.5),
    ],
)
def test_parametrised_weights_are_the_ones_the_model_computes_with(reread, apply):
    net = Net()
    apply(net.rnn, "weight_hh_l0")
    x = torch.zeros(1, 2, dtype=torch.long)
    net(x).sum().backward()
    torch.optim.SGD(net.parameters(), 1.0).step()
    net.eval()(x)
    checkpoint = reread(net.state_dict())
    torch.testing.assert_close(checkpoint.tensors["rnn.weight_hh_l0"], net.rnn.weight_hh_l0.detach())
    assert checkpoint.tensors.keys() == Net().state_dict().keys()
    assert_same(checkpoint.stored, net.state_dict())


def test_weight_drop_gives_the_undropped_matrix(reread):
    state = nn.LSTM(3, 4).state_dict()
    dropped = prefixed("rnn.module.", state | {"weight_hh_l0": torch.zeros(16, 4)})
    checkpoint = reread(dropped | {"rnn.weight_hh_l0_raw": state["weight_hh_l0"]})
    assert_same(checkpoint.tensors, prefixed("rnn.", state))


@pytest.mark.skipif(torch.backends.quantized.engine == "none", reason="this build of torch cannot quantise")
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize("settings", [{"num_layers": 2}, {"bidirectional": True}, {"recurrent": nn.GRU}])
def test_dynamically_quantised_weights(reread, dtype, settings):
    net = Net(**settings)
    quantised = torch.ao.quantization.quantize_dynamic(net, {nn.LSTM, nn.GRU, nn.Linear}, dtype)
    for content in (quantised.state_dict(), quantised):
        assert_same(reread(content).tensors, net.state_dict(), tolerance=0.005)


def test_a_whole_module_tells_its_settings_without_its_class(path, monkeypatch):
    gone = types.ModuleType("gone")
    gone.Model = type("Model", (Net,), {"__module__": "gone"})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "gone", gone)
        torch.save(gone.Model(nn.RNN, nonlinearity="relu"), path)
    checkpoint = read_checkpoint(path)
    assert checkpoint.batch_first == {"rnn": True}
    assert checkpoint.variant == {"rnn": "relu"}
    assert checkpoint.activations == {"head.0": "tanh"}


def test_a_file_without_weights_has_no_recurrent_layer(reread):
    net = Net()
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.zeros(1, 2, dtype=torch.long)).sum().backward()
    optimizer.step()
    for content in (optimizer.state_dict(), {"x": torch.zeros(3, 2), "y": torch.zeros(3)}, torch.zeros(2)):
        with pytest.raises(NoRecurrentLayer):
            reread(content)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.pt", b"", "is empty"),
        ("model.pt", b"version https://git-lfs.github.com/spec/v1\noid sha256:1\n", "Git LFS pointer"),
        ("model.pt", b"\n<!DOCTYPE html><html>", "web page"),
        ("model.pt", b"\x1f\x8b\x08", "unpack it first"),
        ("model.pt", b"PK\x03\x04 and no more", "truncated"),
        ("series.csv", b"a,b\n1,2\n", "look swapped"),
        ("x.npy", b"\x93NUMPY", "look swapped"),
        ("model.pt", b"hello", "not a PyTorch"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_checkpoint(tmp_path / name)


def test_data_folders_and_missing_files(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.zeros(3))
    for name, cause in {"data.npz": "look swapped", "": "is a folder", "gone.pt": "no such file"}.items():
        with pytest.raises(InputError, match=cause):
            read_checkpoint(tmp_path / name)


def test_a_missing_extra_is_named(path, monkeypatch):
    write_keras(path, [keras_dense("dense", 2, 2)], "h5")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(InputError, match="pip install h5py"):
        read_checkpoint(path)


class CreatesAFile:
    def __init__(self, target):
        self.target = target

    def __reduce__(self):
        return open, (str(self.target), "w")


@pytest.mark.parametrize("container", ["zip", "legacy", "pickle"])
def test_a_pickle_that_would_create_a_file_does_not(path, tmp_path, container):
    marker, state = tmp_path / "marker", Net().state_dict()
    content = {"model": state, "extra": CreatesAFile(marker)}
    if container == "pickle":
        path.write_bytes(pickle.dumps(content))
    else:
        torch.save(content, path, _use_new_zipfile_serialization=container == "zip")
    assert_same(read_checkpoint(path).tensors, state)
    assert not marker.exists()
    pickle.loads(pickle.dumps(content["extra"])).close()  # the ordinary loader does create it
    assert marker.exists()


def test_modules_that_a_pickle_names_are_not_imported(path, tmp_path, monkeypatch):
    (tmp_path / "nearby.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    path.write_bytes(b"\x80\x02cnearby\nThing\n)R.")
    assert read_pickled(path).kind == "nearby.Thing"
    assert "nearby" not in sys.modules


@pytest.mark.parametrize(
    "body",
    [b"]" * 500 + b"a" * 499, b"}N" + b"\x85" * 500 + b"Ns", b"}N" + b"2\x86" * 60 + b"Ns"],
    ids=["deep lists", "a deep key", "a key that doubles"],
)
def test_nesting_past_the_limit_is_refused(path, body):
    path.write_bytes(b"\x80\x02" + body + b".")
    with pytest.raises(InputError, match=r"deeper than the limit|tuple of more than"):
        read_checkpoint(path)


def test_size_past_the_limit_is_refused(path, reread):
    with pytest.raises(InputError, match="the limit is"):
        reread({"rnn.weight_hh_l0": torch.zeros(1).expand(40_000, 10_000)})
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("model/data.pkl", bytes(40 * 2**20))
    with pytest.raises(InputError, match="the limit is"):
        read_checkpoint(path)


WRITERS = {
    "zip": lambda path: torch.save(Net(), path),
    "legacy": lambda path: torch.save(Net().state_dict(), path, _use_new_zipfile_serialization=False),
    "safetensors": lambda path: save_file(Net().state_dict(), path),
    "onnx": lambda path: write_onnx(path, [make_node("LSTM", list("xWRB"), ["y"])], onnx_weights(2, 3, 4)),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_damaged_file_is_read_or_refused_in_one_line(path, write):
    write(path)
    whole, chance = path.read_bytes(), random.Random(0)
    for _ in range(15):
        path.write_bytes(whole[: chance.randrange(1, len(whole))])
        with pytest.raises(InputError):
            read_checkpoint(path)
        mutated = bytearray(whole)
        mutated[chance.randrange(len(whole))] = chance.randrange(256)
        path.write_bytes(mutated)
        try:
            read_checkpoint(path)
        except InputError as error:
            assert "\n" not in str(error)
