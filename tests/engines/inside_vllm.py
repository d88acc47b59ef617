"""Run by vLLM's own Python, with a JSON file of jobs. For each, it writes what vLLM's code makes of it."""

import json
import shlex
import sys
from pathlib import Path
from unittest.mock import Mock, patch

import torch
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec

type(current_platform).check_and_update_config = classmethod(lambda *_: None)  # the CPU's own limits are not a GPU's
b200 = Mock(get_device_total_memory=lambda: 178 << 30, get_device_name=lambda: "B200")
b200.is_cpu = b200.is_tpu = b200.is_device_capability = lambda *_: False
with patch("vllm.engine.arg_utils.current_platform", b200):
    AsyncEngineArgs.get_batch_defaults = Mock(return_value=AsyncEngineArgs.get_batch_defaults(1))
parser = make_arg_parser(FlexibleArgumentParser())


def answer(job):
    """`pools` has the bytes a token and the window of each layer, as vLLM's model would give them on a GPU."""
    arguments = parser.parse_args([*shlex.split(job["command"])[2:], "--skip-tokenizer-init"])
    arguments.model = arguments.model_tag
    validate_parsed_serve_args(arguments)
    config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)
    config.scheduler_config.async_scheduling = "--no-async-scheduling" not in job["command"]
    config.cache_config.kv_cache_layout, layers = "LBNHC", {}
    for number, (size, window) in enumerate(job["pools"]):
        spec = AttentionSpec(block_size=16, num_kv_heads=1, head_size=size, head_size_v=0, dtype=torch.uint8)
        manager, more = (SlidingWindowManager, {"sliding_window": window}) if window else (FullAttentionManager, {})
        layers[f"model.layers.{number}.attn"] = manager.layer_config(spec, **more)
    groups = planning.get_kv_cache_groups(config, layers)
    return planning._max_memory_usage_bytes_from_groups(planning.DefaultKVCacheConfigBuilder(), config, groups)


def attempt(job):
    try:
        return answer(job)
    except (Exception, SystemExit) as error:
        return repr(error)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(json.dumps(list(map(attempt, json.loads(path.read_text())))))
