"""CIDEr-D (Vedantam, Zitnick and Parikh, 2015), with plain word splitting."""

import math
import re
from collections import Counter
from statistics import fmean


def cider(captions, references):
    """Each image's score. `references` holds several captions for each, among which rare n-grams weigh more."""
    split = [[re.findall(r"[a-z0-9]+", text.lower()) for text in texts] for texts in references]
    scores = [0.0] * len(captions)
    for n in range(1, 5):
        images_with = Counter(
            gram for texts in split for gram in {gram for words in texts for gram in _grams(words, n)}
        )
        for image, (caption, texts) in enumerate(zip(captions, split, strict=True)):
            words = re.findall(r"[a-z0-9]+", caption.lower())
            scores[image] += 10 / 4 * fmean(_similarity(words, other, n, images_with, len(split)) for other in texts)
    return scores


def _grams(words, n):
    return Counter(zip(*(words[start:] for start in range(n)), strict=False))


def _similarity(words, other, n, images_with, images):
    mine, theirs = (
        {gram: count * math.log(images / max(1, images_with[gram])) for gram, count in _grams(text, n).items()}
        for text in (words, other)
    )
    shared = sum(min(weight, theirs[gram]) * theirs[gram] for gram, weight in mine.items() if gram in theirs)
    lengths = math.hypot(*mine.values()) * math.hypot(*theirs.values())
    return shared / lengths * math.exp(-((len(words) - len(other)) ** 2) / 72) if lengths else 0.0
