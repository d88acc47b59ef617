"""`--choices` with the default model: whether it keeps the plain answer, and what more questions cost."""

import re
import time

from harness import PHOTOS, print_header, print_machine, print_row

from mmtool.core import Captioner

QUESTIONS = [
    "Is there a person in this photo?",
    "Was this photo taken outdoors?",
    "Is there an animal in this photo?",
    "Is there any food in this photo?",
    "Is there a vehicle in this photo?",
]
photos = sorted(PHOTOS.glob("*.jpg"))


def labelled(captioner, images):
    start = time.perf_counter()
    rows = captioner({"image": images})
    return rows, time.perf_counter() - start


print_machine()
one, five = (Captioner(prompt=prompts, choices="yes,no") for prompts in (QUESTIONS[:1], QUESTIONS))
for captioner in one, five:
    labelled(captioner, photos[:2])
seconds = {one: 0.0, five: 0.0}
for captioner in one, five, five, one:
    seconds[captioner] += labelled(captioner, photos[:20])[1] / 40
print_header("Seconds an image", "One question", "Five", "Ratio")
print_row(f"{seconds[one]:.2f}", f"{seconds[five]:.2f}", f"{seconds[five] / seconds[one]:.2f}x")

labels = [label for own in labelled(five, photos)[0]["caption"] for label in own]
texts = [text for own in labelled(Captioner(prompt=QUESTIONS, max_new_tokens=4), photos)[0]["caption"] for text in own]
plain = [(word := re.match(r"(yes|no)\b", text.lower())) and word[1] for text in texts]
same = sum(label == answer for label, answer in zip(labels, plain, strict=True))
print_header("Agreement", "Questions", "Plain answers that are yes or no", "Of which yes", "The same label")
print_row(len(labels), len(plain) - plain.count(None), plain.count("yes"), same)
