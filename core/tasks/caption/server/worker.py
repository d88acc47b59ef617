"""Captioning by a server's model, with mmtool's own inputs and rows."""

import json
import logging
import queue
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mmtool.core.errors import ItemError, MmtoolError
from mmtool.core.registry.decoding import Decoded
from mmtool.core.run.task import Job, Jobs, Outcome, Worker
from mmtool.core.sources.prompts import asked
from mmtool.core.storage.names import printable
from mmtool.core.table.spec import Row
from mmtool.core.tasks.caption.results import RowMaker, Tokens
from mmtool.core.tasks.caption.server.choices import measured_label, named_choice
from mmtool.core.tasks.caption.server.dialect import Dialect
from mmtool.core.tasks.caption.server.payload import Payloads

CONCURRENCY = 32

log = logging.getLogger(__name__)

SAME_ANSWERS = 50

_Waiting = queue.SimpleQueue[tuple[Job, Decoded] | None]
_Finished = queue.SimpleQueue[Outcome | Exception]


class ServerWorker(Worker[Decoded]):
    def __init__(self, dialect: Dialect, rows: RowMaker, batch: int | None, payloads: Payloads) -> None:
        self._dialect, self._options = dialect, dialect.options
        self._rows, self._payloads = rows, payloads
        self._concurrency = batch or CONCURRENCY
        self.prefetch = max(4, self._concurrency // 2)
        is_free = not (rows.schema or self._options.choices)
        self._sight = SightCheck(dialect.server.url, dialect.sees_images, has_free_answers=is_free)

    def prepare(self, job: Job) -> Decoded:
        return self._payloads.of(job.item)

    def run(self, jobs: Jobs[Decoded], counts: Counter[str]) -> Iterator[Outcome]:
        for outcome in self._outcomes(jobs):
            yield from self._sight.passed(outcome)
        yield from self._sight.release()

    def _outcomes(self, jobs: Jobs[Decoded]) -> Iterator[Outcome]:
        """Its threads are kept, since starting one waits for the GIL. They are daemons, so that Ctrl-C never waits."""
        waiting, finished = _Waiting(), _Finished()
        busy = threads = 0
        try:
            while (taken := jobs.take(self._concurrency - busy, wait=not busy)) or busy:
                for prepared in taken:
                    waiting.put(prepared)
                busy += len(taken)
                while threads < busy:
                    threading.Thread(target=self._work, args=(waiting, finished), daemon=True).start()
                    threads += 1
                with suppress(queue.Empty):
                    if isinstance(outcome := finished.get(timeout=0.02), Exception):
                        raise outcome
                    busy -= 1
                    yield outcome
        finally:
            for _ in range(threads):
                waiting.put(None)

    def _work(self, waiting: _Waiting, finished: _Finished) -> None:
        for job, decoded in iter(waiting.get, None):
            try:
                texts = asked(self._options.prompt, job.item)
                finished.put((job, [[{"prompt": text, **self._row(job, decoded, text)} for text in texts]]))
            except Exception as error:
                finished.put(error)

    def _row(self, job: Job, decoded: Decoded, text: str) -> Row:
        question, choices = (
            (decoded.inputs, text, self._options.seed_for(job.content or "", text)),
            self._options.choices,
        )
        try:
            answer = self._dialect.ask(*question)
            label = measured_label(answer, choices) if choices else None
            if (hold := self._dialect.hold) and not (label or answer.problem):
                answer = self._dialect.held_by(hold).ask(*question)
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
        if choices and not label and (choice := named_choice(answer, choices)):
            label = {"caption": choice}
        if label:
            return self._rows.label(label, size)
        if choices and answer.reply.answer.strip():
            return {"error": f"the server's answer is none of the choices: {answer.reply.answer.strip()[:80]!r}"}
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
