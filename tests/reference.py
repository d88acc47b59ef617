"""Independent answers from transformers' own processor and `generate`."""

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor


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

    def answer(self, inputs, max_new_tokens, **options):
        """The `caption`, `finish` and `tokens` that mmtool should write."""
        output = self.model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, **options)
        tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
        stops = self.model.generation_config.eos_token_id
        stopped = tokens[-1] in (stops if isinstance(stops, list) else [stops])
        tokens = tokens[:-1] if stopped else tokens
        text = self.processor.decode(tokens, skip_special_tokens=True).strip()
        return text, "stop" if stopped else "length", len(tokens)


def answer_of(row):
    return row["caption"], row["finish"], row["tokens"]
