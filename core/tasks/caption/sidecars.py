"""Caption files beside the images, as training scripts expect them."""

import errno
import logging
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from mmtool.core.errors import MmtoolError, describe, require
from mmtool.core.media.pieces import is_later_page
from mmtool.core.registry.registry import registry
from mmtool.core.run.summary import Tally
from mmtool.core.sources.items import Item
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import write_atomically
from mmtool.core.storage.content import File
from mmtool.core.storage.kinds import IMAGES, extension_of
from mmtool.core.storage.names import digest
from mmtool.core.storage.text import decode_text
from mmtool.core.storage.urls import is_url
from mmtool.core.table.spec import Row
from mmtool.core.tasks.caption import xmp
from mmtool.core.tasks.caption.curation import Curated, Curation
from mmtool.core.tasks.ledger import Entry, Ledger

_PICTURE = r"(?:image|photo(?:graph)?|picture|video|clip|scene|illustration|screenshot)"
_SHOWS = r"(?:shows|depicts|features|displays|captures|presents|portrays|contains|showcases|illustrates|is of)"
_SEEN = r"(?:(?:we|I|you|one) (?:can )?(?:see|observe)|there (?:is|are))"
_OPENING = re.compile(
    rf"(?:(?:the|this) {_PICTURE} {_SHOWS}(?: that)?"
    rf"|(?:this|it|the {_PICTURE}) is an? {_PICTURE} (?:of|showing|depicting)"
    rf"|in (?:the|this) {_PICTURE}(?:,? {_SEEN}|,))[:,]?\s+(?=\S)"
    # What follows must stand alone: no "shows off", and no second verb for "the image".
    r"(?!(?:off|up|itself|the viewer)\b|[^.]* and (?:also )?(?:has|is|was|features|shows|depicts|includes)\b)",
    re.IGNORECASE,
)
_ANNOUNCEMENT = re.compile(
    r"(?:(?:sure|okay|ok|certainly|of course)[,.!] +)?here(?:['\u2019]s| is| are)\b[^\n:]{0,100}"
    r"\b(?:caption|description)s?\b[^\n:]{0,100}:\**\s+(?=\S)",
    re.IGNORECASE,
)

log = logging.getLogger(__name__)

_LISTED_PROBLEMS = 10
_MAX_BYTES = 16 << 20


