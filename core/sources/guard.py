"""Keeping a command from writing over what it reads."""

import os
from collections.abc import Iterable
from pathlib import Path

from mmtool.core.errors import UsageError
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.kinds import FileKind
from mmtool.core.storage.urls import is_url
from mmtool.core.table.layout import Layout, Output, Remote
from mmtool.core.table.parquet import UNREADABLE, raise_unless_damage, read_schema
from mmtool.core.table.spec import read_footer


class OutputGuard:
    """Files are compared by device and inode, so links and other spellings of a path are detected."""

    def __init__(self, outputs: Iterable[AnyPath | Output | None] = (), trees: Iterable[AnyPath] = ()) -> None:
        """`trees` are output folders that are replaced together with their contents."""
        paths: list[AnyPath] = []
        self._urls: set[str] = set()
        for output in outputs:
            if isinstance(output, Remote) or is_url(output):
                self._urls.add(str(output.shown if isinstance(output, Remote) else output).rstrip("/"))
            elif isinstance(output, Layout):
                paths += [output.shown, *fs.matching(output.path, "part-*.parquet")]
            elif output is not None:
                paths.append(Path(output).expanduser())
        self._trees = {fs.file_id(path): path for path in trees if fs.exists(path)}
        self._outputs = {fs.file_id(path): path for path in paths if fs.exists(path)} | self._trees

    def output_at(self, source: AnyPath) -> AnyPath | None:
        """The output whose writing would overwrite or delete this source, if any."""
        if is_url(source):
            name = str(source).rstrip("/")
            folder = name.rpartition("/part-")[0] if name.endswith(".parquet") else ""
            return next((url for url in (name, folder) if url in self._urls), None)
        if not self._outputs:
            return None
        parents = Path(fs.real_path(source)).parents if self._trees else ()
        enclosing_trees = (self._trees.get(fs.file_id(parent)) for parent in parents)
        return self._outputs.get(fs.file_id(source)) or next(filter(None, enclosing_trees), None)

    def check(self, *sources: AnyPath | None) -> None:
        for source in filter(None, sources):
            if output := self.output_at(source):
                advice = f", such as {os.path.join(output, 'out')}/" if fs.is_folder(source) and not self._trees else ""
                raise UsageError(f"The output {output} is also read by this run, as {source}. Choose another{advice}.")

    def check_kind(self, kind: FileKind) -> None:
        """Refuse an output that is, or links to, a file of the input kind: it may lie in a source folder."""
        for output in self._outputs.values():
            if fs.is_file(output) and kind.includes(real := fs.real_path(output)):
                raise UsageError(f"The output {output} would replace {real}, which is one of the {kind.noun}.")

    @property
    def replaces_a_dataset(self) -> bool:
        """Whether an output is Parquet that another program wrote."""
        return any(map(_is_dataset, self._outputs.values()))


def _is_dataset(path: AnyPath) -> bool:
    try:
        return fs.is_file(path) and read_footer(read_schema(Path(path)), Path(path)) is None
    except UNREADABLE as error:
        raise_unless_damage(error, path)
        return False
