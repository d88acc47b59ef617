"""Weights in AWQ, GPTQ, NVFP4 and MXFP4, unpacked by compressed-tensors and by transformers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_ENDINGS = {
    ".qweight": (".qzeros", ".scales", ".g_idx"),  # AutoAWQ and GPTQModel
    ".weight_packed": (".weight_scale", ".weight_global_scale"),  # compressed-tensors
    ".weight": (".weight_scale", ".weight_scale_2"),  # ModelOpt
    "_blocks": ("_scales",),  # gpt-oss
}
"""What the stored name of the codes ends in, and those of the tensors that go with them."""


def packed_weights(types: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """For each weight in one of these formats, by its unquantized name: its stored names, by their endings."""
    found = {}
    for key, dtype in types.items():
        for ending, others in _ENDINGS.items():
            if key.endswith(ending) and (dtype == "U8" or ending == ".qweight"):
                stem = key.removesuffix(ending)
                parts = {part: stem + part for part in (ending, *others) if stem + part in types}
                found[stem if ending == "_blocks" else f"{stem}.weight"] = parts
    return found


def dequantized(parts: Mapping[str, Tensor], stated: Mapping[str, Any]) -> Tensor:
    """In float32. `stated` is the checkpoint's quantization config."""
    if "_blocks" in parts:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        experts: Tensor = convert_moe_packed_tensors(parts["_blocks"], parts["_scales"], dtype=torch.float32)
        return experts
    if ".qweight" not in parts:
        return _fp4(parts)
    return _awq(parts) if str(stated["quant_method"]).lower() == "awq" else _gptq(parts, stated)


def _fp4(parts: Mapping[str, Tensor]) -> Tensor:
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    codes, scale = parts[".weight_packed" if ".weight_packed" in parts else ".weight"], parts[".weight_scale"]
    scale = (decompress_mx_scale(scale) if scale.dtype == torch.uint8 else scale).float()
    scale = scale * parts.get(".weight_scale_2", 1) / parts.get(".weight_global_scale", 1)
    rows = codes.flatten(0, -2)
    values: Tensor = unpack_fp4_from_uint8(rows, len(rows), 2 * rows.shape[1], torch.float32)
    return values.view(*scale.shape, -1).mul_(scale[..., None]).flatten(-2)


def _awq(parts: Mapping[str, Tensor]) -> Tensor:
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter

    unpacked = AutoAWQConverter.unpack_awq(parts[".qweight"], parts[".qzeros"], 4)
    codes, zeros = (values & 15 for values in AutoAWQConverter.reverse_awq_order(*unpacked, 4))
    return _scaled(codes, zeros, parts[".scales"], None)


def _gptq(parts: Mapping[str, Tensor], stated: Mapping[str, Any]) -> Tensor:
    """Its words are laid out as compressed-tensors' are. The first version stores each zero point less one."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    words, scales = parts[".qweight"], parts[".scales"]
    bits = 32 * parts[".qzeros"].shape[1] // scales.shape[1]
    codes = unpack_from_int32(words, bits, torch.Size([32 * len(words) // bits, words.shape[1]]), packed_dim=0)
    zeros = unpack_from_int32(parts[".qzeros"], bits, scales.shape).float()
    if stated.get("checkpoint_format", stated.get("format")) != "gptq_v2":
        half = 1 << bits - 1
        zeros = (zeros + half + 1) % (2 * half) - half
    return _scaled(codes, zeros, scales, parts.get(".g_idx"))


def _scaled(codes: Tensor, zeros: Tensor, scales: Tensor, groups: Tensor | None) -> Tensor:
    """Both formats store a weight transposed, with a zero point and a scale for each group of inputs."""
    groups = torch.arange(len(codes)) // (len(codes) // len(scales)) if groups is None else groups.long()
    return codes.float().sub_(zeros.float()[groups]).mul_(scales.float()[groups]).T.contiguous()
