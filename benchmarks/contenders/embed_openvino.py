"""OpenVINO in static int8, an image a request, with the throughput hint and an asynchronous queue."""

import json
import sys
import time
from pathlib import Path

import openvino
from caption_transformers import load
from transformers import AutoImageProcessor

job = json.loads(sys.argv[1])
processor, exported = AutoImageProcessor.from_pretrained(job["model"], use_fast=False), Path(job["exported"])


def pixels_of(path):
    return processor(load(path), return_tensors="np")["pixel_values"]


if not exported.exists():
    import nncf
    import torch
    from transformers import SiglipVisionModel

    tower = SiglipVisionModel.from_pretrained(job["model"], torchscript=True).eval()
    example = torch.from_numpy(pixels_of(job["photos"][0]))
    converted = openvino.convert_model(tower, example_input=example, input=[list(example.shape)])
    calibration = nncf.Dataset(job["calibration"], pixels_of)
    openvino.save_model(nncf.quantize(converted, calibration, model_type=nncf.ModelType.TRANSFORMER), exported)

queue = openvino.AsyncInferQueue(openvino.compile_model(exported, "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"}))
vectors, start = [None] * len(job["photos"]), time.monotonic()
queue.set_callback(lambda request, number: vectors.__setitem__(number, request.get_output_tensor(1).data[0].tolist()))
for number, photo in enumerate(job["photos"]):
    queue.start_async([pixels_of(photo)], number)
queue.wait_all()
print(json.dumps({"began": start, "seconds": time.monotonic() - start, "vectors": vectors}))
