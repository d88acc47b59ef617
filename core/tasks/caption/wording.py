"""A caption as a trainer should see it. The table keeps the model's own words."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_PICTURE = r"(?:image|photo(?:graph)?|picture|video|clip|scene|illustration|screenshot)"
_SHOWS = r"(?:shows|depicts|features|displays|captures|presents|portrays|contains|showcases|illustrates|is of)"
_SEEN = r"(?:(?:we|I|you|one) (?:can )?(?:see|observe)|there (?:is|are))"
_OPENING = re.compile(
    rf"(?:(?:the|this) {_PICTURE} {_SHOWS}(?: that)?"
    rf"|(?:this|it|the {_PICTURE}) is an? {_PICTURE} (?:of|showing|depicting)"
    rf"|in (?:the|this) {_PICTURE}(?:,? {_SEEN}|,))[:,]?\s+(?=\S)"
    # What follows must stand alone: no "shows off", and no second verb for "the image".
    r"(?!(?:off|up|itself|the viewer)\b|[^.]* and (?:also )?(?:has|is|was|features|shows|depicts|includes)\b)",
    re.IGNORECASE,
)
_ANNOUNCEMENT = re.compile(
    r"(?:(?:sure|okay|ok|certainly|of course)[,.!] +)?here(?:['\u2019]s| is| are)\b[^\n:]{0,100}"
    r"\b(?:caption|description)s?\b[^\n:]{0,100}:\**\s+(?=\S)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Wording:
    """None is for what the user has not said."""

    prefix: str | None = None
    suffix: str | None = None
    single_line: bool | None = None
    strip_opening: bool | None = None

    def over(self, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """The parts that change a text: those that were said, and else the earlier ones."""
        parts = {name: earlier.get(name) if value is None else value for name, value in vars(self).items()}
        return {name: value for name, value in parts.items() if value}

    def __call__(self, caption: str) -> str:
        if self.strip_opening and (announcement := _ANNOUNCEMENT.match(caption)):
            caption = caption[announcement.end() :]
        if self.strip_opening and (opening := _OPENING.match(caption)):
            caption = caption[opening.end() :]
            is_plain = caption.split()[0].islower() and not self.prefix  # unlike "iPhone"
            caption = caption[0].upper() + caption[1:] if is_plain else caption
        text = f"{self.prefix or ''}{caption}{self.suffix or ''}"
        return " ".join(filter(None, map(str.strip, text.splitlines()))) if self.single_line else text
