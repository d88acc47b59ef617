"""From a finished answer to its row."""

from dataclasses import dataclass

from mmtool.core.errors import ItemError
from mmtool.core.loading.reasoning import Reply
from mmtool.core.table.spec import Row
from mmtool.core.tasks.caption.columns import ExtraColumns
from mmtool.core.tasks.caption.schema import AnswerSchema
from mmtool.core.tasks.caption.sentences import whole_sentences

_ANEW = "with another output or --overwrite"


@dataclass(frozen=True)
class RowMaker:
    trims: bool
    schema: AnswerSchema | None
    columns: ExtraColumns
    saves_features: bool

    def row(self, reply: Reply, finish: str | None, tokens: int | None, width: int | None, height: int | None) -> Row:
        if reply.is_thinking or not (text := reply.answer.strip()):
            return {"error": _why_no_answer(reply, finish)}
        measures = {"finish": finish, "tokens": tokens, "width": width, "height": height}
        row = self.columns.built_in({"caption": text, "reasoning": reply.reasoning, **measures})
        if self.schema is None:
            return row | {"caption": whole_sentences(text)} if finish == "length" and self.trims else row
        if finish == "length":
            remedy = f"raise --max-new-tokens, or bound the schema with maxLength and maxItems, {_ANEW}"
            return {"error": f"the answer was cut at the limit of {tokens} tokens; {remedy}"}
        try:
            return row | self.columns.answers(self.schema.fields(text))
        except ItemError as error:
            return {"error": str(error)}


def _why_no_answer(reply: Reply, finish: str | None) -> str:
    has_thought = reply.is_thinking or reply.reasoning
    if finish == "length":
        cause = "the model was still thinking" if has_thought else "the answer was still empty"
        return f"{cause} at the token limit; raise --max-new-tokens, {_ANEW}"
    return (
        "the model gave reasoning and no answer" if has_thought else "the model's answer is empty; try another prompt"
    )
