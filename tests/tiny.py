"""Tiny random checkpoints of real architectures, with real processors."""

import string

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONTROLS = ["<pad>", "<s>", "</s>", "<image>", "<video>", "<boi>", "<eoi>", "<turn>"]
PAD, BOS, EOS, IMAGE, VIDEO, BOI, EOI, TURN = range(len(CONTROLS))
VOCABULARY = len(CONTROLS) + 256

TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 56,
    "patch_size": 14,
}
SEEDS = {"llava": 5, "llava_scaled_rope": 5, "qwen3_vl": 6, "smolvlm": 4, "llava_next": 1}
"""Where seed 0 gives captions that are empty, or too alike to test with."""
QWEN_IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": BOI, "vision_end_token_id": EOI}


def tokenizer(**named):
    words = [*CONTROLS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(CONTROLS)
    named = {"image_token": "<image>", "video_token": "<video>", **named}
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>", extra_special_tokens=named
    )


def template(image, video="", ending=""):
    return (
        "<s>{% for m in messages %}<turn>{{ m.role }}:{% for c in m.content %}"
        "{% if c.type == 'image' %}" + image + "{% elif c.type == 'video' %}" + video + "{% else %}{{ c.text }}"
        "{% endif %}{% endfor %}{% endfor %}{% if add_generation_prompt %}<turn>assistant:" + ending + "{% endif %}"
    )


def llava(text=None, config=tf.LlavaConfig, processor=tf.LlavaProcessor, images=tf.CLIPImageProcessor, **tiling):
    return config(
        text_config=text or tf.LlamaConfig(**TEXT),
        vision_config=tf.CLIPVisionConfig(**TOWER),
        image_token_index=IMAGE,
        **tiling,
    ), processor(
        images(size={"shortest_edge": 56}, crop_size={"height": 56, "width": 56}, **tiling),
        tokenizer(),
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template("<image>"),
    )


def llava_next():
    parts = (tf.LlavaNextConfig, tf.LlavaNextProcessor, tf.LlavaNextImageProcessor)
    return llava(None, *parts, image_grid_pinpoints=[[56, 112], [112, 56]])


def llava_scaled_rope():
    return llava(tf.LlamaConfig(**TEXT, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}))


def gemma3():
    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    config = tf.Gemma3Config(
        text_config={**TEXT, "head_dim": 16, "sliding_window": 24, "layer_types": layers, "query_pre_attn_scalar": 16},
        vision_config={**TOWER, "vision_use_head": False},
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
        boi_token_index=BOI,
        eoi_token_index=EOI,
        tie_word_embeddings=False,
    )
    images = tf.Gemma3ImageProcessor(size={"height": 56, "width": 56})
    words = tokenizer(boi_token="<boi>", eoi_token="<eoi>")
    return config, tf.Gemma3Processor(images, words, chat_template=template("<boi>"), image_seq_length=4)


def qwen_processor(processor, videos, patch, ending=""):
    sizes = {"size": {"shortest_edge": 56 * 56, "longest_edge": 160 * 160}, "patch_size": patch}
    words = tokenizer(vision_start_token="<boi>", vision_end_token="<eoi>")
    chat = template("<boi><image><eoi>", "<boi><video><eoi>", ending)
    return processor(tf.Qwen2VLImageProcessor(**sizes), words, videos(**sizes), chat_template=chat)


def qwen_text(**more):
    return {**TEXT, **more, "rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [2, 2, 2]}}


def qwen2_5_vl():
    tower = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 48}
    config = tf.Qwen2_5_VLConfig(
        text_config=qwen_text(), vision_config={**tower, "fullatt_block_indexes": [1]}, **QWEN_IDS
    )
    return config, qwen_processor(tf.Qwen2_5_VLProcessor, tf.Qwen2VLVideoProcessor, 14)


def qwen3_vl():
    tower = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 48}
    tower |= {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 64}
    config = tf.Qwen3VLConfig(text_config=qwen_text(head_dim=12), vision_config=tower, **QWEN_IDS)
    return config, qwen_processor(tf.Qwen3VLProcessor, tf.Qwen3VLVideoProcessor, 16)


def qwen3_vl_thinking():
    """As Qwen3-VL's Thinking models: the template opens the reasoning, and has no switch."""
    config, _ = qwen3_vl()
    return thinking(config, qwen_processor(tf.Qwen3VLProcessor, tf.Qwen3VLVideoProcessor, 16, "<think>\n"))


