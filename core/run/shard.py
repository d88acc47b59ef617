"""One share of a job, for runs that work side by side."""

import re
from dataclasses import dataclass

from mmtool.core.errors import UsageError


@dataclass(frozen=True)
class Shard:
    index: int
    count: int

    @classmethod
    def parse(cls, text: str | None) -> "Shard | None":
        if text is None:
            return None
        match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
        if not match or int(match[1]) >= int(match[2]):
            raise UsageError(f"--shard must be I/N with I from 0 to N-1, such as 0/4, not {text!r}.")
        return cls(int(match[1]), int(match[2]))

    def holds(self, key: str, stride: int = 1) -> bool:
        return int(key, 16) // stride % self.count == self.index

    @property
    def tag(self) -> str:
        return f"{self.index}of{self.count}"
