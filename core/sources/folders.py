"""Walking folders and globs, in sorted order, safely through links."""

import glob
import os
import stat
from collections import Counter
from collections.abc import Callable, Iterator

from mmtool.core.errors import describe
from mmtool.core.sources.items import Item, digest, file_item, printable
from mmtool.core.storage.kinds import Kind, extension_of

_CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
_AT_ONCE = 128
"""Files looked at in one go. Between single files, the rest of the run would push this code out of the CPU's caches."""


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


class Walker:
    def __init__(self, kind: Kind, skipped: Counter[str], stopped: Callable[[], bool] = bool) -> None:
        self.kind = kind
        self.skipped = skipped
        self._stopped = stopped
        self._visited: set[str] = set()

    def folder(self, path: str) -> Iterator[Item]:
        # A stack rather than recursion, which a deep tree would overflow.
        stack = [self._entries(path)]
        while stack and not self._stopped():
            entry = next(stack[-1], None)
            if entry is None:
                stack.pop()
            elif isinstance(entry, str):
                stack.append(self._entries(entry))
            else:
                yield entry

    def glob(self, pattern: str) -> Iterator[Item]:
        for path in _matches(pattern):
            entry = self._classify(path, os.path.realpath(path))
            if isinstance(entry, str):
                yield from self.folder(entry)
            elif entry:
                yield entry

    def _entries(self, folder: str) -> Iterator[Item | str]:
        """The folder's items, and the paths of its subfolders."""
        real = os.path.realpath(folder)
        if real in self._visited:
            return
        self._visited.add(real)
        try:
            names = sorted(os.listdir(folder))
        except OSError as error:
            yield Item(printable(folder), digest(real), problem=f"cannot list the folder: {describe(error)}")
            return
        prefix, real_prefix = ("" if folder == "." else os.path.join(folder, "")), os.path.join(real, "")
        shown = [name for name in names if not is_hidden(name)]
        if hidden := len(names) - len(shown):
            self.skipped["hidden"] += hidden
        for start in range(0, len(shown), _AT_ONCE):
            some = shown[start : start + _AT_ONCE]
            yield from filter(None, [self._classify(prefix + name, real_prefix + name) for name in some])

    def _classify(self, path: str, real: str) -> Item | str | None:
        try:
            status = os.lstat(real)
            if stat.S_ISLNK(status.st_mode):
                link, real = real, os.path.realpath(real)
                status = os.stat(real)
                if link.startswith(os.path.join(real, "")):  # following it would take in all around the source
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


def _matches(pattern: str, root: str = "") -> Iterator[str]:
    """Like `glob`, but `**` does not follow links, and a part that exists as typed, brackets and all, is literal."""
    if os.path.isabs(pattern):
        pattern, root = pattern.lstrip(os.sep), os.sep
    head, _, rest = pattern.partition(os.sep)
    rest = rest.lstrip(os.sep)
    if head == "**":
        if not rest:
            yield root or "."
            return
        for folder, subfolders, _ in os.walk(root or "."):
            subfolders[:] = sorted(name for name in subfolders if not is_hidden(name))
            yield from _matches(rest, folder if root else folder[2:])
        return
    literal = os.path.lexists(os.path.join(root, head))
    for name in [head] if literal else sorted(glob.glob(head, root_dir=root or None)):
        path = os.path.join(root, name)
        if not rest:
            yield path
        elif os.path.isdir(path):
            yield from _matches(rest, path)
