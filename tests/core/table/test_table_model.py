"""A project's whole life against a dictionary of what its table should hold."""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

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
