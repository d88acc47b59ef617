"""All of a run's sources as one stream of items."""

import os
import shlex
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from itertools import islice

from mmtool.core.errors import MmtoolError, UsageError, require
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.sources.items import Item, Links, file_item
from mmtool.core.sources.naming import expanded, stdin_paths
from mmtool.core.sources.source import Files, Nothing, Source, path_items, tally
from mmtool.core.storage import fs
from mmtool.core.storage.content import File
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.kinds import FileKind, extension_of
from mmtool.core.storage.names import digest
from mmtool.core.storage.urls import admit, is_url, is_web

_SAMPLED_SOURCES = 32

Opener = Callable[[str], list[Source]]
"""Returns the sources for a name such as an archive's, or an empty list for plain files."""
Regroup = Callable[[Iterator[Item], Counter[str]], Iterator[Item]]
"""Joins or splits the listed files into items, and counts the files that it skips."""


class Piped(Source):
    holds_files = True

    def __init__(self, null: bool, opener: Opener, guard: OutputGuard, links: Links) -> None:
        self._opener, self._guard, self._links = opener, guard, links
        self._paths: Iterable[str] = stdin_paths(null)
        if guard.replaces_a_dataset:  # check the whole list before anything is written
            self._paths = list(self._paths)
            guard.check(*self._paths)

    def items(self, walker: Walker) -> Iterator[Item]:
        path = None
        for path in self._paths:
            if is_web(path):  # piped URLs are untrusted, like a manifest's
                yield self._links.item(path)
                continue
            if is_url(path):
                admit(path)
            if fs.is_file(path) and self._guard.output_at(path):  # on a rerun, `find` lists the output too
                walker.skipped["output"] += 1
                continue
            try:
                datasets = self._opener(path) if fs.is_file(path) else []
            except UsageError as error:
                yield replace(file_item(path), problem=str(error))
                continue
            for items in [source.items(walker) for source in datasets] or [path_items(path, walker)]:
                yield from items
        require(path, f"No {walker.kind.noun} on standard input: it held no paths.")

    def portable(self, walker: Walker) -> Source:
        self._paths = list(self._paths)
        return self


