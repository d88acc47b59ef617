"""Resident memory around loading a model, in bytes."""

import json
import sys

import torch

from mmtool.core.compute.backends import host
from mmtool.core.compute.hardware import Hardware
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.registry.caption_family import CaptionFamily
from mmtool.core.registry.registry import registry
from mmtool.models.prithvi.family import Prithvi

job = json.loads(sys.argv[1])
checkpoint, runtime = ModelChoice(job["model"]).find(), Hardware("cpu").runtime(job["precision"])
host.keep_freed_memory()
kind = Prithvi if job["segments"] else registry.family_for(checkpoint, CaptionFamily)
family = kind(checkpoint) if job["segments"] else kind(checkpoint, "low")
weights = family.weight_bytes(runtime).resident  # this also imports the model's classes
imports = host.used_memory()
host.reset_peak_memory()
family.load(runtime)
if job["segments"] and job["precision"] == "int8":  # it is packed at its first tile, here a small one
    family.tile = 32
    torch.inference_mode()(family.predict)([family.process_raster(family.dummy_input())])
print(json.dumps({"weights": weights, "peak": host.peak_memory() - imports, "after": host.used_memory() - imports}))
