"""Any other TerraTorch segmentation architecture, built by TerraTorch itself."""

import os
import re
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, ClassVar

from torch import Tensor

from mmtool.core.compute.runtime import Runtime
from mmtool.core.errors import MmtoolError, describe, missing_extra, require
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.registry.segment_family import TileInput
from mmtool.models.prithvi.network import unsupported
from mmtool.models.prithvi.trained import TerraTorchTrained, batched, fill, read_weights

_FETCHES = re.compile(r"(backbone_)?(pretrained|ckpt_path|pretrained_cfg_overlay|weights)")


class ThroughTerraTorch(TerraTorchTrained):
    priority: ClassVar[int] = 0

    def __init__(self, checkpoint: Checkpoint, trained_with: tuple[int, ...] | None = None) -> None:
        super().__init__(checkpoint, trained_with)
        if find_spec("terratorch") is None:
            raise MmtoolError(missing_extra(f"{checkpoint.name} uses {unsupported(self.config)}, which", "terratorch"))
        require(trained_with is None, "--terratorch-version does not apply: the installed TerraTorch runs this model.")
        self._factory = self.config.task_args.get("model_factory", "EncoderDecoderFactory")
        # The other factories, and timm's hub names, can import or download whatever the config names.
        if self._factory not in ("EncoderDecoderFactory", "SMPModelFactory") or re.search(
            r"hf[-_]hub:|class_path", str(self.config.model_args)
        ):
            require(
                checkpoint.trust_remote_code,
                f"{checkpoint.name} can run code. If you trust it, add --trust-remote-code.",
            )
        self.takes_coords = str(self.config.model_args.get("backbone")).endswith("_tl")
        self.trained_with_coords &= self.takes_coords

    def load(self, runtime: Runtime) -> None:
        os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # or importing it asks PyPI for a newer version
        from terratorch.registry import MODEL_FACTORY_REGISTRY

        try:
            factory = MODEL_FACTORY_REGISTRY.build(self._factory)
            self.network = factory.build_model("segmentation", **_without_downloads(self.config.model_args))
        except Exception as error:
            raise MmtoolError(f"TerraTorch cannot build {self.checkpoint.name}: {describe(error)}") from error
        network_keys = {key.replace("_timm_module.", ""): key for key in self.network.state_dict()}
        state = {
            network_keys.get(k, k): v
            for k, v in read_weights(self.checkpoint).items()
            if not k.startswith("aux_heads.")
        }
        fill(self.network, state, self.checkpoint.name)
        self.network.eval().to(runtime.device, runtime.dtype)
        self.runtime = runtime

    def predict(self, tiles: Sequence[TileInput]) -> Tensor:
        pixels, dates, location = batched(tiles, self.runtime)
        coords = {"temporal_coords": dates, "location_coords": location}
        logits: Tensor = self.network(pixels.squeeze(2), **{k: v for k, v in coords.items() if v is not None}).output
        if logits.shape[2:] != pixels.shape[3:]:
            raise MmtoolError(f"{self.checkpoint.name} does not give one result a pixel. Set `rescale` in its config.")
        return logits


def _without_downloads(arguments: Any) -> dict[str, Any]:
    """The arguments without those that download pretrained weights, which the checkpoint already holds."""
    kept = {name: value for name, value in arguments.items() if not _FETCHES.fullmatch(name)}
    if kept.get("backbone_kwargs"):
        kept["backbone_kwargs"] = _without_downloads(kept["backbone_kwargs"])
    return kept | {name: False for name in arguments if name.endswith("pretrained")}
