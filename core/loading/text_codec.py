"""Keeping users' text from being read as a model's control tokens."""

import re
import threading
from typing import Any

BREAK = "\U0010fffd"
"""A private-use character, put inside the spelling of a control token so that nothing matches it."""


class TextCodec:
    """A tokenizer that several threads can share."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._lock = threading.Lock()
        added = tokenizer.added_tokens_decoder.values()
        spellings = [t.content for t in added if len(t.content) > 1 and (t.special or t.content[0] in "<[")]
        self._controls = re.compile(f"(?=(?:{'|'.join(map(re.escape, spellings)) or '(?!)'}))(.)", re.DOTALL)

    def escape(self, text: str, mark: str = BREAK) -> str:
        return self._controls.sub(lambda match: match[1] + mark, text.replace(BREAK, ""))

    def encode(self, marked_up: str, *, add_special_tokens: bool = False) -> list[int]:
        """Control tokens count, except those that `escape` broke."""
        first, *rest = marked_up.split(BREAK)
        with self._lock:
            ids: list[int] = self.tokenizer.encode(first, add_special_tokens=add_special_tokens)
            for piece in rest:
                ids += self._continuation(piece)
        return ids

    def decode(self, tokens: list[int]) -> str:
        with self._lock:
            return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def _continuation(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text. A line break in front takes that space, and is then dropped."""
        lead, ids, alone = (self.tokenizer.encode(t, add_special_tokens=False) for t in ("\n", "\n" + text, text))
        return list(ids[len(lead) :] if ids[: len(lead)] == lead else alone)
