"""Building a deployment's profile from the flags."""

import logging
import shlex
from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from mmtool.core.compute.backends.coding import VLLM_CACHE_DTYPES
from mmtool.core.compute.gpus import Gpu
from mmtool.core.compute.hardware import Hardware, PrecisionTraits, resolve_precision
from mmtool.core.compute.runtime import Runtime
from mmtool.core.errors import flag_of, require
from mmtool.core.flags.profile import ServingFlags
from mmtool.core.loading.checkpoint import Checkpoint, model_settings
from mmtool.core.loading.pretrained import load_config, load_model
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.urls import is_url
from mmtool.core.tasks.caption.settings import open_kv_cache, split_words
from mmtool.core.tasks.profile.meters import Stopwatch
from mmtool.core.tasks.profile.result import LOADING_MARGIN, Profile, batch_sizes
from mmtool.core.tasks.profile.serving.deployment import GIB, MOST, Deployment
from mmtool.core.tasks.profile.serving.measuring import TextRunner, TransformersRun
from mmtool.core.tasks.profile.serving.model import ServedModel, takes_float16
from mmtool.core.tasks.profile.serving.remedies import difference, starting_variant
from mmtool.core.tasks.profile.serving.vllm_args import LONGEST_THAT_FITS, VllmArgs
from mmtool.core.tasks.profile.serving.weights import ServedWeights

log = logging.getLogger(__name__)

USUAL_CONTEXT = 4096
_ANY_GPU_CAPABILITY = 9.0


def is_format_name(kv_cache: AnyPath | None) -> bool:
    is_name = isinstance(kv_cache, str) and (kv_cache in VLLM_CACHE_DTYPES or kv_cache in VLLM_CACHE_DTYPES.values())
    return is_name and not fs.exists(f"{kv_cache}/scales.parquet")


