import html
import json
import os
import re
import shutil
import subprocess

import pytest

from lstmdoctor.errors import InputError
from lstmdoctor.options import Options
from lstmdoctor.pipeline import diagnose
from lstmdoctor.report.html import render_page, write_report
from lstmdoctor.report.plots.registry import Gallery
from tests.report.diagnoses import diagnosis, finding, measured

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "<i id=stray>{{ 7 * 7 }}\"'&amp;" + "long_name" * 20
# Loads the page at two widths, then inside another page, as a notebook does.
HOST = """<meta charset="utf-8"><div id="own"><h1>a</h1><p>b</p><table><tr><td>c</table><img></div><script>
const page = %s, seen = {};
const styles = () => [document.body, ...own.querySelectorAll("*")].map(element => {
  const style = getComputedStyle(element);
  return [style.font, style.color, style.background, style.margin, style.padding, style.display];
}).join();
const frameOf = width => Object.assign(document.createElement("iframe"), {width, srcdoc: page});
const frames = [360, 1280].map(frameOf);
document.body.append(...frames);
onload = () => {
  for (const frame of frames) {
    const inner = frame.contentDocument;
    const box = selector => inner.querySelector(selector).getBoundingClientRect();
    inner.querySelectorAll("details").forEach(fold => fold.open = true);
    seen[frame.width] = {
      overflow: inner.documentElement.scrollWidth - inner.documentElement.clientWidth,
      images: [...inner.images].map(image => image.naturalWidth > 0 && image.width > 280),
      beside: box("article figure").left > box("article p").right,
      stray: inner.querySelectorAll("#stray").length,
      source: inner.querySelector("header b").textContent,
    };
  }
  const before = styles();
  document.body.appendChild(document.createElement("div")).innerHTML = page;
  seen.leaks = styles() != before;
  document.body.innerText = "SEEN" + JSON.stringify(seen);
};
</script>"""


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_the_page_in_a_browser(tmp_path):
    fault = finding(where=MARKUP, message=MARKUP, fix=f"{MARKUP}\n{MARKUP}", evidence={MARKUP: MARKUP})
    model = measured(fault, name=MARKUP)
    model.source, model.assumptions = MARKUP, [MARKUP]
    page = render_page(model)
    host = tmp_path / "host.html"
    host.write_text(HOST % json.dumps(page).replace("<", "\\u003c"))
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [CHROMIUM, *flags, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", host.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search(r"SEEN(\{.*\})", dom)[1]))
    expected = {"overflow": 0, "images": [True] * 10, "stray": 0, "source": MARKUP}
    assert seen == {
        "360": {**expected, "beside": False},
        "1280": {**expected, "beside": True},
        "leaks": False,
    }
    assert all(address.startswith("data:") for address in re.findall(r'(?:src|href)="(.*?)"', page))


@pytest.mark.parametrize(
    ("sample", "data", "picture"),
    [
        ("rate-too-high", "vowels", "saturation.png"),
        ("unscaled-input", "vowels-raw", "features.png"),
        ("padded-readout", "vowels", "drift.png"),
        ("misplaced-bias", "vowels", "bias.png"),
        ("gate-order", "vowels", "orders.png"),
    ],
)
def test_each_broken_sample_shows_its_cause(samples, sample, data, picture):
    result = diagnose(samples / f"{sample}.pt", samples / f"{data}.npz", Options(pictures=True))
    assert Gallery(result).proof_of(result.findings[0]).file.endswith(picture)


def test_a_finding_without_a_picture_shows_its_evidence():
    page = render_page(
        diagnosis("m.pt", finding("batch-mixing", evidence={"share": 0.25, "moved_by": [0.5, 2]}))
    )
    assert re.findall(r"<th.*?>(.*?)</th><td>(.*?)</td>", page) == [("share", "25%"), ("moved by", "0.5, 2")]


def weights_only(name):
    model = diagnosis(layers=measured(name=name).layers)
    layer = model.layers[0]
    layer.gates, layer.hidden_norm, layer.time_scales, layer.lag = {}, None, None, None
    return model


def test_a_new_report_replaces_the_old_one_and_nothing_else(tmp_path):
    write_report(weights_only("a"), tmp_path)
    shutil.copy(tmp_path / "a-bias.png", tmp_path / "kept.png")
    page = write_report(weights_only("b"), tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b-bias.png", "kept.png", "report.html"]
    assert page.read_text(encoding="utf-8") == render_page(weights_only("b"))


@pytest.mark.parametrize("name", ["report.html", "a-bias.png"])
def test_a_file_of_the_users_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="not from an earlier report"):
        write_report(weights_only("a"), tmp_path)
    with pytest.raises(InputError, match="not a folder"):
        write_report(weights_only("a"), tmp_path / name)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}
