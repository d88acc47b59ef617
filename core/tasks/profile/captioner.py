"""Profiling a captioning model. No batch is run to its end: its cache is filled as if it had been."""

import logging
import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from statistics import fmean, median

import numpy as np
import torch

from mmtool.core.compute.backends.coding import FORMATS, bits_of
from mmtool.core.compute.runtime import Runtime
from mmtool.core.compute.threads import decode_threads
from mmtool.core.engine.memory import EngineMemory, bytes_of
from mmtool.core.engine.quantized_cache import slot_cache
from mmtool.core.engine.runner import Timing, generate
from mmtool.core.engine.sampling import Sampler
from mmtool.core.engine.scheduler import Phase
from mmtool.core.engine.sequence import Sequence
from mmtool.core.errors import ItemError, MmtoolError
from mmtool.core.media.video import Video
from mmtool.core.registry.caption_family import Prefilled, TunedFamily
from mmtool.core.registry.decoding import decode_for
from mmtool.core.registry.inputs import Prompt, Visual
from mmtool.core.run.task import Job
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.sources.items import Item
from mmtool.core.sources.prompts import fill_if_possible
from mmtool.core.tasks.caption.loader import LocalBackend
from mmtool.core.tasks.caption.settings import CaptionSettings
from mmtool.core.tasks.caption.task import CaptionTask
from mmtool.core.tasks.caption.worker import CaptionWorker, PreparedItem
from mmtool.core.tasks.profile.meters import Stopwatch, decoding_seconds, item_seconds, seconds_to_write
from mmtool.core.tasks.profile.result import LOADING_MARGIN, Profile, batch_sizes
from mmtool.core.tasks.profile.survey import Survey, survey

log = logging.getLogger(__name__)

_TIMED_STEPS = 4
_MANY_ITEMS = 1000


@dataclass
class _ReadyJobs:
    jobs: list[tuple[Job, PreparedItem]]

    def take(self, count: int, *, wait: bool) -> list[tuple[Job, PreparedItem]]:
        taken, self.jobs = self.jobs[:count], self.jobs[count:]
        return taken


