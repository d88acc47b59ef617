"""Heavy imports stay inside the fixtures, because the process that only hands out the tests loads this file too."""

import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_UPDATE_CHECK"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # the tests run in several processes; the `two_threads` fixture overrules this
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX512_CORE_VNNI"  # so that `--precision auto` never means bfloat16

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
gc.set_threshold(100_000)  # as the command does

SLOWEST_FIRST = ["test_ray", "test_smolvlm", "test_calibration", "test_campaign", "test_wheel", "test_contract"]


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(SLOWEST_FIRST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """Gives a folder that the first test process to ask fills, by name."""
    own = tmp_path_factory.getbasetemp()
    root = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def folder(name, fill):
        with FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                fill(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return folder


@pytest.fixture(scope="session", autouse=True)
def _set_up(shared_folder):
    from mmtool.core import register_family
    from tests.plugin import mmtool_swatch

    os.environ["MMTOOL_CACHE"] = str(shared_folder("cache", Path.mkdir))
    register_family("swatch", mmtool_swatch.Swatch)
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _reused_pages():
    """Page faults are slow, and an earlier test's `profile` may have made glibc map every tensor afresh."""
    from mmtool.core.compute.backends.host import keep_freed_memory

    keep_freed_memory()


@pytest.fixture(autouse=True)
def _seeded():
    """No test's random numbers depend on the tests that ran before it."""
    import torch

    torch.manual_seed(0)


@pytest.fixture
def pictures():
    from tests.captioning import save_pictures

    return save_pictures()


@pytest.fixture
def two_threads():
    import torch

    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def installed_plugin(shared_folder):
    """A folder into which pip has installed the outside package."""

    def install(folder):
        source = shutil.copytree(Path(__file__).parent / "plugin", folder / "source")
        flags = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", folder / "site"]
        subprocess.run([sys.executable, "-m", "pip", "install", *flags, source], check=True)

    return shared_folder("plugin", install) / "site"


@pytest.fixture
def swatch(tmp_path_factory, installed_plugin, monkeypatch):
    from tests.helpers import SwatchModel

    monkeypatch.setenv("PYTHONPATH", str(installed_plugin))
    return SwatchModel(tmp_path_factory.mktemp("swatch"))


@pytest.fixture(scope="session")
def tiny_model(shared_folder):
    """Gives the folder of a tiny random checkpoint, by family."""
    from tests import embedding, tiny

    def folder(name):
        save = tiny.save_language_model if name in tiny.LANGUAGE else tiny.save
        save = embedding.save_encoder if name in embedding.ENCODERS else save
        return shared_folder(f"tiny-{name}", lambda path: save(name, path))

    return folder


@pytest.fixture(scope="session")
def s3_server():
    from tests.servers import S3

    return S3()


@pytest.fixture
def s3(s3_server):
    return s3_server.new_bucket()


@pytest.fixture
def web():
    from tests.servers import serving

    with serving() as server:
        yield server
