"""Handing each caption to the outputs that were asked for."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from mmtool.core.errors import ItemError, MmtoolError
from mmtool.core.media.pieces import is_later_page
from mmtool.core.run.summary import MAX_LISTED_ERRORS
from mmtool.core.sources.items import Item
from mmtool.core.table.spec import Row
from mmtool.core.table.values import as_text
from mmtool.core.tasks.caption.curation import Curation
from mmtool.core.tasks.caption.report import Report
from mmtool.core.tasks.caption.sidecars import Sidecars, Wording
from mmtool.core.tasks.export.drafts import writing
from mmtool.core.tasks.export.folder import TrainingFolder
from mmtool.core.tasks.export.metadata import Metadata
from mmtool.core.tasks.export.tokens import TokenLimit
from mmtool.core.tasks.export.webdataset import WebDataset

Files = Metadata | WebDataset | TrainingFolder


@dataclass
class Exported:
    """The result of an export. All counts are numbers of rows."""

    captions: int = 0
    """Selected rows that have no error in the table."""
    error_rows: int = 0
    """Selected rows that have an error. They appear only in the report."""
    failed: int = 0
    """Captions that some output lacks."""
    errors: list[tuple[str, str]] = field(default_factory=list)
    """The path and message of the first few failed captions."""
    metadata_rows: int = 0
    samples: int = 0
    folder_images: int = 0
    documents: int = 0
    """Markdown files."""
    marked_pages: int = 0
    """Pages that are marked in those as failed, cut or left out."""
    kept_documents: list[tuple[str, str]] = field(default_factory=list)
    """The Markdown files that were not replaced, each with the reason."""
    converted: int = 0
    """Images that were encoded again, to be upright, smaller or in another format."""
    counts: Counter[str] = field(default_factory=Counter)
    """Counts of sidecar files, as in `Summary.counts`."""
    tokenizer: str | None = None
    max_tokens: int | None = None
    too_long: int | None = None
    """Captions past `max_tokens`. None where there is no tokenizer."""


@dataclass
class Exporter:
    wording: Wording
    curation: Curation
    text_column: str
    is_by_image: bool
    """Whether an image's rows that have the same text give one sample."""
    columns: Mapping[str, str]
    """The columns exported with the text, as a map from exported name to the table's column name."""
    limit: TokenLimit | None
    sidecars: Sidecars | None
    metadata: Metadata | None
    webdataset: WebDataset | None
    folder: TrainingFolder | None
    report: Report | None
    result: Exported = field(default_factory=Exported)
    _items: Counter[bool] = field(default_factory=Counter)
    """Item counts, keyed by whether the item failed."""
    _first_problems: dict[Files, str] = field(default_factory=dict)

    @property
    def files(self) -> list[Files]:
        return [output for output in (self.metadata, self.webdataset, self.folder) if output]

    def add(self, pairs: Sequence[tuple[Item, list[Row]]]) -> None:
        """Export all the items that share one path."""
        captioned = [(item, row) for item, rows in pairs for row in rows if row["error"] is None]
        self.result.error_rows += sum(len(rows) for _, rows in pairs) - len(captioned)
        values = ((item, row, row[self.text_column]) for item, row in captioned)
        captioned = [(item, row | {"caption": "" if value is None else as_text(value)}) for item, row, value in values]
        if self.is_by_image:
            captioned = list({(item.piece, row["caption"]): (item, row) for item, row in captioned}.values())
        texts = {row["caption"] for item, row in captioned if not is_later_page(item.piece)}
        for item, row in captioned:
            if not row["caption"] and self.text_column != "caption":
                problem = f"it has no {self.text_column}; select with --where \"{self.text_column} != ''\""
                item = replace(item, problem=problem)
            self._add_caption(item, row, is_alone=len(texts) == 1 or is_later_page(item.piece))
        for item, rows in pairs if self.report else ():
            self._items[any(row["error"] is not None for row in rows)] += 1
            assert self.report
            self.report.add(Item(item.path, "", piece=item.piece, variant=item.variant) if item.problem else item, rows)

    def publish(self, *, may_shrink: bool, left_out: int) -> Exported:
        """Publish the outputs. They may shrink by the table's `left_out` rows, which are gone or rejected.

        If one lacks captions and would replace an earlier export, the earlier export is kept, and an error is raised
        after the other outputs are written.
        """
        refusals = []
        for output in self.files:
            if output.drafts.earlier and (output in self._first_problems or not output.written):
                refusals.append(self._why_kept(output))
            elif not may_shrink and output.written + left_out < (count := output.drafts.earlier_captions()):
                refusals.append(
                    f"{output.drafts.target} is left as it was: it has {count:,} captions, and the table now has "
                    f"{output.written:,}.\nFinish the table, or replace the export with --overwrite."
                )
            else:
                with writing(output.drafts.target):
                    output.publish()
        if self.report:
            self.report.write(self._items[False], self._items[True])
        if refusals:
            raise MmtoolError("\n".join(refusals))
        result = self.result
        result.metadata_rows = self.metadata.written if self.metadata else 0
        result.samples = self.webdataset.written if self.webdataset else 0
        result.folder_images = self.folder.written if self.folder else 0
        result.converted = max(output.copier.converted if output else 0 for output in (self.webdataset, self.folder))
        if self.limit:
            result.tokenizer, result.max_tokens, result.too_long = (
                self.limit.name,
                self.limit.tokens,
                result.too_long or 0,
            )
        return result

    def _why_kept(self, output: Files) -> str:
        kept, total = f"{output.drafts.target} is left as it was", self.result.captions
        if not total:
            return f"No caption is selected, so {kept}."
        return (
            f"{total - output.written:,} of {total:,} captions cannot be exported, so {kept}. "
            f"The first is {self._first_problems[output]}.\n"
            "Mend that, leave them out with --where, or export to another name."
        )

    def _add_caption(self, item: Item, row: Row, is_alone: bool) -> None:
        result, text = self.result, self.wording(row["caption"])
        result.captions += 1
        if self.limit and self.limit.count(text) > self.limit.tokens:
            result.too_long = (result.too_long or 0) + 1
        columns = {name: row[table_column] for name, table_column in self.columns.items()}
        problems = [item.problem] if item.problem else []
        outputs: list[Files | Sidecars] = [*self.files, *([self.sidecars] if self.sidecars else [])]
        for output in outputs:
            try:
                if item.problem:
                    raise ItemError(item.problem)
                if isinstance(output, Sidecars):
                    self._add_sidecar(output, item, row, is_alone)
                else:
                    with writing(output.drafts.target):
                        output.add(item, text, columns)
            except ItemError as error:
                problems.append(str(error))
                if not isinstance(output, Sidecars):
                    self._first_problems.setdefault(output, f"{item.path}: {error}")
        if problems:
            result.failed += 1
            result.errors += [(item.path, problems[0])][: MAX_LISTED_ERRORS - len(result.errors)]

    def _add_sidecar(self, sidecars: Sidecars, item: Item, row: Row, is_alone: bool) -> None:
        if not sidecars.fits(item):
            raise ItemError("only an image that is a single local file can have a sidecar; use --webdataset")
        if not is_alone:
            raise ItemError("it has several captions, and a sidecar holds one; choose with --where")
        sidecars.write(item, row, self.curation, lambda: [row], self.result.counts)
