"""From a finished answer to its row."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from mmtool.core.engine.loops import without_loop
from mmtool.core.errors import ItemError
from mmtool.core.loading.chat_template import Reply
from mmtool.core.table.spec import Row
from mmtool.core.tasks.caption.columns import ExtraColumns
from mmtool.core.tasks.caption.schema import AnswerSchema

Size = tuple[int | None, int | None]
_ANEW = "with --redo"

_ORDER = 3
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
"""Thai, Lao, kana and Chinese characters, each of which counts as a word."""
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}!-/:-@\[-`{{-~\u3000-\u303f\uff0c]+")

_END = re.compile(r"""[.!?]+["'\u201d\u2019)\]*]*(?=\s|$)|[\u3002\uff01\uff1f]+[\u300d\u300f\u201d]*""")
_NOT_AN_END = re.compile(r"(?:^\s*\d+|\b(?:Mr|Mrs|Ms|Dr|Prof|St|Mt|vs|approx|e\.g|i\.e|[A-Z]))\Z", re.MULTILINE)
"""A list's number, an abbreviation or an initial."""


@dataclass(frozen=True)
class Tokens:
    """An answer's tokens."""

    count: int | None
    logprobs: Sequence[float]
    """Empty where a server gives none."""
    text_of_first: Callable[[int], str]

    def up_to(self, text: str) -> "Tokens":
        """The leading tokens that produce `text`, a prefix of the answer."""
        count = bisect_left(range(len(self.logprobs)), True, key=lambda first: text in self.text_of_first(first))
        return Tokens(count, self.logprobs[:count], self.text_of_first) if self.logprobs else self


@dataclass(frozen=True)
class RowMaker:
    trims: bool
    cuts_loops: bool
    schema: AnswerSchema | None
    columns: ExtraColumns
    saves_features: bool

    def row(self, reply: Reply, finish: str | None, tokens: Tokens, size: Size) -> Row:
        if reply.is_thinking or not (text := reply.answer.strip()):
            return {"error": _why_no_answer(reply, finish)}
        if self.cuts_loops and (start := without_loop(text, is_cut=finish in ("length", "loop"))):
            text, finish, tokens = start, "loop", tokens.up_to(start)  # the repeats would inflate its logprob
        text = whole_sentences(text) if finish in ("length", "loop") and self.trims and not self.schema else text
        logprob = fmean(tokens.logprobs) if tokens.logprobs else None
        measures = {"finish": finish, "tokens": tokens.count, "logprob": logprob, "repetition": repetition(text)}
        measures |= {"width": size[0], "height": size[1]}
        row = self.columns.built_in({"caption": text, "reasoning": reply.reasoning, **measures})
        if self.schema is None:
            return row
        if finish == "length":
            remedy = f"raise --max-new-tokens, or bound the schema with maxLength and maxItems, {_ANEW}"
            return {"error": f"the answer was cut at the limit of {tokens.count} tokens; {remedy}"}
        try:
            return row | self.columns.answers(self.schema.fields(text))
        except ItemError as error:
            return {"error": str(error)}

    def label(self, values: Row, size: Size) -> Row:
        return self.columns.built_in({**values, "finish": "stop", "width": size[0], "height": size[1]})


def _why_no_answer(reply: Reply, finish: str | None) -> str:
    has_thought = reply.is_thinking or reply.reasoning
    if finish == "loop":
        return "the model began to repeat itself before it had an answer; try --repetition-penalty"
    if finish == "length":
        cause = "the model was still thinking" if has_thought else "the answer was still empty"
        return f"{cause} at the token limit; raise --max-new-tokens, {_ANEW}"
    return (
        "the model gave reasoning and no answer" if has_thought else "the model's answer is empty; try another prompt"
    )


def repetition(text: str) -> float:
    """The share of its word trigrams that have occurred before, as in seq-rep-n. Case and punctuation are ignored."""
    words = _WORD.findall(text.casefold())
    grams = list(zip(*(words[start:] for start in range(_ORDER)), strict=False))
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def whole_sentences(text: str) -> str:
    """Up to the end of the last complete sentence. A text with none is kept as it is."""
    for end in reversed(list(_END.finditer(text))):
        if not (end[0] == "." and _NOT_AN_END.search(text[: end.start()])):
            return text[: end.end()]
    return text
