"""The file system. Code outside `storage` handles paths only as names, and reaches the files through these calls.

The calls that read take an admitted URL too (see `urls.py`). Failures are `OSError`s, which each caller turns into
a message for the user.
"""

import errno
import fnmatch
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

from mmtool.core.storage import object_stores, remote
from mmtool.core.storage.urls import is_remote, is_url, is_web

AnyPath = str | os.PathLike[str]

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EACCES, errno.EPERM, errno.EINVAL)


def exists(path: AnyPath, *, follow_links: bool = True) -> bool:
    if is_remote(path):
        return remote.find(str(path)) is not None
    return _status_if_there(path, follow_links) is not None


def is_missing(path: AnyPath) -> bool:
    """Whether there is surely no such file. Unlike for `exists`, one that may not be looked at does not count."""
    if is_remote(path):
        return not exists(path)
    try:
        status(path)
    except (OSError, ValueError) as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def is_file(path: AnyPath) -> bool:
    if is_remote(path):
        return (entry := remote.find(str(path))) is not None and not entry.is_folder
    return (local := _status_if_there(path)) is not None and stat.S_ISREG(local.st_mode)


def is_folder(path: AnyPath) -> bool:
    if is_remote(path):
        return not is_web(path) and (entry := remote.find(str(path))) is not None and entry.is_folder
    return (local := _status_if_there(path)) is not None and stat.S_ISDIR(local.st_mode)


def _status_if_there(path: AnyPath, follow_links: bool = True) -> os.stat_result | None:
    with _unless_absent(), suppress(ValueError):  # a NUL in the name
        return status(path, follow_links=follow_links)
    return None


@contextmanager
def _unless_absent() -> Iterator[None]:
    """Suppress only the errors that mean a missing file.

    `os.path` and `glob` also treat a transient I/O error as a missing file, which a run would then overwrite.
    """
    try:
        yield
    except OSError as error:
        if error.errno not in _ABSENT:
            raise


def is_program(name: str) -> bool:
    """Whether the PATH has it."""
    return shutil.which(name) is not None


def is_link(path: AnyPath) -> bool:
    return os.path.islink(path)


def is_writable(path: AnyPath) -> bool:
    return os.access(path, os.W_OK)


def status(path: AnyPath, *, follow_links: bool = True) -> os.stat_result:
    return os.stat(path, follow_symlinks=follow_links)


def file_id(path: AnyPath) -> tuple[int, int] | None:
    """The device and inode, which all names of a file or folder share. None if the path does not exist."""
    with suppress(OSError, ValueError):
        result = os.stat(path)
        return result.st_dev, result.st_ino
    return None


def size(path: AnyPath) -> int:
    return remote.info(str(path)).size if is_remote(path) else os.path.getsize(path)


def free_bytes(folder: AnyPath) -> int:
    return shutil.disk_usage(folder).free


def real_path(path: AnyPath) -> str:
    """The canonical form of a path, with links resolved."""
    return str(path).rstrip("/") if is_remote(path) else os.path.realpath(path)


def absolute(path: str) -> str:
    """The absolute path, without resolving links. A URL is returned unchanged."""
    return path if is_url(path) else os.path.abspath(path)


def nearest_existing(path: AnyPath) -> Path:
    """The path itself, or else its closest parent that exists."""
    return next(candidate for candidate in [Path(path), *Path(path).absolute().parents] if candidate.exists())


def list_folder(folder: AnyPath) -> list[str]:
    """The sorted names of the folder's entries."""
    if is_url(folder):
        return object_stores.names(str(folder)) if is_remote(folder) and not is_web(folder) else []
    return sorted(os.listdir(folder or "."))


def matching(folder: AnyPath, pattern: str) -> list[Path]:
    """The folder's entries that match a glob pattern, sorted. As in a shell, only a leading dot matches hidden ones."""
    with _unless_absent():
        names = fnmatch.filter(os.listdir(folder or "."), pattern)
        return [Path(folder, name) for name in sorted(names) if pattern.startswith(".") or not name.startswith(".")]
    return []


def walk(folder: AnyPath) -> Iterator[tuple[str, list[str]]]:
    """Each folder with the names of its subfolders, which the caller may prune. Links are not followed."""
    return ((parent, subfolders) for parent, subfolders, _ in os.walk(folder))


def open_file(path: AnyPath, mode: Literal["rb", "wb", "r+b", "w+b"] = "rb", *, buffering: int = -1) -> BinaryIO:
    return remote.open_file(str(path)) if mode == "rb" and is_remote(path) else open(path, mode, buffering)


def open_to_append(path: AnyPath) -> BinaryIO:
    """Open for appending, but not through a symbolic link, since the folder may be untrusted."""
    return open(path, "ab", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW, 0o666))


def read_bytes(path: AnyPath, limit: int = -1) -> bytes:
    with remote.open_file(str(path), block_bytes=1) if is_remote(path) else open(path, "rb") as file:
        return file.read(limit)


def write_bytes(path: AnyPath, data: bytes) -> None:
    """Write in place. See `atomic.py` for a file that must never be seen half written."""
    Path(path).write_bytes(data)


def local_path(path: AnyPath) -> str:
    """A path for a library that opens files itself, as GDAL, safetensors, transformers and datasets do."""
    return os.path.abspath(path)


@contextmanager
def utf8_local_path(path: AnyPath) -> Iterator[str]:
    """Like `local_path`, for a library that takes only UTF-8 paths. The path is valid only inside the block."""
    with open(path, "rb") as file:
        try:
            (name := local_path(path)).encode()
        except UnicodeEncodeError:
            name = f"/dev/fd/{file.fileno()}"
        yield name


def make_folder(path: AnyPath) -> None:
    """Create the folder and its parents, unless they exist."""
    os.makedirs(path, exist_ok=True)


def rename(source: AnyPath, target: AnyPath) -> None:
    os.replace(source, target)


def copy(source: AnyPath, target: AnyPath) -> None:
    shutil.copyfile(source, target)


def link(source: AnyPath, target: AnyPath) -> None:
    """A hard link where the file system allows one, and otherwise a symbolic link."""
    try:
        os.link(real_path(source), target)
    except OSError:
        symbolic_link(source, target)


def symbolic_link(source: AnyPath, target: AnyPath) -> None:
    os.symlink(real_path(source), target)


def set_mode(path: AnyPath, mode: int) -> None:
    os.chmod(path, mode)


def remove(path: AnyPath) -> None:
    """Remove a file or a link, if it exists."""
    Path(path).unlink(missing_ok=True)


def remove_tree(path: AnyPath) -> None:
    """Like `remove`, but also removes a folder and its contents."""
    if is_folder(path) and not is_link(path):
        shutil.rmtree(path)
    else:
        remove(path)


def remove_if_empty(folder: AnyPath) -> None:
    if is_folder(folder) and not os.listdir(folder):
        os.rmdir(folder)


def sync(path: AnyPath) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
