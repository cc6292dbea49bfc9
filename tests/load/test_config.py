from dataclasses import fields
from pathlib import Path

import pytest

from lstmdoctor.errors import InputError
from lstmdoctor.load.config import KEYS, Config, read_config
from lstmdoctor.load.discover import find_checkpoints
from lstmdoctor.options import Options


@pytest.fixture
def project(tmp_path, monkeypatch):
    root = tmp_path / "project [v2]"
    (root / ".git").mkdir(parents=True)
    (root / "src").mkdir()
    monkeypatch.chdir(root / "src")

    def configure(text, encoding="utf-8"):
        (root / "pyproject.toml").write_text(f"[tool.lstmdoctor]\n{text}", encoding=encoding)
        return root / "pyproject.toml"

    return configure


def test_paths_are_relative_to_the_file(project):
    project('paths = ["runs"]\ndata = "val.npz"\nmodel = "net.py:Net"\nbaseline = "b.json"', "utf-8-sig")
    config = read_config()
    assert (*config.paths, config.data, config.baseline, Path(config.options.model)) == tuple(
        map(Path, ("../runs", "../val.npz", "../b.json", "../net.py:Net"))
    )


def test_a_module_name_is_not_a_path(project):
    project('model = "package.net:Net"')
    assert read_config().options.model == "package.net:Net"


def test_a_glob_works_under_a_folder_with_brackets(project):
    file = project('paths = "*.pt"')
    file.with_name("a.pt").touch()
    assert [found.path.name for found in find_checkpoints(read_config(file).paths)] == ["a.pt"]


def test_the_search_stops_at_the_repository_root(project, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.lstmdoctor]\nfail-on = "never"')
    assert read_config() == Config()


def test_flags_win(project):
    project(
        'all = true\nreadout = "mean"\ntask = "class"\nargs = { a = 1, b = 2 }\n'
        'ignore = { no-skill = "a stub", flat-gates = "known" }'
    )
    flags = Options(samples=9, readout="max", args={"b": 3}, select=("no-skill",), ignore=("cell-growth",))
    assert read_config().under(flags) == Options(
        samples=9,
        readout="max",
        task="class",
        args={"a": 1, "b": 3},
        select=("no-skill",),
        ignore=("flat-gates", "cell-growth"),
    )


def test_every_option_that_check_takes_has_a_key():
    elsewhere = {"forward", "pictures", "sequence", "vocab"}
    assert {field.name.replace("_", "-") for field in fields(Options)} - elsewhere <= KEYS.keys()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('path = ["runs"]', "did you mean paths"),
        ('ignore = ["no-skill"]', "rules and reasons"),
        ('ignore = { no-skill = " " }', "rules and reasons"),
        ("samples = true", "whole number"),
        ("samples = 0", "whole number"),
        ('fail-on = "note"', "warning, error, never"),
        ("thresholds = { saturated-gates = 0.9 }", "numbers for each rule"),
        ("thresholds.saturated-gates.pinned = nan", "numbers for each rule"),
        ("paths = [", "not valid TOML"),
    ],
)
def test_mistakes_are_refused_by_name(project, text, message):
    project(text)
    with pytest.raises(InputError, match=message):
        read_config()
