"""The driver's side: joining a cluster, and a `Worker` that hands its jobs to the actors."""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mmtool.core.compute.backends.devices import Placement, place_replicas
from mmtool.core.errors import MmtoolError, describe, require
from mmtool.core.run.cluster.actor import ModelActor, files_of, first_missing
from mmtool.core.run.cluster.broker import Broker, Updates
from mmtool.core.run.task import Job, Jobs, Outcome, Task, Worker
from mmtool.core.storage import fs

log = logging.getLogger(__name__)

_JOBS_PER_REPLICA = 400
_POLL_SECONDS = 0.05
_SHUTDOWN_SECONDS = 20


@contextmanager
def joined(address: str, device: str) -> Iterator[Placement]:
    require(
        address != "local" and not address.startswith("ray://"), "--ray takes a running cluster's HOST:PORT, or auto."
    )
    own = not ray.is_initialized()
    try:
        if own:
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise MmtoolError(f"Cannot join the Ray cluster at {address}: {describe(error)}") from error
    try:
        yield place_replicas(device, {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]})
    finally:
        if own:
            ray.shutdown()


class ClusterWorker(Worker[None]):
    """Actors pull jobs, so each keeps its batch full, and every row reaches the table as soon as it is done."""

    prefetch = 64

    def __init__(self, task: Task, placement: Placement) -> None:
        self._task = task
        self._placement = placement
        self._in_flight: dict[int, Job] = {}
        self._failure: str | None = None
        self._dataset: Any = None

    def prepare(self, job: Job) -> None:
        """The actors read the files themselves."""

    def run(self, jobs: Jobs[None], counts: Counter[str]) -> Iterator[Outcome]:
        if not (taken := jobs.take(1, wait=True)):
            return
        self._check_paths([os.getcwd(), *self._task.shared_paths(), *files_of(taken[0][0])])
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        broker = ray.remote(Broker).options(num_cpus=0, scheduling_strategy=here).remote()
        log.info("Starting %d models on %d nodes.", self._placement.replicas, len(self._placement.nodes))
        actors = threading.Thread(target=self._run_actors, args=(broker,), name="mmtool-ray", daemon=True)
        actors.start()
        try:
            while taken or self._in_flight:
                self._in_flight |= {job.order: job for job, _ in taken}
                updates: Updates = ray.get(broker.exchange.remote([(job.order, job) for job, _ in taken]))
                counts.update(updates.counts)
                yield from self._outcomes(updates)
                if not updates.results:
                    time.sleep(_POLL_SECONDS)
                taken = jobs.take(
                    _JOBS_PER_REPLICA * self._placement.replicas - len(self._in_flight), wait=not self._in_flight
                )
        finally:
            ray.kill(broker)
            # Ray ends the process if it is shut down under a running dataset. An actor may still be loading its model.
            actors.join(_SHUTDOWN_SECONDS)
            if actors.is_alive() and (executor := getattr(self._dataset, "_current_executor", None)):
                executor.shutdown(force=True)
                actors.join(_SHUTDOWN_SECONDS)

    def _outcomes(self, updates: Updates) -> Iterator[Outcome]:
        for order, results in updates.results:
            job = self._in_flight.pop(order)
            yield job, self._task.failure(job, results) if isinstance(results, str) else results
        for order, path, host in updates.missing:
            if fs.exists(path):
                raise _not_shared(path, host)
            job = self._in_flight.pop(order)
            yield job, self._task.failure(job, "the file was removed during the run")
        if failure := updates.fatal or self._failure:
            raise MmtoolError(failure)

    def _check_paths(self, paths: list[str]) -> None:
        look = ray.remote(first_missing).options
        calls = [
            look(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True)).remote(paths)
            for node in self._placement.nodes
        ]
        try:
            missing = next(filter(None, ray.get(calls)), None)
        except ray.exceptions.RayError as error:
            reason = str(error).strip().splitlines()[-1]
            raise MmtoolError(
                f"A node of the cluster cannot run mmtool: {reason}\nInstall it on every node."
            ) from error
        if missing:
            raise _not_shared(*missing)

    def _run_actors(self, broker: Any) -> None:
        """Ray Data places the actors, one ticket each, and starts again any that dies. The broker caps the retries."""
        import ray.data

        context, replicas = ray.data.DataContext.get_current(), self._placement.replicas
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        try:
            self._dataset = ray.data.from_items(list(range(replicas)), override_num_blocks=replicas).map_batches(
                ModelActor,
                fn_constructor_args=(self._task.start_worker, broker, os.getcwd()),
                batch_size=1,
                compute=ray.data.ActorPoolStrategy(
                    min_size=1, max_size=replicas, initial_size=replicas, max_tasks_in_flight_per_actor=1
                ),
                num_cpus=self._placement.cores,
                num_gpus=self._placement.gpus,
            )
            self._dataset.take_all()
        except Exception as error:
            self._failure = f"Ray Data stopped: {describe(error)}"


def _not_shared(path: str, host: str) -> MmtoolError:
    return MmtoolError(f"The worker on {host} cannot see {path}.\nEvery node needs the same files at the same paths.")
