"""A loaded captioning model: from an item to its answers, and from answers to rows."""

from collections.abc import Iterator

import torch

from mmtool.core.compute.memory import Budget, size_text
from mmtool.core.compute.out_of_memory import TOO_LARGE, is_out_of_memory, note_halving
from mmtool.core.engine.constraint import Constraint
from mmtool.core.engine.kv_cache import CacheFormat, SlotCache
from mmtool.core.engine.memory import REMEDY, CaptionMemory
from mmtool.core.engine.prompts import fill
from mmtool.core.engine.runner import ContinuousBatch, WholeBatches
from mmtool.core.engine.sampling import Answer, Sampler
from mmtool.core.engine.scheduler import AnswerQueue, Prepared, TooManySlots
from mmtool.core.errors import ItemError
from mmtool.core.registry.caption_family import SteppingFamily
from mmtool.core.registry.decoding import processed
from mmtool.core.registry.inputs import ImageFeatures, Visual
from mmtool.core.run.task import Job, Jobs, Outcome, Results, Worker
from mmtool.core.sources.datasets.features import features_row
from mmtool.core.table.spec import Row
from mmtool.core.tasks.caption.results import RowMaker
from mmtool.core.tasks.caption.settings import CaptionOptions


class CaptionWorker(Worker):
    def __init__(
        self,
        memory: CaptionMemory,
        options: CaptionOptions,
        rows: RowMaker,
        budget: Budget,
        batch: int | None,
        cache_format: CacheFormat | None,
    ) -> None:
        """`batch` is the user's. Without one, the largest item so far decides how many fit."""
        self._memory = memory
        self._family = family = memory.family
        self._options = options
        self._rows = rows
        self._budget = budget
        self._asked = batch
        self._cache_format = cache_format
        self.look_ahead = memory.look_ahead if memory.steps else 2 * (batch or memory.most)
        penalty = options.repetition_penalty or family.repetition_penalty
        constraint = Constraint(rows.schema.grammar, family.tokenizer, family.stop_tokens) if rows.schema else None
        self._sampler = Sampler(family.stop_tokens, options.temperature, options.top_p, penalty, constraint)

    def prepare(self, job: Job) -> Prepared:
        visual, decoded = processed(job.item, self._family, self._options)
        texts = [fill(prompt, job.item) for prompt in self._options.prompt]
        answers = [(text, self._answer(job, visual, text, len(decoded.inputs))) for text in texts]
        longest = max((answer.prompt for _, answer in answers), key=lambda prompt: len(prompt.ids))
        model, most = self._memory.model(longest), self._asked or self._memory.most
        if not (batch := model.largest_batch(self._budget.total, most)):
            raise ItemError(f"the item needs {size_text(model.peak(1))}, and {self._budget}; use {REMEDY}")
        batch = most if self._asked and not self._budget.is_given else batch
        group, lanes = min(model.group, batch), min(self._memory.lanes(longest), batch)
        return Prepared(visual, decoded.width, decoded.height, answers, batch, group, lanes)

    @torch.inference_mode()
    def run(self, jobs: Jobs) -> Iterator[Outcome]:
        for job in self._finished(AnswerQueue(jobs, self._family, self._asked or self._memory.most)):
            yield job, self._results(job.prepared)

    def _finished(self, queue: AnswerQueue) -> Iterator[Job]:
        """When the batch must shrink, the answers in it start again. They come out the same."""
        planned = queue.batch
        while True:
            try:
                yield from filter(None, map(queue.completed_by, self._loop(queue.batch).run(queue)))
                return
            except TooManySlots as smaller:
                planned = queue.batch = smaller.fitting
                queue.take_back()
                continue
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            unfinished = queue.take_back()
            if queue.batch > 1:
                queue.batch = note_halving(queue.batch)
                continue
            for answer in unfinished:
                answer.error = f"{TOO_LARGE}; use {REMEDY}"
                yield from filter(None, [queue.completed_by(answer)])
            queue.batch = planned  # that item was the cause

    def _loop(self, batch: int) -> ContinuousBatch | WholeBatches:
        if isinstance(self._family, SteppingFamily) and self._memory.steps:
            cache = SlotCache(batch, self._cache_format)
            return ContinuousBatch(self._family, self._sampler, cache, self._memory.runtime.device)
        return WholeBatches(self._family, self._sampler, batch)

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
        seed = self._options.seed_for(job.content or "", text)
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
