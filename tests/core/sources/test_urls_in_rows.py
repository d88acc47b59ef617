"""`--fetch-urls`, against a loopback server. The address rule is tested as a function."""

import json
import socket
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmtool.core.storage import addresses, links
from mmtool.core.storage import web as client
from mmtool.core.storage.urls import without_secrets
from tests.helpers import captions, cli, paint_folder, rows
from tests.servers import serving

FETCH = "--fetch-urls", "--allow-private-urls"


@pytest.fixture(autouse=True)
def _brief_pauses(monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.01)


def listed(*urls):
    Path("list.jsonl").write_text("".join(json.dumps({"url": url}) + "\n" for url in urls))
    return "list.jsonl"


@pytest.mark.parametrize("source", ["list.csv", "list.parquet"])
def test_a_laion_style_table_is_captioned_within_the_bounds(web, swatch, source):
    web.latency, expected = 0.05, {f"{web.url}/{path}?id=1": text for path, text in paint_folder(40).items()}
    urls = [f"{url}&X-Amz-Signature=hush" for url in expected]
    pq.write_table(pa.table({"URL": urls, "TEXT": ["a;b"] * 40}), "list.parquet")
    Path("list.csv").write_text("URL,TEXT\n" + "".join(f"{url},a\n" for url in urls))
    assert "--fetch-urls" in cli(*swatch.command(source, "-o", "-"), status=3).stderr
    for _ in range(2):
        cli(*swatch.command(source, *FETCH, "--keep", "URL"))
    assert (captions(), len(web.log), 1 < web.most <= client.PER_HOST) == (expected, 40, True)
    assert [row["URL"] for row in rows()] == list(expected)


def test_each_failure_is_an_error_row_with_its_cause(web, swatch, monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT", 1)
    monkeypatch.setattr(client, "ATTEMPTS", 2)
    monkeypatch.setattr(links, "MAX_BYTES", 5000)
    paint_folder(1)
    image = Path("photos/0000.png").read_bytes()
    cases = {
        "gone": ([], "404"),
        "down": ([(503, {}, b"")] * 2, "503"),
        "page": ([(200, {"Content-Type": "text/html"}, b"<html>")], "not an image"),
        "noai": ([(200, {"X-Robots-Tag": "noindex, NoAI"}, image)], "noai"),
        "large": ([(200, {}, image * 500)], "over the limit"),
        "loop": ([(302, {"Location": "/loop"}, b"")] * 9, "redirects more than"),
        "file": ([(302, {"Location": "file:///etc/hosts"}, b"")], "not http"),
        "silent": ([(200, {}, lambda: time.sleep(1.5) or image)] * 2, "timed out"),
        "other-agent": ([(200, {"X-Robots-Tag": "otherbot: noimageai"}, image)], None),
        "mislabelled": ([(200, {"Content-Type": "text/plain"}, image)], None),
        "cut": ([(200, {"Content-Length": len(image)}, image[:9]), (200, {}, image)], None),
        "busy": ([(429, {"Retry-After": "1"}, b""), (301, {"Location": "/photos/0000.png"}, b"")], None),
    }
    web.answers = {f"/{name}": answers for name, (answers, _) in cases.items()}
    others = {"file:///etc/hosts": "only http", "s3://bucket/a.png": "only http", "http://127.0.0.1:port/": "not valid"}
    cli(*swatch.command(listed(*(f"{web.url}/{name}" for name in cases), *others), *FETCH), status=3)
    for row, cause in zip(rows(), [cause for _, cause in cases.values()] + [*others.values()], strict=True):
        assert cause in row["error"] if cause else row["caption"] == "#000000", row
    first, second = (at for _, path, _, at in web.log if path == "/busy")
    assert second - first >= 0.99


def test_private_addresses_are_refused_before_any_connection(web, swatch):
    paint_folder(1)
    hosts = "127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"
    source = listed(*(f"http://{host}:{web.server_port}/photos/0000.png" for host in hosts))
    cli(*swatch.command(source, "--fetch-urls"), status=3)
    assert (["--allow-private-urls" in row["error"] for row in rows()], web.connections) == ([True] * 5, 0)


def test_a_redirect_is_checked_too_and_a_typed_url_admits_no_row(web, swatch, monkeypatch):
    """The first server passes for a public one, by its port."""
    paint_folder(1)
    resolve, port = socket.getaddrinfo, []
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, own, *a, **k: port.append(own) or resolve(host, own, *a, **k)
    )
    monkeypatch.setattr(addresses, "is_public", lambda _: port[-1] == web.server_port)
    with serving() as inner:
        web.answers["/out"] = [(302, {"Location": f"{inner.url}/photos/0000.png"}, b"")]
        cli(*swatch.command(listed(f"{web.url}/out"), "--fetch-urls"), status=3)
        assert ("not a public address" in rows()[0]["error"], len(web.log), inner.connections) == (True, 1, 0)
        typed = f"{inner.url}/{listed(f'{inner.url}/photos/0000.png')}"
        cli(*swatch.command(typed, "--fetch-urls", "-o", "typed.parquet"), status=3)
        assert {path for _, path, *_ in inner.log} == {"/list.jsonl"}


def test_the_address_rule():
    public = "93.184.216.34 2606:4700::1 ::ffff:93.184.216.34 64:ff9b::5db8:d822"
    private = (
        "0.0.0.0 10.1.2.3 100.64.0.1 127.8.9.1 169.254.169.254 168.63.129.16 172.31.0.1 192.0.0.192 192.168.1.1 "
        "198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::10.0.0.1 ::ffff:10.0.0.1 64:ff9b::a00:1 "
        "2002:a00:1:: 2001::1 fc00::1 fd00:ec2::254 fe80::1%eth0 fec0::1 ff02::1"
    )
    assert list(filter(addresses.is_public, f"{public} {private}".split())) == public.split()


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://me:word@a.example/x.jpg?w=2", "https://a.example/x.jpg?w=2"),
        ("https://a.example/x?AWSAccessKeyId=1&Expires=2&Signature=3&v=4", "https://a.example/x?v=4"),
        ("https://a.example/x?X-Goog-Credential=1&X-Amz-Security-Token=2", "https://a.example/x"),
        ("https://a.example/x?sv=1&se=2&sp=r&sig=3", "https://a.example/x"),
        ("https://a.example/x?__token__=exp=1~hmac=2&temp_url_sig=3", "https://a.example/x"),
        ("https://a.example/x@2?se=2&id=3", "https://a.example/x@2?se=2&id=3"),
    ],
)
def test_a_urls_name_has_no_secrets(url, name):
    assert without_secrets(url) == name


def test_a_token_is_hidden_and_still_tells_images_apart():
    names = [without_secrets(f"https://a.example/image?token=hush{number}") for number in range(2)]
    assert (len(set(names)), "hush" in str(names), list(map(without_secrets, names))) == (2, False, names)
