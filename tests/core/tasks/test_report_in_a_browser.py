import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from mmtool.core.tasks import page
from tests.helpers import cli, paint, paint_folder

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
NAME = "photos/<img src=x onerror=alert(1)>.png"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")]


@pytest.fixture
def browser():
    with sync_playwright() as playwright:
        flags = [*OFFLINE, "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        page = playwright.chromium.launch(
            executable_path=CHROMIUM, args=flags, chromium_sandbox=os.geteuid() != 0
        ).new_page()
        problems = []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: problems.append(dialog.message))
        page.on("console", lambda message: problems.append(message.text))
        yield page
        assert not problems


def test_it_pages_sorts_and_filters_over_all_pages(swatch, browser, monkeypatch):
    paths = paint_folder(1010)
    paint(NAME, 5000)
    questions = [f"{path},!" for path in paths] + [
        f"{NAME},</template><script>alert(2)</script>",
        "photos/1009.png," + " a b c" * 9,
    ]
    Path("list.csv").write_text("\n".join(["image,q", *questions]))
    swatch.caption("list.csv", "-p", "say {q}")
    monkeypatch.setattr(page, "EMBEDDED_BYTES", 100_000)
    cli("export", "captions.parquet", "--report", "my report.html")
    browser.goto(Path("my report.html").absolute().as_uri())
    cards = browser.locator("article")
    expect(cards).to_have_count(1000)
    browser.get_by_role("button", name="Next").click()
    expect(cards.locator("h2")).to_have_text([*list(paths)[1000:], NAME])
    expect(cards.first.locator("img")).to_have_js_property("naturalWidth", 8)
    browser.get_by_label("Sort by").select_option("repetition")
    expect(cards.first.locator("h2")).to_have_text("photos/1009.png")
    expect(cards.first.locator("p")).to_have_text(["#0003f1!", "#0003f1" + "a b c " * 9])
    browser.get_by_label("Sort by").select_option("tokens")
    expect(cards.nth(1).locator("h2")).to_have_text(NAME)
    browser.get_by_label("Reverse").check()
    expect(cards.first.locator("h2")).to_have_text("photos/0000.png")
    browser.get_by_label("Filter").fill("#0003F0")
    expect(cards.locator("h2")).to_have_text(["photos/1008.png"])
    monkeypatch.setattr(page, "EMBEDDED_BYTES", 1 << 30)
    cli("export", "captions.parquet", "--report", "my report.html", "--where", "tokens > 8")
    assert not Path("my report_files").exists()
