"""From a finished answer to its row."""

from dataclasses import dataclass

from mmtool.core.errors import ItemError
from mmtool.core.table.spec import Row
from mmtool.core.tasks.caption.columns import ExtraColumns
from mmtool.core.tasks.caption.schema import AnswerSchema
from mmtool.core.tasks.caption.sentences import whole_sentences


@dataclass(frozen=True)
class RowMaker:
    trims: bool
    schema: AnswerSchema | None
    columns: ExtraColumns
    saves_features: bool

    def row(self, text: str, finish: str | None, tokens: int | None, width: int | None, height: int | None) -> Row:
        row = self.columns.built_in(
            {"caption": text.strip(), "finish": finish, "tokens": tokens, "width": width, "height": height}
        )
        if self.schema is None:
            return row | {"caption": whole_sentences(text.strip())} if finish == "length" and self.trims else row
        if finish == "length":
            remedy = "raise --max-new-tokens, or bound the schema with maxLength and maxItems"
            return {"error": f"the answer was cut at the limit of {tokens} tokens; {remedy}"}
        try:
            return row | self.columns.answers(self.schema.fields(text))
        except ItemError as error:
            return {"error": str(error)}
