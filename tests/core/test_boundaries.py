"""Rules about where code lives that import-linter cannot express."""

import ast
import re

import pytest

from tests.helpers import ROOT

SOURCES = sorted(path for package in ("cli", "core", "models", "quant") for path in (ROOT / package).rglob("*.py"))
FILE_ACCESS = re.compile(
    r"open|(io|os|gzip|lzma|bz2)\.open|shutil\.\w+|glob\.i?glob"
    r"|os\.(listdir|scandir|walk|l?stat|access|mkdir|makedirs|remove|unlink|rmdir|rename|replace|link|symlink|chmod)"
    r"|os\.path\.(l?exists|isfile|isdir|islink|realpath|getsize|getmtime)"
    r"|(?!(fs|archived)\.).*\.((read|write)_(text|bytes)|exists|is_(file|dir|symlink)|iterdir|rglob|mkdir|unlink|rmdir|touch|resolve)"
)
DEVICE_CHECK = re.compile(
    r"device\.type|\.is_(cpu|cuda|mps)\b|torch\.(cuda|mps|cpu|accelerator)\b|[=!]= \"(cpu|cuda|mps)\""
)


def outside(folder):
    return [path for path in SOURCES if not path.is_relative_to(ROOT / folder)]


def test_only_storage_opens_paths():
    found = {
        (path.name, called)
        for path in outside("core/storage")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and FILE_ACCESS.fullmatch(called := ast.unparse(node.func))
    }
    packaged_page = "files(__package__).joinpath(name).read_text"
    assert found == {("page.py", packaged_page), ("session.py", "os.open")}


@pytest.mark.parametrize(
    ("pattern", "home"), [(DEVICE_CHECK, "core/compute/backends"), (re.compile(r"\blocals\(\)"), "none")]
)
def test_only_back_ends_ask_about_the_device_and_no_flags_travel_as_locals(pattern, home):
    assert [path.name for path in outside(home) if pattern.search(path.read_text())] == []


def test_core_has_no_loose_files():
    assert sorted(path.name for path in (ROOT / "core").glob("*.py")) == ["__init__.py", "errors.py"]
