"""The last step of the loop: an item's results become rows in the tables, and counts in the summary."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from mmtool.core.run.matching import Matcher
from mmtool.core.run.summary import MAX_LISTED_ERRORS, Summary
from mmtool.core.run.task import Job, Results, Task
from mmtool.core.table.spec import Row
from mmtool.core.table.table import Table


def stored_rows(table: Table, job: Job) -> list[Row]:
    entry = table.entry(job.stored_key) if job.stored_key else None
    return table.rows(entry) if entry else []


@dataclass(frozen=True)
class Recorder:
    task: Task
    tables: list[Table]
    matcher: Matcher
    summary: Summary
    on_row: Callable[[Row], None] | None
    on_progress: Callable[[Summary], None] | None

    def __call__(self, job: Job, results: Results, reused: bool) -> None:
        summary = self.summary
        results = self.task.finish(job, results, summary, partial(stored_rows, self.tables[0], job))
        errors = [row["error"] for rows in results for row in rows if row.get("error") is not None]
        stored: Results = [[]]
        if not job.keeps_stored_rows:
            identity, pairs = self.matcher.identity(job), zip(self.tables, results, strict=True)
            stored = [table.add(identity, job.order, job.work, rows, succeeded=not errors) for table, rows in pairs]
        if errors:
            summary.failed += 1
            if len(summary.errors) < MAX_LISTED_ERRORS:
                summary.errors.append((job.item.path, errors[0]))
        elif reused:
            summary.reused += 1
        else:
            summary.processed += 1
        if summary.started is not None:
            summary.seconds = time.monotonic() - summary.started
        if self.on_row:
            for row in stored[0]:
                self.on_row(dict(row))
        if self.on_progress:
            self.on_progress(summary)