class CaptionProfiler:
    def __init__(
        self, settings: CaptionSettings, named: list[str], null: bool, dummy_images: int, guard: OutputGuard
    ) -> None:
        if settings.generation.choices:  # scoring costs about as much as an answer of one token
            settings = replace(settings, generation=replace(settings.generation, choices=(), max_new_tokens=1))
        self.listing = settings.open(named, guard, null=null) if named else None
        self.task = CaptionTask(settings, None, settings.hardware, None, self.listing)
        assert isinstance(self.task.backend, LocalBackend)
        self._loader, self._dummy_images, self._inputs = self.task.backend, dummy_images, settings.inputs
        self._options, self.model = self._loader.options, self._loader.model

    @torch.inference_mode()
    def run(self, items: Iterator[Item] | None, runtime: Runtime, watch: Stopwatch, profile: Profile) -> None:
        self._runtime, self._watch, self._profile = runtime, watch, profile
        wanted = (item for item in items or () if not self._inputs.is_too_small(item))
        self._survey = survey(wanted, self._options.frames) if items else None
        loader, backend = self._loader, runtime.backend
        self._family = family = loader.new_family()
        self._item = self._largest_item()
        prompt, weights = self._prompt(self._item), family.weight_bytes(runtime)
        held = bytes_of(list(prompt.visual.pixels.values())) if backend.uses_host_memory else 0  # the model counts it
        before = 0 if profile.is_estimate and not backend.uses_host_memory else backend.used_memory() - held
        memory = loader.memory(family, runtime, before + weights.resident)
        memory = replace(memory, items=self._survey.count) if self._survey else memory
        loading = before + weights.loading
        too_long = family.context is not None and len(prompt.ids) >= family.context
        if too_long:
            log.warning(
                "The prompt takes %d positions, past the model's context of %d.", len(prompt.ids), family.context
            )
        profile.is_estimate |= too_long or max(loading, memory.model(prompt).peak(1)) > profile.budget
        if not profile.is_estimate:
            with watch.stage("load"):
                loader.load(family, runtime)
            memory = replace(memory, resident=backend.used_memory() - held)
            self._loading_peak = backend.peak_memory()
            loading = int(self._loading_peak * LOADING_MARGIN)
        self._describe(memory, prompt, before, loading)
        model = memory.model(prompt)
        sequences = self._survey.count * len(self._options.prompt) if self._survey else memory.max_batch
        for batch in batch_sizes(loader.hardware.batch_size, min(memory.max_batch, 2 * sequences - 1)):
            profile.add(batch, max(loading, model.peak(batch)))
        if not profile.is_estimate and profile.rows[0]["fits"]:
            self._measure(memory, prompt)
        else:
            profile.recommend(memory.max_batch)
        for number, share in enumerate(family.device_shares(runtime)):
            on_device = replace(memory.holding(len(share.layers)), resident=before + share.weights)
            # Only the first device runs the vision tower, so the others get the prompt as if it were encoded.
            seen = replace(prompt, visual=Visual(features=torch.empty(0))) if number else prompt
            peak = on_device.model(seen).peak(profile.recommended or profile.rows[0]["batch_size"])
            sizes = {"weights": share.weights, "kv_bytes_per_token": on_device.cached_bytes(on_device.cache_bits)}
            profile.devices.append(
                {"device": share.device, "layers": len(share.layers), **sizes, "predicted_peak_bytes": peak}
            )

    def _largest_item(self) -> Item:
        if self._survey is None:
            name = "the worst-case dummy input" + (f" of {self._dummy_images} frames" if self._dummy_images > 1 else "")
            frames = (self._family.dummy_input(),) * self._dummy_images
            is_video = self._family.takes_timed_video and len(frames) > 1
            parts = (Video(frames, times=range(0, 600 * len(frames), 600)),) if is_video else frames
            return Item(name, "dummy", parts=parts, content="dummy")
        sizes: dict[int, tuple[int, int, Item]] = {}
        for number, item in enumerate([*self._survey.extremes, *self._survey.sample]):
            if number < len(self._survey.extremes) or not sizes:
                try:
                    sizes[number] = (len(self._prompt(item).ids), -number, item)
                except ItemError as error:
                    log.warning("%s: %s.", item.path, error)
        if not sizes:
            raise MmtoolError("None of the items that were tried can be decoded.")
        return max(sizes.values())[-1]

    def _prompt(self, item: Item) -> Prompt:
        options = self._options
        text = max((fill_if_possible(prompt, item) for prompt in options.prompt), key=len)
        visual, _ = decode_for(self._family, item, options.frames, pad=options.pad)
        return self._family.prompt(visual, text, options.system)

    def _describe(self, memory: EngineMemory, prompt: Prompt, before: int, loading: int) -> None:
        profile, model, new_tokens = self._profile, memory.model(prompt), memory.new_tokens(prompt)
        profile.largest = f"{self._item.path}: {len(prompt.ids):,} positions, and {new_tokens:,} new tokens"
        profile.memory = {"process": before, "weights": max(0, memory.resident - before), "loading": loading}
        profile.memory |= {"vision": memory.vision_bytes(prompt), "prefill": memory.prefill_bytes(prompt)}
        room = max(0, profile.budget - model.fixed - model.per_admitted)
        for name, bits in {
            str(self._family.cache_dtype(self._runtime)).removeprefix("torch."): None,
            **{name: bits_of(name, self._family.text_sizes.head) for name in FORMATS},
        }.items():
            if size := memory.cached_bytes(bits):
                profile.kv_bytes_per_token[name], profile.kv_tokens_that_fit[name] = size, room // size

    def _measure(self, memory: EngineMemory, prompt: Prompt) -> None:
        profile, watch, prompts = self._profile, self._watch, len(self._options.prompt)
        laps, backend = watch.laps, self._runtime.backend
        stages, lengths = (
            self._sample_run(memory, self._survey) if self._survey else ({}, [memory.new_tokens(prompt) - 1])
        )
        prefetched = []
        for _ in range(min(memory.prefetch, memory.items)):  # what a real run holds
            with watch.stage("decode dummy"):
                prefetched.append(self._prompt(self._item))
        self._encoded_once = cache(self._encoded)
        step_seconds: dict[int, float] = {}
        for row in (row for row in profile.rows if row["fits"]):
            batch = row["batch_size"]
            backend.reset_peak_memory()
            with watch.stage(f"batch of {batch}"):
                step_seconds[batch] = self._step_seconds(memory, prompt, batch, fmean(lengths))
            row["measured_peak_bytes"] = max(self._loading_peak, backend.peak_memory())
            if batch > 1 and len(step_seconds) == 1:
                step_seconds = {1: self._step_seconds(memory, prompt, 1, fmean(lengths))} | step_seconds
        rows = [{"caption": "word " * round(fmean(lengths))}] * prompts
        stages = {
            "read": stages.get("read", 0.0),
            "decode": stages.get("decode", median(laps["decode dummy"])) / decode_threads(memory.prefetch),
            "vision": stages.get("vision", min(laps["vision each"])),
            "prefill": stages.get("prefill", prompts * median(laps["prefill each"])),
            "generate": 0.0,
            "write": seconds_to_write(self.task.tables[0], rows, watch),
        }
        count = profile.items = self._survey.count if self._survey else None
        generating: dict[int, float] = {}
        for row in (row for row in profile.rows if row["fits"]):
            batch, group = row["batch_size"], memory.prefill_batch(prompt) if memory.is_tuned else None
            step = partial(_interpolated, step_seconds)
            steps = memory.steps_per_group(prompt)
            total = decoding_seconds(lengths, (count or _MANY_ITEMS) * prompts, batch, group, steps, step)
            generating[batch] = total / (count or _MANY_ITEMS)
            seconds = item_seconds(stages | {"generate": generating[batch]}, self._runtime)
            row["items_per_second"], row["job_seconds"] = 1 / seconds, count and watch.start_up + count * seconds
        chosen = profile.recommend(memory.max_batch)
        profile.stages = stages | {"generate": generating[(chosen or profile.rows[0])["batch_size"]]}

    def _sample_run(self, memory: EngineMemory, sampled: Survey) -> tuple[dict[str, float], list[int]]:
        """Caption a few real items. Returns seconds per item by stage, and each answer's number of steps."""
        jobs, watch, loader = [], self._watch, self._loader

        def on_timing(timing: Timing) -> None:
            watch.add(timing.phase.value, timing.start, timing.seconds, size=timing.size)

        hardware = replace(loader.hardware, batch_size=None)
        worker = CaptionWorker(memory, hardware, self._options, loader.rows, loader.cache_format, on_timing)
        for job in (Job(item, 0) for item in sampled.sample):
            try:
                with watch.stage("read"):
                    self.task.admit(job, list)
                with watch.stage("decode"):
                    jobs.append((job, worker.prepare(job)))
            except ItemError as error:
                log.warning("%s: %s.", job.item.path, error)
        if not jobs:
            raise MmtoolError("None of the items that were tried can be captioned.")
        if memory.is_tuned:  # a warm-up, since a kernel's first call is slow
            self._prefilled(self._encoded(1))
        else:
            self._generated(1)
        deque(worker.run(_ReadyJobs(jobs), Counter()), maxlen=0)
        sequences = [sequence for _, prepared in jobs for sequence in prepared.request.sequences]
        names = ["read", "decode", *([Phase.ENCODE.value, Phase.PREFILL.value] if memory.is_tuned else [])]
        lengths = [len(sequence.tokens) - (sequence.finish == "length") for sequence in sequences]
        return {name: sum(watch.laps[name]) / len(jobs) for name in names}, lengths

    def _step_seconds(self, memory: EngineMemory, prompt: Prompt, batch: int, answer_length: float) -> float:
        """Fill every slot to the limit, and admit a group beside them. Returns the time of a step half way through."""
        if not memory.is_tuned:
            return self._generated(batch)
        family, backend = self._family, self._runtime.backend
        assert isinstance(family, TunedFamily)
        prompt = self._encoded_once(min(batch, memory.vision_workers(prompt), memory.items))[0]
        slots = slot_cache(backend, self._loader.cache_format)
        full = len(prompt.ids) + max(memory.new_tokens(prompt), _TIMED_STEPS + 1) - 1
        states = [(keys[:, :, -1:], values[:, :, -1:]) for keys, values in self._prefilled([prompt]).states]
        slots.turn_by(partial(family.rotary, self._runtime.send(torch.arange(full)[None])))
        for _ in range(batch):
            slots.admit([(k.expand(-1, -1, full, -1), v.expand(-1, -1, full, -1)) for k, v in states], batch, full + 1)
        if (group := min(batch, memory.prefill_batch(prompt))) > 1:
            self._prefilled(self._encoded(group) if backend.batches_views else [prompt] * group)
        tokens = self._runtime.send(torch.tensor([prompt.ids[-1]] * batch))
        for length in [full, *[min(len(prompt.ids) + int(answer_length / 2), full)] * _TIMED_STEPS]:
            slots.lengths = [length] * batch
            with self._watch.stage("step", batch=batch, length=length):
                slots.advance()
                slots.turn_by(partial(family.rotary, (positions := torch.full_like(tokens, length))[:, None]))
                logits = family.step(tokens, positions, slots)
                Sampler(frozenset()).extend([Sequence(prompt, 2) for _ in range(batch)], logits)
        return median(self._watch.laps["step"][-_TIMED_STEPS:])

    def _encoded(self, count: int) -> list[Prompt]:
        prompts = [self._prompt(self._item) for _ in range(count)]
        with self._watch.stage("vision pass"):
            self._family.encode([prompt.visual for prompt in prompts])
        self._watch.laps["vision each"].append(self._watch.laps["vision pass"][-1] / len(prompts))
        return prompts

    def _prefilled(self, prompts: list[Prompt]) -> Prefilled:
        assert isinstance(self._family, TunedFamily)
        with self._watch.stage("prefill pass", prompts=len(prompts)):
            prefilled = self._family.prefill(prompts)
        self._watch.laps["prefill each"].append(self._watch.laps["prefill pass"][-1] / len(prompts))
        return prefilled

    def _generated(self, batch: int) -> float:
        """Time a few tokens in the family's own loop. The first token includes the prefill and any vision pass."""
        prompts = self._encoded(batch) if self._runtime.backend.batches_views else self._encoded(1) * batch
        times = [time.perf_counter()]
        sequences = [Sequence(prompt, _TIMED_STEPS + 1) for prompt in prompts]
        generate(self._family, Sampler(frozenset()), sequences, lambda: times.append(time.perf_counter()))
        first, *rest = (later - earlier for earlier, later in pairwise(times))
        self._watch.laps["prefill each"].append(first / batch)
        return median(rest or [0.0])


def _interpolated(step_seconds: dict[int, float], rows: int) -> float:
    return float(np.interp(rows, list(step_seconds), list(step_seconds.values())))