def qwen3_5_plain():
    """A hybrid, so it takes the general path."""
    linear = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
    text = qwen_text(head_dim=48, layer_types=["linear_attention", "full_attention", "full_attention"], **linear)
    tower = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 48}
    config = tf.Qwen3_5Config(
        text_config=text | {"linear_num_value_heads": 4},
        vision_config=tower | {"num_position_embeddings": 64},
        **QWEN_IDS,
    )
    return config, qwen_processor(tf.Qwen3VLProcessor, tf.Qwen3VLVideoProcessor, 16)


def qwen3_5():
    """It thinks unless it is told not to."""
    config, _ = qwen3_5_plain()
    ending = "<think>\n{% if enable_thinking is defined and not enable_thinking %}\n</think>\n\n{% endif %}"
    return thinking(config, qwen_processor(tf.Qwen3VLProcessor, tf.Qwen3VLVideoProcessor, 16, ending))


def thinking(config, processor):
    processor.tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    config.text_config.vocab_size = len(processor.tokenizer)
    return config, processor


def joycaption():
    """LLaVA with SigLIP. Its template takes a string, and puts the image in itself."""
    tower = tf.SiglipVisionConfig(**TOWER)
    full = {"vision_feature_select_strategy": "full"}
    config = tf.LlavaConfig(text_config=tf.LlamaConfig(**TEXT), vision_config=tower, image_token_index=IMAGE, **full)
    chat = (
        "<s>{% for m in messages %}<turn>{{ m.role }}:{% if m.role == 'user' %}<boi><image><eoi>"
        "{{ m.content.replace('<image>', '').lstrip() }}{% else %}{{ m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
    )
    images = tf.SiglipImageProcessor(size={"height": 56, "width": 56})
    return config, tf.LlavaProcessor(images, tokenizer(), patch_size=14, chat_template=chat, **full)


