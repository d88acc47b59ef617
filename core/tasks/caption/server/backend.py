"""Captioning through an OpenAI-compatible server: what the table may record, and the worker."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property

from mmtool.core.engine.options import GenerationOptions
from mmtool.core.errors import require
from mmtool.core.flags.caption import SamplingFlags
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.table.spec import Footer
from mmtool.core.tasks.caption.results import RowMaker
from mmtool.core.tasks.caption.server.client import Server
from mmtool.core.tasks.caption.server.dialect import Dialect, negotiate
from mmtool.core.tasks.caption.server.payload import Payloads
from mmtool.core.tasks.caption.server.worker import ServerWorker

ON_A_SERVER = "server"
"""Stands in the footer for the revision and the precision, which only the server knows."""
UNCONFIRMED = "server_unconfirmed"
"""The footer's key for the settings that the server may ignore. It is null if the server was never asked."""
_UNSTEADY = {"think", "seed", *SamplingFlags.declared()}
"""Doubts that do not tell two servers apart. Whether a model thinks varies with the question, and each row shows it."""


@dataclass(frozen=True)
class ServerBackend:
    server: Server
    model: str
    options: GenerationOptions
    rows: RowMaker
    batch_size: int | None
    stored: Footer | None

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.model, ON_A_SERVER)

    def start(self) -> AbstractContextManager[ServerWorker]:
        changed = sorted((self._dialect.unconfirmed ^ set(self._unconfirmed)) - _UNSTEADY)
        require(
            not changed or self._was_never_asked,
            f"This server and the one that began the output differ on {', '.join(changed)}. "
            "Use that server, another output, or --overwrite.",
        )
        now = self._dialect.model
        require(
            self._served_model in (None, now) or now is None,
            f"The output was begun by the server's model {self._served_model}, and {now} answers now. "
            "Serve the first again, or use another output.",
        )
        return nullcontext(ServerWorker(self._dialect, self.rows, self.batch_size, Payloads(self.options)))

    def footer(self) -> Footer:
        """The footer entries. Only a new table needs to contact the server for them."""
        asked = self.options.settings()
        unconfirmed = {name: asked[name] for name in self._unconfirmed}
        return {
            "precision": ON_A_SERVER,
            **dict.fromkeys(unconfirmed),
            "server_option": dict(self.server.options) or None,
            UNCONFIRMED: None if self._was_never_asked else unconfirmed,
            "server_model": self._served_model,
        }

    @property
    def _served_model(self) -> str | None:
        return self._dialect.model if self.stored is None else self.stored.get("server_model")

    @property
    def _was_never_asked(self) -> bool:
        return self.stored is not None and self.stored.get(UNCONFIRMED) is None

    @property
    def _unconfirmed(self) -> list[str]:
        return sorted(self._dialect.unconfirmed if self.stored is None else self.stored.get(UNCONFIRMED) or ())

    @cached_property
    def _dialect(self) -> Dialect:
        return negotiate(self.server, self.model, self.options, self.rows.schema)
