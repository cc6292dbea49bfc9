"""Runs what the manual tells its reader to run."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from lstmdoctor.report.pages import manual

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "samples" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("page", "statuses", "shown"),
    [
        ("README.md", [1, 0, 1, 1, 0, 0], "padded-readout"),
        ("docs/tutorial.md", [1, 1, 1], "lagged-copy"),
        ("docs/python.md", [], ""),
    ],
)
def test_the_examples_run(cli, samples, tmp_path, monkeypatch, page, statuses, shown):
    shutil.copytree(samples, tmp_path / "samples")
    monkeypatch.chdir(tmp_path)
    results = []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", read(page), re.DOTALL):
        if language == "python":
            exec(block, {"__name__": "__main__"})
        for line in re.findall(r"^lstmdoctor (.*)", block * (language == "sh"), re.MULTILINE):
            results.append(cli(*shlex.split(line, comments=True)))
    assert [result.status for result in results] == statuses
    assert shown in "".join(result.out for result in results)


def test_the_rules_page_is_current():
    assert read("docs/rules.md") == manual() + "\n", "run: lstmdoctor explain --markdown > docs/rules.md"


def test_every_documented_flag_exists(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    commands = [
        line for page in PAGES for line in re.findall(r"lstmdoctor ([a-z-]+) ([^`\n]*--[^`\n]*)", read(page))
    ]
    assert len(commands) > 15
    for command, rest in commands:
        assert set(re.findall(r"--[a-z-]+", rest)) <= set(
            re.findall(r"--[a-z-]+", cli(command, "--help").out)
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", read(page))
    ):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(linked), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
