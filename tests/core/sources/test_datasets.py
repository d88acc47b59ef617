import hashlib
import io
import json
import os
import shutil
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmtool.core.sources.datasets import archives, hugging_face
from tests.helpers import captions, cli, finish, footer, paint, rows, start, start_afresh
from tests.models.test_weights import save_adapter


def png(number):
    paint("scratch.png", number)
    return Path("scratch.png").read_bytes()


def tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))


def dataset():
    images = [{"bytes": data, "path": None} for data in (png(1), b"broken", png(3))]
    return datasets.Dataset.from_dict({"photo": images, "label": [7, 8, 9]}).cast_column("photo", datasets.Image())


def check_three_rows(prefix):
    assert [(row["path"], row["caption"], row["label"]) for row in rows()] == [
        (f"{prefix}0", "#000001", 7),
        (f"{prefix}1", None, 8),
        (f"{prefix}2", "#000003", 9),
    ]


@pytest.mark.parametrize("form", ["parquet", "shards", "saved", "split"])
def test_datasets_on_disk_resume_and_keep_columns(swatch, form):
    dataset().to_parquet("set/data/test-00000-of-00001.parquet")
    datasets.DatasetDict(train=dataset()).save_to_disk("saved")
    source, prefix = {
        "parquet": (["set/data/test-00000-of-00001.parquet"], "set/data/test-00000-of-00001.parquet#"),
        "shards": (["set"], "set/data/test-00000-of-00001.parquet#"),
        "saved": (["saved"], "saved#train/"),
        "split": (["set", "--split", "test"], "set#test/"),
    }[form]
    swatch.caption(*source, "--keep", "label", "--limit", 1)
    swatch.caption(*source, "--keep", "label", status=3)
    check_three_rows(prefix)
    assert swatch.seen == ["#000001", "#000003"]


def test_parquet_of_bytes_or_paths(swatch):
    pq.write_table(pa.table({"name": ["x.png"], "data": [png(1)]}), "bytes.parquet")
    paint("set/b.png", 2)
    pq.write_table(pa.table({"path": ["b.png"]}), "set/paths.parquet")
    Path("cut.parquet").write_bytes(Path("bytes.parquet").read_bytes()[:-9])
    swatch.caption("bytes.parquet", "cut.parquet", "set/paths.parquet", status=3)
    assert captions() == {"bytes.parquet#0": "#000001", "cut.parquet#": None, "set/b.png": "#000002"}


@pytest.mark.parametrize(("name", "mode"), [("a.tar", "w"), ("a.tar.gz", "w:gz")])
def test_webdataset_samples_with_mixed_endings(swatch, name, mode):
    members = {}
    for number in range(7):
        image = f"d/{number}.{'png' if number == 6 else 'jpg'}"
        members |= {image: png(number), f"d/{number}.txt": b"alt\n", f"d/{number}.json": b'{"id": %d}' % number}
    tar(name, members, mode)
    swatch.caption(name, "--keep", "id", "-p", "{txt} {name}")
    assert captions() == {f"{name}#d/{number}": f"#00000{number}" for number in range(7)}
    assert (rows()[6]["id"], rows()[6]["prompt"]) == (6, "alt 6.png")


def test_photos_with_dots_in_their_names_are_not_merged(swatch):
    tar("a.tar", {"trip.01.png": png(1), "trip.02.png": png(2), "._trip.01.png": b"x", "trip.png": png(3)})
    swatch.caption("a.tar")
    assert list(captions().values()) == ["#000001", "#000002", "#000003"]


@pytest.mark.parametrize("length", [1024, 1100, 1550])
def test_a_cut_tar_keeps_its_good_rows_and_reports_the_rest(swatch, length):
    tar("a.tar", {"0.png": png(1), "1.png": png(2)})
    os.truncate("a.tar", length)
    swatch.caption("a.tar", status=3)
    assert captions()["a.tar#0"] == "#000001"
    assert "damaged or cut short" in rows()[-1]["error"]


