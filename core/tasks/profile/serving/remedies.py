"""The smallest change of flags that makes a deployment start."""

from collections.abc import Iterator
from itertools import chain

from mmtool.core.tasks.profile.serving.deployment import Deployment
from mmtool.core.tasks.profile.serving.model import takes_float16
from mmtool.core.tasks.profile.serving.vllm_args import VllmArgs

_USEFUL_CONTEXT = 1024


def starting_variant(deployment: Deployment) -> Deployment | None:
    """Flags that vLLM refuses outright are mended first. Then the cheapest way to more room is taken."""
    mended = _mended(deployment)
    return next((variant for variant in chain([mended], _roomier(mended)) if not variant.refusal), None)


def difference(old: Deployment, new: Deployment) -> str:
    """The flags to give, in place of any with the same names."""
    changed = {name: value for name, value in vars(new.args).items() if value != getattr(old.args, name)}
    changed |= {name: 1 for name, value in changed.items() if value is None}  # a count of GPUs that is dropped
    return " ".join(VllmArgs(**changed).words())


def _mended(deployment: Deployment) -> Deployment:
    args, model = deployment.args, deployment.model
    if deployment.context > (model.context_limit or deployment.context):
        deployment = deployment.changed(max_model_len=model.context_limit)
    if args.dtype == "bfloat16" and not deployment.gpu.has_bfloat16:
        deployment = deployment.changed(dtype="float16")
    if args.dtype == "float16" and not takes_float16(model.checkpoint):
        deployment = deployment.changed(dtype="bfloat16")
    if args.enable_expert_parallel and not model.has_experts:
        deployment = deployment.changed(enable_expert_parallel=False)
    if (args.block_size or 16) % 16:
        deployment = deployment.changed(block_size=16)
    if deployment.unsupported_cache:
        others = (deployment.changed(kv_cache_dtype=dtype) for dtype in ("fp8", str(model.dtype).split(".")[1]))
        deployment = next((other for other in others if not other.unsupported_cache), deployment)
    if deployment.undivided(deployment.split.tensor):
        fewer = next(ranks for ranks in range(deployment.split.tensor, 0, -1) if not deployment.undivided(ranks))
        deployment = deployment.changed(tensor_parallel_size=fewer)
    if deployment.batch[1] < deployment.least_step:
        deployment = deployment.changed(max_num_batched_tokens=deployment.least_step)
    return deployment


def _roomier(deployment: Deployment) -> Iterator[Deployment]:
    args = deployment.args
    if args.kv_cache_memory_bytes:
        yield deployment.changed(kv_cache_memory_bytes=max(1, deployment.room))
        yield deployment.changed(kv_cache_memory_bytes=deployment.request_bytes * 101 // 100 + (1 << 20))
    if args.gpu_memory_utilization:
        shares = range(int(100 * args.gpu_memory_utilization) + 1, 101)
        yield from (deployment.changed(gpu_memory_utilization=share / 100) for share in shares)
    if not deployment.chooses_batch:
        counts = (
            count for count in (512, 256, 128, 64, 32, 16) if deployment.concurrency <= count < deployment.batch[0]
        )
        yield from (deployment.changed(max_num_seqs=count) for count in counts)
    whole = deployment.changed(gpu_memory_utilization=args.gpu_memory_utilization and 1.0)
    for variant in deployment, whole:
        length = variant.longest_that_starts(variant.context)
        if length >= _USEFUL_CONTEXT:
            yield variant.changed(max_model_len=length // 256 * 256)
    gpus = deployment.split.tensor * deployment.split.pipeline
    more = (variant for variant in deployment.on_more_gpus() if variant.split.tensor * variant.split.pipeline > gpus)
    yield from chain([deployment.changed(kv_cache_dtype="fp8")], more)