def florence2():
    words = tokenizer()
    words.add_tokens([f"<loc_{number}>" for number in range(20)], special_tokens=True)
    halves = {"layers": 2, "attention_heads": 4, "ffn_dim": 64}
    text = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in halves.items()}
    text |= {name: TEXT[name] for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
    tower = {"depths": [1] * 4, "embed_dim": [8, 16, 16, 32], "num_heads": [2] * 4, "num_groups": [2] * 4}
    config = tf.Florence2Config(
        text_config=tf.BartConfig(vocab_size=len(words), d_model=48, tie_word_embeddings=False, **text),
        vision_config=tower | {"projection_dim": 48, "window_size": 4},
        image_token_id=IMAGE,
        tie_word_embeddings=False,
    )
    images = tf.CLIPImageProcessor(size={"height": 64, "width": 64}, do_center_crop=False, image_seq_length=5)
    return config, tf.Florence2Processor(images, words)


def blip2():
    """It has no chat template, and its processor adds the image token."""
    bridge = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = tf.Blip2Config(
        vision_config=TOWER,
        qformer_config=bridge,
        text_config=tf.LlamaConfig(**TEXT),
        num_query_tokens=4,
        image_token_index=IMAGE,
    )
    images = tf.BlipImageProcessor(size={"height": 56, "width": 56})
    words = tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer().backend_tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
    return config, tf.Blip2Processor(images, words, num_query_tokens=4)


def smolvlm():
    words = tokenizer()
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    words.add_tokens(["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles], special_tokens=True)
    text = tf.LlamaConfig(**TEXT | {"vocab_size": len(words)})
    config = tf.SmolVLMConfig(text_config=text, vision_config=TOWER, image_token_id=IMAGE, pad_token_id=PAD)
    images = tf.SmolVLMImageProcessor(size={"longest_edge": 112}, max_image_size={"longest_edge": 56})
    videos = tf.SmolVLMVideoProcessor(size={"longest_edge": 112}, max_image_size={"longest_edge": 56})
    return config, tf.SmolVLMProcessor(images, words, videos, image_seq_len=4, chat_template=template("<image>"))


def smolvlm_wide():
    """Its layers are large enough to get tuned kernels."""
    config, processor = smolvlm()
    config.vision_config.update(
        {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "image_size": 224}
    )
    config.text_config.update({"hidden_size": 256, "intermediate_size": 512, "head_dim": 64})
    config.scale_factor = 8
    processor.image_processor = tf.SmolVLMImageProcessor(
        size={"longest_edge": 448}, max_image_size={"longest_edge": 224}
    )
    return config, processor


def llava_partial_rope():
    rope = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5}
    return llava(tf.Phi3Config(**TEXT | {"hidden_size": 64}, rope_parameters=rope))


def idefics3():
    config, processor = smolvlm()
    parts = {"text_config": config.text_config, "vision_config": TOWER, "image_token_id": IMAGE, "pad_token_id": PAD}
    images = tf.Idefics3ImageProcessor(size={"longest_edge": 112}, max_image_size={"longest_edge": 56})
    options = {"image_seq_len": 4, "chat_template": template("<image>")}
    return tf.Idefics3Config(**parts), tf.Idefics3Processor(images, processor.tokenizer, **options)


def random_model(auto_class, config, seed=0):
    """Weights large enough that every token depends on the image and on the positions."""
    torch.manual_seed(seed)  # some vectors are drawn as the model is built
    model = auto_class.from_config(config)
    torch.manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, 1.5 / parameter[0].numel() ** 0.5)
    return model


def save(name, folder):
    config, processor = globals()[name]()
    model = random_model(tf.AutoModelForImageTextToText, config, SEEDS.get(name, 0))
    with torch.no_grad():  # favour letters, so that captions are readable
        letters = processor.tokenizer.convert_tokens_to_ids(list(string.ascii_letters))
        head = model.get_output_embeddings().weight
        head[[*letters, EOS]] *= 4
        head[VOCABULARY:] *= 4 if name == "florence2" else 1  # its places
        head[-1] *= {"qwen3_vl_thinking": 7, "qwen3_5": 4}.get(name, 1)  # the end of their reasoning
    # Several stop tokens make answers end at different lengths. Qwen2.5-VL ships with a repetition penalty.
    penalty = 1.05 if name == "qwen2_5_vl" else 1.0
    model.generation_config = tf.GenerationConfig(
        eos_token_id=[EOS, *letters[:2]], pad_token_id=PAD, repetition_penalty=penalty
    )
    if name == "florence2":
        model.generation_config.update(decoder_start_token_id=EOS, forced_bos_token_id=BOS, no_repeat_ngram_size=3)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


LANGUAGE = {
    "llama": lambda: tf.LlamaConfig(**TEXT, tie_word_embeddings=True),
    "qwen3": lambda: tf.Qwen3Config(**TEXT, head_dim=16),
    "gemma3_text": lambda: gemma3()[0].text_config,
    "gemma2": lambda: tf.Gemma2Config(**TEXT, head_dim=16, sliding_window=8, final_logit_softcapping=2.0),
    "gpt2": lambda: tf.GPT2Config(
        vocab_size=VOCABULARY, n_embd=48, n_layer=3, n_head=4, bos_token_id=BOS, eos_token_id=EOS
    ),
    "lfm2": lambda: tf.Lfm2Config(**TEXT, layer_types=["conv", "full_attention", "conv"], block_multiple_of=16),
    "qwen3_next": lambda: tf.Qwen3NextConfig(
        **TEXT,
        head_dim=16,
        layer_types=["linear_attention", "full_attention", "linear_attention"],
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=16,
    ),
    "cohere": lambda: tf.CohereConfig(**TEXT, logit_scale=1.0),  # RoPE turns neighbouring channels
    "glm4": lambda: tf.Glm4Config(**TEXT, head_dim=16),  # and only half of them
    "gptj": lambda: tf.GPTJConfig(
        vocab_size=VOCABULARY, n_embd=48, n_layer=2, n_head=4, rotary_dim=8, eos_token_id=EOS
    ),
    "deepseek_v3": lambda: tf.DeepseekV3Config(
        **TEXT | {"num_key_value_heads": 4},
        **dict.fromkeys(["q_lora_rank", "qk_nope_head_dim", "v_head_dim", "moe_intermediate_size"], 16),
        **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
        kv_lora_rank=32,
        qk_rope_head_dim=8,
        n_routed_experts=4,
        num_experts_per_tok=2,
    ),
    "gemma3n_text": lambda: tf.Gemma3nTextConfig(
        **TEXT | {"num_hidden_layers": 5},
        head_dim=16,
        sliding_window=8,
        layer_types=["sliding_attention", "sliding_attention", "full_attention", "sliding_attention", "full_attention"],
        num_kv_shared_layers=2,
        vocab_size_per_layer_input=VOCABULARY,
        hidden_size_per_layer_input=8,
        laurel_rank=4,
        activation_sparsity_pattern=[0.0] * 5,
    ),
    "mamba": lambda: tf.MambaConfig(vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=2),
}


def save_language_model(name, folder):
    random_model(tf.AutoModelForCausalLM, LANGUAGE[name]()).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
