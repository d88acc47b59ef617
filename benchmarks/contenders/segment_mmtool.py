"""The time of some 512 px tiles in mmtool's model alone, after one to warm up."""

import json
import sys
import time

import torch

from mmtool.core.compute.hardware import Hardware
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.models.prithvi.family import Prithvi

job = json.loads(sys.argv[1])
family = Prithvi(ModelChoice(job["model"]).find())
family.load(Hardware("cpu").runtime(job["precision"]))
tile = family.process_raster(family.dummy_input())
tile.pixels.normal_()
with torch.inference_mode():
    family.predict([tile])
    began = time.monotonic()
    for _ in range(job["tiles"]):
        family.predict([tile])
print(json.dumps({"began": began, "seconds": time.monotonic() - began}))
