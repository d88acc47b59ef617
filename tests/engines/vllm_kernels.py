"""Run by vLLM's own Python. It replaces a file's tensor with what each of vLLM's caches gives back for it.

The integer kernels are the GPU's own, in Triton's interpreter.
"""

import os
import sys

os.environ["TRITON_INTERPRET"] = "1"

import torch
import triton
import triton.language
from safetensors.torch import load_file, save_file
from vllm import triton_utils

triton_utils.triton, triton_utils.tl = triton, triton.language  # which a CPU build replaces with placeholders

from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import ref_nvfp4_quant_dequant  # noqa: E402
from vllm.v1.attention.ops.int4_per_token_head import single_rht  # noqa: E402
from vllm.v1.attention.ops.triton_reshape_and_cache_flash import (  # noqa: E402
    triton_reshape_and_cache_flash_per_token_head_quant as store,
)
from vllm.v1.kv_cache_interface import KVQuantMode  # noqa: E402

states = load_file(sys.argv[1])["states"]
tokens, heads, size = states.shape


def stored(mode, dtype, width):
    codes, scales = torch.zeros(2, 1, tokens, heads, width, dtype=dtype), torch.zeros(2, 1, tokens, heads)
    store(states, states, *codes, *scales, torch.arange(tokens), kv_quant_mode=mode)
    return codes[0, 0], scales[0, 0, ..., None]


int8, int8_scales = stored(KVQuantMode.INT8_PER_TOKEN_HEAD, torch.int8, size)
int4, packed = stored(KVQuantMode.INT4_PER_TOKEN_HEAD, torch.uint8, size // 2)
zeros, scales = packed.view(torch.int32) & 15, (packed.view(torch.int32) & -16).view(torch.float32)
turned = (torch.stack([int4 & 15, int4 >> 4], dim=-1).flatten(-2).float() - zeros) * scales
results = {
    "int8": int8 * int8_scales,
    "int4": single_rht(turned, inverse=True) / (size & -size),
    "nvfp4": ref_nvfp4_quant_dequant(states.flatten(0, 1), torch.ones(1), 16).view_as(states),
    "fp8": states.clamp(-448, 448).to(torch.float8_e4m3fn).float(),
}
save_file({name: tensor.contiguous() for name, tensor in results.items()}, sys.argv[1])
