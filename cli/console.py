"""Writing to the user: data on stdout, messages on stderr."""

import base64
import json
import logging
import math
import os
import re
import sys
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.text import Text

from mmtool.core.storage.names import one_line, printable

console = Console(stderr=True, highlight=False, markup=False, emoji=False)

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Text that cannot move the cursor, recolour the terminal or reorder its line."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(message: str, style: str = "") -> None:
    console.print(Text("\n".join(map(plain, message.split("\n"))), style), soft_wrap=True)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def print_json(row: dict[str, Any]) -> None:
    line = json.dumps(_jsonable(row), ensure_ascii=False)
    line = _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", line)
    sys.stdout.buffer.write(line.encode() + b"\n")
    sys.stdout.buffer.flush()


def _jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _jsonable(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(inner) for inner in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


class LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        say(("Warning: " if warning else "") + self.format(record), "yellow" if warning else "dim")


def print_paths(paths: Iterable[str], null: bool) -> None:
    is_terminal = sys.stdout.isatty()
    for path in paths:
        text = plain(printable(path)) if is_terminal else path if null else one_line(path)
        sys.stdout.buffer.write(os.fsencode(text) + (b"\0" if null else b"\n"))
    sys.stdout.buffer.flush()


def print_line(text: str) -> None:
    """A line of results on stdout, in which a user's text can do no harm."""
    print(plain(one_line(printable(text))))  # noqa: T201
