"""The driver: it assigns partitions to shards, and has Ray Data run one actor call per shard."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import ray
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mmtool.core.compute.backends.devices import Placement, place_replicas
from mmtool.core.compute.hardware import Hardware
from mmtool.core.errors import MmtoolError, describe, require
from mmtool.core.run.cluster.actor import Assignment, ModelActor, first_missing
from mmtool.core.run.cluster.quarantine import DeathRecord
from mmtool.core.run.local import begin, open_stores, recording
from mmtool.core.run.loop import Recorder
from mmtool.core.run.options import RunOptions
from mmtool.core.run.summary import MAX_LISTED_ERRORS, Summary
from mmtool.core.run.task import Task, TaskFactory
from mmtool.core.sources.listing import Listing
from mmtool.core.storage import urls
from mmtool.core.table.index import scratch_database
from mmtool.core.table.layout import Folder, is_in_parts
from mmtool.core.table.store import Store

log = logging.getLogger(__name__)

_SHARES_A_REPLICA = 4
"""More shards balance the replicas' loads better; fewer shards write fewer part files."""
_QUEUED = 1024
_POLL_SECONDS = 0.2
_SHUTDOWN_SECONDS = 20


class Inbox:
    """Handles the actors' messages. With a `recorder`, it records their rows, which a retried shard may send twice."""

    def __init__(
        self, summary: Summary, recorder: Recorder | None, on_progress: Callable[[Summary], None] | None, shares: int
    ) -> None:
        self._summary, self._recorder, self._on_progress = summary, recorder, on_progress
        self._latest = [Summary() for _ in range(shares)]
        self._seen = scratch_database()
        self._seen.execute("CREATE TABLE seen (key PRIMARY KEY) WITHOUT ROWID")

    def take(self, messages: list[tuple[Any, ...]]) -> None:
        for message in messages:
            match message, self._recorder:
                case ("failed", error), _:
                    raise error
                case ("counts", index, latest), _:
                    self._count(index, latest)
                case ("results", job, results, reused), Recorder() as record if self._is_new(job.item.key):
                    self._summary.started = self._summary.started or time.monotonic()
                    record(job, results, reused)
                case ("still done", item, rows), Recorder() as record if self._is_new(item.key):
                    record.task.still_done(item, rows, self._summary)
                case ("revise", table, key, rows), Recorder() as record if not rows or self._is_new(key):
                    record.tables[table].revise(key, rows)

    def close(self) -> None:
        self._seen.close()

    def _is_new(self, key: str) -> bool:
        return bool(self._seen.execute("INSERT OR IGNORE INTO seen VALUES (?)", (key,)).rowcount)

    def _count(self, index: int, latest: Summary) -> None:
        summary, old, self._latest[index] = self._summary, self._latest[index], latest
        for name in "processed", "reused", "already_done", "failed", "repeated", "in_flight":
            setattr(summary, name, getattr(summary, name) + getattr(latest, name) - getattr(old, name))
        summary.counts.update(latest.counts)
        summary.counts.subtract(old.counts)
        summary.skipped |= latest.skipped  # shards list the same folders
        if self._recorder is None and latest.errors != old.errors:
            summary.errors = [error for shard in self._latest for error in shard.errors][:MAX_LISTED_ERRORS]
        if all(shard.total is not None for shard in self._latest):
            summary.total = sum(shard.total or 0 for shard in self._latest)
        if latest.started is not None:
            summary.started = summary.started or time.monotonic() - latest.seconds
            summary.seconds = time.monotonic() - summary.started
        if self._on_progress:
            self._on_progress(summary)


def run_on_cluster(build_task: TaskFactory, hardware: Hardware, listing: Listing, options: RunOptions) -> Summary:
    with joined(options.ray or "", hardware.device) as placement, ExitStack() as held:
        stores = held.enter_context(open_stores(options, listing, options.shard.tag if options.shard else ""))
        remote = replace(hardware, on_remote_gpus=placement.gpus > 0, remote_bfloat16=placement.has_bfloat16)
        listing = listing.portable()
        task, job, deals_whole = begin(build_task, replace(remote, device=placement.device), listing, options, stores)
        if missing := _first_missing(placement, [os.getcwd(), *task.shared_paths(), *listing.local_samples()]):
            path, host = missing
            raise MmtoolError(
                f"The worker on {host} cannot see {path}.\nEvery node needs the same files at the same paths."
            )
        summary, recorder, stored = Summary(), None, None
        if _actors_can_write(task, options, stores, placement):
            held.close()
        else:
            recorder = held.enter_context(recording(task, stores, job.lane, options, summary))
            stored = [
                [*output.files()] if output and table.had_rows else []
                for output, table in zip(options.outputs, recorder.tables, strict=True)
            ]
        partitions = job.partitions(placement.replicas) if deals_whole else []
        shares = min(len(partitions), _SHARES_A_REPLICA * placement.replicas) or placement.replicas
        theirs = replace(options, on_row=None, on_progress=None, ray=None)
        assignment = Assignment(
            task, job, partitions, shares, theirs, os.getcwd(), dict(urls.admitted), stored, stores[0].folder
        )
        with closing(Inbox(summary, recorder, options.on_progress, shares)) as inbox:
            _run_shares(assignment, placement, inbox)
    task.finalize(summary)
    return summary


