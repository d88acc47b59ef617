"""A project's whole life against a dictionary of what its table should hold."""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from mmtool import core
from mmtool.core.table.store import DiskStore
from tests.helpers import paint, rows

names, manifests = st.sampled_from(["a.png", "b.png", "c.png"]), st.sampled_from(["one.jsonl", "two.jsonl"])
lines = st.none() | st.tuples(names, st.sampled_from("XY"), st.sampled_from([1, 2, 0.5]))
"""A broken line, or an image with a question and a kept score."""


class KilledError(Exception):
    pass


class Project(RuleBasedStateMachine):
    @initialize(output=st.sampled_from(["out.parquet", "out/"]))
    def begin(self, output):
        self.output, self.before, self.root = output, os.getcwd(), Path(tempfile.mkdtemp())
        (self.root / "config.json").write_text('{"model_type": "swatch"}')
        self.clock, self.files, self.expected = 0, {}, None
        (self.root / "0").mkdir()
        os.chdir(self.root / "0")
        for name in "a.png", "b.png":
            self.edit(name, 1)

    def teardown(self):
        if hasattr(self, "root"):
            os.chdir(self.before)
            shutil.rmtree(self.root)

    def tick(self):
        self.clock += 1
        return self.clock

    @rule(name=names, content=st.sampled_from([1, 2, 3, "damaged", "gone"]))
    def edit(self, name, content):
        self.files[name] = paint(name, content) if isinstance(content, int) else content
        if content == "gone":
            Path(name).unlink(missing_ok=True)
            return
        if content == "damaged":
            Path(name).write_text(content)
        os.utime(name, (self.tick(), self.clock))

    @rule(copies=st.booleans())
    def move(self, copies):
        (shutil.copytree if copies else os.rename)(os.getcwd(), target := self.root / str(self.tick()))
        os.chdir(target)

    @rule(
        manifest=manifests,
        first=lines.filter(bool),
        rest=st.lists(lines, max_size=4),
        overwrite=st.sampled_from([False, False, False, True]),
        killed_at=st.none() | st.integers(1, 4),
    )
    def run(self, manifest, first, rest, overwrite, killed_at):
        listed = list({line[:2] if line else number: line for number, line in enumerate([first, *rest])}.values())
        texts = [json.dumps(dict(zip(["image", "q", "score"], one, strict=True))) if one else "{" for one in listed]
        Path(manifest).write_text("\n".join(texts))
        job = {"model": self.root, "prompt": "{q}", "keep": "score", "overwrite": overwrite}
        if killed_at:
            self.killed(manifest, job, killed_at)
        core.caption(manifest, self.output, **job)
        self.update(manifest, listed, overwrite)
        found = {(row["path"], row["prompt"]): (row["score"], row["caption"]) for row in rows(self.output)}
        assert found == {key: row[:2] for key, row in self.expected.items()}
        assert len(rows(self.output)) == len(found)

    def killed(self, manifest, job, count):
        """The run stops after some rows, and leaves its journal unpublished."""
        seen = iter(range(count - 1))

        def on_row(_):
            if next(seen, None) is None:
                raise KeyboardInterrupt

        def abandon(_, journal):
            journal.close()
            raise KilledError

        with suppress(KeyboardInterrupt, KilledError), mock.patch.object(DiskStore, "publish", abandon):
            core.caption(manifest, self.output, on_row=on_row, **job)

    def update(self, manifest, listed, overwrite):
        """A row is (score, caption, the manifest that last listed it). An error row has no caption."""
        old = {} if overwrite or self.expected is None else self.expected
        new = {key: row for key, row in old.items() if row[1] or row[2] != manifest}
        for number, line in enumerate(listed, 1):
            if line is None:
                new[f"{manifest}#{number}", "{q}"] = None, None, manifest
                continue
            name, question, score = line
            content = self.files.get(name, "gone")
            if content != "gone" or (name, question) not in new or not new[name, question][1]:
                new[name, question] = score, content if content.startswith("#") else None, manifest
        if not overwrite or self.expected is None or any(row[1] for row in new.values()):
            self.expected = new


TestProject = Project.TestCase
TestProject.settings = settings(max_examples=25, stateful_step_count=14)


@dataclass
class Photo:
    name: str | None
    """None while it is in the bin."""
    is_stored: bool = False
    edit: str | None = None
    is_rejected: bool = False


