"""`--choices`: parsing the choices, and building a row from their scores."""

import csv
import json
import logging
import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
import pyarrow as pa

from mmtool.core.errors import UsageError, describe, require
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.kinds import extension_of
from mmtool.core.storage.names import printable
from mmtool.core.storage.text import file_lines
from mmtool.core.table.spec import Row

log = logging.getLogger(__name__)

MAX_CHOICES, MAX_CHARACTERS = 1000, 200
LOW_COVERAGE = 0.25


def choices_file(source: object) -> str | None:
    is_name = isinstance(source, str | os.PathLike) and "\0" not in (name := os.path.expanduser(source))
    return name if is_name and fs.exists(name) and not fs.is_folder(name) else None


def parse_choices(source: AnyPath | Iterable[str] | None) -> tuple[str, ...]:
    """Parse a list, comma-separated text, or a file with one choice a line."""
    if source is None:
        return ()
    try:
        listed = _split(os.fspath(source)) if isinstance(source, str | os.PathLike) else source
    except (OSError, ValueError, csv.Error) as error:
        raise UsageError(f"Cannot read --choices: {describe(error)}.") from error
    choices = tuple(filter(None, (printable(str(choice)).strip() for choice in listed)))
    require(
        len(choices) > 1,
        f"--choices takes two or more, such as yes,no, or an existing file with one a line; not {str(source)[:80]!r}.",
    )
    require(len(choices) <= MAX_CHOICES, f"--choices has more than the limit of {MAX_CHOICES:,}.")
    require(max(map(len, choices)) <= MAX_CHARACTERS, f"A choice is over the limit of {MAX_CHARACTERS} characters.")
    ((word, times),) = Counter(choice.casefold().replace("_", " ") for choice in choices).most_common(1)
    require(times == 1, f"--choices has {word!r} twice. Spellings that differ only in case count as one.")
    return choices


def _split(source: str) -> list[str]:
    lines = _lines(file) if (file := choices_file(source)) else source.splitlines()
    return next(csv.reader(lines, skipinitialspace=True), []) if len(lines) == 1 else lines


def _lines(path: str) -> list[str]:
    lines = list(islice(filter(str.strip, file_lines(path)), 2 * MAX_CHOICES))
    if extension_of(path) != ".json":
        return lines
    listed = json.loads("\n".join(lines))
    require(
        isinstance(listed, list) and all(isinstance(item, str) for item in listed),
        f"{path} must hold a list of strings.",
    )
    return list(listed)


def label_types(choices: Sequence[str]) -> dict[str, pa.DataType]:
    shares = pa.struct([(choice, pa.float64()) for choice in choices])
    return {"probability": pa.float64(), "probabilities": shares, "coverage": pa.float64()} if choices else {}


def label_values(choices: Sequence[str], logprobs: Sequence[float]) -> Row:
    total, best = float(np.logaddexp.reduce(logprobs)), int(np.argmax(logprobs))
    shares = [math.exp(logprob - total) for logprob in logprobs]
    return {
        "caption": choices[best],
        "logprob": logprobs[best],
        "probability": shares[best],
        "probabilities": dict(zip(choices, shares, strict=True)),
        "coverage": min(1.0, math.exp(total)),
    }


def warn_of_low_coverage(rows: int) -> None:
    if rows:
        log.warning(
            "In %s the choices together hold under %d%% of the model's probability (see `coverage`), so it would "
            "rather say something else. Ask a question that they answer, and name them in the prompt.",
            f"{rows:,} row{'s' * (rows > 1)}",
            100 * LOW_COVERAGE,
        )
