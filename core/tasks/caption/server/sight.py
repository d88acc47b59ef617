"""Noticing a server that answers without seeing the images."""

import logging
from collections.abc import Callable

from mmtool.core.errors import MmtoolError
from mmtool.core.run.task import Outcome

log = logging.getLogger(__name__)

SAME_ANSWERS = 50


class SightCheck:
    """Many images can rightly get the same answer, such as "No", so a run stops only if `sees` fails too.

    While the server is in doubt its rows are held back, because the next run would keep any that were stored.
    """

    def __init__(self, url: str, sees: Callable[[], bool], *, has_free_answers: bool) -> None:
        self._url, self._sees, self._has_free_answers = url, sees, has_free_answers
        self._is_doubted = not sees()
        self._answers: list[str] = []
        self._images: set[str | None] = set()
        """The latest answers, and the consecutive images that got them."""
        self._held: list[Outcome] = []
        if self._is_doubted:
            log.warning("The server gives a red and a blue picture the same answer, so it may not see images.")

    def passed(self, outcome: Outcome) -> list[Outcome]:
        """Record an outcome. Returns the outcomes that may now be stored."""
        job, (rows,) = outcome
        if not self._has_free_answers or any("error" in row for row in rows):
            return [outcome]
        if (answers := [row["caption"] for row in rows]) != self._answers:
            self._is_doubted &= not self._answers
            self._answers, self._images = answers, set()
        self._held.append(outcome)
        self._images.add(job.content)
        if len(self._images) == SAME_ANSWERS and (self._is_doubted or not self._sees()):
            self._held = []
            kept = "None of those is stored." if self._is_doubted else "Replace those rows with --redo and --where."
            raise MmtoolError(
                f"The server at {self._url} does not see the images: {SAME_ANSWERS} of them got the answer "
                f"{answers[0][:80]!r}.\n{kept} Serve a vision model, with its projector, and run the same command."
            )
        return [] if self._is_doubted else self.release()

    def release(self) -> list[Outcome]:
        held, self._held = self._held, []
        return held
