"""TerraTorch's three config forms: Lightning's YAML, the hub's config.json, and vLLM's early config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmtool.core.errors import MmtoolError
from mmtool.core.rasters.band_names import OPTICAL, SIX_BANDS
from mmtool.models.prithvi.transforms import Normalisation, UnknownTransform, in_transforms, on_batches

# The flood model's config only names its data module, which hard-codes these means and standard deviations.
_FLOOD_STATISTICS = {
    "BLUE": (0.1412956, 0.07406382),
    "GREEN": (0.13795798, 0.07370365),
    "RED": (0.12353792, 0.08692279),
    "NIR_NARROW": (0.30902815, 0.11798815),
    "SWIR_1": (0.2044958, 0.09772074),
    "SWIR_2": (0.11912015, 0.07659938),
}


def _section(mapping: Any, *path: str) -> Mapping[str, Any]:
    for name in path:
        mapping = mapping.get(name) if isinstance(mapping, Mapping) else None
    return mapping if isinstance(mapping, Mapping) else {}


@dataclass(frozen=True)
class TaskConfig:
    task: str
    task_args: Mapping[str, Any]
    model_args: Mapping[str, Any]
    data: Mapping[str, Any]
    is_flood: bool

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> "TaskConfig | None":
        root = _section(config, "pretrained_cfg") or config
        data, module = _section(root, "data", "init_args"), str(_section(root, "data").get("class_path"))
        if model_args := _section(root, "model", "init_args", "model_args"):
            task_args, task = _section(root, "model", "init_args"), root["model"].get("class_path")
        elif model_args := _section(root, "model_args"):
            task_args = _section(root, "task_args")
            task = task_args.get("task")
            if not data and config.get("architectures") == ["PrithviGeoSpatialMAE"]:  # vLLM ran only the flood model
                module = "Sen1Floods11"
        else:
            return None
        name = str(task or "SemanticSegmentationTask").rpartition(".")[2]
        return cls(name, task_args, model_args, data, "Sen1Floods11" in module)

    def options(self, part: str) -> dict[str, Any]:
        """The options of the backbone, decoder or head, from both `<part>_<name>` and `<part>_kwargs`."""
        prefixed = {k.removeprefix(f"{part}_"): v for k, v in self.model_args.items() if k.startswith(f"{part}_")}
        return {**(prefixed.pop("kwargs", None) or {}), **prefixed}

    @property
    def bands(self) -> tuple[str, ...]:
        """The bands in the order that the data module fed them.

        The backbone's list is used if they have no names there.
        """
        backbone = self.options("backbone")
        backbone_bands = _names(backbone.get("bands") or self.model_args.get("bands") or ())
        fed_bands = self._fed_bands
        if fed_bands and (not backbone_bands or (len(fed_bands) == len(backbone_bands) and set(fed_bands) <= OPTICAL)):
            return fed_bands
        count = (
            backbone.get("in_chans") or self.model_args.get("in_channels") or len(self.data.get("means") or SIX_BANDS)
        )
        is_usual = count == 6 and "prithvi" in str(self.model_args.get("backbone"))
        return backbone_bands or _names(SIX_BANDS if is_usual else range(1, count + 1))

    @property
    def file_bands(self) -> tuple[str, ...]:
        """The bands of the training files, in their order."""
        names = dict(zip(self._fed_bands, self.bands, strict=False))
        listed = tuple(names.get(band, band) for band in _names(self.data.get("dataset_bands") or ()))
        return listed if set(self.bands) <= set(listed) else self.bands

    @property
    def _fed_bands(self) -> tuple[str, ...]:
        return _names(next(filter(None, map(self.data.get, ("output_bands", "bands", "dataset_bands"))), ()))

    @property
    def frames(self) -> int:
        return int(self.options("backbone").get("num_frames") or self.model_args.get("num_frames") or 1)

    @property
    def class_names(self) -> tuple[str, ...]:
        count = int(self.model_args["num_classes"])
        names = self.task_args.get("class_names") or (("no water", "water") if self.is_flood else ())
        return tuple(map(str, names)) if len(names) == count else tuple(f"class {n}" for n in range(count))

    def statistics(self, model: str) -> tuple[list[float], list[float]]:
        """Each band's mean and deviation, after `constant_scale`: the transforms', and then the data module's."""
        means, stds, count = self.data.get("means"), self.data.get("stds"), len(self.bands)
        if not (means and stds) and self.is_flood and set(self.bands) <= set(_FLOOD_STATISTICS):
            means, stds = zip(*(_FLOOD_STATISTICS[band] for band in self.bands), strict=True)
        is_listed = all(isinstance(values, list | tuple) and len(values) == count for values in (means, stds))
        try:
            transform_norm = in_transforms(self.data)
            batch_norm = on_batches(self.data) or (Normalisation.of(means, stds) if is_listed else None)
        except UnknownTransform as error:
            raise MmtoolError(
                f"{model} was trained with the transform {error}, whose effect is not known.\n"
                "Pass --config without it, and with the `means` and `stds` that it stands for."
            ) from error
        total = (
            transform_norm.then(batch_norm)
            if transform_norm and batch_norm
            else batch_norm or (None if means or stds else transform_norm)
        )
        if total is None or any(len(values) not in (1, count) for values in total):
            raise MmtoolError(
                f"The config of {model} does not list a mean and a deviation for each of its {count} bands.\n"
                "Pass --config with `means` and `stds` under data.init_args, as they were in training."
            )
        return np.broadcast_to(total.mean, count).tolist(), np.broadcast_to(total.std, count).tolist()


def _names(bands: Any) -> tuple[str, ...]:
    """The bands' names. A pair of numbers stands for an inclusive range of bands."""
    expanded = (
        member for band in bands for member in (range(band[0], band[1] + 1) if isinstance(band, list) else [band])
    )
    return tuple(f"band {band}" if isinstance(band, int) else str(band).rpartition(".")[2] for band in expanded)
