"""Captioning by a server's model, with mmtool's own inputs and rows."""

import base64
import io
import json
import queue
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from PIL import Image

from mmtool.core.engine.options import GenerationOptions
from mmtool.core.errors import ItemError, MmtoolError
from mmtool.core.media.images import padded
from mmtool.core.registry.decoding import Decoded, decode
from mmtool.core.registry.modalities import DecodeOptions
from mmtool.core.registry.registry import registry
from mmtool.core.run.task import Job, Jobs, Outcome, Worker
from mmtool.core.sources.prompts import fill
from mmtool.core.storage.names import printable
from mmtool.core.table.spec import Row
from mmtool.core.tasks.caption.results import RowMaker
from mmtool.core.tasks.caption.server import Server

CONCURRENCY = 32
_USEFUL_SIDE = {"low": 768, "high": 2048}


class ServerWorker(Worker[Decoded]):
    def __init__(
        self, server: Server, model: str, options: GenerationOptions, rows: RowMaker, batch: int | None
    ) -> None:
        self._server = server
        self._model = model
        self._options = options
        self._rows = rows
        self._concurrency = batch or CONCURRENCY
        self.prefetch = max(4, self._concurrency // 2)

    def prepare(self, job: Job) -> Decoded:
        decoded = decode(job.item, DecodeOptions(self._options.frames, _USEFUL_SIDE[self._options.detail]))
        return replace(decoded, inputs=[self._image_part(image) for image in registry.as_images(decoded.inputs)])

    def run(self, jobs: Jobs[Decoded], counts: Counter[str]) -> Iterator[Outcome]:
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
            texts = [fill(prompt, job.item) for prompt in self._options.prompt]
            finished.put((job, [[{"prompt": text, **self._row(job, decoded, text)} for text in texts]]))
        except Exception as error:
            finished.put(error)

    def _row(self, job: Job, decoded: Decoded, text: str) -> Row:
        try:
            request = self._request(decoded.inputs, text, self._options.seed_for(job.content or "", text))
            answer, finish, tokens = _parsed(self._server.complete(request))
        except ItemError as error:
            self._check_server()
            return {"error": f"the server failed on this item: {printable(str(error))}"}
        if self._rows.schema and finish == "stop" and not _is_valid(answer, self._rows.schema.document):
            return {"error": "the server's answer does not follow the schema; it may not support `response_format`"}
        return self._rows.row(answer, finish, tokens, decoded.width, decoded.height)

    def _check_server(self) -> None:
        """A failure is an item's own only if the same request succeeds for a plain picture."""
        request = self._request([self._image_part(Image.new("RGB", (64, 64), "olive"))], "Describe it.", 0)
        try:
            _parsed(self._server.complete(request))
        except ItemError as error:
            raise MmtoolError(
                f"The server at {self._server.url} is down, or refuses every request: {error}.\n"
                "Finished work is saved. Check it and the model's name in -m, then run the same command."
            ) from error

    def _request(self, images: list[object], text: str, seed: int) -> dict[str, Any]:
        options, schema = self._options, self._rows.schema
        turns: list[object] = [{"role": "system", "content": options.system}] if options.system else []
        turns.append({"role": "user", "content": [*images, {"type": "text", "text": text}]})
        request = {
            "model": self._model,
            "messages": turns,
            "max_tokens": options.max_new_tokens,
            "temperature": options.temperature,
        }
        if options.temperature:
            request |= {"top_p": options.top_p, "seed": seed % 2**31}
        if options.repetition_penalty:
            request["repetition_penalty"] = options.repetition_penalty
        if schema:
            request["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "answer", "schema": schema.document},
            }
        return request

    def _image_part(self, image: object) -> object:
        """As PNG, so that the server sees the very pixels that a local model would: upright and in sRGB."""
        if not isinstance(image, Image.Image):
            raise ItemError("a server takes images, not features or tensors")
        encoded = io.BytesIO()
        (padded(image, (127, 127, 127)) if self._options.pad else image).save(
            encoded, "PNG", compress_level=1, icc_profile=None
        )
        url = f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": url, "detail": self._options.detail}}


def _parsed(body: Mapping[str, Any]) -> tuple[str, str, int | None]:
    try:
        choice, tokens = body["choices"][0], (body.get("usage") or {}).get("completion_tokens")
        answer, finish = choice["message"]["content"], choice.get("finish_reason")
    except (LookupError, TypeError, AttributeError) as error:
        raise ItemError("its answer is not a chat completion") from error
    if not isinstance(answer, str) or finish in ("content_filter", "abort", "error"):
        raise ItemError(f"it gave no whole answer ({finish!s:.40})")
    return printable(answer), "length" if finish == "length" else "stop", tokens if type(tokens) is int else None


def _is_valid(text: str, schema: Mapping[str, Any]) -> bool:
    from jsonschema import validators
    from referencing import Registry

    try:
        return bool(validators.validator_for(schema)(schema, registry=Registry()).is_valid(json.loads(text)))
    except (ValueError, RecursionError):
        return False
