"""What a redo asks about an item, and which of the item's rows stay."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mmtool.core.errors import require
from mmtool.core.sources import prompts
from mmtool.core.sources.items import Item
from mmtool.core.sources.stored import StoredItem
from mmtool.core.table.spec import Row
from mmtool.core.tasks.caption.intake import Intake

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Asking:
    own: tuple[str, ...]
    """The table's prompts."""
    given: tuple[str, ...]
    intake: Intake

    def check(self) -> None:
        """A slip in -p must not cost an item its other rows."""
        new = [prompt for prompt in self.given if prompt not in self.own]
        if new and len(self.own) > len(self.given):
            for prompt in new:
                near = [own for own in self.own if prompt.strip().casefold() in own.casefold()]
                require(
                    not near, f"-p {prompt!r} is close to the table's prompt {''.join(near[:1])!r}. Give that exactly."
                )
            log.warning("-p %r is new to the table, so it replaces the rows of all %d prompts.", new[0], len(self.own))

    def divided(self, stored: StoredItem, content: str | None) -> tuple[Sequence[str], list[Row]]:
        """The prompts to ask, and the rows to keep. A row that failed, or is about other content, is never kept."""
        are_own = set(self.given) <= set(self.own)
        sources = [prompts.prompt_of(row["prompt"], self.own) for row in stored.rows]
        stays = [
            row["prompt"] in stored.spared or (are_own and source not in (None, *self.given))
            for row, source in zip(stored.rows, sources, strict=True)
        ]
        kept = [row for row, own in zip(stored.rows, stays, strict=True) if own]
        if any(row["error"] is not None or content not in (None, row["sha256"]) for row in kept):
            return self.own if are_own else self.given, []
        answered = {source for source, own in zip(sources, stays, strict=True) if own}
        return [prompt for prompt in self.given if prompt not in answered] or self.given, kept

    def filled(self, wanted: Sequence[str], item: Item, stored: StoredItem) -> Item:
        """What a dataset's columns filled in is asked as it is stored, since the dataset may not be at hand."""
        texts = (row["prompt"] for row in stored.rows if stored.stamp.variant and row["prompt"] not in self.own)
        known = {prompts.prompt_of(text, self.own): text for text in texts}
        unknown = prompts.placeholders(prompt for prompt in wanted if prompt not in known)
        item = replace(self.intake, placeholders=tuple(unknown)).with_facts(item)
        return replace(item, prompts=tuple(known.get(prompt) or prompts.fill(prompt, item) for prompt in wanted))
