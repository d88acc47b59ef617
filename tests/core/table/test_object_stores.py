"""Sources and outputs on a real S3 server, and sources on a web server."""

import json
import os
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmtool.core import caption
from mmtool.core.storage import object_stores
from mmtool.core.table import remote_store
from tests.helpers import captions, cli, pack, paint, paint_folder, rows, start_afresh, wait_until
from tests.servers import KEY, SECRET

OUTPUTS = ["out/", "out.parquet"]


def under(url, expected):
    return {f"{url}/{path}": text for path, text in expected.items()}


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.slow
def test_a_rerun_downloads_only_what_changed(s3, swatch, output, monkeypatch):
    monkeypatch.setattr(object_stores, "PAGE", 5)
    expected = paint_folder(12)
    paint("photos/.hidden/one.png", 99)
    Path("photos/bad.png").write_text("no image")
    s3.put("photos")
    command = swatch.command(f"{s3.url}/photos", "-o", f"{s3.url}/{output}")
    cli(*command, status=3)
    assert s3.captions("out") == expected | {"photos/bad.png": None}
    assert any("continuation-token" in query for *_, query in s3.log)
    expected |= {path: paint(path, 100 + len(path)) for path in ("photos/bad.png", "photos/0003.png")}
    s3.put("photos/bad.png", "photos/0003.png")
    s3.log.clear()
    cli(*command)
    assert s3.downloaded("photos") == os.path.getsize("photos/bad.png") + os.path.getsize("photos/0003.png")
    s3.log.clear()
    cli(*command)
    assert (s3.downloaded("photos"), s3.captions("out")) == (0, expected)
    assert "--max-new-tokens was" in cli(*command, "--max-new-tokens", 9, status=2).stderr
    cli(*command, "--max-new-tokens", 9, "--limit", 2, "--overwrite")
    assert len(s3.rows("out")) == 2
    assert all(key.endswith(".parquet") for key in s3.keys("out") + s3.keys("."))


@pytest.mark.parametrize("name", ["shards", "shards/*.tar", "shards/{000..002}.tar", "sh*s"])
def test_archives_by_folder_glob_and_range(s3, swatch, name):
    expected = pack(3, 4)
    cli(*swatch.command(name, "-o", "local.parquet"))
    s3.put("shards")
    cli(*(command := swatch.command(f"{s3.url}/{name}")))
    assert (captions("local.parquet"), captions()) == (expected, under(s3.url, expected))
    s3.log.clear()
    assert "12 already done" in cli(*command).stderr
    assert s3.downloaded("shards") == 0
    expected = pack(1, 4) and expected | pack(3, 4, size=(9, 9))
    s3.put("shards/001.tar")
    cli(*command)
    assert {path[-7:] for method, path, *_ in s3.log if method == "GET" and "shards/" in path} == {"001.tar"}
    assert Counter(row["width"] for row in rows()) == {8: 8, 9: 4}


def test_a_remote_manifest_names_files_beside_it_and_none_on_this_disk(s3, swatch):
    paint_folder(2)
    cells = "./0001.png", "../photos/0000.png", f"{s3.url}/photos/0001.png", os.path.abspath("photos/0000.png")
    Path("photos/list.csv").write_text("path,note\n" + "".join(f"{cell},{n}\n" for n, cell in enumerate(cells)))
    s3.put("photos")
    cli(*swatch.command(f"{s3.url}/photos/list.csv", "--keep", "note"), status=3)
    assert [row["caption"] for row in rows()] == ["#000001", "#000000", "#000001", None]


@pytest.mark.parametrize("fault", [500, 503, "cut", "slow"])
@pytest.mark.slow
def test_passing_faults_lose_nothing(s3, swatch, fault, monkeypatch):
    import s3fs

    monkeypatch.setattr(s3fs.S3FileSystem, "read_timeout", 1)
    s3fs.S3FileSystem.clear_instance_cache()
    expected = paint_folder(2) | pack(1, 2)
    s3.put("photos", "shards")
    left = {("GET", "0001.png"), ("GET", "000.tar"), ("PUT", ".parquet")} - (
        {("PUT", ".parquet")} if fault == "cut" else set()
    )

    def once(method, path):
        if found := next((own for own in list(left) if own[0] == method and path.endswith(own[1])), None):
            left.discard(found)
            return fault
        return None

    s3.fault = once
    cli(*swatch.command(f"{s3.url}/photos", f"{s3.url}/shards", "-o", f"{s3.url}/out/"))
    assert (s3.captions("out"), left) == (expected, set())
    s3fs.S3FileSystem.clear_instance_cache()


