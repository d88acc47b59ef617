"""Captioning by a server's model, with mmtool's own inputs and rows."""

import json
import logging
import math
import queue
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mmtool.core.errors import ItemError, MmtoolError
from mmtool.core.registry.decoding import Decoded, decode
from mmtool.core.registry.modalities import DecodeOptions
from mmtool.core.run.task import Job, Jobs, Outcome, Worker
from mmtool.core.sources.prompts import asked
from mmtool.core.storage.names import printable
from mmtool.core.table.spec import Row
from mmtool.core.tasks.caption.labels import label_values
from mmtool.core.tasks.caption.results import RowMaker, Tokens
from mmtool.core.tasks.caption.server.dialect import Completion, Dialect, Step
from mmtool.core.tasks.caption.server.payload import USEFUL_SIDE, image_parts

CONCURRENCY = 32

log = logging.getLogger(__name__)

SAME_ANSWERS = 50

_TELLING = 3
"""The fewest characters for a prefix to count towards a choice. A shorter one begins too many other words."""


class ServerWorker(Worker[Decoded]):
    def __init__(self, dialect: Dialect, rows: RowMaker, batch: int | None) -> None:
        self._dialect, self._options = dialect, dialect.options
        self._rows = rows
        self._concurrency = batch or CONCURRENCY
        self.prefetch = max(4, self._concurrency // 2)
        is_free = not (rows.schema or self._options.choices)
        self._sight = SightCheck(dialect.server.url, dialect.sees_images, has_free_answers=is_free)

    def prepare(self, job: Job) -> Decoded:
        decoded = decode(job.item, DecodeOptions(self._options.frames, USEFUL_SIDE[self._options.detail]))
        return replace(decoded, inputs=image_parts(job.item, decoded, self._options))

    def run(self, jobs: Jobs[Decoded], counts: Counter[str]) -> Iterator[Outcome]:
        for outcome in self._outcomes(jobs):
            yield from self._sight.passed(outcome)
        yield from self._sight.release()

    def _outcomes(self, jobs: Jobs[Decoded]) -> Iterator[Outcome]:
        finished: queue.Queue[Outcome | Exception] = queue.Queue()
        busy = 0
        while (taken := jobs.take(self._concurrency - busy, wait=not busy)) or busy:
            for job, decoded in taken:  # daemons, so that Ctrl-C does not wait for the server
                threading.Thread(target=self._work, args=(job, decoded, finished), daemon=True).start()
            busy += len(taken)
            with suppress(queue.Empty):
                if isinstance(outcome := finished.get(timeout=0.02), Exception):
                    raise outcome
                busy -= 1
                yield outcome

    def _work(self, job: Job, decoded: Decoded, finished: queue.Queue[Outcome | Exception]) -> None:
        try:
            texts = asked(self._options.prompt, job.item)
            finished.put((job, [[{"prompt": text, **self._row(job, decoded, text)} for text in texts]]))
        except Exception as error:
            finished.put(error)

    def _row(self, job: Job, decoded: Decoded, text: str) -> Row:
        try:
            answer = self._dialect.ask(decoded.inputs, text, self._options.seed_for(job.content or "", text))
        except ItemError as error:
            self._check_server()
            return {"error": f"the server failed on this item: {printable(str(error))}"}
        if answer.model and self._dialect.model not in (None, answer.model):
            raise MmtoolError(
                f"The server's model has changed from {self._dialect.model} to {answer.model}.\n"
                "Finished work is saved. Serve the first again and run the same command, or use another output."
            )
        if answer.awaited_marker:
            self._dialect = replace(self._dialect, awaited_marker=answer.awaited_marker)
        if answer.problem:
            return {"error": answer.problem}
        size = decoded.width, decoded.height
        if self._options.choices:
            values = label_of(answer, self._options.choices)
            return values if "error" in values else self._rows.label(values, size)
        schema, answer_text = self._rows.schema, answer.reply.answer
        if schema and answer_text.strip() and answer.finish != "length" and not _is_valid(answer_text, schema.document):
            return {"error": "the server's answer does not follow the schema; it may not support `response_format`"}
        logprobs, pieces = [step.logprob for step in answer.steps], [step.token for step in answer.steps]
        tokens = Tokens(answer.tokens, logprobs, lambda count: "".join(pieces[:count]))
        return self._rows.row(answer.reply, answer.finish, tokens, size)

    def _check_server(self) -> None:
        """Stop the run if a plain picture fails too, since the fault is then the server's and not the item's."""
        try:
            self._dialect.probe()
        except ItemError as error:
            raise self._dialect.failure(error) from error


def _is_valid(text: str, schema: Mapping[str, Any]) -> bool:
    from jsonschema import validators
    from referencing import Registry

    try:
        return bool(validators.validator_for(schema)(schema, registry=Registry()).is_valid(json.loads(text)))
    except (ValueError, RecursionError):
        return False


class SightCheck:
    """Many images can rightly get the same answer, such as "No", so a run stops only if `sees` fails too.

    While the server is in doubt its rows are held back, because the next run would keep any that were stored.
    """

    def __init__(self, url: str, sees: Callable[[], bool], *, has_free_answers: bool) -> None:
        self._url, self._sees, self._has_free_answers = url, sees, has_free_answers
        self._is_doubted = not sees()
        self._answers: list[str] = []
        self._images: set[str | None] = set()
        """The latest answers, and the consecutive images that got them."""
        self._held: list[Outcome] = []
        if self._is_doubted:
            log.warning("The server gives a red and a blue picture the same answer, so it may not see images.")

    def passed(self, outcome: Outcome) -> list[Outcome]:
        """Record an outcome. Returns the outcomes that may now be stored."""
        job, (rows,) = outcome
        if not self._has_free_answers or any("error" in row for row in rows):
            return [outcome]
        if (answers := [row["caption"] for row in rows]) != self._answers:
            self._is_doubted &= not self._answers
            self._answers, self._images = answers, set()
        self._held.append(outcome)
        self._images.add(job.content)
        if len(self._images) == SAME_ANSWERS and (self._is_doubted or not self._sees()):
            self._held = []
            kept = "None of those is stored." if self._is_doubted else "Replace those rows with --redo and --where."
            raise MmtoolError(
                f"The server at {self._url} does not see the images: {SAME_ANSWERS} of them got the answer "
                f"{answers[0][:80]!r}.\n{kept} Serve a vision model, with its projector, and run the same command."
            )
        return [] if self._is_doubted else self.release()

    def release(self) -> list[Outcome]:
        held, self._held = self._held, []
        return held


def label_of(answer: Completion, choices: Sequence[str]) -> Row:
    words = [_folded(choice) for choice in choices]
    if (
        any(step.others for step in answer.steps)
        and not answer.has_thought
        and any(masses := _masses(answer.steps, words))
    ):
        return label_values(choices, [math.log(mass) if mass else -math.inf for mass in masses])
    if (named := _named(_folded(answer.reply.answer).lstrip("*\"'`"), words)) is None:
        return {"error": f"the server's answer is none of the choices: {answer.reply.answer.strip()[:80]!r}"}
    return {"caption": choices[named]}


def _masses(steps: Sequence[Step], words: list[str]) -> list[float]:
    """Each choice's probability. An alternative token counts only if it spells or begins exactly one choice."""
    masses, text, logprob = [0.0] * len(words), "", 0.0

    def credit(written: str, logprob: float) -> None:
        begun = [number for number, word in enumerate(words) if len(written) >= _TELLING and word.startswith(written)]
        if (number := _named(written, words)) is not None or len(begun) == 1:
            masses[begun[0] if number is None else number] += math.exp(logprob)

    for step in steps:
        for token, token_logprob in step.others:
            credit(_folded(text + token), logprob + token_logprob)
        text, logprob = text + step.token, logprob + step.logprob
        written = _folded(text)
        if not any(word.startswith(written) and word != written for word in words):
            break
    if (number := _named(_folded(text), words)) is not None:
        masses[number] += math.exp(logprob)
    return masses


def _named(text: str, words: list[str]) -> int | None:
    """The index of the longest choice that the text begins with, as whole words."""
    fitting = [word for word in words if text.startswith(word) and not re.match(r"\w", text[len(word) :])]
    return words.index(max(fitting, key=len)) if fitting else None


def _folded(text: str) -> str:
    return text.lstrip().casefold().replace("_", " ")
