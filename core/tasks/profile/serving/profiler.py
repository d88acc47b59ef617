"""Building a deployment's profile from the flags."""

import logging
import math
import shlex
from collections import Counter
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import torch

from mmtool.core.compute.backends import host
from mmtool.core.compute.backends.coding import FORMATS
from mmtool.core.compute.hardware import Hardware, PrecisionTraits, resolve_precision
from mmtool.core.compute.memory import MIB
from mmtool.core.compute.runtime import Runtime
from mmtool.core.errors import flag_of, require
from mmtool.core.loading.checkpoint import Checkpoint, model_settings
from mmtool.core.loading.pretrained import load_config, load_model
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.urls import is_url
from mmtool.core.tasks.caption.settings import open_kv_cache
from mmtool.core.tasks.profile.meters import Stopwatch
from mmtool.core.tasks.profile.result import LOADING_MARGIN, Profile, batch_sizes
from mmtool.core.tasks.profile.serving.model import Deployment, ServedModel

log = logging.getLogger(__name__)

USUAL_CONTEXT = 4096
_ENGINE_BYTES, _NCCL_BYTES = 1536 * MIB, 512 * MIB
"""Allowances for a GPU's context and CUDA graphs, and for the buffers of tensor parallelism. Neither was measured."""
_LARGE_GPU = 70 << 30
"""From this much GPU memory on, vLLM's default chunk is 8,192 tokens instead of 2,048."""
_VLLM_KINDS = {"fp8": "fp8", "int8": "int8_per_token_head", "int4": "int4_per_token_head"}

_TIMED_STEPS = 3
_RETAINED = 24 * MIB
"""What the allocator keeps of the small blocks that were freed."""


def is_format_name(kv_cache: AnyPath | None) -> bool:
    return isinstance(kv_cache, str) and kv_cache in FORMATS and not fs.exists(f"{kv_cache}/scales.parquet")


@dataclass(frozen=True)
class ServingOptions:
    context: int | None = None
    concurrency: int | None = None
    tensor_parallel: int | None = None
    kv_cache: AnyPath | None = None

    def __post_init__(self) -> None:
        for name in "context", "concurrency", "tensor_parallel":
            value, flag = getattr(self, name), flag_of(name)
            require(value is None or 1 <= value < 1 << 31, f"{flag} must be a whole number from 1.")


