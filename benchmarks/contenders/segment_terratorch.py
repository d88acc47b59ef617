"""TerraTorch's model on whole chips, with nothing but what writing a mask needs. With `tiles`, the model alone."""

import json
import os
import sys
import time
from pathlib import Path

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import rasterio
import torch
import yaml
from terratorch.datamodules.sen1floods11 import MEANS, STDS
from terratorch.models import EncoderDecoderFactory

job = json.loads(sys.argv[1])
arguments = yaml.safe_load(Path(job["model"], "config.yaml").read_text())["model"]["init_args"]["model_args"]
model = EncoderDecoderFactory().build_model("segmentation", **arguments).eval()
state = torch.load(Path(job["model"], "model.pt"), weights_only=True, mmap=True)["state_dict"]
model.load_state_dict({key.removeprefix("model."): value for key, value in state.items()})
mean, std = (
    torch.tensor([table[band] for band in arguments["backbone_bands"]]).view(6, 1, 1) for table in (MEANS, STDS)
)
dtype = getattr(torch, job["precision"])
model.to(dtype)
torch.set_grad_enabled(False)
if "tiles" in job:
    batch = torch.randn(job["batch"], 6, 512, 512, dtype=dtype)
    model(batch)
    began = time.monotonic()
    for _ in range(job["tiles"] // job["batch"]):
        model(batch)
    print(json.dumps({"began": began, "seconds": time.monotonic() - began}))
for number, chip in enumerate(job.get("chips", [])):
    with rasterio.open(chip) as scene:
        pixels, profile = torch.tensor(scene.read([2, 3, 4, 9, 12, 13]) * 1e-4).float(), scene.profile
    classes = model(((pixels - mean) / std)[None].to(dtype)).output.argmax(1).byte()
    layout = profile | {"count": 1, "dtype": "uint8", "nodata": 255}
    with rasterio.open(Path(job["masks"], f"{number}.tif"), "w", **layout) as mask:
        mask.write(classes.numpy())
