"""Florence-2: an encoder-decoder that is told its task by a token such as <CAPTION>, and not in words."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from mmtool.core.errors import ItemError, MmtoolError, UsageError, require
from mmtool.core.flags.caption import DEFAULT_PROMPT
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.models.base.general import General

log = logging.getLogger(__name__)


class Florence2(General):
    priority = 1
    input_limit = 1
    plain_tokens = r"<loc_\d+>|</?poly>|<sep>"

    @classmethod
    def accepts(cls, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") == "florence2"

    def __init__(self, checkpoint: Checkpoint, detail: str) -> None:
        if "dim_embed" in (checkpoint.config.get("vision_config") or {}):
            raise MmtoolError(
                f"{checkpoint.name} is in Florence-2's first layout, which transformers does not read.\n"
                "Use the converted weights, such as florence-community/Florence-2-large."
            )
        super().__init__(checkpoint, detail)
        self.useful_side = self.processor.image_processor.size["height"]
        self._has_warned = False

    def markup(self, images: int, text: str, system: str | None, kind: str = "image") -> str:
        """The processor adds the image's placeholder, and puts the task into words."""
        require(not system, "Florence-2 takes no --system prompt.")
        text = "<CAPTION>" if text in (DEFAULT_PROMPT, "") else text.strip()
        if embedded_tasks := [
            task for task in self.processor.task_prompts_without_inputs if task in text and task != text
        ]:
            raise ItemError(f"Florence-2's task {embedded_tasks[0]} must be the whole prompt")
        tasks = (*self.processor.task_prompts_without_inputs, *self.processor.task_prompts_with_input)
        if re.fullmatch(r"<\w+>", text) and text not in tasks:
            raise UsageError(f"Florence-2 has no task {text}. It knows {', '.join(tasks)}.")
        if not text.startswith(tasks) and not self._has_warned:
            self._has_warned = True
            log.warning("Florence-2 knows tasks, not instructions. Try -p '<CAPTION>' or '<MORE_DETAILED_CAPTION>'.")
        return self.codec.escape(text, self.escape_mark)
