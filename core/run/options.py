"""How a job is to be run, whatever its task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from mmtool.core.errors import missing_extra, require
from mmtool.core.flags.common import RunFlags
from mmtool.core.run.sharing import Shard
from mmtool.core.run.summary import Summary
from mmtool.core.table.layout import Output, is_in_parts
from mmtool.core.table.spec import Row


@dataclass(frozen=True)
class RunOptions:
    outputs: Sequence[Output | None]
    """One for each of the task's tables. None keeps no table."""
    limit: int | None = None
    overwrite: bool = False
    on_row: Callable[[Row], None] | None = None
    on_progress: Callable[[Summary], None] | None = None
    shard: Shard | None = None
    ray: str | None = None

    @classmethod
    def of(
        cls,
        flags: RunFlags,
        outputs: Sequence[Output | None],
        on_row: Callable[[Row], None] | None,
        on_progress: Callable[[Summary], None] | None,
    ) -> "RunOptions":
        require(
            not (flags.report and flags.shard), "--report covers a whole job. Add it to a last run without --shard."
        )
        return cls(outputs, flags.limit, flags.overwrite, on_row, on_progress, Shard.parse(flags.shard), flags.ray)

    def __post_init__(self) -> None:
        require(self.limit is None or self.limit >= 1, "--limit must be at least 1.")
        if self.shard:
            in_parts = all(output is None or is_in_parts(output) for output in self.outputs)
            require(in_parts, "Shards write side by side into a folder. End each output's name with a /.")
            require(not self.overwrite, "--overwrite would have each shard erase the others' rows. Remove the folder.")
        require(self.ray is None or find_spec("ray"), missing_extra("--ray", "ray"))

    def row_taker(self, summary: Summary) -> Callable[[Row], None] | None:
        return self.on_row or (summary.rows.append if self.outputs[0] is None else None)