def test_refusals_name_their_cause_and_no_credentials(s3, swatch, monkeypatch):
    paint_folder(1)
    pq.write_table(pa.table({"image": [Path("photos/0000.png").read_bytes()]}), "data.parquet")
    s3.put("photos", "data.parquet")
    data = f"{s3.url}/data.parquet"
    assert "also read by this run" in cli(*swatch.command(data, "-o", data, "--overwrite"), status=2).stderr
    assert "did not write" in cli(*swatch.command("photos", "-o", data), status=2).stderr
    assert "No such file" in cli(*swatch.command(f"{s3.url}/none"), status=2).stderr
    assert "no such bucket" in cli(*swatch.command("photos", "-o", "s3://absent/out/"), status=1).stderr
    assert SECRET not in cli(*swatch.command(f"s3://{KEY}:{SECRET}@{s3.bucket}/photos"), status=2).stderr
    s3.fault = lambda *_: 403
    messages = cli(*swatch.command(f"{s3.url}/photos"), status=1).stderr
    assert ("denied" in messages, KEY in messages, SECRET in messages) == (True, False, False)
    monkeypatch.setitem(sys.modules, "adlfs", None)
    assert "`azure` extra" in cli(*swatch.command("az://bucket/photos"), status=2).stderr


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.slow
def test_another_machine_finishes_a_killed_run(s3, swatch, output, tmp_path_factory, monkeypatch):
    expected = paint_folder(60)
    s3.put("photos")
    swatch.configure(seconds=0.1, hurry=os.path.abspath("hurry"))
    Path("sitecustomize.py").write_text("from mmtool.core.table import remote_store\nremote_store.UPLOAD_SECONDS = 0.2")
    command = swatch.command(f"{s3.url}/photos", "-o", f"{s3.url}/{output}", "--batch-size", 1)
    own = {"PYTHONPATH": f"{os.getcwd()}:{os.environ['PYTHONPATH']}", "TMPDIR": str(tmp_path_factory.mktemp("disk"))}
    s3.log.clear()
    process = start_afresh(*command, env=os.environ | own)
    wait_until(lambda: sum(method == "PUT" for method, *_ in s3.log) >= 3 or process.poll())
    process.kill()
    process.communicate()
    saved, seen = {row["path"] for row in s3.rows("out")}, len(swatch.seen)
    Path("hurry").touch()
    monkeypatch.chdir(tmp_path_factory.mktemp("empty"))
    cli(*command)
    assert (s3.captions("out"), len(swatch.seen) - seen, 0 < len(saved) < 60) == (expected, 60 - len(saved), True)


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.slow
def test_writers_at_once_neither_double_nor_lose_a_row(s3, swatch, output, monkeypatch):
    monkeypatch.setattr(remote_store, "UPLOAD_SECONDS", 0)
    monkeypatch.setattr("mmtool.core.table.table.SAVE_SECONDS", 0.03)
    monkeypatch.setattr(remote_store.RemoteFolderStore, "part_bytes", 15_000)
    expected = paint_folder(45)
    swatch.configure(seconds=0.02)
    names, options = sorted(expected), {"model": swatch.folder, "batch_size": 1}
    shares = names[:30], names[15:][::-1], names[10:35]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda own: caption(own, f"{s3.url}/{output}", **options), shares))
    assert s3.captions("out") == expected


@pytest.mark.parametrize("is_plain", [False, True])
def test_a_web_server_with_or_without_ranges_and_etags(web, swatch, is_plain):
    web.is_plain, expected = is_plain, pack(2, 3) | paint_folder(1)
    pq.write_table(pa.table({"image": [Path("photos/0000.png").read_bytes()]}), "data.parquet")
    web.answers["/shards/001.tar"] = [(403, {}, b"")] * 1  # as for a URL that is signed for GET alone
    names = "shards/{000..001}.tar", "photos/0000.png", "data.parquet"
    for signature in "first", "second":
        web.log.clear()
        urls = [f"{web.url}/{name}?X-Amz-Signature=hush-{signature}" for name in names]
        result = cli(*swatch.command(*urls))
        assert captions() == under(web.url, expected | {"data.parquet#0": "#000000"})
        assert all(f"hush-{signature}" in path for _, path, *_ in web.log)
        assert "hush" not in result.output + json.dumps(rows()) + str(pq.read_schema("captions.parquet").metadata)
    assert {path.partition("?")[0] for method, path, *_ in web.log if method == "GET"} == {"/data.parquet"}


def test_a_swap_on_gcs_is_conditional_on_the_generation(monkeypatch):
    """On a stand-in for gcsfs, in which another writer comes between the check and the upload."""
    import fsspec

    from mmtool.core.storage import object_stores

    class GenerationMismatchError(OSError):
        pass

    class Bucket(fsspec.AbstractFileSystem):
        protocol, generation, is_raced = "gs", 7, True

        def info(self, path):
            return {"size": 1, "type": "file", "generation": str(Bucket.generation)}

        def put_file(self, local, path, if_generation_match):
            Bucket.generation += Bucket.is_raced
            if if_generation_match != Bucket.generation:
                raise GenerationMismatchError

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "gs", Bucket)
    url = "gs://bucket/t.parquet"
    assert not object_stores.upload_if_unchanged("t", url, stale := object_stores.info(url))
    Bucket.is_raced = False
    assert not object_stores.upload_if_unchanged("t", url, stale)
    assert object_stores.upload_if_unchanged("t", url, object_stores.info(url))
