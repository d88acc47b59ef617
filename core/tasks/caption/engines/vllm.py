"""vLLM's command for a job."""

import json
import logging
import os
from collections.abc import Mapping
from typing import Any, ClassVar

from PIL import Image

from mmtool.core.compute.backends.devices import device_names
from mmtool.core.errors import MmtoolError, require
from mmtool.core.loading.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Checkpoint, ModelChoice
from mmtool.core.loading.config_files import read_config
from mmtool.core.registry.caption_family import CaptionFamily, apply_max_pixels
from mmtool.core.registry.registry import find_checkpoint, registry
from mmtool.core.storage import fs
from mmtool.core.table.spec import Footer
from mmtool.core.tasks.caption.engines.engine import Engine, rounded_context
from mmtool.core.tasks.caption.server.payload import MAX_SIDE

log = logging.getLogger(__name__)

_LARGEST_IMAGES = ((MAX_SIDE, MAX_SIDE), (MAX_SIDE, MAX_SIDE * 3 // 4), (MAX_SIDE, MAX_SIDE // 4))
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


class Vllm(Engine):
    program = "vllm"
    installing = "Install it in an environment of its own, as with `uv tool install vllm`."
    key_variable = "VLLM_API_KEY"
    usual_slots = 256
    variables: ClassVar[Mapping[str, str]] = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",  # or it probes an outside address to learn its own, and its workers listen there
        "GLOO_SOCKET_IFNAME": "lo",
    }

    def find(self, model: ModelChoice, stored: Footer | None) -> Checkpoint:
        require(
            self.hardware.precision != "int8", "--precision int8 is mmtool's own. For vLLM, name a quantized model."
        )
        return find_checkpoint(model, CaptionFamily, stored)  # type: ignore[type-abstract]

    @property
    def served_name(self) -> str:
        return "adapter" if self.checkpoint.adapter else "model"

    def arguments(self, images: int) -> list[str]:
        base, export, cards = self.checkpoint.base, self._calibrated_export(), len(device_names(self.hardware.device))
        context, image_options = self._sizes(images)
        flags: dict[str, Any] = {
            "served-model-name": "model",
            "revision": None if base.is_local or export else base.revision,
            "trust-remote-code": base.trust_remote_code,
            "dtype": None if self.hardware.precision == "auto" else self.hardware.precision,
            "max-model-len": context,
            "max-num-seqs": self.slots,
            "limit-mm-per-prompt": {"image": images, "video": 0, "audio": 0},
            "mm-processor-kwargs": image_options,
            "tensor-parallel-size": cards > 1 and cards,
            "kv-cache-dtype": export and "fp8",
            # As in mmtool's own engine: the model's repetition penalty applies, and none of its sampling defaults.
            "override-generation-config": {"top_k": 0, "min_p": 0},
            "structured-outputs-config": {"backend": "guidance", "disable_any_whitespace": True},
            **self._adapter_flags(),
        }
        words = ["serve", export or base.name]
        for name, value in ((name, value) for name, value in flags.items() if value):
            words += [f"--{name}"] + [json.dumps(value) if isinstance(value, dict) else str(value)] * (
                value is not True
            )
        return words

    def _sizes(self, images: int) -> tuple[int | str, dict[str, Any]]:
        """The context, and the image processor's options for --detail and --max-pixels."""
        try:
            family_type = registry.family_for(self.checkpoint, CaptionFamily)  # type: ignore[type-abstract]
        except MmtoolError:
            log.warning("transformers does not know this model, so vLLM chooses its context and its image size.")
            return "auto", {}
        family = family_type(self.checkpoint, self.options.detail)
        apply_max_pixels(family, self.options.max_pixels)
        visuals = (family.process_images([Image.new("RGB", size)]) for size in _LARGEST_IMAGES)
        with_image = max(len(family.prompt(visual, "", None).ids) for visual in visuals)
        context = rounded_context(images * with_image + self.text_tokens())
        return min(context, family.context or context), dict(family.image_options)

    def _calibrated_export(self) -> str | None:
        if self.choice.calibration is None:
            return None
        export = os.path.join(os.path.expanduser(self.choice.calibration), "vllm")
        require(
            fs.is_folder(export),
            f"{self.choice.calibration} has no vllm/. Run its `calibrate-kv` with --format fp8 --export vllm.",
        )
        return export

    def _adapter_flags(self) -> dict[str, Any]:
        if not (adapter := self.checkpoint.adapter):
            return {}
        folder = adapter.fetch(ADAPTER_CONFIG, *ADAPTER_WEIGHTS)
        config = read_config(folder / ADAPTER_CONFIG)
        rank = max([config.get("r", 8), *(config.get("rank_pattern") or {}).values()])
        allowed = next((allowed for allowed in _LORA_RANKS if allowed >= rank), rank)
        return {"enable-lora": True, "lora-modules": f"adapter={folder}", "max-lora-rank": allowed}
