"""What the user asks of a vision-language model."""

from dataclasses import dataclass
from typing import Any

from mmtool.core.errors import flag_of, require
from mmtool.core.flags.caption import GenerationFlags, SamplingFlags
from mmtool.core.sources.items import MAX_IMAGES
from mmtool.core.storage.names import digest


@dataclass(frozen=True, kw_only=True)
class GenerationOptions(GenerationFlags):
    """The flags, checked, with `choices` parsed."""

    video: str = "native"
    """Recorded, but no flag. With "frames", a model gets a video as images even if it has a path for video."""

    def __post_init__(self) -> None:
        require(self.prompt, "Give at least one prompt.")
        for text in (*self.prompt, self.system or ""):
            require(text == text.encode(errors="replace").decode(), f"The prompt {text!r} is not valid UTF-8.")
        self.check_values()
        for name, default in SamplingFlags.recorded_defaults().items():
            is_unused = getattr(self, name) == default
            require(is_unused or self.temperature, f"{flag_of(name)} applies to sampling. Add a --temperature above 0.")
        require(1 <= self.frames <= MAX_IMAGES, f"--frames must be from 1 to {MAX_IMAGES}.")
        for flag in ("think", "temperature", "stop_on_loop", "repetition_penalty") if self.choices else ():
            require(not getattr(self, flag), f"{flag_of(flag)} does not apply with --choices.")

    def seed_for(self, content: str, text: str) -> int:
        """It depends on the item alone, so that order and batches do not matter."""
        return int(digest(str(self.seed), content, text)[:15], 16)

    def settings(self) -> dict[str, Any]:
        """For the footer. Neither the prompts' order nor a greedy run's seed changes a result."""
        seed = self.seed if self.temperature else None
        return self.footer() | {"prompt": sorted(self.prompt), "seed": seed, "video": self.video}
