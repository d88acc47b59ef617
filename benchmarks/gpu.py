"""Captioning speed on random weights at SmolVLM-500M's sizes, beside batched `generate`. It downloads nothing."""

import argparse
import sys
import tempfile
import time

import numpy as np
import torch
import transformers as tf
from harness import HERE, print_header, print_row
from PIL import Image

from mmtool.core import caption

sys.path.append(str(HERE.parent))
from tests import tiny

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cuda")
parser.add_argument("--precision", default="bfloat16")
parser.add_argument("--images", type=int, default=1024)
parser.add_argument("--tokens", type=int, default=128)
parser.add_argument("--batches", type=int, nargs="+", default=[64, 256])
options = parser.parse_args()
if options.device.startswith("cuda") and not torch.cuda.is_available():
    raise SystemExit("torch sees no CUDA device.")


def save_model(folder):
    config, processor = tiny.smolvlm()
    text = {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32, "vocab_size": 49280, "head_dim": 64}
    config.text_config.update(text | {"num_attention_heads": 15, "num_key_value_heads": 5})
    tower = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    config.vision_config.update(tower | {"image_size": 512, "patch_size": 16})
    config.scale_factor, processor.image_seq_len = 4, 64
    processor.image_processor = tf.SmolVLMImageProcessor(max_image_size={"longest_edge": 512}, do_image_splitting=False)
    model = tf.AutoModelForImageTextToText.from_config(config, dtype=getattr(torch, options.precision))
    model.lm_head.weight.data[tiny.EOS] = 0  # so that every answer runs to the limit
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def generate_all(model, processor, images, batch):
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe."}]}
    text, start = processor.apply_chat_template([turn], add_generation_prompt=True), time.perf_counter()
    for first in range(0, len(images), batch):
        some = [[image] for image in images[first : first + batch]]
        inputs = processor(text=[text] * len(some), images=some, return_tensors="pt").to(model.device, model.dtype)
        model.generate(**inputs, max_new_tokens=options.tokens, do_sample=False).cpu()
    return time.perf_counter() - start


random = np.random.default_rng(0)
images = [Image.fromarray(random.integers(0, 256, (480, 640, 3), np.uint8)) for _ in range(options.images)]
with tempfile.TemporaryDirectory() as folder:
    model, processor = save_model(folder)
    hardware = {"device": options.device, "precision": options.precision}
    ours = caption(images, None, model=folder, prompt="Describe.", max_new_tokens=options.tokens, **hardware).seconds
    print_header(f"{options.device}, {options.precision}", "Contender", "Images/s", "mmtool's lead")
    print_row("mmtool", f"{len(images) / ours:.2f}", "")
    for batch in options.batches:
        theirs = generate_all(model.to(options.device).eval(), processor, images, batch)
        print_row(f"transformers, batch {batch}", f"{len(images) / theirs:.2f}", f"{theirs / ours:.2f}x")
