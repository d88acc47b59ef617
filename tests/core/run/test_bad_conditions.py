"""Disks that fill, files that change or crash a decoder, and input past the stated limits."""

import json
import os
import signal
import struct
import tarfile
import zlib
from pathlib import Path

import pytest
import rasterio

from mmtool.core import caption
from mmtool.core.errors import ItemError
from mmtool.core.run.crash_guard import CrashGuard
from mmtool.core.sources.source import Files
from tests.helpers import captions, cli, finish, limited, paint, paint_folder, rows, start
from tests.kv import write_ids
from tests.scenes import UTM, counts, segment, write

pytestmark = pytest.mark.slow

AS_A_USER = """
import ctypes, os, sys
if os.geteuid() == 0:  # give up every capability, so that permissions count
    assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
"""
CRASHING_DECODERS = """
import os, PIL.Image, rasterio
def crashing(real, name):
    return lambda file, *a, **k: os.abort() if "crash" in os.path.basename(name(file)) else real(file, *a, **k)
PIL.Image.open = crashing(PIL.Image.open, lambda file: getattr(file, "name", ""))
rasterio.open = crashing(rasterio.open, str)
"""


@pytest.mark.parametrize(("command", "flags"), [("caption", []), ("caption", ["--min-size", "1"]), ("segment", [])])
def test_a_file_that_crashes_its_decoder_blocks_one_run_only(swatch, installed_plugin, command, flags):
    for number, name in enumerate(["a", "b-crash", "c"]):
        write(f"in/{name}.tif", counts(seed=number)) if command == "segment" else paint(f"in/{name}.png", number)
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(CRASHING_DECODERS)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([os.path.abspath("site"), str(installed_plugin)])}
    for status in (-signal.SIGABRT, 3, 3):
        words = (command, "in", "-o", "out.parquet", "-m", swatch.folder if command == "caption" else "mndwi")
        finish(start(*words, *flags, env=environment, prelude=limited("CORE", 0) + CRASHING_DECODERS), status=status)
    errors = {Path(row["path"]).stem: row["error"] for row in rows("out.parquet")}
    assert errors == {"a": None, "b-crash": "the file crashes its decoder (signal 6)", "c": None}


def test_a_crash_that_only_its_message_marks_is_still_tried_apart(swatch, monkeypatch):
    paint("a.png", 1)
    tried, enter = [], CrashGuard.enter

    def crash(guard, item):
        tried.append(item.path)
        raise ItemError("the file crashes its decoder (signal 11)")

    monkeypatch.setattr(CrashGuard, "enter", lambda guard, item, _: crash(guard, item))
    swatch.caption("a.png", status=3)
    monkeypatch.setattr(CrashGuard, "enter", enter)
    monkeypatch.setattr(CrashGuard, "_decode_in_subprocess", crash)
    swatch.caption("a.png", status=3)
    assert (tried, swatch.loads) == (["a.png"] * 2, 0)


def test_files_deleted_or_changed_mid_run(swatch):
    expected = paint_folder(3)

    class ListedEarlier(Files):
        def items(self, walker):
            items = list(super().items(walker))
            Path("photos/0001.png").unlink()
            expected["photos/0002.png"] = paint("photos/0002.png", 99, (9, 9))
            return iter(items)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mmtool.core.sources.listing.Files", ListedEarlier)
        patch.setattr("mmtool.core.sources.listing.Listing._checked", lambda self, files: files)
        assert caption("photos", model=swatch.folder).failed == 2
    assert ["No such file" in (row["error"] or "") for row in rows()] == [False, True, False]
    assert "changed during the run" in rows()[2]["error"]
    swatch.caption("photos")
    assert captions() == expected | {"photos/0001.png": None}


def test_a_full_disk_leaves_no_half_mask():
    write("in/a.tif", counts(6, 900, 900))
    command = ("segment", "in", "-m", "mndwi")
    assert "Cannot write masks" in finish(start(*command, prelude=limited("FSIZE", 300_000)), status=1)[1]
    assert os.listdir("masks") == []
    assert segment("in")["in/a.tif"]["mask"].shape == (900, 900)


def test_a_full_disk_stops_a_calibration_cleanly(tiny_model):
    write_ids("ids.jsonl", [200] * 5)
    command = ("calibrate-kv", "ids.jsonl", "-m", tiny_model("llama"))
    assert "Cannot write kv-calibration" in finish(start(*command, prelude=limited("FSIZE", 50_000)), status=1)[1]
    assert "Calibrated 3 layers" in cli(*command).stderr


@pytest.mark.parametrize(
    "words", ["caption photos -o shut/a.parquet", "profile -o shut/a.parquet", "calibrate-kv -o shut/kv"]
)
def test_a_read_only_output_is_refused_before_the_model_is_looked_for(words):
    paint_folder(1)
    Path("shut").mkdir(mode=0o555)
    _, err = finish(start(*words.split(), "-m", "no model", prelude=AS_A_USER), status=1)
    assert "Cannot write shut" in err


def test_input_past_the_limits_is_refused_under_a_memory_cap(swatch):
    header = b"IHDR" + struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0)
    Path("huge.png").write_bytes(
        b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"
    )
    member = tarfile.TarInfo("a.jpg")
    member.size = 6 << 30
    with open("huge.tar", "wb") as file:
        file.write(member.tobuf())
        file.truncate(member.size + 2048)
    with open("long.jsonl", "wb") as file:
        file.write(b'{"image": "' + b"a" * 100_000)
        file.truncate(6 << 30)
    Path("deep.json").write_text('{"type": "array", "items":' * 5000 + "{}" + "}" * 5000)
    Path("many.jsonl").write_text(json.dumps({"images": ["huge.png"] * 5000}))
    size = {"width": 2_000_000, "height": 10, "count": 6, "dtype": "uint16", "sparse_ok": True}
    rasterio.open("wide.tif", "w", **size, **UTM).close()
    cases = {
        swatch.command("huge.png", "huge.tar", "many.jsonl"): (3, ["too large", "over the limit", "from 1 to 256"]),
        swatch.command("long.jsonl"): (1, ["longer than the limit"]),
        swatch.command("huge.png", "--schema", "deep.json"): (2, ["deep"]),
        swatch.command("huge.png", "--frames", 10**9): (2, ["--frames"]),
        ("segment", "wide.tif", "-m", "mndwi"): (3, ["the limit is 1,000,000"]),
    }
    for words, (status, messages) in cases.items():
        _, err = finish(start(*words, prelude=limited("DATA", 3 << 30)), status=status)
        assert all(message in err for message in messages), err
