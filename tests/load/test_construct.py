import json
import subprocess
import sys
import textwrap

import pytest
import torch

from lstmdoctor.errors import InputError
from lstmdoctor.load.construct import construct
from lstmdoctor.load.records import Checkpoint
from lstmdoctor.options import Options

HEADER = "import torch\nfrom torch import nn\n"
NET = """
class Net(nn.Module):
    def __init__(self, input_dim, hidden_dim, n_layers, output_dim, dropout=0.0):
        super().__init__()
        self.lstm = nn.LSTM(input_dim, hidden_dim, n_layers, batch_first=True, dropout=dropout)
        self.fc = nn.Linear(hidden_dim, output_dim)

    def forward(self, x):
        return self.fc(self.lstm(x)[0][:, -1])
"""
WRITES = "open('ran.txt', 'w').close()\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    assert not (tmp_path / "ran.txt").exists()


def trained(code, call):
    """The reference: the class as Python itself builds it."""
    return eval(call, (lambda names: exec(HEADER + textwrap.dedent(code), names) or names)({}))


def load(folder, text, reference=None, spec="m.py:Net", **args):
    (folder / "m.py").write_text(HEADER + textwrap.dedent(text))
    checkpoint = reference and Checkpoint("m.pt", reference.state_dict())
    return construct(Options(model=spec, args=args), checkpoint)


def same_outputs(model, reference, x=None):
    x = torch.randn(2, 6, 3) if x is None else x
    return torch.equal(model.eval()(x), reference.eval()(x))


def net(signature, body, forward="self.fc(self.lstm(x)[0][:, -1])"):
    return (
        f"class Net(nn.Module):\n    def __init__(self, {signature}):\n        super().__init__()\n"
        f"        {body}\n    def forward(self, x):\n        return {forward}\n"
    )


def layers(lstm, fc):
    return f"self.lstm = nn.LSTM({lstm}, batch_first=True); self.fc = nn.Linear({fc})"


SHAPES = {
    "usual names": (NET, "Net(3, 12, 2, 4)"),
    "names that say nothing": (net("a, b, c, d", layers("a, b, c", "b, d")), "Net(3, 12, 3, 4)"),
    "wrong defaults": (
        net(
            "n=1, hidden=50, bidirectional=False",
            layers("n, hidden, bidirectional=bidirectional", "hidden * (1 + bidirectional), 2"),
        ),
        "Net(3, 9, True)",
    ),
    "arithmetic": (
        net("n, hidden, tags", layers("n + 1, hidden // 2, bidirectional=True", "hidden, tags + 2")),
        "Net(2, 16, 5)",
    ),
    "flattened steps": (
        net(
            "seq_len, n, hidden",
            layers("n, hidden", "hidden * seq_len, 1"),
            "self.fc(self.lstm(x)[0].flatten(1))",
        ),
        "Net(6, 3, 8)",
    ),
    "a list of sizes": (net("sizes=(4, 4)", layers("3, sizes[0]", "sizes[0], sizes[1]")), "Net([7, 2])"),
    "a config dict": (
        net("config", layers("config['n'], config.get('width', 5)", "config.get('width', 5), 2")),
        "Net({'n': 3, 'width': 8})",
    ),
    "an unused argument": (
        net("hidden, seq_length, lr", "self.seq_length = seq_length; " + layers("3, hidden", "hidden, 1")),
        "Net(8, 6, 0.1)",
    ),
    "the kind of cell": (
        net(
            "rnn_type, hidden",
            "self.lstm = getattr(nn, rnn_type)(3, hidden, batch_first=True); self.fc = nn.Linear(hidden, 1)",
        ),
        "Net('GRU', 8)",
    ),
    "a mode": (
        net(
            "head='thin'", layers("3, 5", "5, 2") + "\n        if head == 'wide': self.more = nn.Linear(2, 2)"
        ),
        "Net('wide')",
    ),
    "parts": (
        NET.replace("Net", "EncoderRNN")
        + net("encoder, device", "self.encoder = encoder.to(device)", "self.encoder(x)"),
        "Net(EncoderRNN(3, 7, 2, 4), 'cpu')",
    ),
    "defaults that are not plain": (
        "import os\n" + net("width=len(os.listdir()) + 2, act=nn.ReLU()", layers("3, width", "width, 2")),
        "Net(9)",
    ),
    "a class of settings": (
        "class Config:\n    def __init__(self): self.width, self.step = 4, 2\n"
        + net(
            "config",
            "self.step = config.step; " + layers("3, config.width", "config.width, 2"),
            "self.lstm(x)[0][:, self.step]",
        ),
        "Net(Config())",
    ),
    "a function that prints": (
        "def step():\n    print('hello')\n    return 2\nSTEP = step()\n"
        + net("", layers("3, 5", "5, 2"), "self.lstm(x)[0][:, STEP]"),
        "Net()",
    ),
    "a factory": (NET.replace("Net", "Inner") + "def Net(width=4): return Inner(3, width, 1, 2)", "Net(10)"),
}


