"""Tiny random encoders, and near-duplicates of photos."""

import torch
import transformers as tf
from PIL import Image, ImageEnhance

from tests import tiny

_TEXT = {name: value for name, value in tiny.TEXT.items() if name != "num_key_value_heads"}
_TEXT |= {"max_position_embeddings": 24, "hidden_size": 32}
_SQUARE, _CROP = {"height": 56, "width": 56}, {"size": {"shortest_edge": 60}, "crop_size": 56}
_DINO = {name: value for name, value in tiny.TOWER.items() if name != "intermediate_size"}

ENCODERS = {
    "siglip": lambda: (
        tf.SiglipConfig(text_config=_TEXT, vision_config=tiny.TOWER),
        tf.SiglipImageProcessor(size=_SQUARE),
    ),
    "clip": lambda: (
        tf.CLIPConfig(text_config=_TEXT, vision_config=tiny.TOWER, projection_dim=20),
        tf.CLIPImageProcessor(**_CROP),
    ),
    "dinov2": lambda: (tf.Dinov2Config(**_DINO), tf.BitImageProcessor(**_CROP)),
    "dinov2_swiglu": lambda: (tf.Dinov2Config(**_DINO, use_swiglu_ffn=True), tf.BitImageProcessor(**_CROP)),
    "siglip2_naflex": lambda: (
        tf.Siglip2Config(text_config=_TEXT, vision_config=_DINO | {"num_patches": 16, "intermediate_size": 48}),
        tf.Siglip2ImageProcessor(patch_size=14, max_num_patches=16),
    ),
    "vit": lambda: (tf.ViTConfig(**tiny.TOWER), tf.ViTImageProcessor(size=_SQUARE)),
    "resnet": lambda: (
        tf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 24], depths=[1, 1]),
        tf.ConvNextImageProcessor(size={"shortest_edge": 56}),
    ),
}


def save_encoder(name, folder):
    from tokenizers.processors import TemplateProcessing

    config, images = ENCODERS[name]()
    torch.manual_seed(0)
    model = (tf.AutoModelForImageClassification if name == "vit" else tf.AutoModel).from_config(config)
    for key, parameter in model.named_parameters():
        if "lambda1" in key or key.endswith("bias"):
            parameter.data += 0.3 * torch.randn_like(parameter) * (1 if "lambda1" in key else 0.05)
    model.save_pretrained(folder), images.save_pretrained(folder)
    if hasattr(config, "text_config"):
        words = tiny.tokenizer()
        words.backend_tokenizer.post_processor = TemplateProcessing("$A </s>", special_tokens=[("</s>", tiny.EOS)])
        words.save_pretrained(folder)


def _cropped(image, left, right):
    return image.crop((*(int(side * left) for side in image.size), *(int(side * (1 - right)) for side in image.size)))


COPIES = {
    "halved": lambda image: image.reduce(2),
    "quality 30": lambda image: image,
    "cropped evenly": lambda image: _cropped(image, 0.05, 0.05),
    "cropped at a corner": lambda image: _cropped(image, 0.1, 0),
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
}
"""Each crop takes a tenth of the width and of the height."""


def save_copies(photos, folder):
    """A folder for each photo, in which the original has the largest file."""
    for photo in photos:
        (folder / photo.stem).mkdir(parents=True)
        image = Image.open(photo).convert("RGB")
        image.save(folder / photo.stem / "original.jpg", quality=98)
        for kind, change in COPIES.items():
            change(image).save(folder / photo.stem / f"{kind}.jpg", quality=30 if kind == "quality 30" else 85)
