"""Diagnoses many checkpoints in one process, so that one bad file does not hide the others."""

import sys
import traceback
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from lstmdoctor import pipeline
from lstmdoctor.errors import InputError, NoRecurrentLayer
from lstmdoctor.load.discover import Found, find_checkpoints
from lstmdoctor.load.formats.sniff import SWAPPED
from lstmdoctor.options import Options
from lstmdoctor.results import Diagnosis, Unexamined
from lstmdoctor.rules.engine import validate


def survey(
    paths: Iterable[Path | str], data: Any | None, options: Options, skip_others: bool = False
) -> list[Diagnosis | Unexamined]:
    """With `skip_others`, a named file without a recurrent layer is passed over, as in a search."""
    validate(options)
    with redirect_stdout(sys.stderr):  # a model's own print() must not get into a machine format
        return [_examine(found, data, options, skip_others) for found in find_checkpoints(paths)]


def _examine(found: Found, data: Any | None, options: Options, skip_others: bool) -> Diagnosis | Unexamined:
    source = str(found.path)
    if found.problem:
        return Unexamined(source, found.problem)
    try:
        diagnosis = pipeline.diagnose(found.path, data, options)
    except InputError as error:
        harmless = isinstance(error, NoRecurrentLayer) and (found.searched or skip_others)
        reason = str(error).removeprefix(f"{source}: ")  # every format already names the file
        reason = reason.replace(SWAPPED, "give it with --data")
        if reason.startswith(f"{source} "):
            reason = "it" + reason.removeprefix(source)
        return Unexamined(source, reason, passed_over=harmless)
    except (Exception, SystemExit) as error:  # a model's own sys.exit(0) must not pass the whole run
        traceback.print_exc()
        return Unexamined(source, f"lstmdoctor crashed on this file ({type(error).__name__}: {error})")
    diagnosis.source = source  # files of one name in different folders must be told apart
    return diagnosis