@pytest.mark.parametrize("case", SHAPES)
def test_arguments_are_inferred_from_shapes(folder, case):
    code, call = SHAPES[case]
    reference = trained(code, call)
    assert same_outputs(load(folder, code, reference)[0], reference)


def test_an_embedding_matrix_comes_from_the_checkpoint(folder):
    body = "self.emb = nn.Embedding.from_pretrained(torch.from_numpy(embedding_matrix)); "
    code = net(
        "embedding_matrix", body + layers("embedding_matrix.shape[1], 5", "5, 2"), "self.lstm(self.emb(x))[0]"
    )
    reference = trained(code, "Net(torch.randn(11, 4).numpy())")
    assert same_outputs(load(folder, code, reference)[0], reference, torch.randint(11, (2, 6)))


def test_a_setting_that_shapes_do_not_show_is_asked_for(folder):
    code = net(
        "step", "self.step = step; " + layers("3, 5", "5, 2"), "self.fc(self.lstm(x)[0][:, self.step])"
    )
    reference = trained(code, "Net(4)")
    with pytest.raises(InputError, match="--arg step=VALUE"):
        load(folder, code, reference)
    assert same_outputs(load(folder, code, reference, step=4)[0], reference)
    assert same_outputs(load(folder, code + "STEP = 4\nmodel = Net(STEP)", reference)[0], reference)


def test_only_what_the_class_needs_is_taken(folder):
    script = f"""
import wandb_not_installed, math
import argparse
from dataclasses import dataclass
try:
    from tqdm_not_installed import tqdm
except ImportError:
    tqdm = None
{WRITES}
parser = argparse.ArgumentParser()
parser.add_argument("--classes", type=int, default=4)
parser.add_argument("--data", required=True)
args = parser.parse_args()
@dataclass
class Sizes:
    width: int = 2
class Paths:
    features = 3
    log = open("ran.txt", "w")
sizes = Sizes(width=int(math.sqrt(36)))
WIDTH = sizes.width
WIDTH *= 2
if tqdm is None:
    DEPTH = 2
else:
    DEPTH = 5
device = torch.device("cuda")
{net("", layers("Paths.features, WIDTH, DEPTH", "WIDTH, args.classes") + ".to(device); self.cuda()")}
    def plot(self, data: wandb_not_installed.Table):
        wandb_not_installed.log(data)
if __name__ == "__main__":
    torch.save(Net().state_dict(), "ran.txt")
"""
    reference = trained(NET, "Net(3, 12, 2, 4)")
    assert same_outputs(load(folder, script, reference)[0], reference)


