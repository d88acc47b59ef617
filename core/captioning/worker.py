"""A loaded captioning model: from an item to its answers, and from answers to rows."""

import logging
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from PIL import Image

from mmtool.core.captioning.batching import ContinuousBatch, WholeBatches
from mmtool.core.captioning.constraint import Constraint
from mmtool.core.captioning.decoding import decode, padded
from mmtool.core.captioning.family import CaptionFamily, SteppingFamily
from mmtool.core.captioning.options import CaptionOptions
from mmtool.core.captioning.prompts import fill
from mmtool.core.captioning.results import RowMaker
from mmtool.core.captioning.sampling import Answer, Sampler
from mmtool.core.captioning.sizing import Sizes
from mmtool.core.captioning.slots import SlotCache
from mmtool.core.errors import ItemError
from mmtool.core.hardware import Runtime
from mmtool.core.inputs import ImageFeatures, Visual
from mmtool.core.items import digest
from mmtool.core.registry import registry
from mmtool.core.run.task import Job, Jobs, Outcome, Results, Worker
from mmtool.core.sources.datasets.features import features_row
from mmtool.core.table.spec import Row

log = logging.getLogger(__name__)


@dataclass
class Prepared:
    visual: Visual
    width: int | None
    height: int | None
    answers: list[tuple[str, Answer]]
    """Each with its prompt's text."""


class CaptionWorker(Worker):
    def __init__(
        self, family: CaptionFamily, options: CaptionOptions, rows: RowMaker, runtime: Runtime, sizes: Sizes
    ) -> None:
        self._family = family
        self._options = options
        self._rows = rows
        self._runtime = runtime
        self._sizes = sizes
        self.look_ahead = sizes.look_ahead
        penalty = options.repetition_penalty or family.repetition_penalty
        constraint = Constraint(rows.schema.grammar, family.tokenizer, family.stop_tokens) if rows.schema else None
        self._sampler = Sampler(family.stop_tokens, options.temperature, options.top_p, penalty, constraint)

    def prepare(self, job: Job) -> Prepared:
        family, options = self._family, self._options
        decoded = decode(job.item, options.frames, family.useful_side)
        inputs = decoded.inputs
        if options.pad:
            inputs = [padded(one, family.mean_colour) if isinstance(one, Image.Image) else one for one in inputs]
        visual = registry.process(family, inputs)
        texts = [fill(prompt, job.item) for prompt in options.prompt]
        answers = [(text, self._answer(job, visual, text, len(inputs))) for text in texts]
        return Prepared(visual, decoded.width, decoded.height, answers)

    @torch.inference_mode()
    def run(self, jobs: Jobs) -> Iterator[Outcome]:
        waiting = _Waiting(jobs, self._family, self._sizes.group)
        for answer in self._loop().run(waiting):
            if job := waiting.completed_by(answer):
                yield job, self._results(job.prepared)

    def _loop(self) -> ContinuousBatch | WholeBatches:
        family, reason = self._family, "its family cannot decode step by step"
        if isinstance(family, SteppingFamily):
            if family.why_not_stepping is None:
                return ContinuousBatch(family, self._sampler, SlotCache(self._sizes.batch), self._runtime.device)
            reason = family.why_not_stepping
        log.warning("This model falls back to batched `generate`, which is slower than the tuned path: %s.", reason)
        return WholeBatches(family, self._sampler, self._sizes.batch)

    def _answer(self, job: Job, visual: Visual, text: str, images: int) -> Answer:
        prompt = self._family.prompt(visual, text, self._options.system)
        context, limit = self._family.context, self._options.max_new_tokens
        if context is not None and len(prompt.ids) >= context:
            raise ItemError(
                f"the prompt takes {len(prompt.ids):,} positions and the model's context is {context:,}; "
                + (
                    f"use fewer than its {images} images or --frames"
                    if images > 1
                    else "use a shorter one or --detail low"
                )
            )
        seed = int(digest(str(self._options.seed), job.content or "", text)[:15], 16)
        return Answer(prompt, limit if context is None else min(limit, context - len(prompt.ids)), seed)

    def _results(self, prepared: Prepared) -> Results:
        results = [[{"prompt": text, **self._row(prepared, answer)} for text, answer in prepared.answers]]
        if self._rows.saves_features and (features := prepared.visual.features) is not None:
            values = features.float().cpu().numpy()
            results.append(
                [features_row(ImageFeatures(values, prepared.visual.layout, prepared.width, prepared.height))]
            )
        return results

    def _row(self, prepared: Prepared, answer: Answer) -> Row:
        if answer.error:
            return {"error": answer.error}
        constraint = self._sampler.constraint
        text = constraint.text(answer.tokens) if constraint else self._family.detokenize(answer.tokens)
        return self._rows.row(text, answer.finish, len(answer.tokens), prepared.width, prepared.height)


class _Waiting:
    """Turns jobs into answers to write, with one vision pass for all of a job's prompts."""

    def __init__(self, jobs: Jobs, family: CaptionFamily, group: int) -> None:
        self._jobs = jobs
        self._family = family
        self._group = group
        self._queue: deque[Answer] = deque()
        self._owners: dict[Answer, Job] = {}

    def take(self, most: int, *, wait: bool) -> list[Answer]:
        if not self._queue and (jobs := self._jobs.take(min(most, self._group), wait=wait)):
            self._family.encode([job.prepared.visual for job in jobs])
            for job in jobs:
                for _, answer in job.prepared.answers:
                    self._owners[answer] = job
                    self._queue.append(answer)
        return [self._queue.popleft() for _ in range(min(most, len(self._queue)))]

    def completed_by(self, answer: Answer) -> Job | None:
        job = self._owners.pop(answer)
        return None if any(other in self._owners for _, other in job.prepared.answers) else job
