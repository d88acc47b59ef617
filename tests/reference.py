"""Independent answers from transformers' own processor and `generate`."""

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

NO_ANSWER = (None, None, None)
"""An empty answer is an error row."""


class Reference:
    def __init__(self, model):
        self.processor = AutoProcessor.from_pretrained(model)
        self.model = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)

    def inputs(self, images, prompt, system=None, **options):
        turns = [{"role": "system", "content": [{"type": "text", "text": system}]}] if system else []
        content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": prompt}]
        return self.processor.apply_chat_template(
            [*turns, {"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=options,
        )

    def bare_inputs(self, image, text):
        return self.processor(text=text, images=[image], return_tensors="pt")

    def tokens(self, inputs, max_new_tokens, **options):
        output = self.model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, **options)
        return output[0, 1 if self.model.config.is_encoder_decoder else inputs["input_ids"].shape[1] :].tolist()

    def answer(self, inputs, max_new_tokens, **options):
        """The `caption`, `finish` and `tokens` that mmtool should write."""
        tokens = self.tokens(inputs, max_new_tokens, **options)
        stops = self.model.generation_config.eos_token_id
        stopped = tokens[-1] in (stops if isinstance(stops, list) else [stops])
        tokens = tokens[:-1] if stopped else tokens
        text = self.processor.decode(tokens, skip_special_tokens=True).strip()
        return (text, "stop" if stopped else "length", len(tokens)) if text else NO_ANSWER


def answer_of(row):
    return row["caption"], row["finish"], row["tokens"]