@pytest.mark.parametrize(
    "setting",
    [
        "WIDTH = len(open('ran.txt', 'w').name)",
        f"def width():\n    {WRITES}    return 7\nWIDTH = width()",
        "words = []\nfor word in open('ran.txt', 'w'):\n    words.append(word)\nWIDTH = len(words)",
        "WIDTH = 1\nwith open('ran.txt', 'w'):\n    WIDTH = 7",
        "try:\n    WIDTH = len(open('ran.txt', 'w').name)\nexcept Exception:\n    WIDTH = 1",
    ],
)
def test_a_value_that_needs_the_script_is_named_unless_the_weights_show_it(folder, setting):
    script = f"{setting}\n" + net("", layers("3, WIDTH", "WIDTH, 4"))
    reference = trained(NET, "Net(3, 7, 1, 4)")
    with pytest.raises(InputError, match=r"(?s)needs `WIDTH`.*m\.py:\d+.*--arg WIDTH=VALUE"):
        load(folder, script)
    assert load(folder, script, WIDTH=7)[0].lstm.hidden_size == 7
    model, notes = load(folder, script, reference)
    assert same_outputs(model, reference) and "WIDTH=7" in notes[0]


@pytest.mark.parametrize(
    ("signature", "width"),
    [
        ("", "len(data)"),
        ("", "data.shape[2]"),
        ("", "data.hidden + 2"),
        ("", "settings.WIDTH"),
        ("vocab", "len(vocab.words)"),
        ("config", "config['model']['width']"),
        ("**kwargs", "kwargs['width']"),
    ],
)
def test_sizes_read_from_the_scripts_objects_come_from_the_weights(folder, signature, width):
    (folder / "settings.py").write_text("WIDTH = len(open('ran.txt', 'w').name)")
    script = f"import settings\ndata = {WRITES}" + net(signature, layers(f"3, {width}", f"{width}, 4"))
    reference = trained(NET, "Net(3, 7, 1, 4)")
    assert same_outputs(load(folder, script, reference)[0], reference)


@pytest.mark.parametrize(
    ("signature", "body", "step", "name"),
    [
        ("", "self.step = torch.tensor(STEP)", "self.step", "STEP"),
        ("", "self.step = STEP.last", "self.step", "STEP.last"),
        ("config", "self.config = config", "self.config['step']", "step"),
    ],
)
def test_a_value_that_the_weights_do_not_show_is_never_guessed(folder, signature, body, step, name):
    forward = f"self.fc(self.lstm(x)[0][:, {step}])"
    script = f"STEP = {WRITES}" + net(signature, f"{body}; " + layers("3, 7", "7, 4"), forward)
    reference = trained(NET, "Net(3, 7, 1, 4)")
    with pytest.raises(InputError, match=f"--arg {name}=VALUE"):
        load(folder, script, reference)[0](torch.zeros(2, 6, 3))
    assert same_outputs(load(folder, script, reference, **{name: 5})[0], reference)


def test_a_sequential_is_built_by_its_name(folder):
    code = """
class Last(nn.Module):
    def forward(self, both): return both[0][:, -1]
model = nn.Sequential(nn.LSTM(3, 5, batch_first=True), Last(), nn.Linear(5, 1)).to("cpu")
"""
    reference = trained(code, "model")
    assert same_outputs(load(folder, code + f"model = {WRITES}", reference, "m.py:model")[0], reference)


def test_a_script_exported_from_a_notebook(folder):
    script = "!touch ran.txt\n%matplotlib inline\n" + NET + "model = Net(3, 12, 2, 4).to('cuda')"
    reference = trained(NET, "Net(3, 12, 2, 4)")
    assert same_outputs(load(folder, script, reference, "m.py:model")[0], reference)


def test_the_window_is_the_constructors_sequence_length(folder):
    forward = "self.fc(self.lstm(x)[0][:, self.steps - 1])"
    (folder / "m.py").write_text(
        HEADER + net("seq_len", "self.steps = seq_len; " + layers("3, 7", "7, 4"), forward)
    )
    reference = trained(NET, "Net(3, 7, 1, 4)")
    model, _ = construct(Options(model="m.py:Net", window=6), Checkpoint("m.pt", reference.state_dict()))
    assert same_outputs(model, reference)


