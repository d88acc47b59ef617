"""The review page, through the real command on loopback."""

import shutil
import signal
import socket
from pathlib import Path

import httpx2
import pytest
from playwright.sync_api import expect

from mmtool import core
from mmtool.core.table.layout import layout_of
from mmtool.core.table.opening import open_store
from tests.core.tasks.test_report_in_a_browser import CHROMIUM, NAME, browser  # noqa: F401
from tests.helpers import SAMPLES, captions, finish, paint, paint_folder, rows, start

in_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")
pytestmark = pytest.mark.slow


@pytest.fixture
def url(swatch):
    paint_folder(125), paint(NAME, 0xFF), swatch.caption("photos")
    process = start("review", "captions.parquet", "--no-open")
    yield process.stdout.readline().decode().strip()
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in finish(process)[1]


def rejected():
    return sorted(row["path"][7:11] for row in rows() if row["rejected"])


def test_it_answers_only_its_own_page_and_serves_only_the_tables_images(url):
    origin, port = url.rsplit("/", 2)[0], int(url.split(":")[2].partition("/")[0])
    with httpx2.Client(base_url=url, trust_env=False, headers={"Origin": origin}) as client:
        (card, *_) = client.post("cards", json={}).json()["cards"]
        assert client.get(f"picture/small/{card['id']}").headers["content-type"] == "image/jpeg"
        assert {client.get(f"picture/small/{name}").status_code for name in ("0" * 32, "..%2Fcaptions.parquet")} == {
            404
        }
        asked = {"url": "change/reject", "json": {"ids": [card["id"]], "shown": []}}
        for headers in {"Origin": "http://localhost:1"}, {"Origin": "null"}, {"Host": "example.invalid"}:
            assert client.post(**asked, headers=headers).status_code == 403
        assert {client.get(f"{origin}/{path}").status_code for path in ("", "wrong/", "wrong/review.js")} == {403}
        Path("secret.csv").write_text("a\nb")
        refusal = client.post("cards", json={"where": "caption IN (FROM 'secret.csv')"})
        assert (refusal.status_code, "does not work" in refusal.json()["error"]) == (409, True)
    assert httpx2.post(url + asked["url"], json=asked["json"], trust_env=False).status_code == 403
    assert not rejected()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", port))


@in_chromium
def test_a_table_is_reviewed_by_keyboard_and_each_change_is_on_disk_when_the_page_says_so(url, browser):  # noqa: F811
    def press(*keys, saved):
        browser.evaluate("tell('')")
        for key in keys:
            browser.keyboard.type(key[1:]) if key.startswith("=") else browser.keyboard.press(key)
        expect(browser.locator("#status")).to_contain_text(f"Saved: {saved} changed", timeout=60_000)

    browser.goto(url)
    expect(browser.locator("#count")).to_have_text("126 items")
    press("ArrowRight", "e", "Control+a", "=<script>alert(1)</script>", "Enter", saved="1 row")
    assert captions()["photos/0001.png"] == "<script>alert(1)</script>"
    expect(browser.locator("article p.edited")).to_have_text("<script>alert(1)</script>")
    press("ArrowRight", "Shift+ArrowRight", "x", saved="2 rows")
    assert rejected() == ["0002", "0003"]
    press("Escape", "r", saved="1 row")
    press("Enter", "ArrowRight", "x", saved="1 row")
    expect(browser.locator("#details h2")).to_have_text("photos/0005.png")
    assert rejected() == ["0002", "0004"]
    press("Escape", "u", saved="1 row")
    press("f", "=#", "Tab", "=no. ", "Enter", saved="124 rows")
    assert (captions()[NAME], captions()["photos/0002.png"], rejected()) == ("no. 0000ff", "#000002", ["0002"])
    press("Control+z", saved="124 rows")
    assert sum(row["model_caption"] is not None for row in rows()) == 1
    browser.keyboard.press("]")
    expect(browser.locator("article h2").last).to_have_text(NAME)
    browser.wait_for_function("() => [...document.querySelectorAll('main img')].every(image => image.naturalWidth)")


@in_chromium
def test_it_filters_sorts_fits_a_tablet_and_is_read_only_during_a_run(url, browser, swatch):  # noqa: F811
    swatch.caption("photos/0007.png", "--redo", "-p", "say  and so on and on")
    core.edit("captions.parquet", "photos/0009.png", reject=True)
    browser.set_viewport_size({"width": 768, "height": 1024})
    browser.goto(url)
    names = browser.locator("article h2")
    browser.select_option("#order", "tokens")
    expect(names.first).to_have_text("photos/0007.png")
    assert browser.evaluate("document.documentElement.scrollWidth") <= 768
    browser.fill("#words", "000 '%")
    expect(names).to_have_count(0)
    browser.fill("#words", "#00000"), browser.fill("#where", "path < 'photos/0002'"), browser.press("#where", "Enter")
    expect(names).to_have_count(2)
    browser.fill("#where", ""), browser.select_option("#state", "rejected")
    expect(names).to_have_text(["photos/0009.png"])
    with open_store(layout_of("captions.parquet"), False, ""):
        browser.reload()
        expect(browser.locator("#read-only")).to_be_visible()
        expect(browser.locator("#reject")).to_be_disabled()


@in_chromium
def test_joined_embeddings_order_it_by_words_or_by_example_and_joined_labels_show(swatch, tiny_model, browser):  # noqa: F811
    shutil.copytree(SAMPLES, "photos"), swatch.caption("photos"), core.embed("photos", model=tiny_model("clip"))
    swatch.caption("photos", "-p", "Blurred?", "-o", "labels.parquet")
    core.edit("labels.parquet", where="true", set="no")
    process = start(
        "review", "captions.parquet", "--no-open", "--join", "embeddings.parquet", "--join", "labels.parquet"
    )
    try:
        browser.goto(process.stdout.readline().decode().strip())
        names = browser.locator("article h2")
        expect(browser.locator("article").first).to_contain_text("Blurred? no")
        browser.keyboard.press("s"), browser.keyboard.type("a cup"), browser.keyboard.press("Enter")
        ranked = [one.path for one in core.search("embeddings.parquet", "a cup")]
        expect(names).to_have_text(ranked, timeout=60_000)
        browser.keyboard.press("ArrowRight"), browser.keyboard.press("m")
        expect(names).to_have_text([one.path for one in core.search("embeddings.parquet", image=ranked[1])])
    finally:
        process.send_signal(signal.SIGINT), finish(process)
