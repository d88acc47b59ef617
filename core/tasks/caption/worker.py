"""Between the run loop and the engine: an item becomes a request, and its finished sequences become rows."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch

from mmtool.core.compute.hardware import Hardware
from mmtool.core.compute.memory import Budget
from mmtool.core.compute.out_of_memory import TOO_LARGE, attempt
from mmtool.core.engine.constraint import Constraint
from mmtool.core.engine.loops import is_looping
from mmtool.core.engine.memory import REMEDY, EngineMemory
from mmtool.core.engine.options import GenerationOptions
from mmtool.core.engine.quantized_cache import CacheFormat
from mmtool.core.engine.runner import Engine, Runner, Timing
from mmtool.core.engine.sampling import Sampler
from mmtool.core.engine.scheduler import Scheduler
from mmtool.core.engine.scoring import Scorer
from mmtool.core.engine.sequence import Request, Sequence
from mmtool.core.engine.spellings import SpellingTrie
from mmtool.core.errors import ItemError
from mmtool.core.loading.chat_template import split_reply
from mmtool.core.media.features import ImageFeatures
from mmtool.core.registry.decoding import decode_for
from mmtool.core.registry.inputs import Visual
from mmtool.core.run.task import Job, Jobs, Outcome, Results, Worker
from mmtool.core.sources.datasets.features import features_row
from mmtool.core.sources.prompts import asked
from mmtool.core.table.spec import Row
from mmtool.core.tasks.caption.labels import label_values
from mmtool.core.tasks.caption.results import RowMaker, Tokens


@dataclass(frozen=True)
class PreparedItem:
    request: Request
    texts: list[str]
    """The filled-in prompt of each of the request's sequences."""
    width: int | None
    height: int | None


class CaptionWorker(Worker[PreparedItem]):
    def __init__(
        self,
        memory: EngineMemory,
        hardware: Hardware,
        options: GenerationOptions,
        rows: RowMaker,
        cache_format: CacheFormat | None,
        on_timing: Callable[[Timing], None] | None = None,
    ) -> None:
        self._memory = memory
        self._family = family = memory.family
        self._options = options
        self._rows = rows
        self._budget = Budget.of(hardware, memory.runtime.backend)
        self._batch_size = hardware.batch_size
        self.prefetch = memory.prefetch if memory.is_tuned else hardware.batch_size or memory.max_batch
        penalty = options.repetition_penalty or family.repetition_penalty
        stop, schema = family.stop_tokens, rows.schema
        constraint = (
            Constraint(schema.grammar, schema.choices, family.tokenizer, stop, family.detokenize) if schema else None
        )
        sampler = Sampler(stop, options, penalty, constraint, memory.runtime.backend, family.banned_after)
        self._runner = Runner(family, memory.runtime, sampler, cache_format, on_timing)

    def prepare(self, job: Job) -> PreparedItem:
        options = self._options
        visual, decoded = decode_for(self._family, job.item, options.frames, pad=options.pad, video=options.video)
        texts = asked(options.prompt, job.item)
        sequences = [self._sequence(job, visual, text, decoded.images) for text in texts]
        longest = max((sequence.prompt for sequence in sequences), key=lambda prompt: len(prompt.ids))
        limits = self._memory.limits(longest, self._budget, self._batch_size)
        return PreparedItem(Request(visual, sequences, limits), texts, decoded.width, decoded.height)

    def run(self, jobs: Jobs[PreparedItem], counts: Counter[str]) -> Iterator[Outcome]:
        owners: dict[Request, tuple[Job, PreparedItem]] = {}

        def take(wait: bool) -> Request | None:
            for job, prepared in jobs.take(1, wait=wait):
                owners[prepared.request] = job, prepared
                return prepared.request
            return None

        self._runner.reset()  # an earlier run may have been interrupted
        scheduler = Scheduler(continuous=self._memory.is_tuned, pads=self._memory.pads_prompts)
        for request in Engine(scheduler, self._runner).run(take):
            job, prepared = owners.pop(request)
            yield job, self._results(prepared, [self._row(prepared, sequence) for sequence in request.sequences])

    def _sequence(self, job: Job, visual: Visual, text: str, images: int) -> Sequence:
        prompt, context = self._family.prompt(visual, text, self._options.system), self._family.context
        if context is not None and len(prompt.ids) >= context:
            remedy = f"fewer than its {images} images or --frames" if images > 1 else "a shorter one or --detail low"
            raise ItemError(
                f"the prompt takes {len(prompt.ids):,} positions and the model's context is {context:,}; use {remedy}"
            )
        seed, watch = self._options.seed_for(job.content or "", text), self._rows.cuts_loops
        return Sequence(prompt, self._memory.new_tokens(prompt), seed, self._is_looping if watch else None)

    def _is_looping(self, tokens: list[int]) -> bool:
        return is_looping(self._family.detokenize(tokens))

    def _results(self, prepared: PreparedItem, answers: list[Row]) -> Results:
        pairs, visual = zip(prepared.texts, answers, strict=True), prepared.request.visual
        rows = [{"prompt": text, **row} for text, row in pairs]
        if not self._rows.saves_features:
            return [rows]
        if visual.features is None:
            return [rows, [{"error": rows[0].get("error") or "the model gave no features"}]]
        values = visual.features.float().cpu().numpy()
        return [rows, [features_row(ImageFeatures(values, visual.layout, prepared.width, prepared.height))]]

    def _row(self, prepared: PreparedItem, sequence: Sequence) -> Row:
        if sequence.error:
            return {"error": sequence.error}
        guide, awaited = sequence.guide, sequence.prompt.awaited_marker
        reply = split_reply(self._family.detokenize(guide.thought if guide else sequence.tokens), awaited)
        reply = replace(reply, answer=guide.text) if guide else reply
        tokens = Tokens(len(sequence.tokens), sequence.logprobs, lambda n: self._family.detokenize(sequence.tokens[:n]))
        return self._rows.row(reply, sequence.finish, tokens, (prepared.width, prepared.height))


