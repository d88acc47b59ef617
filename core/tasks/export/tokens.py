"""Counting a caption's tokens, to say how many a trainer's text encoder would cut."""

import gzip
import html
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from mmtool.core.errors import UsageError, describe, missing_extra, require
from mmtool.core.storage import fs

log = logging.getLogger(__name__)

_CLIP_MERGES = 48_894
_CLIP_WORD = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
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
    if not (package := find_spec("open_clip")):
        advice = missing_extra("Counting the captions that are too long for CLIP", "clip")
        require(max_tokens is None, advice)
        log.info(advice)
        return None
    return TokenLimit("CLIP", max_tokens or CLIP_TOKENS, _clip_counter(Path(str(package.origin)).parent))


def _clip_counter(open_clip_folder: Path) -> Callable[[str], int]:
    """CLIP's tokenizer, from open_clip's vocabulary file. Importing that package would import torch."""
    import ftfy
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers

    lines = gzip.decompress(fs.read_bytes(open_clip_folder / "bpe_simple_vocab_16e6.txt.gz")).decode().split("\n")
    merges = [(first, second) for first, second in map(str.split, lines[1 : 1 + _CLIP_MERGES])]
    letters = [letter + end for letter in pre_tokenizers.ByteLevel.alphabet() for end in ("", "</w>")]
    vocabulary = {piece: number for number, piece in enumerate([*letters, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, end_of_word_suffix="</w>"))
    words = pre_tokenizers.Split(Regex(_CLIP_WORD), "removed", invert=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    return lambda text: len(tokenizer.encode(html.unescape(html.unescape(ftfy.fix_text(text))).lower())) + 2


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
