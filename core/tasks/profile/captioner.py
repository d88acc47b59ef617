"""Profiling a captioning model. No batch is run to its end: its cache is filled as if it had been."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from statistics import fmean, median
from typing import Any

import numpy as np
import torch

from mmtool.core.compute.hardware import Runtime, usable_cores
from mmtool.core.compute.memory import used_memory
from mmtool.core.engine.kv_cache import SlotCache
from mmtool.core.engine.memory import CaptionMemory
from mmtool.core.engine.prompts import fill_if_possible
from mmtool.core.engine.runner import whole_answers
from mmtool.core.engine.sampling import Answer, Sampler
from mmtool.core.errors import ItemError, MmtoolError
from mmtool.core.registry.caption_family import Prompt, SteppingFamily
from mmtool.core.registry.decoding import processed
from mmtool.core.run.task import Job
from mmtool.core.sources.items import Item, content_hash
from mmtool.core.table.spec import TableSpec
from mmtool.core.tasks.caption.task import CaptionTask
from mmtool.core.tasks.caption.worker import CaptionWorker
from mmtool.core.tasks.profile.meters import Stopwatch, item_seconds, peak, reset_peak, seconds_to_write
from mmtool.core.tasks.profile.result import RUNS_DIFFER, Profile, batch_sizes
from mmtool.core.tasks.profile.schedule import decoding_seconds
from mmtool.core.tasks.profile.survey import Survey

log = logging.getLogger(__name__)

_TIMED_STEPS = 4
_MANY_ITEMS = 1000
_FORMATS = {"fp8": 8, "int8": 8, "int4": 4}


@dataclass
class _Ready:
    jobs: list[Job]

    def take(self, most: int, *, wait: bool) -> list[Job]:
        taken, self.jobs = self.jobs[:most], self.jobs[most:]
        return taken


@dataclass
class CaptionProfiler:
    task: CaptionTask
    spec: TableSpec
    runtime: Runtime
    survey: Survey | None
    images: int
    """In the dummy input."""
    watch: Stopwatch
    profile: Profile

    @torch.inference_mode()
    def run(self) -> None:
        task, profile, device = self.task, self.profile, self.runtime.device
        self._family = family = task.new_family()
        self._item = self._largest_item()
        prompt, weights = self._prompt(self._item), family.weight_bytes(self.runtime)
        before = 0 if profile.is_estimate and device.type == "cuda" else used_memory(device)
        memory = task.memory(family, self.runtime, before + weights.resident)
        memory = replace(memory, items=self.survey.count) if self.survey else memory
        loading = before + weights.loading
        too_long = family.context is not None and len(prompt.ids) >= family.context
        if too_long:
            log.warning(
                "The prompt takes %d positions, past the model's context of %d.", len(prompt.ids), family.context
            )
        profile.is_estimate |= too_long or max(loading, memory.model(prompt).peak(1)) > profile.budget
        worker = None
        if not profile.is_estimate:
            with self.watch.stage("load"):
                task.load(family, self.runtime)
            memory = replace(memory, resident=used_memory(device))
            self._loading_peak = peak(device)
            loading = int(self._loading_peak * RUNS_DIFFER)
            worker = task.worker(memory, replace(task.hardware, batch_size=None))
        self._describe(memory, prompt, before, loading)
        model = memory.model(prompt)
        answers = self.survey.count * len(task.options.prompt) if self.survey else memory.most
        for batch in batch_sizes(task.hardware.batch_size, min(memory.most, 2 * answers - 1)):
            profile.add(batch, max(loading, model.peak(batch)))
        if worker and profile.rows[0]["fits"]:
            self._measure(memory, worker, prompt)
        else:
            profile.recommend(memory.most)

    def _largest_item(self) -> Item:
        if self.survey is None:
            name = "the worst-case dummy input" + (f" of {self.images} frames" if self.images > 1 else "")
            return Item(name, "dummy", parts=(self._family.dummy_input(),) * self.images, content="dummy")
        sizes: dict[int, tuple[int, int, Item]] = {}
        for number, item in enumerate([*self.survey.extremes, *self.survey.sample]):
            if number < len(self.survey.extremes) or not sizes:
                try:
                    sizes[number] = (len(self._prompt(item).ids), -number, item)
                except ItemError as error:
                    log.warning("%s: %s.", item.path, error)
        if not sizes:
            raise MmtoolError("None of the items that were tried can be decoded.")
        return max(sizes.values())[-1]

    def _prompt(self, item: Item) -> Prompt:
        options = self.task.options
        text = max((fill_if_possible(prompt, item) for prompt in options.prompt), key=len)
        return self._family.prompt(processed(item, self._family, options)[0], text, options.system)

    def _describe(self, memory: CaptionMemory, prompt: Prompt, before: int, loading: int) -> None:
        profile, model = self.profile, memory.model(prompt)
        profile.largest = f"{self._item.path}: {len(prompt.ids):,} positions, and {memory.new_tokens:,} new tokens"
        profile.memory = {"process": before, "weights": max(0, memory.resident - before), "loading": loading}
        profile.memory |= {"vision": memory.vision_bytes(prompt), "prefill": memory.prefill_bytes(prompt)}
        room = max(0, profile.budget - model.fixed - model.per_admitted)
        for name, bits in {str(self.runtime.dtype).removeprefix("torch."): None, **_FORMATS}.items():
            if size := memory.cached_bytes(bits):
                profile.kv_bytes_per_token[name], profile.kv_tokens_that_fit[name] = size, room // size

    def _measure(self, memory: CaptionMemory, worker: CaptionWorker, prompt: Prompt) -> None:
        profile, laps, prompts = self.profile, self.watch.laps, len(self.task.options.prompt)
        stages, lengths = self._sample_run(memory, worker) if self.survey else ({}, [memory.new_tokens - 1])
        ahead = []
        for _ in range(min(memory.look_ahead, memory.items)):  # what a real run holds prepared
            with self.watch.stage("decode dummy"):
                ahead.append(self._prompt(self._item))
        steps: dict[int, float] = {}
        self._lanes, self._seen = min(memory.lanes(prompt), memory.items), cache(self._encoded)
        for row in (row for row in profile.rows if row["fits"]):
            batch = row["batch_size"]
            reset_peak(self.runtime.device)
            with self.watch.stage(f"batch of {batch}"):
                steps[batch] = (
                    self._full_batch(memory, batch, fmean(lengths)) if memory.steps else self._generated(batch)
                )
            row["measured_peak_bytes"] = max(self._loading_peak, peak(self.runtime.device))
            if batch > 1 and len(steps) == 1:
                steps = {1: self._full_batch(memory, 1, fmean(lengths)) if memory.steps else self._generated(1)} | steps
        stages = {
            "read": stages.get("read", 0.0),
            "decode": stages.get("decode", median(laps["decode dummy"])) / min(memory.look_ahead, usable_cores()),
            "vision": stages.get("vision", min(laps["vision each"])),
            "prefill": stages.get("prefill", prompts * median(laps["prefill each"])),
            "generate": 0.0,
            "write": seconds_to_write(self.spec, [{"caption": "word " * round(fmean(lengths))}] * prompts, self.watch),
        }
        count = profile.items = self.survey.count if self.survey else None
        generating: dict[int, float] = {}
        for row in (row for row in profile.rows if row["fits"]):
            batch, group = row["batch_size"], memory.group(prompt) if memory.steps else None
            total = decoding_seconds(
                lengths, (count or _MANY_ITEMS) * prompts, batch, group, lambda n: _between(steps, n)
            )
            generating[batch] = total / (count or _MANY_ITEMS)
            seconds = item_seconds(stages | {"generate": generating[batch]}, self.runtime)
            row["items_per_second"], row["job_seconds"] = 1 / seconds, count and self.watch.start_up + count * seconds
        chosen = profile.recommend(memory.most)
        profile.stages = stages | {"generate": generating[(chosen or profile.rows[0])["batch_size"]]}

    def _sample_run(self, memory: CaptionMemory, worker: CaptionWorker) -> tuple[dict[str, float], list[int]]:
        """Really caption a few of the items: seconds an item by stage, and the steps that the answers took."""
        assert self.survey
        jobs, watch, family = [], self.watch, self._family
        for job in (Job(item, 0) for item in self.survey.sample):
            try:
                with watch.stage("read"):
                    job.content = content_hash(job.item)
                with watch.stage("decode"):
                    job.prepared = worker.prepare(job)
                jobs.append(job)
            except ItemError as error:
                log.warning("%s: %s.", job.item.path, error)
        if not jobs:
            raise MmtoolError("None of the items that were tried can be captioned.")
        if self.runtime.device.type != "cpu" or not memory.steps:
            self._generated(1)  # the first call of each kernel is slow
        timed = {"encode": "vision", "prefill": "prefill"} if memory.steps else {}
        for method, stage in timed.items():
            setattr(family, method, watch.timed(stage, getattr(family, method)))
        done = [job for job, _ in worker.run(_Ready(jobs))]
        for method in timed:
            delattr(family, method)
        lengths = [
            len(answer.tokens) - (answer.finish == "length") for job in done for _, answer in job.prepared.answers
        ]
        return {name: sum(watch.laps[name]) / len(jobs) for name in ["read", "decode", *timed.values()]}, lengths

    def _encoded(self, count: int) -> list[Prompt]:
        prompts = [self._prompt(self._item) for _ in range(count)]
        with self.watch.stage("vision pass"):
            self._family.encode([prompt.visual for prompt in prompts])
        self.watch.laps["vision each"].append(self.watch.laps["vision pass"][-1] / len(prompts))
        return prompts

    def _full_batch(self, memory: CaptionMemory, batch: int, answer_length: float) -> float:
        """Fill every slot to the limit, and admit a group beside them. Returns the time of a step half way through."""
        family, device = self._family, self.runtime.device
        assert isinstance(family, SteppingFamily)
        slots, prompt = SlotCache(batch, self.task.cache_format), self._seen(min(batch, self._lanes))[0]
        room = len(prompt.ids) + max(memory.new_tokens, _TIMED_STEPS + 1)
        states = [(keys[:, :, -1:], values[:, :, -1:]) for keys, values in self._prefilled([prompt]).states]
        for _ in range(batch):
            slots.admit([(k.expand(-1, -1, room - 1, -1), v.expand(-1, -1, room - 1, -1)) for k, v in states], room)
        if (group := min(batch, memory.group(prompt))) > 1:
            self._prefilled([prompt] * group if device.type == "cpu" else self._encoded(group))
        tokens, middle = torch.tensor([prompt.ids[-1]] * batch, device=device), len(prompt.ids) + int(answer_length / 2)
        for length in [room - 1, *[min(middle, room - 1)] * _TIMED_STEPS]:
            slots.lengths = [length] * batch
            with self.watch.stage("step", batch=batch, length=length):
                slots.advance()
                logits = family.step(tokens, torch.full_like(tokens, length), slots)
                Sampler(frozenset()).extend([Answer(prompt, 2) for _ in range(batch)], logits)
        return median(self.watch.laps["step"][-_TIMED_STEPS:])

    def _prefilled(self, prompts: Sequence[Prompt]) -> Any:
        assert isinstance(self._family, SteppingFamily)
        with self.watch.stage("prefill pass", prompts=len(prompts)):
            prefilled = self._family.prefill(prompts)
        self.watch.laps["prefill each"].append(self.watch.laps["prefill pass"][-1] / len(prompts))
        return prefilled

    def _generated(self, batch: int) -> float:
        """A few tokens through the family's own loop. Its first covers the prefill and any vision pass."""
        prompts = self._encoded(1) * batch if self.runtime.device.type == "cpu" else self._encoded(batch)
        if isinstance(self._family, SteppingFamily) and self._family.why_not_stepping is None:
            self._prefilled(prompts)
            return 0.0
        times = [time.perf_counter()]
        answers = [Answer(prompt, _TIMED_STEPS + 1) for prompt in prompts]
        whole_answers(self._family, Sampler(frozenset()), answers, lambda: times.append(time.perf_counter()))
        first, *rest = (later - earlier for earlier, later in pairwise(times))
        self.watch.laps["prefill each"].append(first / batch)
        return median(rest or [0.0])


def _between(steps: dict[int, float], rows: int) -> float:
    return float(np.interp(rows, list(steps), list(steps.values())))
