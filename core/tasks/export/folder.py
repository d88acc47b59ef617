"""`--folder`: images with a `.txt` each, side by side in one folder, as kohya's scripts and their kin read them."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmtool.core.errors import require
from mmtool.core.media.pieces import Page
from mmtool.core.sources.items import Item
from mmtool.core.storage import fs
from mmtool.core.storage.content import File
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import EXPORTED
from mmtool.core.storage.urls import is_url
from mmtool.core.tasks.export.copies import Copier, ending_for
from mmtool.core.tasks.export.drafts import Drafts, held
from mmtool.core.tasks.ledger import Ledger, entries_in

_LONGEST_STEM = 60
"""In characters, which may take four bytes each."""


class TrainingFolder:
    def __init__(self, folder: AnyPath, copier: Copier, ledger: Ledger, stack: ExitStack) -> None:
        self.folder, self.copier = Path(folder).expanduser(), copier
        require(not is_url(folder), "--folder is written to a local folder.")
        require(
            fs.is_folder(self.folder) or not fs.exists(self.folder), f"--folder takes a folder, and {folder} is a file."
        )
        stack.enter_context(held(self.folder, self.folder))
        names = set(fs.list_folder(self.folder))
        earlier = names & {entry["name"] for entry in entries_in(str(self.folder)) if entry.get("is_sample")}
        self.drafts = Drafts(self.folder, ledger, [self.folder / name for name in sorted(earlier)])
        stack.callback(self.drafts.discard)
        self._stems = {_comparable(os.path.splitext(name)[0]) for name in names - earlier}
        """Those in use. A trainer pairs files by stem, so nothing else in the folder may share one."""
        self._is_own = all(name.startswith(".") for name in names - earlier)
        self._repeats: Counter[str] = Counter()
        self._real_folder, self.written = fs.real_path(self.folder), 0

    def add(self, item: Item, text: str, columns: Mapping[str, Any]) -> None:
        folders = (os.path.dirname(part.path) for part in item.parts if isinstance(part, File))
        require(
            self._real_folder not in folders, f"{self.folder} holds the table's own images. Use --sidecar .txt there."
        )
        content, stem = self.copier.copy(item, ending := ending_for(item)), self._free_stem(item)
        for name, data in (stem + ending, content), (f"{stem}.txt", text.encode(errors="replace")):
            with self.drafts.new(self.folder / name) as file:
                file.write(data)
        self.written += 1

    def publish(self) -> None:
        self.drafts.publish(self.written, is_sample=True)
        if self.written and self._is_own:
            fs.write_bytes(self.folder / EXPORTED, b"")

    def _free_stem(self, item: Item) -> str:
        name = os.path.basename(item.name.partition("?")[0] if is_url(item.name) else item.name)
        plain = re.sub(r"[^\w -]", "_", unicodedata.normalize("NFC", os.path.splitext(name)[0]))
        stem = plain[:_LONGEST_STEM].strip(" -") or "image"
        stem = free = f"{stem}-p{item.piece.number}" if isinstance(item.piece, Page) else stem
        while _comparable(free) in self._stems:
            self._repeats[stem] += 1
            free = f"{stem}-{self._repeats[stem] + 1}"
        self._stems.add(_comparable(free))
        return free


def _comparable(stem: str) -> str:
    """macOS and Windows ignore case."""
    return unicodedata.normalize("NFC", stem).casefold()
