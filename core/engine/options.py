"""What the user asks of a vision-language model."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from mmtool.core.errors import flag_of, require
from mmtool.core.registry.defaults import DEFAULT_FRAMES, DEFAULT_MAX_NEW_TOKENS, DEFAULT_PROMPT
from mmtool.core.sources.items import MAX_IMAGES
from mmtool.core.storage.names import digest


def several(texts: str | Iterable[str]) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else tuple(dict.fromkeys(texts))


@dataclass(frozen=True)
class GenerationOptions:
    """Every field changes results, and is stored in the footer under its flag's name."""

    prompt: tuple[str, ...] = (DEFAULT_PROMPT,)
    system: str | None = None
    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS
    detail: str = "low"
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    repetition_penalty: float | None = None
    whole_sentences: bool = False
    frames: int = DEFAULT_FRAMES
    pad: bool = False
    think: bool = False
    max_pixels: int | None = None
    stop_on_loop: bool | None = None
    """None is on for a new table, and else as the table was made."""
    choices: tuple[str, ...] = ()
    video: str = "native"
    """It has no flag. "frames" is for outputs that were begun when a model got every video as images."""

    def __post_init__(self) -> None:
        require(self.prompt, "Give at least one prompt.")
        for text in (*self.prompt, self.system or ""):
            require(text == text.encode(errors="replace").decode(), f"The prompt {text!r} is not valid UTF-8.")
        require(self.max_new_tokens >= 1, "--max-new-tokens must be at least 1.")
        require(self.detail in ("low", "high"), f"--detail must be low or high, not {self.detail!r}.")
        require(0 <= self.temperature < math.inf, "--temperature must be 0 (greedy) or more.")
        require(0 < self.top_p <= 1, "--top-p must be above 0 and at most 1.")
        require(self.top_p == 1 or self.temperature, "--top-p applies to sampling. Add a --temperature above 0.")
        require(1 <= self.frames <= MAX_IMAGES, f"--frames must be from 1 to {MAX_IMAGES}.")
        require(self.max_pixels is None or self.max_pixels >= 4096, "--max-pixels is width x height, from 4096 up.")
        penalty = self.repetition_penalty
        require(penalty is None or 0 < penalty < math.inf, "--repetition-penalty must be above 0; 1 turns it off.")
        for flag in ("think", "temperature", "stop_on_loop", "repetition_penalty") if self.choices else ():
            require(not getattr(self, flag), f"{flag_of(flag)} does not apply with --choices.")

    def seed_for(self, content: str, text: str) -> int:
        """It depends on the item alone, so that order and batches do not matter."""
        return int(digest(str(self.seed), content, text)[:15], 16)

    def settings(self) -> dict[str, Any]:
        seed, choices = self.seed if self.temperature else None, list(self.choices) or None
        return asdict(self) | {"prompt": sorted(self.prompt), "seed": seed, "choices": choices}
