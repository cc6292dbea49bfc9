"""`examine`, and the report that it returns."""

import io
import os
from pathlib import Path
from typing import Any

from rich.console import Console

from lstmdoctor.load import data as load_data
from lstmdoctor.options import LOSS_NAMES, Options
from lstmdoctor.pipeline import diagnose
from lstmdoctor.preparing import Model
from lstmdoctor.report.as_json import to_dict
from lstmdoctor.report.terminal import print_report
from lstmdoctor.results import Diagnosis


class Report(Diagnosis):
    """A diagnosis that prints itself, and shows as the HTML page in a notebook."""

    def __str__(self) -> str:
        text = io.StringIO()
        print_report(
            self, Console(file=text, width=100, color_system=None, force_jupyter=False, highlight=False)
        )
        return text.getvalue().rstrip("\n")

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from lstmdoctor.report.html import render_page

        return render_page(self)

    def to_dict(self) -> dict[str, Any]:
        """As one entry of the JSON format's `reports`."""
        return to_dict(self)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes the page and its pictures, and returns the page's path."""
        from lstmdoctor.report.html import write_report

        return write_report(self, Path(folder))


def examine(model: Model, data: Any = None, *, loss: Any = None, **options: Any) -> Report:
    """Diagnoses a module or a checkpoint. The model is left exactly as it was.

    `data` is a tensor, array, ragged list, tuple, dict, Dataset, DataLoader or path; without it, only the
    weights are checked. `loss` is the training loss, or its name. `forward=lambda model, x, lengths: ...`
    says how to call the model where that cannot be found out. The command line's flags are keywords too.
    """
    return Report(
        **vars(diagnose(model, data, Options.of(options | {"loss": _loss_name(loss), "pictures": True})))
    )


def save_data(path: str | os.PathLike[str], data: Any, **options: Any) -> None:
    """Writes anything that `examine` takes as an .npz file for the command line."""
    load_data.save_data(path, load_data.read_data(data, Options.of(options)))


def _loss_name(loss: Any) -> Any:
    """A function of the user's own goes by the one known loss that it calls, if there is just one."""
    if isinstance(loss, str):
        return LOSS_NAMES.get(loss, loss)
    code = getattr(loss, "__code__", None)
    for names in ([getattr(loss, "__name__", type(loss).__name__)], code.co_names if code else ()):
        if len(known := {LOSS_NAMES[name] for name in names if name in LOSS_NAMES}) == 1:
            return known.pop()
    return None
