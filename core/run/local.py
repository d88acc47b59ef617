"""Running a job, or a shard of it, in this process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from mmtool.core.compute.hardware import Hardware
from mmtool.core.run.loop import Loop, Recorder
from mmtool.core.run.options import RunOptions
from mmtool.core.run.resume import Matcher
from mmtool.core.run.sharing import PARTITIONS_A_SHARD, ShardPlan
from mmtool.core.run.summary import Summary, Tally
from mmtool.core.run.task import Loader, Task, TaskFactory, Worker
from mmtool.core.sources.listing import Listing
from mmtool.core.table.opening import open_store
from mmtool.core.table.store import Store
from mmtool.core.table.table import Table

_DEALING = "dealing"
"""A footer with this key allows sharding by partition. Any other table may hold finished shards that were split by
hash, and a shard that finishes it must take the same items."""


@contextmanager
def open_stores(options: RunOptions, listing: Listing, tag: str) -> Iterator[list[Store]]:
    with ExitStack() as stack:
        yield [
            stack.enter_context(open_store(output, options.overwrite, listing.name, tag)) for output in options.outputs
        ]


def begin(
    build_task: TaskFactory, hardware: Hardware, listing: Listing, options: RunOptions, stores: Sequence[Store]
) -> tuple[Task, ShardPlan, bool]:
    """The task, this run's shard plan, and whether whole partitions may be assigned to shards."""
    footers = [store.stored_footer() for store in stores]
    task = build_task(hardware, stored := next(filter(None, footers), None), listing)
    is_marked = _DEALING in stored if stored else any(source.is_partition for source in listing.sources)
    for number, (spec, footer) in enumerate(zip(task.tables, footers, strict=True)):
        if _DEALING in footer if footer else is_marked:
            task.tables[number] = replace(spec, settings={**spec.settings, _DEALING: "partitions"})
    share, deals_whole = ShardPlan(listing), is_marked and options.limit is None
    if shard := options.shard:
        share = share.split(shard, share.partitions(PARTITIONS_A_SHARD * shard.count) if deals_whole else [])
    return task, share, deals_whole


@contextmanager
def recording(
    task: Task, stores: Sequence[Store], lane: str, options: RunOptions, summary: Summary
) -> Iterator[Recorder]:
    """Recorded rows are published when the block ends. If it ends without an error, the job is marked complete."""
    with ExitStack() as stack:
        for store in stores:
            store.lane = lane
        tables = [stack.enter_context(closing(Table(*pair))) for pair in zip(stores, task.tables, strict=True)]
        matcher = stack.enter_context(closing(Matcher(tables, stores[0].folder)))
        yield Recorder(task, tables, matcher, summary, options.row_taker(summary), options.on_progress)
    for store in stores:
        store.completed()
    task.published()
    if stores[0].keeps_old_table:
        summary.counts[Tally.OLD_TABLE_KEPT] = 1


def run_share(
    task: Task, stores: Sequence[Store], share: ShardPlan, options: RunOptions, load: Loader, summary: Summary
) -> Summary:
    with recording(task, stores, share.lane, options, summary) as record:
        if options.on_progress:
            options.on_progress(summary)
        loop = Loop(task, record.tables, record.matcher, summary, record, task.still_done)
        loop.run(share, options.limit, load, stores[0].side_file("decoding"))
    return summary


def run_here(build_task: TaskFactory, hardware: Hardware, listing: Listing, options: RunOptions) -> Summary:
    with open_stores(options, listing, options.shard.tag if options.shard else "") as stores:
        task, share, _ = begin(build_task, hardware, listing, options, stores)
        load, summary = task.load, Summary(skipped=listing.skipped)
        if options.on_progress:
            divisor = options.shard.count if options.shard and not (share.whole or share.pieces) else 1
            count = partial(share.listing.count_in_background, partial(_set_total, summary, divisor), options.limit)
            load = partial(_count_and_load, count, load)
        run_share(task, stores, share, options, load, summary)
    task.finalize(summary)
    return summary


def _count_and_load(count: Callable[[], None], load: Loader) -> AbstractContextManager[Worker[Any]]:
    """Counting waits until there is work, because it would slow a rerun that has none."""
    count()
    return load()


def _set_total(summary: Summary, divisor: int, total: int) -> None:
    if summary.total is None:  # a shard's exact total is known only when its listing ends
        summary.total = total // divisor
