"""A Qwen3-VL of about 2B parameters, with random weights. No answer ends before the token limit."""

import sys

from harness import CACHE, HERE, measure

FOLDER = CACHE / "qwen3-vl-2b"


def qwen_model():
    if not (FOLDER / "tokenizer.json").exists():
        measure(sys.executable, __file__)  # in its own process, whose memory no later measurement inherits
    return FOLDER


def _save():
    import torch
    import transformers as tf

    sys.path.append(str(HERE.parent))
    from tests import tiny

    tower = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2048}
    text = {"num_hidden_layers": 28, "hidden_size": 2048, "intermediate_size": 6144, "vocab_size": 151936}
    text |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
    config = tf.Qwen3VLConfig(
        text_config=tiny.TEXT | text,
        vision_config=tower | {"deepstack_visual_indexes": [5, 11, 17]},
        tie_word_embeddings=True,
        **tiny.QWEN_IDS,
    )
    torch.manual_seed(0)
    model = tf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.lm_head.weight.data[: len(tiny.CONTROLS)] = 0
    model.save_pretrained(FOLDER)
    _, processor = tiny.qwen3_vl()
    # What --detail low allows, so that every contender sees the same pixels.
    processor.image_processor.size = type(processor.image_processor.size)(shortest_edge=256**2, longest_edge=512**2)
    # An id past the tokenizer's own would decode to nothing, and an empty answer is an error.
    processor.tokenizer.add_tokens([f" w{number}" for number in range(len(processor.tokenizer), text["vocab_size"])])
    processor.save_pretrained(FOLDER)


if __name__ == "__main__":
    _save()
