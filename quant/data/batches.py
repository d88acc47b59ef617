"""From samples to the decoder's batches. Only samples of one length share a batch, so there is no padding."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch

from mmtool.core.engine.runner import generate
from mmtool.core.engine.sampling import Sampler
from mmtool.core.engine.sequence import Sequence
from mmtool.core.errors import ItemError, MmtoolError
from mmtool.core.registry.caption_family import TransformersFamily
from mmtool.core.registry.decoding import decode_for
from mmtool.core.registry.inputs import Prompt
from mmtool.quant.data.joining import joined_batch, joined_ids
from mmtool.quant.data.samples import Sample
from mmtool.quant.settings import DataOptions
from mmtool.quant.streaming.model import StreamedModel
from mmtool.quant.streaming.replay import Batch, Replayer
from mmtool.quant.streaming.sizing import Sizing

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batcher:
    streamed: StreamedModel
    replayer: Replayer
    family: TransformersFamily | None
    options: DataOptions
    sizing: Sizing

    def batches(self, samples: Collection[Sample]) -> Iterator[Batch]:
        by_length = defaultdict(list)
        for sample in samples:
            if sample.image is None:
                by_length[len(sample.ids)].append(sample.ids)
        for length, rows in by_length.items():
            size = self.sizing.rows(length)
            for batch_ids in (rows[start : start + size] for start in range(0, len(rows), size)):
                yield Batch(
                    self.replayer.call_of({"input_ids": self.streamed.runtime.send(torch.tensor(batch_ids))}),
                    batch_ids,
                    0,
                )
        if self.family and (pictures := [sample for sample in samples if sample.image]):
            log.info("The model answers %d images first, reading every layer for each token.", len(pictures))
            with self.streamed.with_tower():
                yield from self._answered(self.family, pictures)

    def with_joined(self, samples: Collection[Sample], length: int, start: list[int]) -> Iterator[Batch]:
        """Yield the batches, then one row of joined samples, up to `length` long, if it is longer than any sample."""
        length, longest = self.sizing.longest(length), 0
        pictures: list[Batch] = []
        for batch in self.batches(samples):
            longest = max(longest, len(batch.ids[0]))
            if batch.first_scored and sum(len(picture.ids[0]) for picture in [*pictures, batch]) <= length:
                pictures.append(batch)
            yield batch
        ids, owners = joined_ids([sample.ids for sample in samples if sample.image is None], length, start)
        joined_pictures = joined_batch(pictures) if len(pictures) > 1 else None
        if joined_pictures and len(joined_pictures.ids[0]) > max(len(ids), longest):
            yield joined_pictures
        elif len(ids) > longest:
            yield Batch(
                self.replayer.call_of({"input_ids": self.streamed.runtime.send(torch.tensor([ids]))}), [ids], 0, owners
            )

    def _answered(self, family: TransformersFamily, samples: Collection[Sample]) -> Iterator[Batch]:
        """Each generated token takes a pass over all weights, so as many answers as fit are generated together."""
        group: list[Sequence] = []
        for number, sample in enumerate(samples, 1):
            prompt = self._prompt(family, sample)
            group.append(
                Sequence(prompt, min(self.options.max_new_tokens, (family.context or 1 << 30) - len(prompt.ids)))
            )
            longest = max(answer.max_length for answer in group)
            if len(group) < self.sizing.answers(longest) and number < len(samples):
                continue
            with self.streamed.streaming():
                generate(family, Sampler(family.stop_tokens, repetition_penalty=family.repetition_penalty), group)
            for answer in group:
                if answer.error:
                    raise MmtoolError(f"While it answered a sample, {answer.error}.")
                inputs = family.answered_inputs(answer.prompt, answer.tokens)
                yield Batch(self.replayer.call_of(inputs), inputs["input_ids"].tolist(), len(answer.prompt.ids) - 1)
            group = []

    def _prompt(self, family: TransformersFamily, sample: Sample) -> Prompt:
        assert sample.image
        try:
            visual, _ = decode_for(family, sample.image, self.options.frames, video=self.options.video)
            prompt = family.prompt(visual, sample.prompt, None)
            if family.context and len(prompt.ids) >= family.context:
                raise ItemError(
                    f"it takes {len(prompt.ids):,} positions, and the model's context is {family.context:,}"
                )
        except ItemError as error:
            raise MmtoolError(f"Cannot calibrate on {sample.image.path}: {error}.") from error
        family.encode([visual])
        return prompt
