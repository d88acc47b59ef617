"""What a redo asks about an item, and which of the item's rows stay."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mmtool.core.errors import require
from mmtool.core.sources import prompts
from mmtool.core.sources.items import Item
from mmtool.core.sources.stored import StoredItem
from mmtool.core.table.spec import Row
from mmtool.core.tasks.inputs import InputSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RedoPrompts:
    of_table: tuple[str, ...]
    given: tuple[str, ...]
    inputs: InputSettings

    def check(self) -> None:
        """Reject a prompt that looks like a typo of a stored one: it would replace all of the item's rows."""
        new = [prompt for prompt in self.given if prompt not in self.of_table]
        if new and len(self.of_table) > len(self.given):
            for prompt in new:
                near = [stored for stored in self.of_table if prompt.strip().casefold() in stored.casefold()]
                require(
                    not near, f"-p {prompt!r} is close to the table's prompt {''.join(near[:1])!r}. Give that exactly."
                )
            count = len(self.of_table)
            log.warning("-p %r is new to the table, so it replaces the rows of all %d prompts.", new[0], count)

    def split_redo_and_kept(self, stored: StoredItem, content: str | None) -> tuple[Sequence[str], list[Row]]:
        """The prompts to ask, and the rows to keep. A row that failed, or is about other content, is never kept."""
        are_in_table = set(self.given) <= set(self.of_table)
        templates = [prompts.prompt_of(row["prompt"], self.of_table) for row in stored.rows]
        staying = [
            (row, template)
            for row, template in zip(stored.rows, templates, strict=True)
            if row["prompt"] in stored.spared or (are_in_table and template not in (None, *self.given))
        ]
        kept, answered = [row for row, _ in staying], {template for _, template in staying}
        if any(row["error"] is not None or content not in (None, row["sha256"]) for row in kept):
            return self.of_table if are_in_table else self.given, []
        return [prompt for prompt in self.given if prompt not in answered] or self.given, kept

    def filled(self, wanted: Sequence[str], item: Item, stored: StoredItem) -> Item:
        """The item with its prompts. Where a dataset's columns filled one in, its stored text is asked again."""
        texts = (row["prompt"] for row in stored.rows if stored.stamp.variant and row["prompt"] not in self.of_table)
        stored_texts = {prompts.prompt_of(text, self.of_table): text for text in texts}
        missing = prompts.placeholders(prompt for prompt in wanted if prompt not in stored_texts)
        item = replace(self.inputs, placeholders=tuple(missing)).with_facts(item)
        return replace(item, prompts=tuple(stored_texts.get(prompt) or prompts.fill(prompt, item) for prompt in wanted))
