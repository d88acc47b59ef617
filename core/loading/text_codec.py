"""Keeping users' text from being read as a model's control tokens."""

import re
import threading
from typing import Any

from mmtool.core.loading.chat_template import MARKERS

BREAK = "\U0010fffd"
"""A private-use character, put inside the spelling of a control token so that nothing matches it."""


class TextCodec:
    """A tokenizer that several threads can share."""

    def __init__(self, tokenizer: Any, plain: str = "(?!)") -> None:
        """`plain` is a pattern for control tokens that count as text, in a prompt and in an answer."""
        self.tokenizer = tokenizer
        self._lock = threading.Lock()
        added = {number: t for number, t in tokenizer.added_tokens_decoder.items() if len(t.content) > 1}
        controls = {number: t for number, t in added.items() if not re.fullmatch(plain, t.content)}
        spellings = [t.content for t in controls.values() if t.special or t.content[0] in "<["]
        markers = " ".join([*MARKERS, *MARKERS.values()])
        self._special = {number for number, t in added.items() if t.special}
        self._shown = {n for n in self._special if n not in controls or added[n].content in markers}
        self._controls = re.compile(f"(?=(?:{'|'.join(map(re.escape, spellings)) or '(?!)'}))(.)", re.DOTALL)

    def escape(self, text: str, mark: str = BREAK) -> str:
        return self._controls.sub(lambda match: match[1] + mark, text.replace(BREAK, ""))

    def encode(self, marked_up: str, *, add_special_tokens: bool = False) -> list[int]:
        """Tokenize, reading control tokens as such, except those that `escape` broke."""
        first, *rest = marked_up.split(BREAK)
        with self._lock:
            ids: list[int] = self.tokenizer.encode(first, add_special_tokens=add_special_tokens)
            for piece in rest:
                ids += self._continuation(piece)
        return ids

    def decode(self, tokens: list[int]) -> str:
        """Decode without control tokens, except for the `plain` ones and those that mark reasoning."""
        skips = self._shown.isdisjoint(tokens)
        kept = tokens if skips else [token for token in tokens if token in self._shown or token not in self._special]
        with self._lock:
            return str(self.tokenizer.decode(kept, skip_special_tokens=skips))

    def _continuation(self, text: str) -> list[int]:
        """Tokenize without SentencePiece's leading space: a line break put in front takes it, and is then dropped."""
        lead, ids, alone = (self.tokenizer.encode(t, add_special_tokens=False) for t in ("\n", "\n" + text, text))
        return list(ids[len(lead) :] if ids[: len(lead)] == lead else alone)
