import re
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from lstmdoctor.report.github import to_github
from lstmdoctor.report.junit import to_junit
from lstmdoctor.report.markdown import to_markdown
from lstmdoctor.report.text import plain
from lstmdoctor.results import Unexamined
from tests.report.diagnoses import diagnosis, finding

AWKWARD = "a_b |<b>*c*</b> [d](e) `f` _g_ ~~h~~ &amp; 5%0A,::\n\x1b[1m\\.pt"
names = st.text(st.sampled_from(AWKWARD + "é猫\udcff"), min_size=1).map(lambda text: f"m{text}t")
RESULTS = [
    diagnosis("good.pt", finding("long-sequences", "note")),
    Unexamined("cnn.pt", "no recurrent layer", passed_over=True),
    diagnosis("old.pt", finding(known=True)),
    diagnosis("mild.pt", finding("flat-gates", "warning")),
    Unexamined("cut.pt", "truncated"),
    diagnosis("bad.pt", finding("unscaled-input"), finding(caused_by="unscaled-input")),
]


def named(name):
    fault = finding(where=name, message=name, fix=f"{plain(name)}\n```")
    return [diagnosis(name, fault, assumptions=[name]), Unexamined(name, name)]


def test_junit_has_one_case_a_file_and_totals_that_agree():
    suite = ElementTree.fromstring(to_junit(RESULTS, "error")).find("testsuite")
    marks = {case.get("name"): case[0].tag for case in suite if case[0].tag != "system-out"}
    assert marks == {"cnn.pt": "skipped", "cut.pt": "error", "bad.pt": "failure"}
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["6", "1", "1", "1"]
    assert suite.find("*/failure").get("type") == "unscaled-input"


def test_github_puts_failures_first_with_one_annotation_a_cause():
    annotations = re.findall(r"^::(\w+) file=(.*?),", to_github(RESULTS, "error"), re.MULTILINE)
    assert annotations == [
        ("error", "bad.pt"),
        ("error", "cut.pt"),
        ("notice", "good.pt"),
        ("notice", "old.pt"),
        ("warning", "mild.pt"),
        ("notice", "cnn.pt"),
    ]


def test_github_paths_start_at_the_repository_root(tmp_path, monkeypatch):
    (tmp_path / "service").mkdir()
    monkeypatch.chdir(tmp_path / "service")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path.resolve()))
    assert to_github(RESULTS, "error").startswith("::error file=service/bad.pt,")


def test_markdown_leads_with_the_tally_and_the_failures():
    text = to_markdown(RESULTS, "warning")
    assert "6 files: 2 failed, 1 could not be examined, 2 passed, 1 passed over" in text
    assert re.findall(r"^\| (\S+\.pt)", text, re.MULTILINE)[:3] == ["mild.pt", "bad.pt", "cut.pt"]
    assert "**known error** `saturated-gates`" in text


@given(names)
@example(AWKWARD)
def test_names_stay_text_in_junit(name):
    case, unreadable = ElementTree.fromstring(to_junit(named(name), "error")).iter("testcase")
    assert case.get("name") == unreadable.find("error").text == plain(name)


@given(names)
@example(AWKWARD)
def test_names_stay_text_in_annotations(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("GITHUB_WORKSPACE", raising=False)
        *commands, _ = to_github(named(name), "error").splitlines()
    assert len(commands) == 2
    _, properties, message = commands[1].split("::", 2)
    assert unquote(properties.split(",")[0]) == f"error file={plain(name)}"
    assert unquote(message) == f"{plain(name)}: {plain(name)}"


@given(names)
@example(AWKWARD)
def test_names_stay_text_in_markdown(name):
    def parsed(name):
        page = MarkdownIt().enable(["table", "strikethrough"]).render(to_markdown(named(name), "error"))
        return list(ElementTree.fromstring(f"<page>{page}</page>").iter())

    awkward, harmless = parsed(name), parsed("harmless")
    assert [element.tag for element in awkward] == [element.tag for element in harmless]
    assert next(element.text for element in awkward if element.tag == "td") == plain(name)
