import os
from html.parser import HTMLParser
from pathlib import Path

import pytest

from mmtool.core.tasks import page as page_module
from tests.helpers import paint, paint_folder


def test_sidecars_are_written_kept_and_replaced_on_request(swatch):
    paint_folder(2)
    Path("photos/0001.txt").write_text("by hand")
    command = ("photos", "--sidecar", ".txt", "--prefix", "ohwx é, ", "--suffix", ".")
    assert "Kept 1 sidecar" in swatch.caption(*command).stderr
    assert Path("photos/0000.txt").read_bytes() == "ohwx é, #000000.".encode()
    assert Path("photos/0001.txt").read_text() == "by hand"
    os.remove("photos/0000.txt")
    swatch.caption(*command, "--overwrite-sidecars")
    assert [path.read_text() for path in sorted(Path("photos").glob("*.txt"))] == [
        "ohwx é, #000000.",
        "ohwx é, #000001.",
    ]
    assert swatch.loads == 1


def test_images_that_share_a_stem_are_reported(swatch):
    paint("a.jpg", 1)
    paint("a.png", 2)
    result = swatch.caption("a.jpg", "a.png", "--sidecar", "txt", "--overwrite")
    assert "'a.png' gets no sidecar: 'a.txt' would belong to 'a.jpg' too" in result.stderr
    assert Path("a.txt").read_text() == "#000001"


@pytest.mark.parametrize("ending", [".png", "/../x", "."])
def test_a_sidecar_cannot_replace_an_image_or_leave_its_folder(swatch, ending):
    paint("a.png", 1)
    assert "--sidecar" in swatch.caption("a.png", "--sidecar", ending, "--overwrite", status=2).stderr


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, wanted):
        return [attributes for tag, attributes in self.tags if tag == wanted]


NAME = "photos/<img src=x onerror=alert(1)>$facts.png"


@pytest.fixture
def page(swatch, monkeypatch):
    monkeypatch.setattr(page_module, "MAX_ITEMS", 3)
    paint_folder(2)
    paint(NAME, 7)
    paint("photos/y.png", 8)
    Path("photos/z.png").touch()
    for _ in range(2):  # the second time, the captions come from the table
        swatch.caption("photos", "--report", "report.html", status=3)
    return Path("report.html").read_text()


def test_the_report_is_self_contained_escaped_and_capped_with_errors_first(page):
    parsed = Page(page)
    assert [card["class"] for card in parsed.all("article")] == ["failed", "done", "done", "done"]
    assert [image["src"][:15] for image in parsed.all("img")] == ["data:image/jpeg"] * 3
    assert NAME in parsed.text
    assert "4 captioned (showing 3), 1 failed" in parsed.text
