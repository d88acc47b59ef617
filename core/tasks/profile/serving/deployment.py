"""What vLLM makes of a model, a GPU and its flags: the room for the cache, and whether it starts.

The rules are those of vLLM 0.36. The allowances cannot be read from its source, and are round figures.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from mmtool.core.compute.gpus import Gpu
from mmtool.core.compute.memory import MIB, size_text
from mmtool.core.tasks.profile.serving.model import Pool, ServedModel, takes_float16
from mmtool.core.tasks.profile.serving.vllm_args import FORMAT_OF, VllmArgs
from mmtool.core.tasks.profile.serving.weights import ServedWeights, Split

GIB = 1 << 30
MOST = 1 << 24
"""The upper bound of the search for the most sequences and the longest context."""
_CONTEXT_BYTES, _NCCL_BYTES = 512 * MIB, 512 * MIB
"""Taken before vLLM measures, so they come out of the share that --gpu-memory-utilization leaves."""
_LIBRARY_BYTES, _ALL_REDUCE_BYTES = 256 * MIB, 256 * MIB
"""Kernels and workspaces, and the buffers that ranks exchange a step's states through."""
_GRAPH_BYTES_A_LAYER = MIB // 2
"""For each batch size that is captured as a CUDA graph."""
_SAMPLER_BYTES = 24
"""For each sequence and vocabulary entry: the logits and their gathered copy, and five copies in float32."""
_LEAST_MARGIN, _MARGIN_SHARE = GIB, 0.75
"""What vLLM leaves free on the card, beyond the peak of its activations."""
_GPU_COUNTS = (1, 2, 4, 8, 16, 32, 64)
_GPUS_A_NODE = 8


