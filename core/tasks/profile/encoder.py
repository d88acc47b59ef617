"""Profiling an encoder."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from statistics import median
from typing import Any

from mmtool.core.compute.hardware import Hardware
from mmtool.core.compute.out_of_memory import Batcher
from mmtool.core.compute.runtime import Runtime
from mmtool.core.errors import ItemError, require
from mmtool.core.flags.embed import EmbedFlags
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.registry.decoding import decode
from mmtool.core.registry.embed_family import ImageEncoder
from mmtool.core.registry.modalities import DecodeOptions
from mmtool.core.registry.registry import registry
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.sources.items import Item
from mmtool.core.tasks.embed.api import image_inputs
from mmtool.core.tasks.embed.encoder import Encoder
from mmtool.core.tasks.embed.images import EmbedImages
from mmtool.core.tasks.profile.meters import Stopwatch, item_seconds
from mmtool.core.tasks.profile.result import LOADING_MARGIN, Profile, batch_sizes
from mmtool.core.tasks.profile.survey import survey


class EmbedProfiler:
    def __init__(self, flags: EmbedFlags, hardware: Hardware, named: list[str], guard: OutputGuard) -> None:
        inputs, choice = image_inputs(flags, None), ModelChoice(flags.model, flags.revision, flags.trust_remote_code)
        self.listing = inputs.open(named, guard, null=flags.null, lazily=False) if named else None
        self.task = EmbedImages(choice, inputs, flags.frames, flags.score, hardware, None, self.listing)
        self._family, self._frames = self.task.encoder.new_family(), flags.frames
        require(
            isinstance(self._family, ImageEncoder),
            "`profile` does not cover embedding scenes. Time one with `embed --limit 1`.",
        )

    def run(self, items: Iterator[Item] | None, runtime: Runtime, watch: Stopwatch, profile: Profile) -> None:
        spec, family, backend = self.task.encoder, self._family, runtime.backend
        surveyed = survey(items, self._frames) if items else None
        profile.items = surveyed.count if surveyed else None
        profile.largest = "any image, since each is resized alike"
        before = 0 if profile.is_estimate and not backend.uses_host_memory else backend.used_memory()
        weights, model = family.weight_bytes(runtime), spec.memory(family, runtime, before)
        loading = before + weights.loading
        profile.is_estimate |= max(loading, model.peak(1)) > profile.budget
        if not profile.is_estimate:
            with watch.stage("load"):
                spec.load(family, runtime)
            loading = int(backend.peak_memory() * LOADING_MARGIN)
        profile.memory = {"process": before, "weights": weights.resident, "loading": loading}
        for batch in batch_sizes(spec.hardware.batch_size, backend.limits.views):
            profile.add(batch, max(loading, model.peak(batch)))
        if not profile.is_estimate:
            self._measure(surveyed.sample if surveyed else [], runtime, watch, profile)
        if (chosen := profile.recommend(backend.limits.views)) and profile.stages:
            profile.stages["vision"] = self._seconds[chosen["batch_size"]]

    def _measure(self, sample: list[Item], runtime: Runtime, watch: Stopwatch, profile: Profile) -> None:
        family, backend, views = self._family, runtime.backend, list[Any]()
        assert isinstance(family, ImageEncoder)
        read, loading_peak = (
            partial(decode, options=DecodeOptions(self._frames, family.useful_side)),
            backend.peak_memory(),
        )
        for item in sample or [Item("", "", parts=(family.dummy_input(),))]:
            with watch.stage("decode"), suppress(ItemError):
                views += registry.process(family, read(item).inputs)
        views = views or registry.process(family, [family.dummy_input()])
        decodings, self._seconds = watch.laps["decode"], dict[int, float]()
        profile.stages = {"read": 0.0, "decode": median(decodings), "vision": 0.0}
        for row in (row for row in profile.rows if row["fits"]):
            encoder = Encoder(family, Batcher(backend, batch := row["batch_size"]))
            backend.reset_peak_memory()
            for _ in range(2):
                with watch.stage("vision", batch=batch):
                    encoder.of_views(views[:1] * batch)
                    encoder.of_texts(["a photo"] * batch * self.task.encoder.reads_text)
            self._seconds[batch] = min(watch.laps["vision"][-2:]) / batch * max(1, len(views) / len(decodings))
            seconds = item_seconds(profile.stages | {"vision": self._seconds[batch]}, runtime)
            row["measured_peak_bytes"], row["items_per_second"] = max(loading_peak, backend.peak_memory()), 1 / seconds
            row["job_seconds"] = profile.items and watch.start_up + profile.items * seconds
