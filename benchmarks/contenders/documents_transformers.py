"""Batched `generate` over a PDF's pages, as the model card does it."""

import json
import sys

import pypdfium2
from transformers import AutoModelForImageTextToText, AutoProcessor

job = json.loads(sys.argv[1])
model = AutoModelForImageTextToText.from_pretrained(job["model"], dtype=job["precision"])
processor = AutoProcessor.from_pretrained(job["model"])
processor.tokenizer.padding_side = "left"
turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": job["prompt"]}]}
text = processor.apply_chat_template([turn], add_generation_prompt=True)
document, pages, tokens = list(pypdfium2.PdfDocument(job["pdf"])), [], 0
for first in range(0, len(document), job["batch"]):
    batch = document[first : first + job["batch"]]
    images = [[page.render(scale=2047.9 / max(page.get_size())).to_pil().convert("RGB")] for page in batch]
    inputs = processor(text=[text] * len(images), images=images, padding=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=job["max_new_tokens"], do_sample=False, use_cache=True)
    for answer in output[:, inputs["input_ids"].shape[1] :].tolist():
        end = answer.index(eos) if (eos := processor.tokenizer.eos_token_id) in answer else len(answer)
        pages.append(processor.decode(answer[:end]).strip())
        tokens += end
print(json.dumps({"pages": pages, "tokens": tokens}))
