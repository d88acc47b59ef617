"""URLs as names, and which of them this process may read.

Datasets are untrusted, so a string is not fetched merely because it looks like a URL. Only URLs that the user gave,
and paths below them, are admitted for reading. An admitted URL is then known by its name: the URL without secrets.
"""

import posixpath
import re
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from mmtool.core.errors import require
from mmtool.core.storage.names import digest

_URL = re.compile(r"(https?|s3a?|gs|gcs|az|abfss?|hf)://", re.IGNORECASE)
_IN_TEXT = re.compile(r"https?://[^\s'\"<>]+", re.IGNORECASE)
_SIGNING = re.compile(
    r"x-(amz|goog|oss|tos)-.*|temp_url_.*|__token__|hdn(ts|tl|ea)|auth_key|authorization|password|.*access_?key_?id|googleaccessid",
    re.IGNORECASE,
)
_SCHEMES = [
    ({"signature", "expires"}, r"signature|expires|policy|key-pair-id|keyname|.*security-?token"),
    ({"signature", "key-pair-id"}, r"signature|policy|key-pair-id"),
    ({"sig", "sv"}, r"sig|s(v|s|rt?|p|e|t|pr|ip|i|dd|k\w+)"),
]
"""For S3 v2, CloudFront and Azure signing: the query parameters that identify the scheme, and all that it uses."""
_PERHAPS_SECRET = re.compile(r".*(sig|signature|token|secret|credential|key)|auth|hmac|jwt|policy", re.IGNORECASE)
_HIDDEN = re.compile(r"hidden-[0-9a-f]{16}")


@dataclass(frozen=True)
class Access:
    signed: str = field(repr=False)
    """The URL to request, with its secrets."""
    public_only: bool = False


admitted: dict[str, Access] = {}
"""The readable URLs, keyed by name or by a prefix that ends in /. Worker processes need a copy."""


def is_url(path: object) -> bool:
    return isinstance(path, str) and _URL.match(path) is not None


def is_web(path: object) -> bool:
    return isinstance(path, str) and path[:8].lower().startswith(("http://", "https://"))


def without_secrets(url: str) -> str:
    """Remove the password and any known signature, so that a re-signed URL keeps its name.

    A value that may be a secret, but may also identify the image, is replaced by its digest.
    """
    if not is_web(url):
        return url
    head, _, query = re.sub(r"(?<=://)[^/?#]*@", "", url, count=1).partition("?")
    pairs = [(unquote(pair.partition("=")[0]).lower(), pair) for pair in query.split("&") if pair]
    names = {name for name, _ in pairs}
    patterns = [_SIGNING.pattern, *(pattern for signs, pattern in _SCHEMES if signs <= names)]
    kept = [_hidden(name, pair) for name, pair in pairs if not re.fullmatch("|".join(patterns), name)]
    return f"{head}?{'&'.join(kept)}" if kept else head


def has_hidden_value(name: str) -> bool:
    """Whether `without_secrets` replaced a value with its digest, so that the name cannot be requested."""
    return is_web(name) and any(_HIDDEN.fullmatch(pair.partition("=")[2]) for pair in name.partition("?")[2].split("&"))


def _hidden(name: str, pair: str) -> str:
    written, _, value = pair.partition("=")
    is_secret = value and _PERHAPS_SECRET.fullmatch(name) and not _HIDDEN.fullmatch(value)
    return f"{written}=hidden-{digest(value)[:16]}" if is_secret else pair


def within_store(folder: str, path: str) -> str:
    """Resolve a relative path against a folder in an object store, which would take . and .. literally."""
    scheme, _, location = folder.partition("://")
    bucket, _, key = location.partition("/")
    return f"{scheme}://{bucket}{posixpath.normpath(posixpath.join('/', key, path))}"


def redacted(text: str) -> str:
    return _IN_TEXT.sub(lambda match: without_secrets(match[0]), text)


def without_query(path: str) -> str:
    """A web URL without its query and fragment. Any other path is returned unchanged."""
    return re.split("[?#]", path, maxsplit=1)[0] if is_web(path) else path


def admit(url: str, *, public_only: bool = False) -> str:
    """Allow reading a URL, and return its name. Unless `public_only`, its bucket or web folder is allowed too."""
    has_password = not is_web(url) and re.match(r"[^/]*//[^/@]*:.*@", url)
    require(not has_password, "A store's credentials do not go in its URL. Put them in its client's usual places.")
    name = without_secrets(url)
    if is_web(name):
        admitted[name] = Access(url, public_only)
    if not public_only:
        scheme, _, location = without_query(name).partition("://")
        admitted[f"{scheme}://{location.rsplit('/', 1)[0] if is_web(name) else location.split('/')[0]}/"] = Access("")
    return name


def store_output(url: str) -> str:
    """Admit a URL that is to be written."""
    require(
        is_url(url) and not is_web(url),
        f"The output must be on a mounted file system, or on s3, gs, az or hf, unlike {redacted(url)}.",
    )
    return admit(url)


def access_to(path: object) -> Access | None:
    if not isinstance(path, str) or not admitted or not is_url(path):
        return None
    if (access := admitted.get(path)) and access.signed:
        return access
    as_folder = without_query(path) + "/"
    return Access(path) if any(as_folder[: slash.end()] in admitted for slash in re.finditer("/", as_folder)) else None


def is_remote(path: object) -> bool:
    return access_to(path) is not None


def host_of(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2].lower()
