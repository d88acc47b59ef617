"""What mmtool needs to know of an engine."""

import os
import re
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from mmtool.core.compute.backends.devices import device_names
from mmtool.core.compute.hardware import Hardware
from mmtool.core.engine.options import GenerationOptions
from mmtool.core.errors import MmtoolError, UsageError, require
from mmtool.core.loading.checkpoint import Checkpoint, ModelChoice
from mmtool.core.sources.prompts import placeholders
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.table.spec import Footer

_PRIVATE = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_FILLED_IN_TOKENS = 2048
"""Room for what columns and hint files add to a prompt."""


@dataclass(frozen=True)
class EngineChoice:
    """What the user asked for."""

    name: str
    arguments: tuple[str, ...]
    calibration: AnyPath | None
    timeout: float
    request_fields: Mapping[str, Any]


class Engine(ABC):
    program: ClassVar[str]
    installing: ClassVar[str]
    key_variable: ClassVar[str]
    """The key goes through the environment, because any user can read a process's arguments."""
    usual_slots: ClassVar[int]
    variables: ClassVar[Mapping[str, str]] = {}

    def __init__(
        self,
        choice: EngineChoice,
        model: ModelChoice,
        hardware: Hardware,
        options: GenerationOptions,
        stored: Footer | None,
    ) -> None:
        taken = {word.partition("=")[0] for word in choice.arguments} & {"--host", "--port", "--api-key"}
        require(
            not taken, f"--engine-args cannot set {', '.join(sorted(taken))}. For a server of your own, use --server."
        )
        self.choice, self.hardware, self.options = choice, hardware, options
        self.slots = hardware.batch_size or self.usual_slots
        self.checkpoint = self.find(model, stored)

    @abstractmethod
    def find(self, model: ModelChoice, stored: Footer | None) -> Checkpoint: ...

    @abstractmethod
    def arguments(self, images: int) -> list[str]:
        """All but the address, for prompts of up to this many images."""

    @property
    def served_name(self) -> str:
        return "model"

    def command(self, images: int) -> list[str]:
        """The user's own arguments come last, and so overrule the derived ones."""
        return [self.program, *self.arguments(images), *self.choice.arguments]

    def environment(self) -> dict[str, str]:
        return _PRIVATE | dict(self.variables) | self.devices()

    def devices(self) -> dict[str, str]:
        """The variable that shows the engine only the GPUs of --device, if that names any."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        numbers = [int(name[5:]) for name in device_names(self.hardware.device) if name.startswith("cuda:")]
        require(visible == [""] or max(numbers, default=0) < len(visible), "--device is not in CUDA_VISIBLE_DEVICES.")
        cards = ",".join(visible[number] if visible[0] else str(number) for number in numbers)
        return {"CUDA_VISIBLE_DEVICES": cards} if cards else {}

    def text_tokens(self) -> int:
        """The most that the prompt and the answer take. No token is shorter than a byte."""
        options, longest = self.options, max(len(prompt.encode()) for prompt in self.options.prompt)
        filled_in = _FILLED_IN_TOKENS * bool(placeholders(options.prompt))
        return longest + len((options.system or "").encode()) + filled_in + options.max_new_tokens

    def check_installed(self) -> None:
        if not fs.is_program(self.program):
            raise UsageError(f"--engine {self.choice.name} needs `{self.program}` on the PATH. {self.installing}")

    def version(self) -> str:
        self.check_installed()
        environment = os.environ | self.environment()
        done = subprocess.run([self.program, "--version"], capture_output=True, env=environment, errors="replace")
        if not (found := re.findall(r"^(?:version: )?(\d\S*)", done.stdout + done.stderr, re.MULTILINE)):
            raise MmtoolError(f"`{self.program} --version` fails: {(done.stdout + done.stderr).strip()[-300:]}")
        return str(found[-1])


def rounded_context(tokens: int) -> int:
    return -(-tokens // 256) * 256
