"""llm-compressor at its fastest: the basic pipeline, and an observer that keeps only the extremes."""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM

job = json.loads(sys.argv[1])
ids = json.loads(Path(job["ids"]).read_text())["input_ids"]
model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
scheme = {
    "num_bits": 8,
    "type": "float",
    "strategy": "tensor",
    "symmetric": True,
    "dynamic": False,
    "observer": "static_minmax",
}
oneshot(
    model=model,
    dataset=Dataset.from_dict({"input_ids": ids, "attention_mask": [[1] * len(row) for row in ids]}),
    recipe=QuantizationModifier(kv_cache_scheme=scheme),
    pipeline="basic",
    batch_size=job["batch"],
    num_calibration_samples=len(ids),
    max_seq_length=len(ids[0]),
    output_dir=job["output"],
)
print(json.dumps({"k_scale": [float(layer.self_attn.k_scale) for layer in model.model.layers]}))
