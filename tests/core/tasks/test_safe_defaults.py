"""Rules that must hold on every way into the program: the command, a redo, an export and a `Captioner`."""

import builtins
import errno
import itertools
import os
import shlex
import shutil
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmtool import core
from mmtool.core.sources.datasets.hugging_face import _fetched
from mmtool.core.storage import web as web_client
from mmtool.core.storage.urls import Access
from tests.helpers import ROOT, captions, cli, footer, paint, paint_folder, rows

FETCH = "--fetch-urls", "--allow-private-urls"


@pytest.mark.parametrize("table", ["t.parquet", "t/"])
@pytest.mark.parametrize(("module", "call"), [(builtins, "open"), (os, "stat"), (os, "listdir")])
@pytest.mark.slow
def test_no_passing_io_error_loses_a_row_or_advises_overwriting(swatch, monkeypatch, table, module, call):
    expected = paint_folder(2)
    swatch.caption("photos/0000.png", "-o", f"first/{table}")
    real = getattr(module, call)
    for failing in itertools.count(1):
        shutil.copytree("first", folder := Path(f"try{failing}").absolute())
        calls = itertools.count(1)

        def flaky(path, *given, calls=calls, failing=failing, folder=folder, **named):
            if str(path).startswith(f"{folder}/t") and next(calls) == failing:
                raise OSError(errno.ESTALE, "Stale file handle", str(path))
            return real(path, *given, **named)

        with monkeypatch.context() as patch:
            patch.setattr(module, call, flaky)
            messages = swatch.caption("photos/0001.png", "-o", f"{folder}/{table}", status=(0, 1)).stderr
        assert not any(word in messages for word in ("--overwrite", "damaged", "--debug"))
        swatch.caption("photos/0001.png", "-o", f"{folder}/{table}")
        assert captions(folder / table) == expected
        if next(calls) <= failing:
            break


@pytest.mark.slow
def test_a_remote_overwrite_that_fails_at_any_write_leaves_one_whole_table(swatch, s3):
    paint_folder(2)
    for failing in itertools.count(1):
        output, writes = f"{s3.url}/{failing}/", itertools.count(1)
        swatch.caption("photos", "-o", output, "--limit", 1), swatch.caption("photos", "-o", output)

        def fault(method, path, writes=writes, failing=failing):
            return 403 if method not in ("GET", "HEAD") and next(writes) >= failing else None

        s3.fault = fault
        result = swatch.caption("photos", "-o", output, "-p", "say !", "--overwrite", status=(0, 1))
        s3.fault = lambda *_: None
        shown = core.show(output)
        assert (shown["counts"]["succeeded"], len(shown["prompts"])) == (2, 1)
        swatch.caption("photos", "-o", output, "-p", *shown["prompts"])
        assert [row["prompt"] for row in s3.rows(f"{failing}/")] == [*shown["prompts"]] * 2
        if result.exit_code == 0:
            break
    assert failing > 4


def test_parts_of_other_runs_are_refused_or_counted_once(swatch):
    paint_folder(4)
    for folder, flags in {"all": (), "some": ("--limit", 2), "other": ("-p", "say !")}.items():
        swatch.caption("photos", "-o", f"{folder}/", *flags)
    shutil.copytree("some", "all", dirs_exist_ok=True)
    assert core.show("all/")["counts"] == {"rows": 4, "items": 4, "succeeded": 4, "failed": 0}
    shutil.copytree("other", "all", dirs_exist_ok=True)
    for command in ["show"], ["export", "--sidecar", ".txt"]:
        assert "--prompt was" in cli(*command, "all/", status=2).stderr
    os.truncate(part := min(Path("all").glob("*.parquet")), 100)
    assert part.name in cli("show", "all/", status=2).stderr


@pytest.mark.parametrize("name", ["_order", "_replaces", "_spill"])
def test_a_kept_column_may_have_a_name_that_looks_like_bookkeeping(swatch, name):
    paint("a.png", 1), Path("list.csv").write_text(f"image,{name}\na.png,first\n")
    swatch.caption("list.csv", "--keep", name)
    assert [row[name] for row in rows()] == ["first"]


def test_a_storage_url_in_a_row_is_opened_by_no_entry(swatch, s3):
    paint("a.png", 1), s3.put("a.png")
    swatch.caption(f"{s3.url}/a.png", "-o", "own.parquet")  # which admits the bucket
    Path("list.csv").write_text(f"image\n{s3.url}/a.png\n{s3.url}/a.tar#a\n")
    s3.log.clear()
    swatch.caption("list.csv", status=3)
    cli("caption", "list.csv", "--redo", status=3)
    cli("export", "captions.parquet", "--report", "r.html")
    batch = core.Captioner(swatch.folder)({"image": [f"{s3.url}/a.png", {"path": f"{s3.url}/a.png"}]})
    assert (batch["caption"], s3.log) == ([None, None], [])
    cli("caption", f"{s3.url}/a.png", "--redo", "-o", "own.parquet", "-p", "say !")
    assert list(captions("own.parquet").values()) == ["#000001!"]