class ServingProfiler:
    def __init__(self, checkpoint: Checkpoint, hardware: Hardware, options: ServingOptions) -> None:
        require(
            "," not in hardware.device,
            "A deployment is sized for one --device. Give their number with --tensor-parallel.",
        )
        require(
            hardware.precision != "int8", "--precision int8 is for captioning. A deployment's weights count as stored."
        )
        traits = PrecisionTraits.of(checkpoint.config)
        self.checkpoint, self.precision = checkpoint, resolve_precision(hardware, None, lambda: traits)
        self._model = model = ServedModel(checkpoint, getattr(torch, self.precision))
        self._ranks, self._concurrency = options.tensor_parallel or 1, options.concurrency or hardware.batch_size or 1
        self._context = options.context or min(USUAL_CONTEXT, model.context_limit or USUAL_CONTEXT)
        self._check_ranks()
        self._format, self._kind, self._calibration = self._cache_format(options.kv_cache)
        self.settings: dict[str, Any] = {
            **model_settings(checkpoint, None),
            "precision": self.precision,
            "context": self._context,
            "concurrency": self._concurrency,
            "tensor_parallel": self._ranks,
            "kv_cache": self._kind,
        }

    @torch.inference_mode()
    def run(self, _: object, runtime: Runtime, watch: Stopwatch, profile: Profile) -> None:
        model, on_host = self._model, runtime.backend.uses_host_memory
        if is_too_long := self._context > (model.context_limit or math.inf):
            log.warning(
                "--context %d is past the model's limit of %d, which vLLM would refuse.",
                self._context,
                model.context_limit,
            )
        if not profile.is_estimate and (self._ranks > 1 or self._kind):
            log.warning("With --tensor-parallel or a quantized cache nothing is run, so this is an estimate.")
        profile.is_estimate |= is_too_long or self._ranks > 1 or self._kind is not None
        fixed = runtime.backend.used_memory() if on_host else _ENGINE_BYTES + _NCCL_BYTES * (self._ranks > 1)
        chunk = 8192 if profile.budget >= _LARGE_GPU and not on_host else 2048
        sizes = self._context, self._concurrency, self._ranks, self._kind, chunk
        deployment, loading, runner = Deployment(model, *sizes, fixed, model.weight_bytes(self._ranks)), 0, None
        if not profile.is_estimate:
            here = TransformersRun(model, *sizes, runtime.backend.used_memory(), model.weight_bytes(1, as_stored=False))
            profile.is_estimate = replace(here, concurrency=1).peak > profile.budget
        if not profile.is_estimate:
            with watch.stage("load"):
                runner = TextRunner(
                    load_model(model.loader, self.checkpoint, load_config(self.checkpoint), runtime), runtime, watch
                )
                runner.warm_up()
            runtime.backend.release_cached_memory()
            loading = runtime.backend.peak_memory()
            deployment = replace(here, fixed=max(0, runtime.backend.used_memory() - here.weights))
        for batch in sorted({*batch_sizes(None, self._concurrency), self._concurrency}):
            at_batch = replace(deployment, concurrency=batch)
            row = profile.add(batch, max(int(loading * LOADING_MARGIN), int(at_batch.peak * (1.03 if runner else 1))))
            if runner and row["fits"]:
                runtime.backend.release_cached_memory()
                runtime.backend.reset_peak_memory()
                row["items_per_second"] = batch / runner.step_seconds(at_batch)
                row["measured_peak_bytes"] = max(loading, runtime.backend.peak_memory())
                if row["measured_peak_bytes"] > row["predicted_peak_bytes"]:
                    log.warning(
                        "At %d sequences, this model took more than was predicted. Go by the measurement.", batch
                    )
                    row["fits"] = row["measured_peak_bytes"] <= profile.budget
        self._describe(deployment, profile, loading)

    def _describe(self, deployment: Deployment, profile: Profile, loading: int) -> None:
        budget, asked = profile.budget, profile.rows[-1]
        asked["recommended"] = fits = asked["fits"]
        profile.unit, profile.largest = "token", f"{self._concurrency:,} x {self._context:,} tokens"
        profile.memory = {"process": deployment.fixed, "weights": deployment.weights, "cache": deployment.cache}
        profile.memory |= {"activations": deployment.activations} | ({"loading": loading} if loading else {})
        formats = {
            self.precision: deployment.with_format(None),
            **{name: deployment.with_format(name) for name in FORMATS},
        }
        formats |= {self._format: deployment} if self._format else {}
        for name, variant in formats.items():
            profile.kv_bytes_per_token[name] = variant.token_bytes
            profile.kv_tokens_that_fit[name] = variant.most_sequences(budget) * self._context
        flags = self._vllm_command(deployment, budget)
        profile.command = flags if fits else None
        profile.deployment = {
            "context": self._context,
            "concurrency": self._concurrency,
            "tensor_parallel": self._ranks,
            "kv_cache": self._format or self.precision,
            "context_limit": self._model.context_limit,
            "layers": dict(Counter(layer.kind for layer in self._model.layers)),
            "formats": {name: _room(variant, budget) for name, variant in formats.items()},
            **_room(deployment, budget),
            "fits": fits,
            "vllm_command": flags,
        }

    def _check_ranks(self) -> None:
        heads, ranks = self._model.heads, self._ranks
        require(heads % ranks == 0, f"--tensor-parallel {ranks} does not divide the model's {heads} attention heads.")
        for kv_heads in {layer.heads for layer in self._model.layers} - {0}:
            require(
                kv_heads % ranks == 0 or ranks % kv_heads == 0,
                f"--tensor-parallel {ranks} does not divide the model's {kv_heads} KV heads.",
            )

    def _cache_format(self, kv_cache: AnyPath | None) -> tuple[str | None, str | None, str | None]:
        """The cache format's name, its kind of coding, and the calibration's export for vLLM if it has one."""
        if is_format_name(kv_cache):
            return str(kv_cache), FORMATS[str(kv_cache)], None
        require(
            kv_cache is None or is_url(kv_cache) or fs.exists(kv_cache),
            f"--kv-cache takes {', '.join(FORMATS)} or a calibration, not {kv_cache}.",
        )
        if (calibration := open_kv_cache(kv_cache)) is None:
            return ("fp8", "fp8", None) if self._model.declares_fp8_cache else (None, None, None)
        calibration.check(self.checkpoint)
        calibration.note_length(self._context)
        name, export = calibration.made_with["format"], f"{str(kv_cache).rstrip('/')}/vllm"
        return name, FORMATS[name] if calibration.keeps_first else name, export if fs.is_folder(export) else None

    def _vllm_command(self, deployment: Deployment, budget: int) -> str:
        flags: dict[str, Any] = {
            "dtype": self.precision,
            "max-model-len": self._context,
            "max-num-seqs": self._concurrency,
            "max-num-batched-tokens": deployment.step_tokens,
            "tensor-parallel-size": self._ranks if self._ranks > 1 else None,
            "kv-cache-dtype": self._format and _VLLM_KINDS[self._format],
            "gpu-memory-utilization": min(0.99, math.ceil(100 * deployment.peak / budget) / 100)
            if deployment.peak > 0.9 * budget
            else None,
        }
        base, adapter = self.checkpoint.base, self.checkpoint.adapter
        words = ["vllm", "serve", self._calibration or base.name]
        words += [word for flag, value in flags.items() if value for word in (f"--{flag}", str(value))]
        words += ["--enable-lora", "--lora-modules", f"adapter={adapter.name}"] if adapter else []
        return shlex.join(words + ["--trust-remote-code"] * self.checkpoint.trust_remote_code)


