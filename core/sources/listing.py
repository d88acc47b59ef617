"""All of a run's sources as one stream of items."""

import glob
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice

from mmtool.core.errors import MmtoolError, UsageError, require
from mmtool.core.items import Item, digest, file_item
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.kinds import Kind
from mmtool.core.sources.stdin import stdin_paths

Source = str | os.PathLike[str]


def tally(skipped: Counter[str]) -> str:
    """Such as "3 .txt, 1 hidden"."""
    common = skipped.most_common(6)
    others = skipped.total() - sum(count for _, count in common)
    return ", ".join(f"{count:,} {reason}" for reason, count in [*common, ("other", others)] if count)


class Listing:
    def __init__(self, sources: Source | Iterable[Source], kind: Kind, *, null: bool = False) -> None:
        named = [sources] if isinstance(sources, str | os.PathLike) else sources
        self._sources = [_expanded(os.fspath(source)) for source in named]
        self._kind = kind
        self._null = null
        self._stopped = False
        self.skipped: Counter[str] = Counter()
        self.name = digest(os.getcwd(), *self._sources)

    def check(self) -> None:
        """Refuse a source that is missing or has nothing to read. This looks no further than its first item."""
        require(self._sources, "Name at least one source: a file, a folder, a glob, or - for paths on stdin.")
        require(not self._null or "-" in self._sources, "-0 applies to paths on stdin. Add - as a source.")
        for source in self._sources:
            if source != "-" and (os.path.isdir(source) or not os.path.lexists(source)):
                self._check_collection(source)
        if all(os.path.isfile(source) and not self._kind.includes(source) for source in self._sources):
            raise UsageError(f"No {self._kind.noun} among the sources; found {', '.join(self._sources[:5])}.")

    @contextmanager
    def items(self) -> Iterator[Iterator[Item]]:
        try:
            yield self._items(self.skipped)
        finally:
            self._stopped = True

    def count_in_background(self, report: Callable[[int], None], limit: int | None) -> None:
        """List everything a second time, so that the run can start before the total is known."""

        def count() -> None:
            with suppress(MmtoolError):  # the run itself reports these
                report(sum(1 for _ in islice(self._items(Counter()), limit)))

        if "-" not in self._sources:
            threading.Thread(target=count, name="mmtool-count", daemon=True).start()

    def _check_collection(self, source: str) -> None:
        if not os.path.lexists(source) and not glob.has_magic(source):
            hint = " Download it first: sources are local paths." if "://" in source else ""
            raise UsageError(f"No such file or folder: {source}.{hint}")
        skipped: Counter[str] = Counter()
        if next(self._named(source, Walker(self._kind, skipped), skipped), None) is None:
            nothing = "it is empty" if os.path.isdir(source) else "nothing matches"
            raise UsageError(f"No {self._kind.noun} in {source}: {f'found {tally(skipped)}' if skipped else nothing}.")

    def _items(self, skipped: Counter[str]) -> Iterator[Item]:
        walker = Walker(self._kind, skipped)
        for source in self._sources:
            for item in self._piped(walker, skipped) if source == "-" else self._named(source, walker, skipped):
                if self._stopped:
                    return
                yield item

    def _piped(self, walker: Walker, skipped: Counter[str]) -> Iterator[Item]:
        path = None
        for path in stdin_paths(self._null):
            yield from self._path(path, walker, skipped)
        require(path, f"No {self._kind.noun} on standard input: it held no paths.")

    def _named(self, source: str, walker: Walker, skipped: Counter[str]) -> Iterator[Item]:
        return self._path(source, walker, skipped) if os.path.lexists(source) else walker.glob(source)

    def _path(self, path: str, walker: Walker, skipped: Counter[str]) -> Iterator[Item]:
        if os.path.isdir(path):
            yield from walker.folder(path)
        elif os.path.basename(path).startswith("._"):  # macOS companions, which `find -name '*.jpg'` lists too
            skipped["hidden"] += 1
        else:
            yield file_item(path)


def _expanded(source: str) -> str:
    return source if os.path.lexists(source) else os.path.expanduser(source)
