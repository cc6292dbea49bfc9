import pytest

from lstmdoctor import examine
from tests.trained import saved


@pytest.fixture(params=["own class", "checkpoint"])
def diagnose(request, tmp_path):
    return lambda model, data: examine(
        model if request.param == "own class" else saved(model, tmp_path), data
    )
