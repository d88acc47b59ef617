import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_UPDATE_CHECK"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # the tests run in two processes
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX512_CORE_VNNI"  # or, with AMX, `--precision auto` would mean bfloat16

import shutil
import subprocess
import sys

import pytest
from hypothesis import settings

from mmtool.core import register_family
from tests import tiny
from tests.helpers import ROOT, SwatchModel
from tests.plugin.mmtool_swatch import Swatch

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
register_family("swatch", Swatch)


@pytest.fixture(scope="session", autouse=True)
def _own_kernel_cache(tmp_path_factory):
    os.environ["MMTOOL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def installed_plugin(tmp_path_factory):
    """A folder into which pip has installed the outside package."""
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(ROOT / "tests/plugin", folder / "source")
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", *install, source], check=True)
    return folder / "site"


@pytest.fixture
def swatch(tmp_path_factory, installed_plugin, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(installed_plugin))
    return SwatchModel(tmp_path_factory.mktemp("swatch"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the folder of a tiny random checkpoint, by family."""
    root = tmp_path_factory.mktemp("tiny")

    def folder(name):
        if not (root / name).exists():
            (tiny.save_language_model if name in tiny.LANGUAGE else tiny.save)(name, root / name)
        return root / name

    return folder
