"""The time of one 512 px tile in mmtool's model alone."""

import json
import sys
import timeit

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
    print(json.dumps({"tile": min(timeit.repeat(lambda: family.predict([tile]), number=1, repeat=3))}))