def _room(deployment: Deployment, budget: int) -> dict[str, Any]:
    return {
        "cache_bytes": deployment.cache,
        "peak_bytes": deployment.peak,
        "fits": deployment.peak <= budget,
        "most_sequences": deployment.most_sequences(budget),
        "longest_context": deployment.longest_context(budget),
    }


@dataclass(frozen=True)
class TransformersRun(Deployment):
    """A deployment run by transformers, which copies a layer's cache to extend it and repeats heads under a mask."""

    @property
    def activations(self) -> int:
        model, chunk, itemsize = self.model, min(self.chunk, self.context), self.model.dtype.itemsize
        layers = [
            (layer, self.layer_token_bytes(layer) * min(self.context, (layer.window or self.context) + chunk))
            for layer in model.layers
        ]
        repeated = max(model.heads * sum(layer.sizes) * itemsize * self.context for layer in model.layers)
        has_window = any(layer.window and layer.window < self.context for layer in model.layers)
        masks = (chunk < self.context or has_window) * (repeated + chunk * self.context * (1 + itemsize))
        windows = sum(
            size - self.layer_token_bytes(layer) * min(self.context, layer.window)
            for layer, size in layers
            if layer.window
        )
        prefill = model.layer_bytes(chunk, 1) + masks + windows + max(size for _, size in layers) + self._scores(chunk)
        copied = max(
            self.layer_token_bytes(layer) * min(self.context, layer.window or self.context) for layer in model.layers
        )
        step = self.concurrency * (copied + 8 * int(model.text.vocab_size))
        return int(max(prefill, step)) + _RETAINED

    def _scores(self, chunk: int) -> int:
        """Bytes of the attention matrix, held where no fused kernel applies, as with unequal key and value sizes."""
        model, text = self.model, self.model.text
        sizes = [getattr(text, name, 0) for name in ("qk_head_dim", "v_head_dim")]
        if text._attn_implementation == "eager":
            score_bytes = 3 * model.dtype.itemsize + 4 * (model.dtype.itemsize < 4)
        else:
            score_bytes = 9 * (all(sizes) and sizes[0] != sizes[1])
        expanded = sum(sizes) * model.dtype.itemsize  # a latent is expanded to each head's keys and values
        return int(model.heads * self.context * (chunk * score_bytes + 2 * expanded))


@dataclass(frozen=True)
class TextRunner:
    network: Any
    runtime: Runtime
    watch: Stopwatch

    def warm_up(self) -> None:
        """Read every weight, since mapped weights take memory only once they are read."""
        host.return_freed_memory()
        for parameter in self.network.parameters():
            parameter.sum()
        self._filled(1, 2)

    def step_seconds(self, deployment: Deployment) -> float:
        """Prefill one sequence's last chunk beside the others' full caches, then time the last steps of all."""
        rows, context = deployment.concurrency, deployment.context
        chunk = min(deployment.chunk, context)
        others, prefill_cache = self._filled(rows - 1, context), self._filled(1, context - chunk)
        with self.watch.stage("prefill", tokens=chunk):
            self._forward(1, chunk, prefill_cache)
        del others, prefill_cache
        self.runtime.backend.release_cached_memory()
        steps = min(_TIMED_STEPS, context)
        cache = self._filled(rows, context - steps)
        for _ in range(steps):
            with self.watch.stage("step", batch=rows):
                self._forward(rows, 1, cache)
        return median(self.watch.laps["step"][-steps:])

    def _filled(self, rows: int, length: int) -> Any:
        """A cache of `rows` sequences, filled as if each had seen `length` tokens."""
        from transformers import DynamicCache

        cache = DynamicCache(config=self.network.config)
        if rows and length:
            self._forward(rows, 1, cache)
        for layer in cache.layers if rows and length > 1 else ():
            if getattr(layer, "keys", None) is not None and layer.keys.ndim == 4:
                held = min(length, getattr(layer, "sliding_window", length + 1) - 1)
                layer.keys, layer.values = (
                    tensor.expand(-1, -1, held, -1).clone() for tensor in (layer.keys, layer.values)
                )
                if hasattr(layer, "cumulative_length"):
                    layer.cumulative_length = length
        return cache

    def _forward(self, rows: int, tokens: int, cache: Any) -> None:
        vocabulary = self.network.get_input_embeddings().num_embeddings
        ids = self.runtime.send(torch.arange(rows * tokens).view(rows, tokens) % (vocabulary // 4) + vocabulary // 2)
        self.network(input_ids=ids, cache=cache, use_cache=True, logits_to_keep=1)
