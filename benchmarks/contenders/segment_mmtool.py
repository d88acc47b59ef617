"""The time of some 512 px tiles in mmtool's model alone, after one to warm up."""

import json
import sys
import time

import torch

from mmtool.core.compute.hardware import Hardware
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.registry.precision import resolve_model
from mmtool.core.registry.segment_family import Segmenter
from mmtool.models.prithvi.family import Prithvi

job = json.loads(sys.argv[1])
checkpoint, hardware = ModelChoice(job["model"]).find(), Hardware("cpu", job["precision"])
family, model = Prithvi(checkpoint), resolve_model(checkpoint, Segmenter, hardware, None)
family.load(hardware.runtime(model.precision))
tile = family.process_raster(family.dummy_input())
tile.pixels.normal_()
with torch.inference_mode():
    family.predict([tile])
    began = time.monotonic()
    for _ in range(job["tiles"]):
        family.predict([tile])
print(json.dumps({"began": began, "seconds": time.monotonic() - began, **model.settings()}))
