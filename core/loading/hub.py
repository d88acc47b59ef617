"""Explaining errors from the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager

from mmtool.core.errors import MmtoolError, describe


@contextmanager
def hub_errors(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise MmtoolError(explain_hub_error(error, f"model {name}", revision)) from error


def explain_hub_error(error: BaseException, what: str, revision: str | None = None) -> str:
    from huggingface_hub import constants, errors

    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(cause, errors.GatedRepoError):
        return f"The {what} is gated. Accept its terms on its hub page, then run `hf auth login` or set HF_TOKEN."
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"The {what} has no revision {revision!r}. Check --revision."
    if isinstance(cause, errors.RemoteEntryNotFoundError):
        return f"The {what} has no config.json, so mmtool cannot tell what it is."
    if status in (401, 403, 404) or isinstance(cause, errors.HFValidationError):
        return (
            f"The {what} is not found on disk or on the hub{f' (HTTP {status})' if status else ''}. "
            "Check the name; if it is private, run `hf auth login` or set HF_TOKEN."
        )
    if constants.HF_HUB_OFFLINE:
        return f"The {what} is not in the cache, and HF_HUB_OFFLINE keeps mmtool offline. Unset it, or name a folder."
    if isinstance(cause, OSError) and cause.filename:
        return f"Cannot store the {what} in {constants.HF_HUB_CACHE}: {describe(cause)}."
    return (
        f"The {what} is not in the cache, and the hub cannot be reached ({describe(cause)}).\n"
        "If this machine is offline, name a folder that holds it."
    )
