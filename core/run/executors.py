"""Where a job runs: in this process, or on a Ray cluster."""

from mmtool.core.compute.hardware import Hardware
from mmtool.core.run.local import run_here
from mmtool.core.run.options import RunOptions
from mmtool.core.run.summary import Summary
from mmtool.core.run.task import TaskFactory
from mmtool.core.sources.listing import Listing


def run(build_task: TaskFactory, hardware: Hardware, listing: Listing, options: RunOptions) -> Summary:
    if options.ray is None:
        return run_here(build_task, hardware, listing, options)
    from mmtool.core.run.cluster.driver import run_on_cluster

    return run_on_cluster(build_task, hardware, listing, options)
