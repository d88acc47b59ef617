"""Captioning by a server's model, with mmtool's own inputs and rows."""

import json
import queue
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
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
from mmtool.core.tasks.caption.results import RowMaker, Tokens
from mmtool.core.tasks.caption.server.dialect import Dialect
from mmtool.core.tasks.caption.server.labelling import label_of
from mmtool.core.tasks.caption.server.payload import USEFUL_SIDE, image_parts
from mmtool.core.tasks.caption.server.sight import SightCheck

CONCURRENCY = 32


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
