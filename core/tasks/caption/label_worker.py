"""The worker for `--choices`, which scores where `CaptionWorker` generates."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np
import torch

from mmtool.core.compute.out_of_memory import TOO_LARGE, attempt
from mmtool.core.engine.memory import REMEDY
from mmtool.core.engine.scoring import Scorer
from mmtool.core.engine.spellings import SpellingTrie
from mmtool.core.errors import ItemError
from mmtool.core.run.task import Job, Jobs, Outcome
from mmtool.core.table.spec import Row
from mmtool.core.tasks.caption.labels import label_values
from mmtool.core.tasks.caption.worker import CaptionWorker, PreparedItem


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
