"""How long a caption is for a trainer's text encoder, which cuts what is past its limit."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

from mmtool.core.errors import UsageError, describe, missing_extra, require
from mmtool.core.storage import fs

log = logging.getLogger(__name__)

CLIP_TOKENS = 77


@dataclass(frozen=True)
class TokenLimit:
    name: str
    tokens: int
    count: Callable[[str], int]
    """Counts a text's tokens, including the start and end tokens."""


def token_limit(tokenizer: str | None, max_tokens: int | None) -> TokenLimit | None:
    require(max_tokens is None or max_tokens >= 1, "--max-tokens must be at least 1.")
    if tokenizer is not None:
        return _named(tokenizer, max_tokens)
    if not find_spec("open_clip"):
        advice = missing_extra("Counting the captions that are too long for CLIP", "clip")
        require(max_tokens is None, advice)
        log.info(advice)
        return None
    from open_clip.tokenizer import SimpleTokenizer

    clip = SimpleTokenizer()
    return TokenLimit("CLIP", max_tokens or CLIP_TOKENS, lambda text: len(clip.encode(text)) + 2)


def _named(name: str, max_tokens: int | None) -> TokenLimit:
    from transformers import AutoTokenizer

    source = fs.local_path(path) if fs.exists(path := os.path.expanduser(name)) else name
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:
        raise UsageError(f"Cannot load the tokenizer {name}: {describe(error)}") from error
    limit = max_tokens or tokenizer.model_max_length
    require(max_tokens or limit < 1 << 30, f"The tokenizer {name} states no limit. Give one with --max-tokens.")
    return TokenLimit(name, limit, lambda text: len(tokenizer(text, verbose=False)["input_ids"]))