@dataclass(frozen=True)
class Wording:
    """Options for a sidecar's text. None means that the user did not set one."""

    prefix: str | None = None
    suffix: str | None = None
    single_line: bool | None = None
    strip_opening: bool | None = None

    def over(self, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """The options that change the text: the ones the user set, falling back to the `earlier` ones."""
        parts = {name: earlier.get(name) if value is None else value for name, value in vars(self).items()}
        return {name: value for name, value in parts.items() if value}

    def __call__(self, caption: str) -> str:
        if self.strip_opening and (announcement := _ANNOUNCEMENT.match(caption)):
            caption = caption[announcement.end() :]
        if self.strip_opening and (opening := _OPENING.match(caption)):
            caption = caption[opening.end() :]
            is_plain = caption.split()[0].islower() and not self.prefix  # unlike "iPhone"
            caption = caption[0].upper() + caption[1:] if is_plain else caption
        text = f"{self.prefix or ''}{caption}{self.suffix or ''}"
        return " ".join(filter(None, map(str.strip, text.splitlines()))) if self.single_line else text

    def caption_in(self, text: bytes) -> str:
        """What a person's editor saved, less the prefix and the suffix."""
        caption = re.sub(r"\r\n?", "\n", decode_text(text)).lstrip("\ufeff").strip()
        return caption.removeprefix((self.prefix or "").strip()).removesuffix((self.suffix or "").strip()).strip()


class Sidecars:
    """Writes sidecars. One that mmtool wrote from this table, and nobody has edited, is kept in step with its row.

    `overwrite` also replaces another table's sidecars. Only `overwrite_sidecars` replaces a person's text.
    """

    def __init__(
        self,
        extension: str,
        wording: Wording,
        ledger: Ledger,
        *,
        overwrite: bool,
        overwrite_sidecars: bool,
        column: str = "caption",
    ) -> None:
        """`column` is where the texts come from."""
        self._extension = "." + extension.removeprefix(".")
        require(
            re.fullmatch(r"(\.[\w-]+)+", self._extension), f"--sidecar takes an ending such as .txt, not {extension!r}."
        )
        require(
            extension_of("x" + self._extension) not in registry.decodable_files().extensions,
            "--sidecar must not be an image's ending.",
        )
        self._wording, self._ledger, self._column = wording, ledger, column
        self._replaces_other_tables, self._replaces_people = overwrite or overwrite_sidecars, overwrite_sidecars
        self._started = time.time()

    def fits(self, item: Item) -> bool:
        return len(item.parts) == 1 and isinstance(item.parts[0], File) and not is_url(item.name)

    def has_one(self, image: str) -> bool:
        return not is_url(image) and fs.is_file(sidecar_of(image, self._extension))

    def check_hints(self, hints: Iterable[str]) -> None:
        require(
            self._extension.lower() not in (f".{hint.lower()}" for hint in hints),
            f"--sidecar {self._extension} would replace the hint files that the prompt reads. Choose another ending.",
        )

    def write(
        self,
        item: Item,
        row: Row,
        curation: Curation,
        earlier: Callable[[], list[Row]],
        counts: Counter[str],
        is_left_out: Callable[[str], bool] = lambda _: False,
    ) -> None:
        """`earlier` returns the rows that `row` replaces. An image that `is_left_out` gets no say in a name clash."""
        if is_later_page(item.piece):
            counts[Tally.SIDECARS_OF_PAGES] += 1
            return
        if not self.fits(item):
            counts[Tally.SIDECARS_IMPOSSIBLE] += 1
            return
        path = sidecar_of(item.name, self._extension)
        owner = path.with_name(self._ledger.entry(path).get("image") or os.path.basename(item.name))
        if _is_xmp(path) and owner.name != os.path.basename(item.name) and fs.is_file(owner):
            path = Path(item.name + self._extension)
        try:
            if self._wins_name(item, path, counts, is_left_out):
                self._write(item, path, row, curation.read(row), earlier, counts)
        except ValueError as error:
            _report(counts, item.path, f"{path.name!r} cannot be written ({error})")
        except OSError as error:
            if error.errno not in (errno.ENAMETOOLONG, errno.EISDIR):
                problem = f"Cannot write the sidecar {path}: {describe(error)}. Finished captions are kept."
                raise MmtoolError(problem) from error
            _report(counts, item.path, f"{path.name!r} cannot be written ({describe(error)})")

    def would_replace(self, path: str) -> bool:
        """Whether this file has the name of some image's sidecar."""
        folder, name = os.path.split(path)
        if is_url(path) or not name.endswith(self._extension):
            return False
        stem, kind = name.removesuffix(self._extension), registry.decodable_files()
        others = (other for other in fs.list_folder(folder) if other != name and os.path.splitext(other)[0] == stem)
        return any(kind.includes(os.path.join(folder, other)) for other in others)

    def _wins_name(self, item: Item, path: Path, counts: Counter[str], is_left_out: Callable[[str], bool]) -> bool:
        """Whether the item gets the sidecar when files share a stem: a photo beats a video, then the first by name."""
        entry, name = self._ledger.entry(path), os.path.basename(item.name)
        if path.name == name:
            _report(counts, item.path, "it would replace the image")
            return False
        rival = os.path.join(os.path.dirname(item.name), entry.get("image", name))
        is_lapsed = self._replaces_other_tables and not self._is_from_this_run(entry)
        if rival == item.name or is_lapsed or is_left_out(rival) or not fs.is_file(rival):
            return True
        winner, loser = sorted([item.name, rival], key=lambda file: (extension_of(file) not in IMAGES.extensions, file))
        _report(counts, loser, f"{path.name!r} would belong to {os.path.basename(winner)!r} too")
        return winner == item.name

    def _write(
        self, item: Item, path: Path, row: Row, curated: Curated, earlier: Callable[[], list[Row]], counts: Counter[str]
    ) -> None:
        present = text_in(path)
        exists = present is not None or (
            fs.exists(path, follow_links=False) and not (_is_xmp(path) and fs.is_file(path))
        )
        old = self._ledger.entry(path) if exists else {}
        wording = self._wording.over((old if exists else self._ledger.latest(path)).get("wording", {}))
        text = Wording(**wording)(row["caption"]).encode(errors="replace")
        entry = {"image": os.path.basename(item.name), "sha256": row["sha256"][:16], "text": mark_of(text)}
        entry |= {"wording": wording, "prompt": digest(row["prompt"])[:8], "column": self._column}
        entry |= {
            "edited": curated.is_edited,
            "read": curated.read_marks.get(self._extension),
            "ending": self._extension,
        }
        if present == text or (_is_xmp(path) and present is None and not text.strip()):
            if not entry.items() <= old.items() or self._replaces_other_tables:
                with suppress(OSError), self._ledger.writing(path, entry | {"time": time.time()}):
                    pass  # the text is already right, and the folder may be read-only
        elif exists and (reason := self._why_kept(path, present, old, entry, curated, earlier)):
            counts[reason] += 1
            return
        else:
            with self._ledger.writing(path, entry | {"time": time.time()}):
                write_atomically(path, _with_text(path, text))
            counts[Tally.SIDECARS_WRITTEN] += not self._is_from_this_run(old)
        counts[Tally.SIDECARS_MULTILINE] += len(text.strip().splitlines()) > 1 and not _is_xmp(path)

    def _why_kept(
        self,
        path: Path,
        present: bytes | None,
        old: Entry,
        new: Entry,
        curated: Curated,
        earlier: Callable[[], list[Row]],
    ) -> Tally | None:
        if self._replaces_people:
            return None
        if present is None or fs.is_link(path):
            return Tally.SIDECARS_KEPT
        if not old:  # as in a folder that was copied without its ledger
            captions = [row["caption"] for row in earlier() if row["error"] is None]
            is_a_caption = present.decode(errors="replace") in [*captions, *map(self._wording, captions)]
            return None if is_a_caption else Tally.SIDECARS_KEPT
        if mark := edit_mark(present, old):  # a person's words, which are safe only if the row has taken them in
            is_in_step = (
                old["wording"] == new["wording"] and Wording(**old["wording"]).caption_in(present) == curated.caption
            )
            is_taken_in = mark == new["read"] and self._column == "caption"
            return None if is_taken_in and not is_in_step else Tally.SIDECARS_KEPT
        is_stale = old.get("image") == new["image"] and old.get("sha256") != new["sha256"]
        is_ours = is_from(curated, old, self._ledger.table_id(path))
        return None if is_ours or is_stale or self._replaces_other_tables else Tally.SIDECARS_OF_OTHERS

    def _is_from_this_run(self, entry: Entry) -> bool:
        return bool(entry.get("time", 0) >= self._started)


def sidecar_of(image: str, ending: str) -> Path:
    """digiKam and Immich prefer `a.jpg.xmp` where there is one. Lightroom reads only `a.xmp`, as they do otherwise."""
    is_preferred = ending.lower() == ".xmp" and fs.is_file(image + ending)
    return Path((image if is_preferred else os.path.splitext(image)[0]) + ending)


def text_in(path: Path | str) -> bytes | None:
    """A sidecar's text: the whole file, or an XMP file's description. Raises ValueError for a damaged XMP file."""
    if not fs.is_file(path):
        return None
    data = fs.read_bytes(path, _MAX_BYTES)
    if not _is_xmp(path):
        return data
    text = xmp.description(data) if data else None
    return None if text is None else text.encode()


def mark_of(text: bytes) -> str:
    return sha256(text).hexdigest()[:16]


def edit_mark(text: bytes, entry: Entry) -> str | None:
    """What identifies the edit that a sidecar holds, or None if it holds the model's words. A new prefix keeps it."""
    if (mark := mark_of(text)) != entry.get("text"):
        return mark
    return entry.get("read") if entry.get("edited") else None


def is_from(curated: Curated, entry: Entry, table_id: str) -> bool:
    """Whether the sidecar was written from this row. Its text shows that too, once its folder lies elsewhere."""
    wording = Wording(**entry.get("wording", {}))
    texts = (text for text in (curated.caption, curated.original) if text is not None)
    marks = [mark_of(wording(text).encode(errors="replace")) for text in texts]
    is_its_edit = entry.get("read") and entry["read"] in curated.read_marks.values()
    return bool(entry.get("table") == table_id or is_its_edit or entry.get("text") in marks)


def _is_xmp(path: Path | str) -> bool:
    return str(path).lower().endswith(".xmp")


def _with_text(path: Path, text: bytes) -> bytes:
    if not _is_xmp(path):
        return text
    return xmp.with_description(fs.read_bytes(path) if fs.is_file(path) else None, text.decode())


def _report(counts: Counter[str], image: str, reason: str) -> None:
    counts[Tally.SIDECARS_CLASHING] += 1
    if counts[Tally.SIDECARS_CLASHING] <= _LISTED_PROBLEMS:
        log.warning("%r gets no sidecar: %s.", image, reason)