class ServingProfiler:
    def __init__(self, checkpoint: Checkpoint, hardware: Hardware, flags: ServingFlags, gpu: Gpu | None) -> None:
        require("," not in hardware.device, "Name one --device, and give their number with --tensor-parallel.")
        require(hardware.precision != "int8", "--precision int8 is for captioning. Weights count as they are stored.")
        flags.check_values()
        self.checkpoint, self._gpu, self._is_users = checkpoint, gpu, flags.vllm_args is not None
        args, self._unmodelled = VllmArgs.parse(split_words(flags.vllm_args or "", "--vllm-args"), checkpoint.name)
        traits = PrecisionTraits.of(checkpoint.config)
        stated = None if args.dtype == "auto" else args.dtype
        if gpu and not gpu.has_bfloat16 and not stated and hardware.precision == "auto":
            stated = "float16" if takes_float16(checkpoint) else "float32"
        self.precision = stated or resolve_precision(hardware, None, lambda: traits)
        self._model = model = ServedModel(checkpoint, getattr(torch, self.precision))
        method, asked_method = model.quantization.get("quant_method", "modelopt"), args.quantization
        require(
            not asked_method or (method in asked_method if model.quantization else asked_method == "fp8"),
            f"--quantization {args.quantization} cannot be sized for this checkpoint. Leave it out, since vLLM reads a "
            "checkpoint's own. Of the methods that quantize at start-up, fp8 alone is modelled.",
        )
        self._concurrency = flags.concurrency or hardware.batch_size or 1
        self._export: str | None = None
        own: dict[str, Any] = {"max_model_len": flags.context, "tensor_parallel_size": flags.tensor_parallel}
        own["kv_cache_dtype"] = self._cache_dtype(flags.kv_cache, flags.context)
        for name, value in own.items():
            is_same = value is None or getattr(args, name) in (None, value)
            require(is_same, f"--vllm-args has another {flag_of(name)} than mmtool's own flag gives. Leave one out.")
        own["tensor_parallel_size"] = None if flags.tensor_parallel == 1 else flags.tensor_parallel
        args = replace(args, **{name: value for name, value in own.items() if value})
        if not self._is_users:
            context = args.max_model_len or min(USUAL_CONTEXT, model.context_limit or USUAL_CONTEXT)
            declared = "fp8" if model.declares_fp8_cache else None
            args = replace(args, max_model_len=context, kv_cache_dtype=args.kv_cache_dtype or declared)
        self._args = replace(args, dtype=self.precision) if not self._is_users or hardware.precision != "auto" else args
        self._weights = ServedWeights(model)
        asked = self._deployment(GIB)
        undivided = asked.undivided(asked.split.tensor)
        require(self._is_users or not undivided, f"Choose another --tensor-parallel: {undivided}.")
        self.settings: dict[str, Any] = {
            **model_settings(checkpoint, None),
            "precision": self.precision,
            "context": asked.context,
            "concurrency": self._concurrency,
            "tensor_parallel": asked.split.tensor,
            "kv_cache": asked.cache_format,
            "vllm_args": shlex.join(self._args.words()) if self._is_users else None,
        }

    @torch.inference_mode()
    def run(self, _: object, runtime: Runtime, watch: Stopwatch, profile: Profile) -> None:
        served = self._deployment(profile.budget)
        if served.context == LONGEST_THAT_FITS:
            limit = self._model.context_limit or MOST
            served = served.changed(max_model_len=served.longest_that_starts(limit) or limit)
        is_runnable = served.split.tensor == 1 and not (served.cache_format or self._is_users)
        if not profile.is_estimate and not is_runnable:
            log.warning("With --tensor-parallel, --vllm-args or a quantized cache nothing is run: this is an estimate.")
        fields = {name: getattr(served, name) for name in Deployment.__dataclass_fields__}
        here = TransformersRun(**fields, process=runtime.backend.used_memory() if not profile.is_estimate else 0)
        is_too_long = served.context > (self._model.context_limit or MOST)
        profile.is_estimate |= not is_runnable or is_too_long or not replace(here, concurrency=1).fits
        shown = served
        if profile.is_estimate:
            for batch in self._batches:
                at_batch = replace(served, concurrency=batch)
                profile.add(batch, at_batch.peak)["fits"] = at_batch.fits
        else:
            shown = self._measured(here, runtime, watch, profile)
        self._describe(shown, served, profile)

    @property
    def _batches(self) -> list[int]:
        return sorted({*batch_sizes(None, self._concurrency), self._concurrency})

    def _deployment(self, memory: int) -> Deployment:
        gpu = self._gpu or Gpu("GPU", memory / GIB, _ANY_GPU_CAPABILITY)
        return Deployment(self._model, self._weights, gpu, self._args, self._concurrency, not self._is_users)

    def _measured(self, run: TransformersRun, runtime: Runtime, watch: Stopwatch, profile: Profile) -> TransformersRun:
        backend = runtime.backend
        with watch.stage("load"):
            network = load_model(self._model.loader, self.checkpoint, load_config(self.checkpoint), runtime)
            (runner := TextRunner(network, runtime, watch)).warm_up()
        backend.release_cached_memory()
        profile.memory["loading"] = loading = backend.peak_memory()
        run = replace(run, process=max(0, backend.used_memory() - run.weights))
        for batch in self._batches:
            at_batch = replace(run, concurrency=batch)
            if (row := profile.add(batch, max(int(loading * LOADING_MARGIN), int(at_batch.peak * 1.03))))["fits"]:
                backend.release_cached_memory()
                backend.reset_peak_memory()
                row["items_per_second"] = batch / runner.step_seconds(at_batch)
                row["measured_peak_bytes"] = max(loading, backend.peak_memory())
                if row["measured_peak_bytes"] > row["predicted_peak_bytes"]:
                    log.warning("At %d sequences, it took more than was predicted. Go by the measurement.", batch)
                    row["fits"] = row["measured_peak_bytes"] <= profile.budget
        return run

    def _describe(self, shown: Deployment, served: Deployment, profile: Profile) -> None:
        """The capacity is that of `shown`, which is transformers' if that was run. The rest is about vLLM."""
        profile.rows[-1]["recommended"] = fits = profile.rows[-1]["fits"]
        profile.unit, profile.largest = "token", f"{self._concurrency:,} x {served.context:,} tokens"
        profile.memory = shown.parts | profile.memory
        chosen = served.cache_format or self.precision
        dtypes = {self.precision: self.precision if self._model.declares_fp8_cache else None, **VLLM_CACHE_DTYPES}
        dtypes[chosen], formats = served.args.kv_cache_dtype, {}
        for name, dtype in dtypes.items():
            variant, in_vllm = shown.changed(kv_cache_dtype=dtype), served.changed(kv_cache_dtype=dtype)
            if name == chosen or not in_vllm.unsupported_cache:
                formats[name] = _capacity(variant) | self._fewest(in_vllm)
                profile.kv_bytes_per_token[name] = variant.token_bytes
                profile.kv_tokens_that_fit[name] = formats[name]["most_sequences"] * served.context
        starting, concurrency = starting_variant(served), served.max_concurrency
        command = self._command(starting or served)
        profile.command = command if fits and not served.refusal else None
        profile.deployment = {
            "context": served.context,
            "concurrency": self._concurrency,
            "tensor_parallel": served.split.tensor,
            "kv_cache": chosen,
            "context_limit": self._model.context_limit,
            "layers": dict(Counter(layer.kind for layer in self._model.layers)),
            "weights_from": self._weights.source,
            "formats": formats,
            **formats[chosen],
            "fits": fits,
            "starts": not served.refusal,
            "reason": served.refusal,
            "change": difference(served, starting) if starting and served.refusal else None,
            "kv_cache_bytes": max(0, served.room),
            "kv_cache_tokens": int(concurrency * served.context),
            "max_concurrency": round(concurrency, 2),
            "unmodelled_flags": self._unmodelled,
            "vllm_command": command,
        }

    def _fewest(self, deployment: Deployment) -> dict[str, Any]:
        found = next((variant for variant in deployment.on_more_gpus() if variant.fits), None)
        count = found and found.split.tensor * found.split.pipeline * found.split.data
        return {"fewest_gpus": count, "fewest_gpus_command": found and self._command(found)}

    def _cache_dtype(self, kv_cache: AnyPath | None, context: int | None) -> str | None:
        """A calibration of integers stands for vLLM's scheme of as many bits. One of fp8 may have an export for it."""
        if is_format_name(kv_cache):
            return VLLM_CACHE_DTYPES.get(str(kv_cache), str(kv_cache))
        is_there = kv_cache is None or is_url(kv_cache) or fs.exists(kv_cache)
        require(is_there, f"--kv-cache takes {', '.join(VLLM_CACHE_DTYPES)} or a calibration, not {kv_cache}.")
        if (calibration := open_kv_cache(kv_cache)) is None:
            return None
        calibration.check(self.checkpoint)
        calibration.note_length(context or USUAL_CONTEXT)
        self._export = export if fs.is_folder(export := f"{str(kv_cache).rstrip('/')}/vllm") else None
        return VLLM_CACHE_DTYPES[calibration.made_with["format"]]

    def _command(self, deployment: Deployment) -> str:
        base, adapter = self.checkpoint.base, self.checkpoint.adapter
        export = self._export if deployment.cache_format == "fp8" else None
        words = ["vllm", "serve", export or base.name, *deployment.flags.words()]
        words += ["--enable-lora", "--lora-modules", f"adapter={adapter.name}"] if adapter else []
        needs_code = self.checkpoint.config.get("model_type") != self._model.config.model_type
        return shlex.join(words + ["--trust-remote-code"] * (self.checkpoint.trust_remote_code or needs_code))


def _capacity(deployment: Deployment) -> dict[str, Any]:
    return {
        "cache_bytes": deployment.cache,
        "peak_bytes": deployment.peak,
        "fits": deployment.fits,
        "most_sequences": deployment.most_sequences(),
        "longest_context": deployment.longest_context(),
    }