photos = st.integers(1, 4)
places = st.sampled_from(["a.png", "b.png", "c.png", "sub/a.png", "sub/d.png"])


class Archive(RuleBasedStateMachine):
    """Photos, each of its own colour, are moved, binned, edited and rejected between runs over their folder."""

    @initialize(output=st.sampled_from(["out.parquet", "out/"]))
    def begin(self, output):
        self.output, self.before, self.root = output, os.getcwd(), Path(tempfile.mkdtemp())
        (self.root / "config.json").write_text('{"model_type": "swatch"}')
        os.chdir(self.root)
        self.folder, self.is_up_to_date = "photos", False
        self.photos = {number: Photo(None) for number in range(5)}
        for number in self.photos:
            paint(f"bin/{number}", number)
            os.utime(f"bin/{number}", (number, number))
        self.move(0, "always.png"), self.move(1, "a.png"), self.move(2, "b.png")
        self.run()

    def teardown(self):
        if hasattr(self, "root"):
            os.chdir(self.before)
            shutil.rmtree(self.root)

    def path(self, number):
        name = self.photos[number].name
        return Path(self.folder, name) if name else Path(f"bin/{number}")

    @rule(number=photos, name=st.none() | places)
    def move(self, number, name):
        """A stored photo may take another's name, which goes into the bin. A new one would count as a new version."""
        other = next((other for other, photo in self.photos.items() if name and photo.name == name), None)
        if not self.photos[number].is_stored and name in getattr(self, "stored_names", ()):
            return
        if other is not None:
            self.move(other, None)
        old, self.photos[number].name, self.is_up_to_date = self.path(number), name, False
        self.path(number).parent.mkdir(parents=True, exist_ok=True)
        old.rename(self.path(number))

    @rule()
    def rename_the_folder(self):
        self.run()
        os.rename(self.folder, new := f"{self.folder}x")
        self.folder, self.is_up_to_date = new, False
        self.run()

    @precondition(lambda self: self.is_up_to_date)
    @rule(
        number=photos,
        action=st.sampled_from(["set", "sidecar", "reject", "restore", "redo"]),
        text=st.sampled_from("XYZ"),
    )
    def curate(self, number, action, text):
        photo, path = self.photos[number], self.path(number)
        if not photo.name:
            return
        if action == "set":
            core.edit(self.output, path, set=text)
            photo.edit = text
        elif action == "sidecar" and not photo.is_rejected:
            core.export(self.output, sidecar=".txt", prefix="ohwx, ")
            path.with_suffix(".txt").write_text(f"ohwx, {(edit := f'{text} {os.urandom(4).hex()}')}\n")
            photo.edit = edit
            self.run()
            for sidecar in Path(self.folder).rglob("*.txt"):
                sidecar.unlink()
        elif action == "reject":
            core.edit(self.output, path, reject=True)
            photo.is_rejected = True
        elif action == "restore":
            core.edit(self.output, path, restore=True)
            photo.edit, photo.is_rejected = photo.edit if photo.is_rejected else None, False
        elif action == "redo":
            core.caption(path, self.output, redo=True)
            photo.edit = photo.edit if photo.is_rejected else None

    @rule()
    def run(self):
        new = sum(bool(photo.name) and not photo.is_stored for photo in self.photos.values())
        assert core.caption(self.folder, self.output, model=self.root).processed == new
        expected = {}
        for number, photo in self.photos.items():
            photo.is_stored |= bool(photo.name)
            if photo.is_stored:
                path = str(self.path(number)) if photo.name else None
                expected[f"#{number:06x}"] = path, photo.edit or f"#{number:06x}", photo.is_rejected
        table = rows(self.output)
        found = {
            row["model_caption"] or row["caption"]: (
                None if row["gone"] else row["path"],
                row["caption"],
                bool(row["rejected"]),
            )
            for row in table
        }
        assert (found, len(table)) == (expected, len(expected))
        kept = sorted(path for path, _, is_rejected in expected.values() if path and not is_rejected)
        assert list(core.selected_paths(self.output)) == kept
        self.is_up_to_date, self.stored_names = True, {row["path"].partition("/")[2] for row in table}


TestArchive = Archive.TestCase
TestArchive.settings = settings(max_examples=25, stateful_step_count=14)