def test_zip_members_are_read_in_place_and_bounded(swatch, monkeypatch):
    monkeypatch.setattr(archives, "MAX_MEMBER_BYTES", 1000)
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in {"../é.png": png(1), "__MACOSX/._a.png": b"x", "bomb.png": bytes(5000), "a.txt": b""}.items():
            archive.writestr(name, data)
    result = swatch.caption("a.zip", status=3)
    assert captions() == {"a.zip#../é.png": "#000001", "a.zip#bomb.png": None}
    assert "over the limit of 1,000" in rows()[1]["error"]
    assert "Skipped 2 files" in result.stderr


class Hub(BaseHTTPRequestHandler):
    """Just enough of the hub's API to stream the dataset `me/set` from the folder `hub`."""

    def do_GET(self):
        path, commit = unquote(urlparse(self.path).path), "0" * 40
        files = {file.name: file.read_bytes() for file in Path("hub").iterdir()}
        entries = [
            {"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()} for n, d in files.items()
        ]
        status, headers = 200, {"X-Repo-Commit": commit}
        if "me/set" not in path:
            status, body, headers = 404, b"{}", {"X-Error-Code": "RepoNotFound"}
        elif "/paths-info/" in path:
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            body = json.dumps([entry for entry in entries if entry["path"] in asked]).encode()
        elif path.endswith((f"/tree/{commit}", "/tree/main")):
            body = json.dumps(entries).encode()
        elif path.startswith("/api/") and "/tree/" not in path:
            body = json.dumps({"id": "me/set", "sha": commit, "siblings": [{"rfilename": n} for n in files]}).encode()
        elif (body := files.get(path.rpartition("/")[2])) is None:
            status, body, headers = 404, b"{}", headers | {"X-Error-Code": "EntryNotFound"}
        elif wanted := self.headers.get("Range"):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            status, body = 206, body[first : last + 1]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest()}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    Path("hub").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": "home"}
        server.shutdown()


@pytest.mark.slow
def test_a_hub_dataset_streams_and_limit_exits(swatch, hub):
    dataset().to_parquet("hub/train.parquet")
    command = swatch.command("hf://datasets/me/set", "--keep", "label")
    finish(start_afresh(*command, "--limit", 1, env=os.environ | hub))
    finish(start(*command, env=os.environ | hub), status=3)
    check_three_rows("hf://datasets/me/set#train/")


@pytest.mark.slow
def test_a_hub_dataset_of_loose_files(swatch, hub):
    paint("hub/a.png", 5)
    finish(start(*swatch.command("hf://datasets/me/set"), env=os.environ | hub))
    assert captions() == {"hf://datasets/me/set#train/0": "#000005"}


@pytest.mark.parametrize("revision", ["v1", "refs/convert/parquet", "refs/pr/12"])
def test_a_revision_with_slashes_is_kept_whole(revision):
    match = hugging_face._HUB_NAME.fullmatch(f"hf://datasets/me/set@{revision}/default/train/*.parquet")
    assert (match["revision"], match["files"]) == (revision, "default/train/*.parquet")


@pytest.mark.slow
def test_an_adapter_on_the_hub_finds_its_base_and_resumes_offline(hub, tiny_model, pictures):
    save_adapter(tiny_model("llava"))
    shutil.copytree("adapter", "hub", dirs_exist_ok=True)
    Path("schema.json").write_text('{"type": "string", "maxLength": 6}')  # so that no answer is empty
    job = "caption", pictures, "--precision", "float32", "--schema", "schema.json"
    finish(start_afresh(*job, "-m", "me/set", "--limit", 2, env=os.environ | hub))
    assert footer()["revision"].startswith("0" * 40 + "+local-")
    finish(start_afresh(*job, "-m", "me/set", env=os.environ | hub | {"HF_HUB_OFFLINE": "1"}))
    cli(*job, "-m", "merged", "-o", "merged.parquet")
    assert captions() == captions("merged.parquet")
