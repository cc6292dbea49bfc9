import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from lstmdoctor.errors import InputError
from lstmdoctor.load.data import save_data
from lstmdoctor.load.sequences import arrays
from lstmdoctor.options import Options
from tests.load.ragged import LENGTHS, ROWS, X, Y, assert_whole, read


@pytest.mark.parametrize(
    "keys",
    [("x", "y"), ("X", "Y"), ("inputs", "labels"), ("arr_0", "arr_1"), ("testX", "testY"), ("ecg", "target")],
)
def test_npz_keys(tmp_path, keys):
    np.savez(tmp_path / "data.npz", **dict(zip(keys, (X, Y), strict=True)))
    assert_whole(read(tmp_path / "data.npz"))


def test_the_held_out_split_is_preferred_and_named(tmp_path):
    np.savez_compressed(tmp_path / "data.npz", X_train=X[:3], y_train=Y[:3], X_test=X, y_test=Y)
    data = read(str(tmp_path / "data.npz"))
    assert_whole(data)
    assert "X_test, y_test" in data.notes[0]


@pytest.mark.parametrize("saved", [(X, Y), {"x": X, "y": Y, "epoch": 3}, TensorDataset(X, Y), (ROWS, Y)])
def test_torch_files(tmp_path, saved):
    torch.save(saved, tmp_path / "data")
    assert_whole(read(tmp_path / "data"))


def test_large_arrays_are_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "MIN_MAPPED", 1000)
    np.save(tmp_path / "x.npy", X)
    np.savez(tmp_path / "x.npz", y=Y, x=np.asfortranarray(X))
    for name in ("x.npy", "x.npz"):
        data = read(tmp_path / name)
        assert isinstance(data.x, np.memmap)
        assert_whole(data, labelled=name == "x.npz")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_finding_the_padding_of_a_large_file_takes_little_memory(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (4000, 100, 100))
    x[:, :2], x[::2, 2] = np.random.default_rng(0).normal(size=(4000, 2, 100)), 1

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    before = resident()
    data = read(tmp_path / "x.npy")
    assert data.lengths[:2].tolist() == [3, 2] and resident() - before < x.nbytes / 4


def test_saved_data_comes_back_the_same(tmp_path):
    left = torch.stack([row.roll(9 - int(n), 0) for row, n in zip(X, LENGTHS, strict=True)])
    sources = [{"x": left, "y": Y, "lengths": LENGTHS, "file": X[:, 0]}, (ROWS, Y), X, torch.randn(3, 4, 2)]
    for data in map(read, sources):
        save_data(tmp_path / "data.npz", data)
        again = read(tmp_path / "data.npz")
        np.testing.assert_equal(vars(again) | {"notes": []}, vars(data) | {"notes": []})
        assert np.array_equal(np.load(tmp_path / "data.npz")["x"], data.x)
    assert [path.name for path in tmp_path.iterdir()] == ["data.npz"]


def test_saved_guesses_yield_to_overrides(tmp_path):
    save_data(tmp_path / "data.npz", read(X))
    assert not read(tmp_path / "data.npz", Options(pad_value=5)).padded


def test_format_1_opens_and_a_later_one_is_declined(tmp_path):
    header = (
        '{"format": %d, "pad_side": "left", "lengths_inferred": false, "ragged": false, '
        '"feature_names": [], "scaling": null}'
    )
    np.savez(tmp_path / "1.npz", x=[[0, 3], [4, 5]], lengths=[1, 2], extra_age=[7, 8], lstmdoctor=header % 1)
    data = read(tmp_path / "1.npz")
    assert (data.pad_side, data.lengths.tolist(), data.extras["age"].tolist()) == ("left", [1, 2], [7, 8])
    np.savez(tmp_path / "2.npz", x=X, lstmdoctor=header % 2)
    with pytest.raises(InputError, match="upgrade"):
        read(tmp_path / "2.npz")


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(file, **_):
        file.write(b"PK")
        raise OSError(28, "No space left on device")

    save_data(tmp_path / "data.npz", read((X, Y)))
    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(InputError, match="No space"):
        save_data(tmp_path / "data.npz", read(X[:2]))
    assert_whole(read(tmp_path / "data.npz"))


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_objects_are_never_unpickled(tmp_path):
    planted = Planted(tmp_path / "ran")
    np.save(tmp_path / "a.npy", np.array([planted]))
    np.savez(tmp_path / "b.npz", x=np.array([planted]))
    (tmp_path / "c.pkl").write_bytes(pickle.dumps(planted))
    for name, cause in (("a.npy", "Python objects"), ("b.npz", "Python objects"), ("c.pkl", "its own code")):
        with pytest.raises(InputError, match=cause):
            read(tmp_path / name)
    np.savez(tmp_path / "d.npz", x=X, y=Y, settings=np.array([planted]))
    assert_whole(read(tmp_path / "d.npz"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\3\4 cut short", "truncated or damaged"),
        (b"\x93NUMPY\1\0", "truncated or damaged"),
        (b"\x1f\x8b\x08\0", "unpack"),
        ("a,b\n1,2".encode("utf-16"), "UTF-16"),
    ],
)
def test_bad_files_get_their_cause(tmp_path, content, cause):
    (tmp_path / "data").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "data")


def test_what_is_not_a_data_file(tmp_path):
    torch.save({"model": torch.nn.LSTM(2, 3).state_dict()}, tmp_path / "model.pt")
    for name, cause in (("model.pt", "swapped"), ("absent.npz", "no such file"), ("", "folder")):
        with pytest.raises(InputError, match=cause):
            read(tmp_path / name)


def test_files_that_unpack_past_the_limit_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "MAX_UNPACKED", 1000)
    np.savez_compressed(tmp_path / "large.npz", x=X)
    nested = [0.0] * 100
    for _ in range(5):
        nested = [nested] * 100
    (tmp_path / "repeats.pkl").write_bytes(pickle.dumps(nested))
    torch.save(torch.ones(1).expand(10**6, 10**6), tmp_path / "strides.pt")
    for name in ("large.npz", "repeats.pkl", "strides.pt"):
        with pytest.raises(InputError, match="limit"):
            read(tmp_path / name)


def test_a_header_cannot_claim_more_than_the_file_holds(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "<f4", "fortran_order": False, "shape": (2**40, 9)}
        )
    with pytest.raises(InputError, match="truncated"):
        read(tmp_path / "data.npz")
