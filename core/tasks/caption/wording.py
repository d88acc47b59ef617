"""A caption as a trainer should see it. The table keeps the model's own words."""

import re
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Wording:
    prefix: str = ""
    suffix: str = ""
    single_line: bool = False
    strip_opening: bool = False

    def __call__(self, caption: str) -> str:
        if self.strip_opening and (opening := _OPENING.match(caption)):
            caption = caption[opening.end() :]
            is_plain = caption.split()[0].islower() and not self.prefix  # unlike "iPhone"
            caption = caption[0].upper() + caption[1:] if is_plain else caption
        text = f"{self.prefix}{caption}{self.suffix}"
        return " ".join(filter(None, map(str.strip, text.splitlines()))) if self.single_line else text
