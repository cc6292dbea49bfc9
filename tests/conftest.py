import gc
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

from lstmdoctor.cli.app import run

gc.set_threshold(50_000)  # every full collection walks all of torch
torch.set_num_threads(1)  # the models are tiny, and the suite runs one process per core
settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def samples():
    return Path(__file__).parent.parent / "samples"


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and returns .status, .out and .err."""

    def invoke(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return invoke
