"""The errors that users see. Each message names the cause and, where there is one, the way out."""

import shlex


class MmtoolError(Exception):
    """The run cannot go on."""


class UsageError(MmtoolError):
    """An argument is wrong. Nothing was changed."""


class ItemError(MmtoolError):
    """One item cannot be processed. It gets an error row and the run goes on."""


class WriteFailure(MmtoolError):
    """An output cannot be written, or read back. That is no item's fault."""


class Unreachable(MmtoolError, OSError):
    """A server or an object store did not give what was asked of it."""


def describe(error: BaseException) -> str:
    """One line about any exception, fit for an error row or a message."""
    if isinstance(error, MmtoolError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__


def require(condition: object, message: str) -> None:
    """Refuse a wrong argument."""
    if not condition:
        raise UsageError(message)


def missing_extra(purpose: str, extra: str) -> str:
    return f"{purpose} needs mmtool's `{extra}` extra. In mmtool's folder, run: pip install '.[{extra}]'"


def flag_of(keyword: str) -> str:
    """Messages name a setting as the command line does."""
    return "--" + keyword.replace("_", "-")


def engine_command(model: str, engine: str, *more: str) -> str:
    return shlex.join(["mmtool", "caption", "SOURCE", "-m", model, "--engine", engine, *more])
