"""GOT-OCR2, which only transcribes. Its processor writes the whole prompt."""

from collections.abc import Mapping
from typing import Any

from mmtool.core.errors import require
from mmtool.core.flags.caption import DEFAULT_PROMPT
from mmtool.models.base.general import General


class GotOcr2(General):
    priority = 1
    input_limit = 1
    nests_images = False

    @classmethod
    def accepts(cls, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") == "got_ocr2"

    def markup(self, images: int, text: str, system: str | None, kind: str = "image") -> str:
        require(text in (DEFAULT_PROMPT, "") and not system, "GOT-OCR2 only transcribes. Leave out -p and --system.")
        return ""