@dataclass(frozen=True)
class Deployment:
    model: ServedModel
    all_weights: ServedWeights
    gpu: Gpu
    args: VllmArgs
    concurrency: int
    """The sequences of full length that must fit together."""
    chooses_batch: bool
    """Whether mmtool sets the flags for the sequences and the step from that. If not, they are the user's or vLLM's."""

    def changed(self, **flags: Any) -> Self:
        return replace(self, args=replace(self.args, **flags))

    @property
    def memory(self) -> int:
        return round(self.gpu.gib * GIB)

    @property
    def context(self) -> int:
        return self.args.max_model_len or self.model.context_limit or 2048

    @property
    def cache_format(self) -> str | None:
        if (self.args.kv_cache_dtype or "auto") == "auto":
            return "fp8" if self.model.declares_fp8_cache else None
        return FORMAT_OF[str(self.args.kv_cache_dtype)]

    @property
    def split(self) -> Split:
        args = self.args
        counts = args.tensor_parallel_size or 1, args.pipeline_parallel_size or 1, args.data_parallel_size or 1
        has_tower = args.allows("image") or args.allows("video")
        return Split(*counts, bool(args.enable_expert_parallel), has_tower, args.quantization == "fp8")

    @cached_property
    def batch(self) -> tuple[int, int]:
        """The most sequences in a step, and the most tokens."""
        args, is_large = self.args, self.gpu.gib >= 70 and not self.gpu.name.startswith("A100")
        sequences, step = (1024, 16384 if self.gpu.gib >= 160 else 8192) if is_large else (256, 2048)
        if self.chooses_batch:
            return self.concurrency, max(self.concurrency, self._item, min(step, self.context * self.concurrency))
        sequences = args.max_num_seqs or sequences
        step = max(step, self._item, self.context * (args.enable_chunked_prefill is False))
        step = args.max_num_batched_tokens or min(step, sequences * self.context)
        return args.max_num_seqs or min(sequences, step), step

    @property
    def least_step(self) -> int:
        return max(self.batch[0], self._item, self.context * (self.args.enable_chunked_prefill is False))

    @property
    def flags(self) -> VllmArgs:
        sequences, step = self.batch
        return (
            replace(self.args, max_num_seqs=sequences, max_num_batched_tokens=step) if self.chooses_batch else self.args
        )

    @cached_property
    def pools(self) -> Counter[Pool]:
        """Those of the fullest GPU."""
        pools = Counter[Pool]()
        skipped = set(self.args.kv_cache_dtype_skip_layers or ())
        layers = Counter(
            (layer, None if skipped & {str(index), layer.window and "sliding_window"} else self.cache_format)
            for index, layer in enumerate(self.model.layers)
        )
        for (layer, cache_format), count in layers.items():
            for pool in self.model.pools(layer, cache_format, self.split.tensor):
                pools[pool] += math.ceil(count / self.split.pipeline)
        return pools

    @property
    def token_bytes(self) -> int:
        """What a token adds, while it is inside every sliding window. A compressed cache's windows are too short."""
        counted = (pool for pool in self.pools.elements() if not (pool.window and self.model.is_compressed))
        return round(sum(pool.token_bytes for pool in counted))

    @property
    def cache(self) -> int:
        """What the sequences hold between steps."""
        sizes = (
            count * (pool.state_bytes + pool.token_bytes * min(self.context, pool.window or self.context))
            for pool, count in self.pools.items()
        )
        return self.concurrency * round(sum(sizes))

    @cached_property
    def request_bytes(self) -> int:
        """What vLLM sets aside for one sequence of full length, and needs in order to start."""
        steps = self.split.pipeline + (self.args.async_scheduling is not False)
        return self._allocated(steps * self.batch[1])

    @property
    def needed(self) -> int:
        """The cache for all sequences. The tokens in flight lengthen their windows only once, between them."""
        return self.request_bytes + (self.concurrency - 1) * self._allocated(1)

    @property
    def weights(self) -> int:
        return self.all_weights.on_a_gpu(self.split)

    @property
    def activations(self) -> int:
        """The peak of vLLM's profiling run, which encodes images, runs a full step and samples, in turn."""
        (sequences, step), model = self.batch, self.model
        sampler = min(sequences, step) * int(model.text.vocab_size) * _SAMPLER_BYTES
        encodes = self.split.has_tower and not self.args.skip_mm_profiling
        vision = model.vision_bytes(step, self.context) if encodes else 0
        return max(model.layer_bytes(step, self.split.tensor), sampler, vision)

    @property
    def graphs(self) -> int:
        """vLLM captures batches of 1, 2 and 4, of each multiple of 8 up to 256, and then of 16 up to 512."""
        largest = min(2 * self.batch[0], self.batch[1], 512)
        count = min(3, largest) + min(largest, 256) // 8 + max(0, largest - 256) // 16
        return 0 if self.args.enforce_eager else count * len(self.model.layers) * _GRAPH_BYTES_A_LAYER

    @property
    def parts(self) -> dict[str, int]:
        """All that is on the fullest GPU."""
        parts = {"process": self._unmeasured + self._libraries, "weights": self.weights, "cache": self.cache}
        parts |= {"activations": self.activations, "graphs": self.graphs}
        return parts | {"reserve": self._margin + self.needed - self.cache}

    @property
    def peak(self) -> int:
        return sum(self.parts.values())

    @cached_property
    def room(self) -> int:
        """vLLM's "Available KV cache memory". It is negative if even the rest does not fit."""
        used = self.weights + self._libraries + self.activations + self.graphs
        if self.args.kv_cache_memory_bytes:
            return min(self.args.kv_cache_memory_bytes, self.memory - self._unmeasured - used)
        requested = int(self.memory * (self.args.gpu_memory_utilization or 1))
        return min(requested, self.memory - self._unmeasured - self._margin) - used

    @property
    def max_concurrency(self) -> float:
        return max(0, self.room) / self.request_bytes

    @cached_property
    def refusal(self) -> str | None:
        """Why vLLM does not start."""
        return next(self._refusals(), None)

    @property
    def fits(self) -> bool:
        return not self.refusal and self.needed <= self.room and self.concurrency <= self.batch[0]

    def most_sequences(self) -> int:
        return _largest(lambda count: replace(self, concurrency=count).fits, MOST)

    def longest_context(self) -> int:
        return _largest(lambda length: self.changed(max_model_len=length).fits, self.model.context_limit or MOST)

    def longest_that_starts(self, limit: int) -> int:
        return _largest(lambda length: not self.changed(max_model_len=length).refusal, limit)

    def on_more_gpus(self) -> Iterator[Self]:
        """From one GPU up. Past a node, or what the heads allow, further GPUs are stages of a pipeline."""
        for count in _GPU_COUNTS:
            tensor = max(n for n in _GPU_COUNTS if n <= min(count, _GPUS_A_NODE) and not self.undivided(n))
            if (stages := count // tensor) <= len(self.model.layers):
                sizes = {"tensor_parallel_size": tensor, "pipeline_parallel_size": stages}
                yield self.changed(**{name: size if size > 1 else None for name, size in sizes.items()})

    def _allocated(self, in_flight: int) -> int:
        """One sequence's blocks.

        vLLM gives all layers pages of one size, and pads those that do not divide it, and each kind to whole groups.
        """
        pools, block, total = self.pools, self.args.block_size or 16, 0.0
        widest, state = (max(getattr(pool, name) for pool in pools) for name in ("token_bytes", "state_bytes"))
        if widest and state:
            block *= math.ceil(state / widest / block)
        fewest, most = min(pools.values()), max(pools.values())
        group = 1 if self.model.is_compressed else most if most < 1.5 * fewest else fewest
        for pool, count in pools.items():
            if pool.state_bytes:
                size = max(state, widest * block) * (1 if self.args.enable_prefix_caching is False else 2)
            else:
                tokens = min(self.context, pool.window - 1 + in_flight) if pool.window else self.context
                is_padded = widest % pool.token_bytes and not self.model.is_compressed
                size = (
                    (math.ceil(tokens / block) + bool(pool.window))
                    * block
                    * (widest if is_padded else pool.token_bytes)
                )
            total += math.ceil(count / group) * group * size
        return math.ceil(total)

    def _refusals(self) -> Iterator[str]:
        model, (sequences, step) = self.model, self.batch
        if self.context > (model.context_limit or math.inf):
            yield f"a length of {self.context} is past the model's limit of {model.context_limit}"
        if undivided := self.undivided(self.split.tensor):
            yield undivided
        if self.args.dtype == "bfloat16" and not self.gpu.has_bfloat16:
            yield f"the {self.gpu.name} has no bfloat16"
        if self.args.dtype == "float16" and not takes_float16(model.checkpoint):
            yield "this model overflows in float16"
        if self.args.enable_expert_parallel and not model.has_experts:
            yield "expert parallelism needs a mixture of experts"
        if (self.args.block_size or 16) % 16:
            yield "the attention kernels take blocks of a multiple of 16 tokens"
        if self.gpu.capability < 9 and any(
            layer.index_size for layer in model.layers if layer.is_latent or layer.compression
        ):
            yield f"the {self.gpu.name} has no kernel for sparse latent attention"
        if model.quantization.get("quant_method") == "mxfp4" and not self.gpu.has_bfloat16:
            yield f"the {self.gpu.name} has no kernel for MXFP4 weights"
        if unsupported := self.unsupported_cache:
            yield unsupported
        if step < (least := self.least_step):
            what = "one token of each sequence" if least == sequences else "the largest item, which is not split"
            yield f"a step of {step} tokens cannot hold {what} ({least})"
        if self.room <= 0 or self.room < (self.args.kv_cache_memory_bytes or 0):
            short = size_text((self.args.kv_cache_memory_bytes or 0) - self.room)
            yield f"it lacks {short} even before any sequence is served"
        if self.room < self.request_bytes + self._block_bytes:  # one block is never used
            need, room = map(size_text, (self.request_bytes, max(0, self.room)))
            yield f"one sequence of {self.context:,} tokens needs {need} of cache, and there is room for {room}"
        captures_states = any(pool.state_bytes for pool in self.pools) and not self.args.enforce_eager
        if captures_states and sequences > (blocks := self.room // self._block_bytes):
            yield f"each of {sequences} sequences needs a block for its recurrent state, and there are {blocks}"

    @property
    def unsupported_cache(self) -> str | None:
        name, model = self.cache_format, self.model
        if model.is_compressed and name != "fp8":
            return "compressed latent attention takes only an fp8 cache"
        if model.is_latent and name not in (None, "fp8"):
            return "latent attention takes only 16 bits or fp8"
        if name and name not in self.gpu.cache_formats:
            return f"the {self.gpu.name} has no kernel for an {name} cache"
        sizes = {size for layer in model.layers for size in layer.sizes}
        if name == "nvfp4" and (any(size % 16 for size in sizes) or (64 in sizes and self.gpu.capability != 10)):
            return f"nvfp4 does not take heads of {min(sizes)} on this GPU"
        return None

    def undivided(self, ranks: int) -> str | None:
        if self.model.heads % ranks:
            return f"a tensor parallelism of {ranks} does not divide the model's {self.model.heads} attention heads"
        for heads in {layer.heads for layer in self.model.layers} - {0}:
            if heads % ranks and ranks % heads:
                return f"a tensor parallelism of {ranks} does not divide the model's {heads} KV heads"
        if (groups := self.model.weight_groups) % ranks:
            return f"a tensor parallelism of {ranks} does not divide the {groups} groups of the quantized MLP"
        return None

    @property
    def _block_bytes(self) -> int:
        """One block, over a group of layers."""
        page = max(max(pool.state_bytes, pool.token_bytes * (self.args.block_size or 16)) for pool in self.pools)
        return math.ceil(page * min(self.pools.values()))

    @property
    def _item(self) -> int:
        return self.model.unsplit_item_tokens(has_videos=self.args.allows("video")) * self.split.has_tower

    @property
    def _is_spread(self) -> bool:
        return math.prod(self.split[:3]) > 1

    @property
    def _unmeasured(self) -> int:
        return _CONTEXT_BYTES + _NCCL_BYTES * self._is_spread

    @property
    def _libraries(self) -> int:
        return _LIBRARY_BYTES + _ALL_REDUCE_BYTES * self._is_spread

    @property
    def _margin(self) -> int:
        return max(_LEAST_MARGIN, int(_MARGIN_SHARE * self.activations))


def _largest(holds: Callable[[int], bool], limit: int) -> int:
    """The largest number up to the limit for which it holds, or 0. It must hold for all smaller ones too."""
    return bisect_left(range(1, limit + 1), True, key=lambda number: not holds(number))
