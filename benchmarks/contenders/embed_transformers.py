"""transformers in batches."""

import json
import sys
import time

import torch
from caption_transformers import load
from transformers import AutoImageProcessor, AutoModel

job = json.loads(sys.argv[1])
processor = AutoImageProcessor.from_pretrained(job["model"])
model = AutoModel.from_pretrained(job["model"], dtype=job["precision"])
vectors, start = [], time.monotonic()
with torch.inference_mode():
    for first in range(0, len(job["photos"]), job["batch"]):
        inputs = processor(list(map(load, job["photos"][first : first + job["batch"]])), return_tensors="pt")
        vectors += model.get_image_features(**inputs.to(model.dtype)).pooler_output.float().tolist()
print(json.dumps({"began": start, "seconds": time.monotonic() - start, "vectors": vectors}))
