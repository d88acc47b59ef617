"""Turning records into samples, and splitting them into calibration and held-out sets."""

import logging
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import islice

from mmtool.core.errors import ItemError, describe, require
from mmtool.core.registry.decoding import decode
from mmtool.core.registry.modalities import DecodeOptions
from mmtool.core.sources.items import Item, content_hash
from mmtool.core.sources.prompts import fill
from mmtool.core.storage.names import digest, printable
from mmtool.quant.chat import Chat
from mmtool.quant.data.records import Reader, Record
from mmtool.quant.settings import DataOptions
from mmtool.quant.target_model import TargetModel

log = logging.getLogger(__name__)

_TOKENIZED_AT_ONCE = 50_000


@dataclass(frozen=True)
class Sample:
    identity: str
    ids: list[int] = field(default_factory=list)
    image: Item | None = None
    prompt: str = ""


class Collector:
    def __init__(self, target: TargetModel, reader: Reader, options: DataOptions) -> None:
        self._target = target
        self._reader = reader
        self._options = options
        self._length = min(options.seq_len, target.context or options.seq_len)
        self._seen: set[str] = set()
        self.problems: list[dict[str, str]] = []

    def split(self, sources: Sequence[str], held_out: Sequence[str] | None) -> tuple[list[Sample], list[Sample]]:
        """The calibration and held-out samples.

        If `held_out` is empty, the samples that follow the calibration samples are held out. If it is None, none are.
        """
        wanted, eval_count = self._options.samples, self._options.eval_samples
        if held_out is None or held_out:
            return self._take(sources, wanted), self._take(held_out, eval_count) if held_out else []
        samples = self._take(sources, wanted + eval_count)
        require(
            len(samples) > 1, "The sources give one sample, so none can be held out. Add more, --eval or --no-eval."
        )
        cut = min(wanted, len(samples) - min(eval_count, max(1, len(samples) // 5)))
        return samples[:cut], samples[cut:]

    def _take(self, sources: Sequence[str], count: int) -> list[Sample]:
        """Take up to `count` samples from the sources in turn, skipping duplicates."""
        samples: list[Sample] = []
        with ExitStack() as stack:
            streams = deque(stack.enter_context(closing(self._samples(name))) for name in sources)
            while streams and len(samples) < count:
                if (sample := next(streams[0], None)) is None:
                    streams.popleft()
                elif sample.identity not in self._seen:
                    self._seen.add(sample.identity)
                    samples.append(sample)
                    streams.rotate(-1)
        why = f" ({self.problems[-1]['path']}: {self.problems[-1]['error']})" if self.problems else ""
        kinds = "text or images" if self._reader.sees_images else "text"
        require(samples, f"No {'unseen ' if self._seen else ''}{kinds} in {', '.join(sources[:3])}{why}.")
        return samples

    def _samples(self, source: str) -> Generator[Sample]:
        with closing(self._reader.records(source)) as records:
            for record in records:
                try:
                    yield from self._of(record)
                except (ItemError, OSError) as error:
                    self.problems.append({"path": printable(record.name), "error": printable(describe(error))})

    def _of(self, record: Record) -> Iterator[Sample]:
        if record.kind == "problem":
            raise ItemError(record.value)
        if record.kind == "image":
            decode(record.value, DecodeOptions(self._options.frames, useful_side=64))
            for text in (fill(prompt, record.value) for prompt in self._options.prompt):
                yield Sample(digest(content_hash(record.value), text), image=record.value, prompt=text)
            return
        for ids in self._token_lists(record):
            if len(ids) >= 2:  # one token has no next to predict
                yield Sample(digest(str(ids)), ids)

    def _token_lists(self, record: Record) -> Iterable[list[int]]:
        target, value = self._target, record.value
        if record.kind == "lines":
            return self._windows(value)
        if record.kind == "text":
            return islice(self._windows([value[: 50 * self._length]], ending=""), 1)
        if record.kind == "messages":
            return [target.chat(Chat.parse(*value))[: self._length]] if value[0] else []
        if value and not 0 <= min(value) <= max(value) < target.vocabulary:
            raise ItemError(f"its input_ids lie outside this model's vocabulary of {target.vocabulary:,}")
        if target.context and len(value) > target.context:
            raise ItemError(f"it has {len(value):,} input_ids, and the model's context is {target.context:,}")
        return [value]

    def _windows(self, lines: Iterable[str], ending: str = "\n") -> Iterator[list[int]]:
        """Cut the text into windows. Each begins with the model's start tokens, whose keys are unlike any other's."""
        start, ids = self._target.start_tokens, []
        room = max(1, self._length - len(start))
        for text in _joined(lines, ending):
            if "\0" in text:
                raise ItemError("it is not a text file")
            ids += self._target.tokenize(text)
            while len(ids) >= room:
                yield start + ids[:room]
                del ids[:room]
        yield start + ids


def _joined(lines: Iterable[str], ending: str) -> Iterator[str]:
    buffer = ""
    for line in lines:
        buffer += line + ending
        if len(buffer) >= _TOKENIZED_AT_ONCE:
            yield buffer
            buffer = ""
    yield buffer
