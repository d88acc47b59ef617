"""Captioners whose processor is unlike the others'."""

import pytest
import torch
import transformers as tf
from PIL import Image

from mmtool import core
from tests import tiny
from tests.helpers import SAMPLES


def vit_gpt2():
    text = tf.GPT2Config(vocab_size=tiny.VOCABULARY, n_embd=32, n_layer=1, n_head=2, eos_token_id=tiny.EOS)
    config = tf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(tf.ViTConfig(**tiny.TOWER), text)
    config.decoder_start_token_id, config.pad_token_id = tiny.BOS, tiny.PAD
    images = tf.ViTImageProcessor(size={"height": 56, "width": 56})
    return config, [images, tiny.tokenizer()], lambda image: images(image, return_tensors="pt")


def got_ocr2():
    words = tiny.tokenizer()
    words.add_special_tokens(
        {"additional_special_tokens": ["<imgpad>", "<img>", "</img>", "<|im_start|>", "<|im_end|>"]}
    )
    tower = {"hidden_size": 16, "output_channels": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "mlp_dim": 16}
    config = tf.GotOcr2Config(
        text_config={**tiny.TEXT, "vocab_size": len(words), "model_type": "qwen2"},
        vision_config=tower | {"global_attn_indexes": []},
        image_token_index=words.convert_tokens_to_ids("<imgpad>"),
    )
    processor = tf.GotOcr2Processor(tf.GotOcr2ImageProcessor(size={"height": 1024, "width": 1024}), words)
    return config, [processor], lambda image: processor(image, return_tensors="pt")


@pytest.mark.parametrize("build", [vit_gpt2, got_ocr2])
def test_its_caption_equals_that_of_generate(build):
    config, parts, inputs_of = build()
    model = tiny.random_model(tf.AutoModelForImageTextToText, config, 0).eval()
    model.get_output_embeddings().weight.data[: len(tiny.CONTROLS)] = 0
    for part in model, *parts:
        part.save_pretrained("model")
    job = {"prompt": "", "max_new_tokens": 4, "precision": "float32", "stop_on_loop": False}
    (row,) = core.caption(SAMPLES / "coffee.png", None, model="./model", **job).rows
    with torch.inference_mode():
        ids = model.generate(**inputs_of(Image.open(SAMPLES / "coffee.png")), max_new_tokens=4, do_sample=False)
    assert row["caption"] == tiny.tokenizer().decode(ids[0, -4:], skip_special_tokens=True).strip()
