"""OpenVINO with int8 weights, through optimum-intel, in the same loop as transformers."""

import json
import sys
from pathlib import Path

from caption_transformers import caption_all
from optimum.intel import OVModelForVisualCausalLM, OVWeightQuantizationConfig

job = json.loads(sys.argv[1])
if not Path(job["exported"], "config.json").exists():
    weights = OVWeightQuantizationConfig(bits=8)
    OVModelForVisualCausalLM.from_pretrained(job["model"], export=True, quantization_config=weights).save_pretrained(
        job["exported"]
    )
caption_all(OVModelForVisualCausalLM.from_pretrained(job["exported"]), job)
