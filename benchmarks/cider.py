"""CIDEr-D (Vedantam, Zitnick and Parikh, 2015), with plain word splitting."""

import math
import re
from collections import Counter
from statistics import fmean


def cider(captions, references):
    """`references` holds several captions for each image. N-grams are weighted by how rare they are among them."""
    split = [[re.findall(r"[a-z0-9]+", text.lower()) for text in own] for own in references]
    scores = []
    for n in range(1, 5):
        images_with = Counter(gram for own in split for gram in {gram for words in own for gram in _grams(words, n)})
        for caption, own in zip(captions, split, strict=True):
            words = re.findall(r"[a-z0-9]+", caption.lower())
            scores.append(fmean(_similarity(words, other, n, images_with, len(split)) for other in own))
    return 10 * fmean(scores)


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
