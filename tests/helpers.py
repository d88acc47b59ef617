import json
import signal
import subprocess
import sys
import tarfile
import time
from functools import cache
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from typer import testing

from mmtool.cli.main import app
from tests.forking import Forked

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "samples/photos"
SHARED = ROOT.parent / "shared"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MMTOOL = Path(sys.executable).with_name("mmtool")

testing._get_command = cache(testing._get_command)  # building it takes longer than most runs

needs_avx2 = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs an x86 CPU with AVX2")
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the data in ../shared")


def cli(*arguments, status=0):
    """Run the command line in this process, which spares importing torch again."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    result = testing.CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    for number, handler in handlers.items():
        signal.signal(number, handler)
    assert result.exit_code in (status if isinstance(status, tuple) else [status]), result.output
    return result


def start(*arguments, **options):
    """Start a real process. See `Forked` for the options."""
    return Forked([str(argument) for argument in arguments], **options)


def start_afresh(*arguments, **options):
    """Start the installed command in a new interpreter, for a test of how that begins or ends."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([MMTOOL, *map(str, arguments)], **{**pipes, **options})


def limited(kind, size):
    """A `prelude` that sets a resource limit, such as FSIZE."""
    return f"import resource; resource.setrlimit(resource.RLIMIT_{kind}, ({size}, {size}))\n"


def finish(process, stdin=None, status=0):
    out, err = process.communicate(stdin, timeout=300)
    assert process.returncode == status, err.decode()
    return out.decode(), err.decode()


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, "waited five minutes"
        time.sleep(0.02)


def rows(path="captions.parquet"):
    return pq.read_table(path).to_pylist()


def json_rows(text):
    return [json.loads(line) for line in text.splitlines()]


def footer(path="captions.parquet"):
    return json.loads(pq.read_schema(path).metadata[b"mmtool"])


def captions(path="captions.parquet"):
    """Caption by path, where each path must have exactly one row."""
    table = rows(path)
    assert len({row["path"] for row in table}) == len(table)
    return {row["path"]: row["caption"] for row in table}


def paint(path, number, size=(8, 6)):
    """Save an image whose colour is `number`. Returns the swatch model's caption for it."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, f"#{number:06x}").save(path, "PNG")
    return f"#{number:06x}"


def paint_folder(count, folder="photos"):
    return {f"{folder}/{n:04}.png": paint(f"{folder}/{n:04}.png", n) for n in range(count)}


class SwatchModel:
    def __init__(self, folder):
        self.folder = folder
        self.log = folder / "log"
        self.log.touch()
        self.configure()

    def configure(self, **more):
        (self.folder / "config.json").write_text(json.dumps({"model_type": "swatch", "log": str(self.log), **more}))

    def command(self, *arguments):
        return ("caption", "-m", self.folder, *arguments)

    def caption(self, *arguments, status=0):
        return cli(*self.command(*arguments), status=status)

    @property
    def loads(self):
        return self.log.read_text().splitlines().count("load")

    @property
    def seen(self):
        return [line for line in self.log.read_text().splitlines() if line != "load"]


def pack(count, each, folder="shards", size=(8, 6)):
    """Tars in WebDataset's layout. Returns the swatch model's captions by path."""
    Path(folder).mkdir(exist_ok=True)
    expected = {}
    for shard in range(count):
        with tarfile.open(path := f"{folder}/{shard:03}.tar", "w") as archive:
            for number in range(shard * each, (shard + 1) * each):
                expected[f"{path}#{number}"] = paint("member.png", number, size)
                Path("member.txt").write_text(f"text {number}")
                archive.add("member.png", f"{number}.png")
                archive.add("member.txt", f"{number}.txt")
    return expected
