"""Captioning through an engine: what the table records, and a client that outlives the engine's crashes."""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mmtool.core.errors import ItemError, MmtoolError
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.sources.listing import Listing
from mmtool.core.sources.source import Files, Source
from mmtool.core.storage.kinds import IMAGES, extension_of
from mmtool.core.storage.urls import is_url
from mmtool.core.table.spec import Footer
from mmtool.core.tasks.caption.engines.engine import Engine
from mmtool.core.tasks.caption.engines.llama_cpp import LlamaCpp
from mmtool.core.tasks.caption.engines.process import EngineProcess
from mmtool.core.tasks.caption.engines.vllm import Vllm
from mmtool.core.tasks.caption.results import RowMaker
from mmtool.core.tasks.caption.server.client import Server
from mmtool.core.tasks.caption.server.dialect import negotiate
from mmtool.core.tasks.caption.server.payload import Payloads
from mmtool.core.tasks.caption.server.worker import ServerWorker
from mmtool.core.tasks.inputs import InputSettings

if TYPE_CHECKING:
    import httpx2

log = logging.getLogger(__name__)

ENGINES: Mapping[str, type[Engine]] = {"vllm": Vllm, "llama.cpp": LlamaCpp}
_HEALTH_SECONDS = 60


@dataclass(frozen=True)
class EngineBackend:
    engine: Engine
    rows: RowMaker
    inputs: InputSettings
    paths: Sequence[str] | None
    stored: Footer | None

    @property
    def checkpoint(self) -> Checkpoint:
        return self.engine.checkpoint

    def footer(self) -> Footer:
        """The version is the one that began the table."""
        choice = self.engine.choice
        stored = self.stored if self.stored and self.stored.get("engine") == choice.name else None
        return {
            "precision": self.engine.hardware.precision,
            "engine": choice.name,
            "engine_version": stored["engine_version"] if stored else self.engine.version(),
            "server_option": dict(choice.request_fields) or None,
        }

    @contextmanager
    def start(self) -> Iterator[ServerWorker]:
        engine = self.engine
        engine.check_installed()
        with closing(EngineProcess(engine, engine.command(most_images(engine, self.inputs, self.paths)))) as process:
            log.info("Starting %s for %s.", engine.choice.name, engine.checkpoint.name)
            process.start()
            log.info("It is up. Trying it on a few plain pictures.")
            server = ManagedServer(process, engine.choice.timeout, engine.choice.request_fields)
            dialect = negotiate(server, engine.served_name, engine.options, self.rows.schema)
            waiting = max(1, engine.slots // 4)  # so that a slot that frees up is filled at once
            yield ServerWorker(dialect, self.rows, engine.slots + waiting, Payloads(engine.options, is_local=True))


def plain_paths(sources: Sequence[Source]) -> list[str] | None:
    """The sources, if all are local files and folders. Only those can be listed ahead at little cost."""
    paths = [source.path for source in sources if isinstance(source, Files) and not is_url(source.path)]
    return paths if 0 < len(paths) == len(sources) else None


def most_images(engine: Engine, inputs: InputSettings, paths: Sequence[str] | None) -> int:
    """In one prompt. Any source but a folder of images may hold a video."""
    most = max(engine.options.frames, len(inputs.image_column))
    if paths is None:
        return most
    with Listing(paths, inputs.selection().kind).items() as items:
        names = (item.name for item in items if not inputs.leaves_out(item.path))
        return most if any(extension_of(name) not in IMAGES.extensions for name in names) else 1


class ManagedServer(Server):
    """When the engine dies, the requests that were in flight are tried again one at a time, to find its killer."""

    def __init__(self, process: EngineProcess, timeout: float, options: Mapping[str, Any]) -> None:
        super().__init__(process.url, timeout, options, process.key)
        self._process, self._turns = process, Turns()
        self._failure: MmtoolError | None = None

    def _post(self, request: Mapping[str, Any]) -> "httpx2.Response":
        with self._turns.together():
            if response := self._unless_it_dies(request):
                return response
        with self._turns.alone():
            self._revive()
            if response := self._unless_it_dies(request):
                return response
            cause = self._process.cause()
            self._revive()
        raise ItemError(f"{self._process.name} died twice while it worked on it ({cause})")

    def _unless_it_dies(self, request: Mapping[str, Any]) -> "httpx2.Response | None":
        import httpx2

        try:
            response = super()._post(request)
            if not response.is_server_error or self._process.is_healthy(_HEALTH_SECONDS):
                return response
        except httpx2.HTTPError:
            if self._process.is_healthy(_HEALTH_SECONDS):
                raise
        self._process.stop()
        return None

    def _revive(self) -> None:
        process = self._process
        if not self._failure and not process.is_healthy(_HEALTH_SECONDS):
            process.stop()
            try:
                if not process.is_closed:
                    log.warning(
                        "%s died (%s). Starting it again. Its log is %s.",
                        process.name,
                        process.cause(),
                        process.log_path,
                    )
                process.start()
            except MmtoolError as error:
                self._failure = error
            self.url = f"{process.url}/v1"
        if self._failure:
            raise self._failure


class Turns:
    """A readers-writer lock, in which those that wait to be alone go first."""

    def __init__(self) -> None:
        self._changed, self._together, self._wanting = threading.Condition(), 0, 0
        self._alone = threading.Lock()

    @contextmanager
    def together(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._wanting)
            self._together += 1
        try:
            yield
        finally:
            with self._changed:
                self._together -= 1
                self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._changed:
            self._wanting += 1
            self._changed.wait_for(lambda: not self._together)
        try:
            with self._alone:
                yield
        finally:
            with self._changed:
                self._wanting -= 1
                self._changed.notify_all()
