"""Walking folders and globs, in sorted order, safely through links."""

import os
import stat
from collections import Counter
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from itertools import takewhile

from mmtool.core.errors import describe
from mmtool.core.sources.items import Item, file_item, object_item
from mmtool.core.storage import fs, remote
from mmtool.core.storage.kinds import FileKind, extension_of
from mmtool.core.storage.names import EXPORTED, LEDGER, digest, printable
from mmtool.core.storage.objects import Object
from mmtool.core.storage.urls import is_remote

_CLUTTER = {
    *("__macosx", "network trash folder", "temporary items"),  # macOS
    *("$recycle.bin", "recycler", "system volume information"),  # Windows
    *("@eadir", "#recycle", "#snapshot", "@sharebin", "@sharesnap"),  # Synology
    *("@recycle", "@recently-snapshot", "@__thumb", "@transcode"),  # QNAP
    "~snapshot",  # NetApp
}
_BLOCK_FILES = 128
"""Files are classified in blocks, which keeps this code in the CPU's caches."""


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


class Walker:
    def __init__(self, kind: FileKind, skipped: Counter[str], stopped: Callable[[], bool] = bool) -> None:
        self.kind = kind
        self.skipped = skipped
        self._stopped = stopped
        self.visited: set[str] = set()
        self.is_finished: Callable[[str], bool] = lambda _: False
        """Whether the output already has every item of the partition with this tag, so that it can be skipped."""

    def folder(self, path: str) -> Iterator[Item]:
        if is_remote(path):
            self.visited.add(real := fs.real_path(path))
            yield from self._objects((file, file.url[len(real) + 1 :]) for file in remote.listed(path))
            return
        # A stack rather than recursion, which a deep tree would overflow.
        stack = [self._entries(path)]
        while stack and not self._stopped():
            entry = next(stack[-1], None)
            if entry is None:
                stack.pop()
            elif isinstance(entry, str) and fs.is_file(os.path.join(entry, EXPORTED)):
                self.skipped["exported folder"] += 1
            elif isinstance(entry, str):
                stack.append(self._entries(entry))
            else:
                yield entry

    def glob(self, pattern: str) -> Iterator[Item]:
        if (extension := extension_of(pattern)) in self.kind.on_request - self.kind.extensions:
            walker = copy(self)
            walker.kind = replace(self.kind, extensions=self.kind.extensions | {extension})
            yield from walker.glob(pattern)
            return
        if is_remote(pattern):
            yield from self._objects(remote.glob(pattern))
            return
        for path in glob_matches(pattern):
            entry = self._classify(path, fs.real_path(path))
            if isinstance(entry, str):
                yield from self.folder(entry)
            elif entry:
                yield entry

    def _objects(self, entries: Iterator[tuple[Object, str]]) -> Iterator[Item]:
        """Remote files are classified by extension alone, since reading the first bytes would cost a request each."""
        for entry, relative_path in takewhile(lambda _: not self._stopped(), entries):
            if any(map(is_hidden, relative_path.split("/"))):
                self.skipped["hidden"] += 1
            elif self.kind.includes(entry.url, look_inside=False):
                yield object_item(entry)
            else:
                self.skipped[printable(extension_of(entry.url)) or "no extension"] += 1

    def _entries(self, folder: str) -> Iterator[Item | str]:
        """The folder's items, and the paths of its subfolders."""
        real = fs.real_path(folder)
        if real in self.visited:
            return
        self.visited.add(real)
        try:
            names = fs.list_folder(folder)
        except OSError as error:
            yield Item(printable(folder), digest(real), problem=f"cannot list the folder: {describe(error)}")
            return
        prefix, real_prefix = ("" if folder == "." else os.path.join(folder, "")), os.path.join(real, "")
        visible = [name for name in names if not is_hidden(name)]
        if hidden := len(names) - len(visible) - (LEDGER in names) - (EXPORTED in names):
            self.skipped["hidden"] += hidden
        for start in range(0, len(visible), _BLOCK_FILES):
            block = visible[start : start + _BLOCK_FILES]
            yield from filter(None, [self._classify(prefix + name, real_prefix + name) for name in block])

    def _classify(self, path: str, real: str) -> Item | str | None:
        try:
            status = fs.status(real, follow_links=False)
            if stat.S_ISLNK(status.st_mode):
                link, real = real, fs.real_path(real)
                status = fs.status(real)
                if link.startswith(os.path.join(real, "")):  # a link to an ancestor would list files outside the source
                    self.skipped["link loop"] += 1
                    return None
        except OSError:
            if extension_of(path) in self.kind.extensions:
                return file_item(path)
            self.skipped["broken link"] += 1
            return None
        if stat.S_ISDIR(status.st_mode):
            return path
        if stat.S_ISREG(status.st_mode) and self.kind.includes(path):
            return file_item(path, real, status)
        self.skipped[printable(extension_of(path)) or "no extension"] += 1
        return None


def glob_matches(pattern: str, root: str = "") -> Iterator[str]:
    """Like `glob`, but `**` does not follow links, and a part that exists as typed, brackets and all, is literal."""
    if os.path.isabs(pattern):
        pattern, root = pattern.lstrip(os.sep), os.sep
    head, _, tail = pattern.partition(os.sep)
    tail = tail.lstrip(os.sep)
    if head == "**":
        if not tail:
            yield root or "."
            return
        for folder, subfolders in fs.walk(root or "."):
            subfolders[:] = sorted(name for name in subfolders if not is_hidden(name))
            yield from glob_matches(tail, folder if root else folder[2:])
        return
    literal = fs.exists(os.path.join(root, head), follow_links=False)
    matches = (match.name for match in fs.matching(root, head) if match.name.lower() not in _CLUTTER)
    for name in [head] if literal else matches:
        path = os.path.join(root, name)
        if not tail:
            yield path
        elif fs.is_folder(path):
            yield from glob_matches(tail, path)