@pytest.mark.parametrize(
    "line",
    [
        "from train import Net as Base",
        "import train\nBase = train.Net",
        "from train import *\nBase = Inner",
        "from parts.nets import Net as Base",
        "import parts.nets as nets\nBase = nets.Net",
        "from parts import Net as Base",
        "import sys\nsys.path.insert(0, 'parts')\nfrom nets import Net as Base",
    ],
)
def test_siblings_are_not_run_either(folder, line):
    (folder / "parts").mkdir()
    (folder / "parts/__init__.py").write_text(WRITES + "from .nets import Net")
    for name in ("train.py", "parts/nets.py"):
        (folder / name).write_text(HEADER + WRITES + NET + "Inner = Net")
    reference = trained(NET, "Net(3, 12, 2, 4)")
    assert same_outputs(load(folder, f"{line}\nclass Net(Base): pass", reference)[0], reference)


def test_a_notebook_gives_its_last_definition_and_runs_no_magic(folder):
    cells = [
        "!touch ran.txt\n%matplotlib inline\n" + HEADER,
        "%%bash\ntouch ran.txt",
        "class Net: pass",
        "oops(",
        "%%time" + NET + WRITES,
    ]
    notebook = {"cells": [{"cell_type": "code", "source": text.splitlines(keepends=True)} for text in cells]}
    (folder / "m.ipynb").write_text(json.dumps(notebook))
    reference = trained(NET, "Net(3, 12, 2, 4)")
    assert same_outputs(load(folder, "", reference, "m.ipynb:Net")[0], reference)


def test_an_installed_module_is_imported(folder):
    reference = torch.nn.LSTMCell(3, 7)
    model, _ = load(folder, "", reference, "torch.nn:LSTMCell")
    assert torch.equal(model.weight_hh, reference.weight_hh)


def test_without_a_checkpoint_the_constructor_initialises(folder):
    with pytest.raises(InputError, match="--arg input_dim=VALUE --arg hidden_dim=VALUE"):
        load(folder, NET)
    model, notes = load(folder, NET + "model = Net(3, 16, 1, 2)", hidden_dim=100)
    assert 0.09 < model.lstm.weight_hh_l0.abs().max() <= 0.1
    assert "Net(input_dim=3, hidden_dim=100, n_layers=1, output_dim=2)" in notes[0]


@pytest.mark.parametrize(
    ("text", "spec", "args", "message"),
    [
        (NET.replace("self.fc =", "self.head ="), "m.py:Net", {}, "the file lacks head.weight, head.bias"),
        (NET, "m.py:Net", {"hidden_dim": 5}, r"weight_ih_l0 is \(48, 3\) in the file and \(20, 3\)"),
        (NET, "m.py:Net", {"hiden": 5}, "no argument `hiden`"),
        (NET, "m.py:Nett", {}, "has no Nett; its classes: Net"),
        (NET, "m.py", {}, "name the class"),
        (NET, "gone.py:Net", {}, "cannot read"),
        ("def broken(:", "m.py:Net", {}, "not valid Python"),
        ("import absent_package as pl\nclass Net(pl.Module): pass", "m.py:Net", {}, "package absent_package"),
        (net("", "self.fc = nn.Linear()"), "m.py:Net", {}, r"m\.py:6: self\.fc = nn\.Linear\(\)"),
    ],
)
def test_refusals_name_the_cause(folder, text, spec, args, message):
    with pytest.raises(InputError, match=message):
        load(folder, text, trained(NET, "Net(3, 12, 2, 4)"), spec, **args)


def test_fitting_does_not_import_the_compiler(folder):
    (folder / "m.py").write_text(HEADER + NET)
    program = f"""{HEADER + NET}
import sys
from lstmdoctor.load.construct import Checkpoint, Options, construct
construct(Options(model="m.py:Net"), Checkpoint("m.pt", Net(3, 12, 2, 4).state_dict()))
print("torch._dynamo" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