class LabelWorker(CaptionWorker):
    def prepare(self, job: Job) -> PreparedItem:
        prepared = super().prepare(job)
        if any(sequence.prompt.awaited_marker for sequence in prepared.request.sequences):
            raise ItemError("this model always reasons before it answers, so --choices cannot score it; use --schema")
        return prepared

    def run(self, jobs: Jobs[PreparedItem], counts: Counter[str]) -> Iterator[Outcome]:
        backend = self._memory.runtime.backend
        while group := jobs.take(1, wait=True):
            limits = group[0][1].request.limits
            wanted = limits.prefill if backend.batches_views else limits.encode
            group += jobs.take(wanted - 1, wait=False)
            attempt(backend, partial(self._encode, [prepared for _, prepared in group]))
            for job, prepared in group:
                failed = [{"error": f"{TOO_LARGE}; use {REMEDY}"}] * len(prepared.texts)
                yield job, self._results(prepared, attempt(backend, partial(self._labels, prepared)) or failed)

    @torch.inference_mode()
    def _encode(self, group: list[PreparedItem]) -> None:
        if fresh := [prepared.request for prepared in group if not prepared.request.is_encoded]:
            self._family.encode([request.visual for request in fresh])
        for request in fresh:
            request.is_encoded = True

    def _labels(self, prepared: PreparedItem) -> list[Row]:
        self._encode([prepared])  # in case its group ran out of memory
        request, size = prepared.request, (prepared.width, prepared.height)
        return [
            self._rows.label(label_values(self._options.choices, scores.tolist()), size)
            if np.isfinite(scores.max())
            else {"error": "the model gives no choice a finite probability; try --precision float32"}
            for scores in self._scorer.score([sequence.prompt for sequence in request.sequences], request.limits.decode)
        ]

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self._family, self._memory.runtime, SpellingTrie(self._options.choices, self._family.tokenize))