@contextmanager
def joined(address: str, device: str) -> Iterator[Placement]:
    require(
        address != "local" and not address.startswith("ray://"), "--ray takes a running cluster's HOST:PORT, or auto."
    )
    must_connect = not ray.is_initialized()
    try:
        if must_connect:
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise MmtoolError(f"Cannot join the Ray cluster at {address}: {describe(error)}") from error
    try:
        yield place_replicas(device, {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]})
    finally:
        if must_connect:
            ray.shutdown()


def _actors_can_write(task: Task, options: RunOptions, stores: list[Store], placement: Placement) -> bool:
    """Whether actors can write parts themselves. A node that sees the driver's lock file has the same folder."""
    is_redone = options.overwrite or any(spec.is_derived for spec in task.tables)
    if options.on_row or task.has_report or is_redone or not all(map(is_in_parts, options.outputs)):
        return False
    folders = (store for store, output in zip(stores, options.outputs, strict=True) if isinstance(output, Folder))
    return not _first_missing(placement, [str(store.side_file("lock")) for store in folders])


def _first_missing(placement: Placement, paths: list[str]) -> tuple[str, str] | None:
    look, paths = ray.remote(first_missing).options, [os.path.abspath(path) for path in paths]
    calls = [
        look(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True)).remote(paths)
        for node in placement.nodes
        if paths
    ]
    try:
        return next(filter(None, ray.get(calls)), None)
    except ray.exceptions.RayError as error:
        reason = str(error).strip().splitlines()[-1]
        raise MmtoolError(f"A node of the cluster cannot run mmtool: {reason}\nInstall it on every node.") from error


def _run_shares(assignment: Assignment, placement: Placement, inbox: Inbox) -> None:
    """Ray Data places the actors, hands them the shards, and retries the shard of an actor that dies."""
    import ray.data

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    beside = {"num_cpus": 0, "scheduling_strategy": here}
    queue, deaths = Queue(_QUEUED, beside), ray.remote(DeathRecord).options(**beside).remote()
    context, replicas = ray.data.DataContext.get_current(), placement.replicas
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    log.info("Starting %d models on %d nodes.", replicas, len(placement.nodes))
    dataset = ray.data.from_items(list(range(assignment.shares)), override_num_blocks=assignment.shares).map_batches(
        ModelActor,
        fn_constructor_args=(assignment, queue, deaths),
        batch_size=1,
        compute=ray.data.ActorPoolStrategy(
            min_size=1, max_size=replicas, initial_size=replicas, max_tasks_in_flight_per_actor=1
        ),
        num_cpus=placement.cores,
        num_gpus=placement.gpus,
    )
    failures: list[Exception] = []
    runner = threading.Thread(target=_execute, args=(dataset, failures), name="mmtool-ray", daemon=True)
    runner.start()
    try:
        while True:
            is_running = runner.is_alive()
            if messages := queue.get_nowait_batch(queue.size()):
                inbox.take(messages)
            elif is_running:
                time.sleep(_POLL_SECONDS)
            else:
                break
        if failures:
            raise MmtoolError(f"Ray Data stopped: {describe(failures[0])}") from failures[0]
    finally:
        # Ray ends the process if it is shut down under a running dataset.
        if runner.is_alive() and (executor := getattr(dataset, "_current_executor", None)):
            executor.shutdown(force=True)
        runner.join(_SHUTDOWN_SECONDS)
        queue.shutdown(force=True)
        ray.kill(deaths)


def _execute(dataset: Any, failures: list[Exception]) -> None:
    try:
        dataset.take_all()
    except Exception as error:
        failures.append(error)
