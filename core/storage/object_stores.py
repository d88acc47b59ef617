"""Object stores, through fsspec. Each driver finds its own credentials, and retries its own requests."""

import errno
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from mmtool.core.errors import MmtoolError, Unreachable, UsageError, describe, missing_extra
from mmtool.core.storage.objects import Object, RangeReader

PAGE = 1000
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}
_VERSIONS = ("ETag", "etag", "blob_id", "xet_hash", "generation", "LastModified", "last_modified", "mtime")
_LOST_THE_RACE = {
    *("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"),  # S3's codes
    *("GenerationMismatchError", "ResourceModifiedError"),  # the errors of gcsfs and adlfs
}
_ONE_REQUEST = 5 << 30
"""The largest object that S3 accepts in one request."""


def info(url: str) -> Object:
    with _store(url) as (store, path):
        return _described(url, store.info(path))


def walk(folder: str, start: str = "", *, deep: bool = True) -> Iterator[Object]:
    """Every file under the folder whose path from there begins with `start`, in sorted order."""
    prefix = folder.rstrip("/") + "/"
    with _store(folder) as (store, path):
        if _is_s3(folder):
            yield from _pages(store, prefix, start, {} if deep else {"Delimiter": "/"})
            return
        for entry in _entries(store, path):
            url = prefix + (name := entry["name"].rstrip("/").rpartition("/")[2])
            if not name.startswith(start) or entry["name"].rstrip("/") == path:
                continue
            if entry["type"] != "directory":
                yield _described(url, entry)
            elif deep:
                yield from walk(url)


def names(folder: str) -> list[str]:
    """The sorted names of the folder's files and subfolders."""
    with _store(folder) as (store, path):
        return sorted({entry["name"].rstrip("/")[len(path) + 1 :] for entry in _entries(store, path)} - {""})


def read(url: str) -> bytes:
    with _store(url) as (store, path):
        return bytes(store.cat_file(path))


def upload(local: str, url: str) -> None:
    """Upload a file atomically."""
    with _store(url) as (store, path):
        store.put_file(local, path)


def upload_if_unchanged(local: str, url: str, expected: Object | None) -> bool:
    """Compare and swap, by the store's own condition. A store that has none has the version checked just before."""
    with _store(url) as (store, path):
        if (condition := _condition(url, store, path, expected)) is None:
            return False
        try:
            store.put_file(local, path, **condition)
        except Exception as error:
            code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
            if isinstance(error, FileExistsError) or {code, type(error).__name__} & _LOST_THE_RACE:
                return False
            raise
    return True


def _condition(url: str, store: Any, path: str, expected: Object | None) -> dict[str, Any] | None:
    """The driver's keywords for an upload that needs the object to be as expected. None if it already is not."""
    if _is_s3(url):
        return {"chunksize": _ONE_REQUEST, **({"IfMatch": expected.version} if expected else {"mode": "create"})}
    entry, kind = None, _EXTRAS.get(url.partition("://")[0].lower())
    with suppress(FileNotFoundError):
        entry = store.info(path)
    if (entry and _described(url, entry)) != expected:
        return None
    if entry is None:
        return {"mode": "create"} if kind else {}
    if kind == "azure":
        from azure.core import MatchConditions

        return {"etag": entry["etag"], "match_condition": MatchConditions.IfNotModified}
    return {"if_generation_match": int(entry["generation"])} if kind == "gcs" else {}


def remove(url: str) -> None:
    with suppress(FileNotFoundError), _store(url) as (store, path):
        store.rm_file(path)


class StoredFile(RangeReader):
    """An object read by ranges. s3fs pins every request to the first ETag, so two versions are never mixed."""

    def __init__(self, url: str) -> None:
        self._url = url
        with _store(url) as (store, path):
            self._file = store.open(path, "rb", cache_type="none")
        super().__init__(self._file.size)

    def fetch(self, start: int, stop: int) -> bytes:
        with _store(self._url):
            self._file.seek(start)
            return bytes(self._file.read(stop - start))


def _pages(store: Any, prefix: str, start: str, options: dict[str, str]) -> Iterator[Object]:
    """List S3 one page at a time. fsspec's listing would first load every page into memory."""
    bucket, _, key = prefix.partition("://")[2].partition("/")
    while True:
        try:
            page = store.call_s3("list_objects_v2", Bucket=bucket, Prefix=key + start, MaxKeys=PAGE, **options)
        except FileNotFoundError as error:
            raise Unreachable(f"{prefix}: there is no such bucket") from error
        for entry in page.get("Contents", []):
            if not entry["Key"].endswith("/"):  # consoles make such keys to show a folder
                yield _described(prefix + entry["Key"][len(key) :], {**entry, "size": entry["Size"]})
        if not page.get("IsTruncated"):
            return
        options |= {"ContinuationToken": page["NextContinuationToken"]}


def _entries(store: Any, path: str) -> list[Mapping[str, Any]]:
    try:
        return sorted(store.ls(path, detail=True), key=lambda entry: entry["name"])
    except FileNotFoundError:
        return []


def _described(url: str, entry: Mapping[str, Any]) -> Object:
    version = next((str(entry[name]) for name in _VERSIONS if entry.get(name)), "")
    return Object(url, entry.get("size") or 0, version, entry.get("type") == "directory")


def _is_s3(url: str) -> bool:
    return url.lower().startswith("s3")


@contextmanager
def _store(url: str) -> Iterator[tuple[Any, str]]:
    """Yield the file system and the path in it. Driver errors become `Unreachable` or `FileNotFoundError`."""
    import fsspec

    scheme, _, location = url.partition("://")
    try:
        kind = fsspec.get_filesystem_class(scheme := scheme.lower())
        options = (
            kind._get_kwargs_from_urls(f"{scheme}://{location}") if _EXTRAS.get(scheme) == "azure" else {}
        )  # the account
        store = fsspec.filesystem(scheme, **options, **({} if scheme == "hf" else {"use_listings_cache": False}))
        store.invalidate_cache()
        yield store, store._strip_protocol(f"{scheme}://{location}").rstrip("/")
    except ImportError as error:
        raise UsageError(missing_extra(f"{scheme}://", _EXTRAS[scheme])) from error
    except FileNotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, "No such object or bucket") from error
    except MmtoolError:
        raise
    except Exception as error:
        if getattr(error, "errno", None) == errno.EBUSY:  # s3fs's FileExpired
            raise FileNotFoundError(errno.ENOENT, "The object was replaced while it was read") from error
        is_denied = isinstance(error, PermissionError)  # the store's message may quote the key's id
        reason = "access is denied; check the credentials" if is_denied else describe(error)
        raise Unreachable(f"{scheme}://{location}: {reason}") from error
