"""The report as one self-contained page, which is also its view in a notebook."""

import base64
import os
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from lstmdoctor.errors import InputError
from lstmdoctor.report.history import clipping_advice
from lstmdoctor.report.outcome import families, unchecked
from lstmdoctor.report.plots.canvas import number
from lstmdoctor.report.plots.registry import Gallery, signature
from lstmdoctor.report.text import plain
from lstmdoctor.results import Diagnosis
from lstmdoctor.rules.engine import all_rules

PAGE = "report.html"
ITEMS_SHOWN = 12  # of a list in the evidence; the JSON report has them all


def render_page(diagnosis: Diagnosis) -> str:
    return _page(diagnosis, Gallery(diagnosis))


def write_report(diagnosis: Diagnosis, folder: Path | str) -> Path:
    """Writes the page and its pictures. Replaces an earlier report in `folder`, and never any other file."""
    folder, gallery = Path(folder), Gallery(diagnosis)
    files = {picture.file: picture.png for picture in gallery.pictures()}
    files[PAGE] = _page(diagnosis, gallery).encode()
    try:
        for name in files:
            if os.path.lexists(folder / name) and not _is_ours(folder / name):
                raise InputError(
                    f"{folder / name} is not from an earlier report; choose another --out folder"
                )
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)
        for path in folder.glob("*.png"):  # another model's pictures would be taken for this one's
            if path.name not in files and _is_ours(path):
                path.unlink()
    except OSError as error:
        reason = "it is a file, not a folder" if folder.is_file() else error.strerror
        raise InputError(f"cannot write the report to {folder}: {reason}") from error
    return folder / PAGE


def _is_ours(path: Path) -> bool:
    """The signature holds the file's name, so a picture that the user renamed is theirs to keep."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return os.fsencode(signature(path.name)) in file.read(512)


def _page(diagnosis: Diagnosis, gallery: Gallery) -> str:
    proofs = {id(finding): gallery.proof_of(finding) for finding in diagnosis.findings}
    templates = Environment(
        loader=PackageLoader("lstmdoctor.report", "page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: plain(value) if type(value) is str else value,
    )
    templates.filters |= {
        "base64": lambda png: base64.b64encode(png).decode(),
        "number": number,
        "evidence": lambda evidence: list(_evidence_rows(evidence)),
    }
    return templates.get_template(PAGE).render(
        diagnosis=diagnosis,
        signature=signature(PAGE),
        families=families(diagnosis.findings),
        summaries={rule.id: f". {rule.summary}" for rule in all_rules().values()},
        proof_of=lambda finding: proofs[id(finding)],
        others=[picture for picture in gallery.pictures() if picture not in proofs.values()],
        clipping=clipping_advice(diagnosis),
        unchecked=unchecked(diagnosis),
    )


def _evidence_rows(evidence: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in evidence.items():
        name = f"{prefix}{key}".replace("_", " ")
        if isinstance(value, Mapping):
            yield from _evidence_rows(value, f"{name}, ")
        elif value is not None:
            yield name, f"{value:.0%}" if key == "share" else _show(value)


def _show(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        more = f" and {len(value) - ITEMS_SHOWN:,} more" if len(value) > ITEMS_SHOWN else ""
        return ", ".join(map(_show, value[:ITEMS_SHOWN])) + more
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    return number(float(value)) if isinstance(value, Real) else str(value)
