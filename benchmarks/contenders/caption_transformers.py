"""Batched `generate` one view an image, as a careful user would write it."""

import io
import json
import sys
import time

import torch
from PIL import Image, ImageCms, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor


def load(path):
    """Upright and in sRGB, as mmtool gives it to the model. Five of the shared photos have another profile."""
    image = ImageOps.exif_transpose(Image.open(path))
    profile = io.BytesIO(image.info.get("icc_profile", b""))
    if image.mode == "RGB" and profile.getvalue() and "sRGB" not in ImageCms.getProfileDescription(profile):
        profile.seek(0)
        return ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"))
    return image.convert("RGB")


def caption_all(model, job):
    processor = AutoProcessor.from_pretrained(job["model"])
    processor.tokenizer.padding_side = "left"
    processor.image_processor.do_image_splitting = False
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": job["prompt"]}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    captions, tokens, start = [], 0, time.monotonic()
    for first in range(0, len(job["photos"]), job["batch"]):
        paths = job["photos"][first : first + job["batch"]]
        images = [[load(path)] for path in paths]
        inputs = processor(text=[text] * len(images), images=images, padding=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=job["tokens"], do_sample=False)
        answers = output[:, inputs["input_ids"].shape[1] :]
        captions += processor.batch_decode(answers, skip_special_tokens=True)
        tokens += int((~torch.isin(answers, torch.tensor(processor.tokenizer.all_special_ids))).sum())
    timing = {"began": start, "seconds": time.monotonic() - start}
    print(json.dumps({**timing, "tokens": tokens, "captions": [text.strip() for text in captions]}))


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    caption_all(AutoModelForImageTextToText.from_pretrained(job["model"], dtype=job["precision"]), job)