class Listing:
    """The constructor rejects a source that is missing or empty. It reads at most one item of each to check."""

    rereads = False
    """Whether a remote partition is read even if all of its items are stored."""

    def __init__(
        self,
        named: Sequence[AnyPath | Source],
        kind: FileKind,
        *,
        null: bool = False,
        opener: Opener = lambda _: [],
        guard: OutputGuard | None = None,
        links: Links | None = None,
        opened: Callable[[list[Source]], list[Source]] = list,
        regroup: Regroup | None = None,
    ) -> None:
        """`opened` post-processes the complete list of sources."""
        guard, named = guard or OutputGuard(), expanded(named)
        require(named, "Name at least one source: a file, a folder, a glob, or - for paths on stdin.")
        require(not null or "-" in named, "-0 applies to paths on stdin. Add - as a source.")
        self._kind = kind
        self._regroup = regroup
        self._stopped = False
        self.read_whole: set[str] = set()
        """The real paths of all datasets and folders, once the listing has reached its end."""
        self.skipped: Counter[str] = Counter()
        self.name = digest(os.getcwd(), *map(str, named))
        self.sources: list[Source] = []
        for name in named:
            if isinstance(name, Source):
                self.sources.append(name)
            elif name == "-":
                self.sources.append(Piped(null, opener, guard, links or Links()))
            else:
                is_literal = is_url(name) or fs.exists(name, follow_links=False)
                path = os.fspath(name) if is_literal else os.path.expanduser(name)
                guard.check(path)
                self.sources += opener(path) or [self._checked(Files(path))]
        self.sources = opened(self.sources)
        guard.check(*(source.location for source in self.sources))
        guard.check_kind(kind)
        self._check_strangers()

    def narrow(self, kind: FileKind, regroup: Regroup) -> None:
        """Restrict the listing to a subset of its file kind. Call this before reading any item."""
        self._kind, self._regroup = kind, regroup
        for source in self.sources:
            if isinstance(source, Files):
                self._checked(source)
        self._check_strangers()

    def _check_strangers(self) -> None:
        kind = self._kind
        wrong_kind = [
            source.path for source in self.sources if isinstance(source, Files) and self._is_stranger(source.path)
        ]
        empty = [source.reason for source in self.sources if isinstance(source, Nothing)]
        require(not empty or len(empty) + len(wrong_kind) < len(self.sources), "".join(empty[:1]))
        lists = [path for path in wrong_kind if extension_of(path) in (".txt", ".lst", ".list")]
        advice = f" If it is a list of paths, give it as: - < {shlex.quote(lists[0])}" if lists else ""
        require(
            len(wrong_kind) < len(self.sources),
            f"No {kind.noun} among the sources; found {', '.join(wrong_kind[:5])}.{advice}",
        )

    def only(self, sources: Iterable[Source]) -> "Listing":
        """A fresh copy of this listing that has only the given sources."""
        listing = copy(self)
        listing.sources, listing.skipped, listing.read_whole, listing._stopped = list(sources), Counter(), set(), False
        return listing

    def local_samples(self) -> list[str]:
        """Paths that show whether another machine sees the sources: each local source, and a file from the first few.

        The folders alone would not show it, because an empty mount point exists too.
        """
        paths = [source.location for source in self.sources if source.location]
        for source in islice((candidate for candidate in self.sources if candidate.holds_files), _SAMPLED_SOURCES):
            first_item = next(source.items(Walker(self._kind, Counter())), None)
            paths += [part.path for part in (first_item.parts if first_item else ()) if isinstance(part, File)]
        return [path for path in dict.fromkeys(paths) if not is_url(path) and fs.exists(path)]

    def portable(self) -> "Listing":
        return self.only(source.portable(Walker(self._kind, Counter())) for source in self.sources)

    @contextmanager
    def items(self, is_finished: Callable[[str], bool] | None = None) -> Iterator[Iterator[Item]]:
        walker = Walker(self._kind, self.skipped)
        if is_finished and not self.rereads:
            walker.is_finished = is_finished
        try:
            yield self._to_the_end(walker)
        finally:
            self._stopped = True

    def count_in_background(self, report: Callable[[int], None], limit: int | None) -> None:
        """List everything a second time, so that the run can start before the total is known."""

        def count() -> None:
            walker = Walker(self._kind, Counter(), lambda: self._stopped)
            with suppress(MmtoolError, OSError):  # the run itself reports these
                if (total := self._count(walker)) is not None and not self._stopped:
                    report(min(total, limit or total))

        threading.Thread(target=count, name="mmtool-count", daemon=True).start()

    def _count(self, walker: Walker) -> int | None:
        if self._regroup and all(isinstance(source, Files) for source in self.sources):
            return sum(1 for _ in self._walk(walker))
        total = 0
        for source in self.sources:
            if (count := source.count(walker)) is None or self._stopped:
                return None
            total += count
        return total

    def _to_the_end(self, walker: Walker) -> Iterator[Item]:
        datasets = set()
        for item in self._walk(walker):
            datasets.add(item.source)
            yield item
        self.read_whole = (datasets | walker.visited) - {""}

    def _walk(self, walker: Walker) -> Iterator[Item]:
        items = (item for source in self.sources for item in source.items(walker))
        return self._regroup(items, walker.skipped) if self._regroup else items

    def _is_stranger(self, path: str) -> bool:
        return fs.is_file(path) and not (self._kind.includes(path) or extension_of(path) in self._kind.on_request)

    def _checked(self, files: Files) -> Files:
        walker = Walker(self._kind, Counter())
        if not fs.is_file(files.path) and next(files.items(walker), None) is None:
            nothing = "it is empty" if fs.is_folder(files.path) else "nothing matches"
            detail = f"found {tally(walker.skipped)}" if walker.skipped else nothing
            unasked = sorted(self._kind.on_request & walker.skipped.keys())
            advice = f" To take the {unasked[0]} files, add --include '*{unasked[0]}'." if unasked else ""
            advice += " To read their text, use `caption -m docling`." * (".pdf" in unasked)
            raise UsageError(f"No {self._kind.noun} in {files.path}: {detail}.{advice}")
        return files
