"""OpenVINO with int8 weights, through optimum-intel, in the same loop as transformers.

With `calibration`, the vision tower is also quantized statically on those images, which is OpenVINO's own advice.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import nncf
import openvino
from caption_transformers import caption_all, load
from optimum.intel import OVModelForVisualCausalLM, OVWeightQuantizationConfig
from transformers import AutoProcessor

TOWER = "openvino_vision_embeddings_model.xml"


def quantize_tower(job, folder):
    with tempfile.TemporaryDirectory() as scratch:
        model = OVModelForVisualCausalLM.from_pretrained(job["model"], export=True, load_in_8bit=False)
        model.save_pretrained(scratch)
        processor, examples = AutoProcessor.from_pretrained(job["model"]), []
        processor.image_processor.do_image_splitting = False
        model.vision_embeddings.compile()
        run = model.vision_embeddings.request
        model.vision_embeddings.request = lambda inputs, **options: (examples.append(inputs), run(inputs, **options))[1]
        for path in job["calibration"]:
            inputs = processor(text=["<image>"], images=[[load(path)]], return_tensors="pt")
            model.generate(**inputs, max_new_tokens=1)
        tower = openvino.Core().read_model(Path(scratch, TOWER))
        quantized = nncf.quantize(tower, nncf.Dataset(examples), model_type=nncf.ModelType.TRANSFORMER)
        openvino.save_model(quantized, folder / TOWER)


job = json.loads(sys.argv[1])
exported = Path(job["exported"])
if not (exported / "config.json").exists():
    weights = OVWeightQuantizationConfig(bits=8)
    OVModelForVisualCausalLM.from_pretrained(job["model"], export=True, quantization_config=weights).save_pretrained(
        exported
    )
if job.get("calibration"):
    dynamic, exported = exported, exported.with_name(f"{exported.name}-static")
    if not exported.exists():
        quantize_tower(job, draft := shutil.copytree(dynamic, exported.with_suffix(".draft"), dirs_exist_ok=True))
        draft.rename(exported)
# Under a cap, OpenVINO would still choose bfloat16 and VNNI by the CPU's flags, and then find no kernels for them.
without_them = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
capped = without_them if "ONEDNN_MAX_CPU_ISA" in os.environ else {}
caption_all(OVModelForVisualCausalLM.from_pretrained(exported, ov_config=capped), job)