@pytest.mark.parametrize(
    "path", ["hf://datasets/me/private/a.png", "zip://a.png::/home/a.zip", "hf://datasets/some/one/../../me/private/a"]
)
def test_a_hub_datasets_row_opens_nothing_outside_the_dataset(path):
    assert _fetched({"path": path}, "hf://datasets/some/one") == {"path": path}


def test_a_redo_of_a_url_captions_the_same_image_or_fails(swatch, web):
    paint("a.png", 1), paint("b.png", 2)
    Path("list.csv").write_text(f"url\n{web.url}/a.png?key=cat\n{web.url}/b.png\n")
    swatch.caption("list.csv", *FETCH)
    paint("b.png", 3), web.log.clear()
    paths = list(core.selected_paths("captions.parquet"))
    messages = cli("caption", *paths, "--redo", "-p", "say !", *FETCH, status=3).stderr
    assert ("name the list that has it" in messages, "the image has changed" in messages) == (True, True)
    cli("caption", "list.csv", "--redo", "-p", "say !", *FETCH, status=3)
    assert sorted(captions().values()) == ["#000001!", "#000002"]
    assert {path for _, path, *_ in web.log} == {"/a.png?key=cat", "/b.png"}


def test_a_redo_of_a_numbered_row_fails_once_the_rows_are_reordered(swatch):
    images = [paint("a.png", number) and Path("a.png").read_bytes() for number in (1, 2)]
    pq.write_table(pa.table({"image": images}), "rows.parquet")
    swatch.caption("rows.parquet")
    pq.write_table(pa.table({"image": images[::-1]}), "rows.parquet")
    cli("caption", "rows.parquet#0", "--redo", "-p", "say !", status=3)
    assert captions() == {"rows.parquet#0": "#000001", "rows.parquet#1": "#000002"}


def test_a_captioner_refuses_another_models_features(tiny_model, pictures):
    cli("caption", pictures, "-m", tiny_model("llava"), "--max-new-tokens", 1, "--save-features", "f.parquet")
    with pytest.raises(core.UsageError, match="Name their model"):
        list(core.Captioner(tiny_model("joycaption"))("f.parquet"))


def test_a_redone_row_is_not_said_to_fill_the_context(swatch):
    swatch.caption(*paint_folder(1))
    cli("caption", "photos", "--redo", "--max-new-tokens", 3)
    os.utime("photos/0000.png", (1, 1))
    assert "context" not in swatch.caption("photos").stderr


def test_the_advised_command_runs_the_job_that_was_profiled(tiny_model):
    paint("a.png", 1)
    schema = {"type": "object", "properties": {"cat": {"type": "boolean"}}, "required": ["cat"]}
    job = {"model": tiny_model("llava"), "schema": schema, "stop_on_loop": False, "max_new_tokens": 30}
    cli(*shlex.split(core.profile("a.png", None, estimate=True, **job).command)[1:])
    assert (footer()["schema"], footer()["stop_on_loop"]) == (schema, False)
    assert "--no-coords" in core.profile(output=None, model="mndwi", estimate=True, coords=False).command


def test_a_host_that_drips_its_headers_is_given_up(monkeypatch):
    monkeypatch.setattr(web_client, "TIMEOUT", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as server:
        done = threading.Event()

        def drip():
            with server.accept()[0] as connection, suppress(OSError):
                connection.sendall(b"HTTP/1.1 200 OK\r\nX-Slow: ")
                while not done.is_set():
                    connection.sendall(b"x"), time.sleep(0.01)

        threading.Thread(target=drip, daemon=True).start()
        with pytest.raises(OSError, match="too slowly"):
            web_client.request(Access(f"http://127.0.0.1:{server.getsockname()[1]}/a.png"), bytes)
        done.set()


def test_a_list_of_paths_gets_advice_and_a_switch_shows_no_value(swatch):
    Path("list.txt").write_text("a.png\n")
    assert "- < list.txt" in swatch.caption("list.txt", status=2).stderr
    assert "bool" not in cli("export", "--help").stdout + cli("--help").stdout


def test_a_table_of_the_first_release_finds_its_images_from_its_own_subfolder(monkeypatch):
    Path("out").mkdir()
    shutil.copy(ROOT / "tests/release/format-1/captions.parquet", "out")
    paint(path := rows("out/captions.parquet")[0]["path"], 1)
    monkeypatch.chdir("out")
    assert f"../{path}" in core.selected_paths("captions.parquet")
