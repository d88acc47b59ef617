"""`--metadata`: the list of captions that the `imagefolder` loader of `datasets` reads."""

import csv
import io
import json
import logging
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from mmtool.core.errors import ItemError, require
from mmtool.core.sources.items import Item
from mmtool.core.storage import fs
from mmtool.core.storage.content import File
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import printable
from mmtool.core.storage.urls import is_url
from mmtool.core.table.values import as_text, is_formula
from mmtool.core.tasks.export.drafts import Drafts, held
from mmtool.core.tasks.ledger import Ledger

log = logging.getLogger(__name__)

_NAMES = {"metadata.jsonl", "metadata.csv", "metadata.parquet"}
_PITFALLS = {
    r"(?:^|[-/._ 0-9])(?:train(?:ing)?|val(?:id(?:ation)?)?|dev|test(?:ing)?|eval(?:uation)?)[-/._ 0-9]": (
        "The imagefolder loader guesses splits from names such as %r, and then misses the captions. "
        'Load it with data_files="FOLDER/**" in place of data_dir.'
    ),
    r"(?i)\.hei[cf]$": "The imagefolder loader cannot open %r without pillow-heif. --webdataset converts such images.",
}


class Metadata:
    def __init__(self, path: AnyPath, ledger: Ledger, stack: ExitStack) -> None:
        self.path = Path(path).expanduser()
        require(not is_url(path), "--metadata is written to a local file.")
        require(
            self.path.suffix.lower() in (".jsonl", ".csv"), f"--metadata must end in .jsonl or .csv, unlike {path}."
        )
        stack.enter_context(held(self.path, self.path.parent))
        self.drafts = Drafts(self.path, ledger, [self.path] if fs.exists(self.path, follow_links=False) else [])
        stack.callback(self.drafts.discard)
        if self.path.stem != "metadata":
            log.warning("The imagefolder loader looks only for the name metadata%s.", self.path.suffix.lower())
        if others := {sibling.name for sibling in fs.matching(self.path.parent, "metadata.*")} & _NAMES - {
            self.path.name
        }:
            log.warning("The imagefolder loader takes one metadata file, and %s lies beside this one.", min(others))
        self._file: BinaryIO | None = None
        self._warned: set[str] = set()
        self.written = 0

    def add(self, item: Item, text: str, columns: Mapping[str, Any]) -> None:
        record = {"file_name": self._file_name(item), "text": text, **columns}
        for pattern in _PITFALLS.keys() - self._warned:
            if re.search(pattern, record["file_name"]):
                self._warned.add(pattern)
                log.warning(_PITFALLS[pattern], record["file_name"])
        is_first, self._file = self._file is None, self._file or self.drafts.new(self.path)
        if self.path.suffix.lower() == ".csv":
            record["file_name"] = "./" * is_formula(record["file_name"]) + record["file_name"]
            cells = [value if isinstance(value, int | float | None) else self._cell(value) for value in record.values()]
            writer = csv.writer(lines := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
            writer.writerows([[*record], cells] if is_first else [cells])
            line = lines.getvalue()
        else:
            line = json.dumps(record, ensure_ascii=False, default=str) + "\n"
        self._file.write(line.encode(errors="replace"))
        self.written += 1

    def publish(self) -> None:
        self.drafts.publish(self.written)

    def _cell(self, value: object) -> str:
        """Escape text that a spreadsheet would run as a formula, with a leading space.

        A trainer's tokenizer drops the space, whereas the usual apostrophe would become part of the caption.
        """
        if not is_formula(text := as_text(value)):
            return text
        if "formula" not in self._warned:
            self._warned.add("formula")
            log.warning("A text such as %r gets a space before it, or a spreadsheet would run it.", text[:40])
        return " " + text

    def _file_name(self, item: Item) -> str:
        if len(item.parts) != 1 or not isinstance(item.parts[0], File) or is_url(item.name):
            raise ItemError("--metadata lists only images that are single local files; use --webdataset")
        for resolve in os.path.abspath, fs.real_path:
            folder, name = os.path.split(item.name)
            relative = Path(os.path.relpath(os.path.join(resolve(folder or "."), name), resolve(self.path.parent)))
            if os.pardir not in relative.parts:
                if printable(relative.as_posix()) != relative.as_posix():
                    raise ItemError("its name is not UTF-8, which --metadata cannot hold")
                return relative.as_posix()
        raise ItemError(f"imagefolder reads only what lies in the folder of {self.path}; put that above the images")
