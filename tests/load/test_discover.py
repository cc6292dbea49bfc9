import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

from lstmdoctor.errors import InputError
from lstmdoctor.load.discover import find_checkpoints


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def touch(*names):
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        name.touch()


def names(*paths):
    return [found.path.as_posix() for found in find_checkpoints(paths)]


def test_a_folder_gives_its_checkpoints_in_natural_order():
    touch(
        "run/epoch10.pt", "run/epoch2.pt", "run/Epoch3.PTH", "run/z/best.pth.tar", "run/data.npz", "run/log"
    )
    assert names("run") == ["run/epoch2.pt", "run/Epoch3.PTH", "run/epoch10.pt", "run/z/best.pth.tar"]


@pytest.mark.parametrize("paths", [(), (".",), ("**/*.pt*",), ("*",)])
def test_environments_and_hidden_folders_are_not_searched(paths):
    touch("a.pt", "._a.pt", ".git/b.pt", "env/pyvenv.cfg", "env/x/c.pt", "lib/site-packages/setup.pth")
    assert names(*paths) == ["a.pt"]


def test_a_hidden_folder_is_searched_when_named():
    touch(".cache/a.pt")
    assert names(".cache") == names(".cache/*.pt") == [".cache/a.pt"]


@pytest.mark.parametrize("zipped", [True, False])
def test_shared_suffixes_count_only_for_what_torch_wrote(zipped):
    torch.save(torch.nn.LSTM(2, 2).state_dict(), "model.tar", _use_new_zipfile_serialization=zipped)
    Path("cut.bin").write_bytes(Path("model.tar").read_bytes()[:600])
    np.arange(999, dtype=np.uint16).tofile("tokens.bin")
    with tarfile.open("data.tar", "w") as archive:
        archive.add("tokens.bin")
    assert names() == ["cut.bin", "model.tar"]


def test_a_file_comes_once_and_counts_as_named_if_it_ever_was():
    touch("run/a.pt", "run/b.pt")
    Path("run/last.pt").symlink_to("b.pt")
    assert [(f.path.name, f.searched) for f in find_checkpoints(["run", "run/a.pt", "run/*"])] == [
        ("a.pt", False),
        ("b.pt", True),
    ]


def test_linked_folders_are_followed_without_looping():
    touch("disk/a.pt", "project/b.pt", "outside.pt")
    Path("project/runs").symlink_to("../disk")
    Path("project/up").symlink_to("..")
    Path("disk/again").symlink_to(".")
    assert names("project") == ["project/b.pt", "project/runs/a.pt"]


def test_a_name_with_brackets_is_not_taken_for_a_glob():
    touch("model[1].pt", "model1.pt")
    assert names("model[1].pt") == ["model[1].pt"]


@pytest.mark.parametrize(
    ("path", "problem"),
    [("typo.pt", "no such file"), ("empty", "no checkpoint"), ("*.ckpt", "no checkpoint")],
)
def test_a_path_that_yields_nothing_is_never_passed_in_silence(path, problem):
    touch("a.pt", "empty/notes.txt")
    assert problem in find_checkpoints(["a.pt", path])[1].problem
    with pytest.raises(InputError, match=problem):
        find_checkpoints([path])
