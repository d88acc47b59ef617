"""A job on a server: what its table may record, and its worker."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mmtool.core.engine.options import GenerationOptions
from mmtool.core.errors import require
from mmtool.core.table.spec import Footer
from mmtool.core.tasks.caption.results import RowMaker
from mmtool.core.tasks.caption.server.client import Server
from mmtool.core.tasks.caption.server.dialect import Dialect, negotiate
from mmtool.core.tasks.caption.server.worker import ServerWorker

UNCONFIRMED = "server_unconfirmed"


@dataclass(frozen=True)
class ServerJob:
    server: Server
    model: str
    options: GenerationOptions
    rows: RowMaker
    batch_size: int | None
    stored: Footer | None

    def __call__(self) -> ServerWorker:
        # Whether a model thinks can vary with the question, and each row shows it.
        changed = sorted((self._dialect.unconfirmed ^ set(self._unconfirmed)) - {"think"})
        require(
            not changed or self._is_older,
            f"This server and the one that began the output differ on {', '.join(changed)}. "
            "Use that server, another output, or --overwrite.",
        )
        now = self._dialect.model
        require(
            self._served_model in (None, now) or now is None,
            f"The output was begun by the server's model {self._served_model}, and {now} answers now. "
            "Serve the first again, or use another output.",
        )
        return ServerWorker(self._dialect, self.rows, self.batch_size)

    def settings(self) -> Mapping[str, Any]:
        """For the footer, over the options' own. Only a new table needs the server for them."""
        asked = self.options.settings()
        unconfirmed = {name: asked[name] for name in self._unconfirmed}
        own = {"server_option": dict(self.server.options) or None, UNCONFIRMED: None if self._is_older else unconfirmed}
        return {**dict.fromkeys(unconfirmed), **own, "server_model": self._served_model}

    @property
    def _served_model(self) -> str | None:
        return self._dialect.model if self.stored is None else self.stored.get("server_model")

    @property
    def _is_older(self) -> bool:
        """Whether the table was begun by a release that did not ask the server what it applies."""
        return self.stored is not None and self.stored.get(UNCONFIRMED) is None

    @property
    def _unconfirmed(self) -> list[str]:
        return sorted(self._dialect.unconfirmed if self.stored is None else self.stored.get(UNCONFIRMED) or ())

    @cached_property
    def _dialect(self) -> Dialect:
        return negotiate(self.server, self.model, self.options, self.rows.schema)
