"""From a finished answer to its row."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from mmtool.core.engine.loops import without_loop
from mmtool.core.errors import ItemError
from mmtool.core.loading.reasoning import Reply
from mmtool.core.table.spec import Row
from mmtool.core.tasks.caption.columns import ExtraColumns
from mmtool.core.tasks.caption.repetition import repetition
from mmtool.core.tasks.caption.schema import AnswerSchema
from mmtool.core.tasks.caption.sentences import whole_sentences

Size = tuple[int | None, int | None]
_ANEW = "with --redo"


@dataclass(frozen=True)
class Tokens:
    """Those of an answer."""

    count: int | None
    logprobs: Sequence[float]
    """Empty where a server gives none."""
    text_of_first: Callable[[int], str]

    def up_to(self, text: str) -> "Tokens":
        """Those that it took to write the text, which is how the answer begins."""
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
            text, finish, tokens = start, "loop", tokens.up_to(start)  # the repeats would flatter its logprob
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
