"""Choosing the store for an output."""

from contextlib import AbstractContextManager, closing

from mmtool.core.table.layout import Output, Remote, is_in_parts
from mmtool.core.table.remote_store import RemoteFileStore, RemoteFolderStore
from mmtool.core.table.store import DiskStore, Store


def open_store(output: Output | None, overwrite: bool, sources: str, tag: str = "") -> AbstractContextManager[Store]:
    """`sources` names the job's inputs, and `tag` a shard."""
    if output is None:
        return closing(Store())
    if isinstance(output, Remote):
        return closing((RemoteFolderStore if is_in_parts(output) else RemoteFileStore)(output, overwrite, sources, tag))
    return closing(DiskStore(output, overwrite, sources, tag))
