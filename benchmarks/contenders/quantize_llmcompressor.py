"""llm-compressor writes a tiny checkpoint in each format, and calibrates the cache of what that decompresses to."""

import json
import sys
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.awq import AWQModifier
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

torch.Tensor.pin_memory = lambda tensor: tensor  # its AWQ asks for that without a GPU too
job = json.loads(sys.argv[1])
ids = json.loads(Path(job["ids"]).read_text())["input_ids"]
data = {
    "dataset": Dataset.from_dict({"input_ids": ids, "attention_mask": [[1] * len(row) for row in ids]}),
    "num_calibration_samples": len(ids),
    "max_seq_length": len(ids[0]),
}
linears = {"targets": ["Linear"], "ignore": ["lm_head"]}
recipes = {
    "AWQ": AWQModifier(scheme="W4A16_ASYM", **linears),
    "GPTQ": GPTQModifier(scheme="W4A16", **linears),
    "NVFP4": QuantizationModifier(scheme="NVFP4A16", **linears),
    "MXFP4": QuantizationModifier(scheme="MXFP4A16", **linears),
}
cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "observer": "static_minmax"}


def plain():
    return AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)


def decompressed(folder):
    stated = QuantizationConfig.model_validate(json.loads((folder / "config.json").read_text())["quantization_config"])
    compressor, (scheme,) = BaseCompressor.get_value_from_registry(stated.format), stated.config_groups.values()
    model, stored = plain(), load_file(folder / "model.safetensors")
    for name, parameter in model.named_parameters():
        module = name.removesuffix("weight")
        parts = {key.removeprefix(module): tensor for key, tensor in stored.items() if key.startswith(module)}
        parameter.data.copy_((compressor.decompress(parts, scheme) if "weight_packed" in parts else parts)["weight"])
    return model


scales = {}
for name, recipe in recipes.items():
    oneshot(model=plain(), recipe=recipe, output_dir=str(folder := Path(job["output"], name)), **data)
    oneshot(
        model=(model := decompressed(folder)),
        recipe=QuantizationModifier(kv_cache_scheme=cache),
        pipeline="basic",
        **data,
    )
    scales[name] = [float(getattr(layer.self_attn, f"{kind}_scale")) for kind in "kv" for layer in model.model.layers]
print(json.dumps(scales))
