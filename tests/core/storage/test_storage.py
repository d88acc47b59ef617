import os
from pathlib import Path

import pytest

from mmtool.core.errors import UsageError
from mmtool.core.sources.naming import paths_in
from mmtool.core.storage.atomic import is_locked, locked
from mmtool.core.storage.text import decode_text, file_lines

SAMPLES = ["é", "café", "a,b\nnaïve,€5 — “q”", '{"text": "Œuvre"}', "x" * 300_000 + "\nlate é"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", SAMPLES, ids=lambda text: text[-8:])
def test_text_is_read_as_it_was_saved(text, encoding):
    Path("a").write_bytes(text.encode(encoding))
    assert list(file_lines("a")) == text.split("\n")
    assert decode_text(f"{text}\n".encode(encoding)) == f"{text}\n"


def test_files_that_were_joined_mix_encodings():
    Path("a").write_bytes("café 日本\n".encode() + "café\n".encode("cp1252") + "thé\n".encode("utf-8-sig"))
    assert list(file_lines("a")) == ["café 日本", "café", "thé"]


@pytest.mark.parametrize("names", [["label", "café"], ["0001.png", "😀"], list("abcdefgh")])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_nul_between_paths_is_not_taken_for_utf_16(names, encoding):
    assert list(paths_in(["\0".join(names).encode(encoding)], null=True)) == names


def test_a_lock_excludes_others_keeps_its_content_and_leaves_no_file():
    with locked(Path("lock")):
        Path("lock").write_text("announced")
        assert is_locked(Path("lock"))
        assert Path("lock").read_text() == "announced"
    assert not is_locked(Path("lock"))
    assert os.listdir() == []


@pytest.mark.parametrize("control", ["\x1a", "\x1b[0m", "\x01"])
def test_a_control_character_does_not_hide_windows_1252(control):
    Path("a").write_bytes(f"path\r\ncafé.jpg{control}".encode("cp1252"))
    assert list(file_lines("a")) == ["path", f"café.jpg{control}".rstrip("\x1a")]


def test_nul_separated_utf_16_without_a_mark_is_refused():
    with pytest.raises(UsageError, match="UTF-16"):
        list(paths_in(["a/b.png\0c.png".encode("utf-16-le")], null=True))
