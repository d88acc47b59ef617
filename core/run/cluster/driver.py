"""The driver's side: joining a cluster, and a `Worker` that hands its jobs to the actors."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mmtool.core.errors import MmtoolError, describe, require
from mmtool.core.run.cluster.actor import Seat, files_of, unseen
from mmtool.core.run.cluster.broker import Broker, News
from mmtool.core.run.task import Job, Jobs, Outcome, Task, Worker

log = logging.getLogger(__name__)

MOST_CORES = 8
"""For one model. More run faster as several models."""
_JOBS_A_SEAT = 400
_POLL_SECONDS = 0.05
_PARTING_SECONDS = 20


@dataclass(frozen=True)
class Cluster:
    nodes: list[str]
    seats: int
    resources: dict[str, int]
    """What each actor asks for."""


@contextmanager
def joined(address: str, task: Task) -> Iterator[Cluster]:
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
        yield _plan(task)
    finally:
        if own:
            ray.shutdown()


def _plan(task: Task) -> Cluster:
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    gpus = {name: int(own["GPU"]) for name, own in nodes.items() if own.get("GPU", 0) >= 1}
    if gpus and task.hardware.device != "cpu":
        task.hardware = replace(task.hardware, device="cuda", on_remote_gpus=True)
        cores = min(int(nodes[name].get("CPU", 0)) // count for name, count in gpus.items())
        return Cluster(list(gpus), sum(gpus.values()), {"num_gpus": 1, "num_cpus": min(cores, MOST_CORES)})
    cpus = {name: int(own["CPU"]) for name, own in nodes.items() if own.get("CPU", 0) >= 1}
    require(
        cpus and task.hardware.device in ("auto", "cpu"),
        f"The cluster has no node for --device {task.hardware.device}.",
    )
    task.hardware, cores = replace(task.hardware, device="cpu"), min(MOST_CORES, *cpus.values())
    return Cluster(list(cpus), sum(count // cores for count in cpus.values()), {"num_cpus": cores})


class ClusterWorker(Worker):
    """Actors pull jobs, so each keeps its batch full, and every row reaches the table as soon as it is done."""

    look_ahead = 64

    def __init__(self, task: Task, cluster: Cluster) -> None:
        self._task = task
        self._cluster = cluster
        self._out: dict[int, Job] = {}
        self._failure: str | None = None
        self._dataset: Any = None

    def prepare(self, job: Job) -> None:
        """The actors read the files themselves."""

    def run(self, jobs: Jobs) -> Iterator[Outcome]:
        if not (taken := jobs.take(1, wait=True)):
            return
        self._check_paths([os.getcwd(), *self._task.shared_paths(), *files_of(taken[0])])
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        broker = ray.remote(Broker).options(num_cpus=0, scheduling_strategy=here).remote()
        log.info("Starting %d models on %d nodes.", self._cluster.seats, len(self._cluster.nodes))
        seats = threading.Thread(target=self._keep_seats, args=(broker,), name="mmtool-ray", daemon=True)
        seats.start()
        try:
            while taken or self._out:
                self._out |= {job.order: job for job in taken}
                news: News = ray.get(broker.exchange.remote([(job.order, job) for job in taken]))
                yield from self._outcomes(news)
                if not news.results:
                    time.sleep(_POLL_SECONDS)
                taken = jobs.take(_JOBS_A_SEAT * self._cluster.seats - len(self._out), wait=not self._out)
        finally:
            ray.kill(broker)
            # Ray ends the process if it is shut down under a running dataset. An actor may still be loading its model.
            seats.join(_PARTING_SECONDS)
            if seats.is_alive() and (executor := getattr(self._dataset, "_current_executor", None)):
                executor.shutdown(force=True)
                seats.join(_PARTING_SECONDS)

    def _outcomes(self, news: News) -> Iterator[Outcome]:
        self.counts.update(news.counts)
        for order, results in news.results:
            job = self._out.pop(order)
            yield job, self._task.failure(job, results) if isinstance(results, str) else results
        for order, path, host in news.missing:
            if os.path.exists(path):
                raise _not_shared(path, host)
            job = self._out.pop(order)
            yield job, self._task.failure(job, "the file was removed during the run")
        if failure := news.fatal or self._failure:
            raise MmtoolError(failure)

    def _check_paths(self, paths: list[str]) -> None:
        look = ray.remote(unseen).options
        calls = [
            look(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True)).remote(paths)
            for node in self._cluster.nodes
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

    def _keep_seats(self, broker: Any) -> None:
        """Ray Data places the actors, one ticket each, and starts again any that dies. The broker caps the retries."""
        import ray.data

        context, seats = ray.data.DataContext.get_current(), self._cluster.seats
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        try:
            self._dataset = ray.data.from_items(list(range(seats)), override_num_blocks=seats).map_batches(
                Seat,
                fn_constructor_args=(self._task.portable(), broker, os.getcwd()),
                batch_size=1,
                compute=ray.data.ActorPoolStrategy(
                    min_size=1, max_size=seats, initial_size=seats, max_tasks_in_flight_per_actor=1
                ),
                **self._cluster.resources,
            )
            self._dataset.take_all()
        except Exception as error:
            self._failure = f"Ray Data stopped: {describe(error)}"


def _not_shared(path: str, host: str) -> MmtoolError:
    return MmtoolError(f"The worker on {host} cannot see {path}.\nEvery node needs the same files at the same paths.")
