import os
import select
import shutil
from pathlib import Path

import pytest

from mmtool.core.sources.naming import paths_in
from tests.helpers import SAMPLES, captions, finish, json_rows, paint, paint_folder, rows, start


def test_odd_names_and_wrong_extensions(swatch):
    names = ["a b.PNG", "[x].JpG", "new\nline.png", "no extension", "misnamed.txt", "deep/er/é.png"]
    expected = {f"photos/{name}": paint(f"photos/{name}", number) for number, name in enumerate(names)}
    expected["photos/caf\\xe9.png"] = paint(os.fsdecode(b"photos/caf\xe9.png"), 99)
    swatch.caption("photos")
    assert captions() == expected
    assert list(captions()) == sorted(expected)


def test_clutter_is_skipped_and_counted(swatch):
    expected = paint_folder(2)
    for number, name in enumerate([".hidden.png", "._0000.png", ".thumbs/a.png"], 10):
        paint(f"photos/{name}", number)
    paint("outside.png", 20)
    Path("photos/notes.txt").write_text("hello")
    os.mkfifo("photos/pipe.png")
    for name, target in {"self": ".", "up": "..", "knot": "knot"}.items():
        os.symlink(target, f"photos/{name}")
    result = swatch.caption("photos")
    assert captions() == expected
    assert "Skipped 8 files: 3 hidden, 2 link loop" in result.stderr


def test_bad_files_get_error_rows_and_the_run_goes_on(swatch):
    expected = paint_folder(2)
    Path("photos/0000-cut.jpg").write_bytes((SAMPLES / "rocket.jpg").read_bytes()[:30_000])
    Path("photos/empty.jpg").touch()
    Path("photos/text.jpg").write_text("<html>")
    os.symlink("gone", "photos/link.jpg")
    swatch.caption("photos", status=3)
    failed = {row["path"]: row for row in rows() if row["error"]}
    causes = {"0000-cut": "truncated", "empty": "empty", "text": "not an image", "link": "No such file"}
    assert len(failed) == len(causes)
    for name, cause in causes.items():
        row = failed[f"photos/{name}.jpg"]
        assert cause in row["error"]
        assert [row[column] for column in ("caption", "finish", "tokens", "width", "height")] == [None] * 5
    assert captions().items() >= expected.items()


def test_a_source_with_no_images_says_what_it_found(swatch):
    Path("papers").mkdir()
    for name in ("a.pdf", "b.pdf", "c.txt"):
        Path("papers", name).touch()
    assert "No images or videos in papers: found 2 .pdf, 1 .txt" in swatch.caption("papers", status=2).stderr
    assert "--include '*.pdf'" in swatch.caption("papers", status=2).stderr
    assert "found papers/c.txt" in swatch.caption("papers/c.txt", status=2).stderr


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("trip [1]", ["a.png", "sub/b.png"]),
        ("trip [1]/*.png", ["a.png"]),
        ("trip*/**/*.png", ["a.png", "sub/b.png"]),
        ("**/b.png", ["sub/b.png"]),
    ],
)
def test_globs_and_literal_brackets(swatch, source, found):
    paint("trip [1]/a.png", 1)
    paint("trip [1]/sub/b.png", 2)
    os.symlink("..", "trip [1]/sub/loop")
    swatch.caption(source)
    assert list(captions()) == [f"trip [1]/{name}" for name in found]


def test_the_same_content_is_captioned_once_and_each_file_gets_its_row(swatch):
    expected = {f"photos/{n:02}.png": paint(f"photos/{n:02}.png", n % 3) for n in range(30)}
    swatch.caption("photos")
    shutil.copy("photos/00.png", "photos/later.png")
    swatch.caption("photos")
    assert captions() == expected | {"photos/later.png": "#000000"}
    assert (len(swatch.seen), swatch.loads) == (3, 1)


def test_rows_stream_while_stdin_is_open(swatch):
    expected = {name: paint(name, number) for number, name in enumerate(["a\n.png", "b.png", "c.png"])}
    process = start(*swatch.command("-", "-0", "-o", "-"))
    for name, colour in expected.items():
        process.stdin.write(name.encode() + b"\0")
        assert select.select([process.stdout], [], [], 60)[0]
        assert json_rows(process.stdout.readline())[0].items() >= {"path": name, "caption": colour}.items()
    assert finish(process)[0] == ""
    assert sorted(os.listdir()) == sorted(expected)


def test_a_closed_pipe_ends_the_run_quietly(swatch):
    swatch.configure(seconds=0.02)
    paint_folder(300)
    process = start(*swatch.command("photos", "-o", "-"))
    process.stdout.readline()
    process.stdout.close()
    assert process.wait(60) == 0
    assert b"rror" not in process.stderr.read()
    assert len(swatch.seen) < 300


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_path_lists_as_people_save_them(encoding, ending):
    paint("é b.png", 1)
    paint("sub/c.png", 2)
    data = ending.join(['"é b.png"', "", "sub\\c.png  ", "e\u0301 b.png"]).encode(encoding)
    assert list(paths_in([data[:21], data[21:]], null=False)) == ["é b.png", "sub/c.png", "é b.png"]
