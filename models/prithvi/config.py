"""TerraTorch's three config forms: Lightning's YAML, the hub's config.json, and vLLM's early config.json."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmtool.core.errors import MmtoolError
from mmtool.core.rasters.band_names import OPTICAL, SIX_BANDS

# The flood model's config only names its data module, which hard-codes these means and standard deviations.
_FLOOD_STATISTICS = {
    "BLUE": (0.1412956, 0.07406382),
    "GREEN": (0.13795798, 0.07370365),
    "RED": (0.12353792, 0.08692279),
    "NIR_NARROW": (0.30902815, 0.11798815),
    "SWIR_1": (0.2044958, 0.09772074),
    "SWIR_2": (0.11912015, 0.07659938),
}

_EVALUATION = ("predict_transform", "test_transform", "val_transform")
_KEEPS_VALUES = re.compile(
    r"ToTensorV2|NoOp|D4|SquareSymmetry|Transpose|\w*(Flip|Crop\w*|Resize\w*|MaxSize|Rotat\w+)|Pad(IfNeeded)?|Affine"
    r"|(Un)?[Ff]latten(Temporal|Samples)\w+"
)
_AUGMENTS = re.compile(
    r"Random\w+|\w*(Noise|Blur|Dropout|Jitter|Distortion)|OneOf|SomeOf|HueSaturationValue|ElasticTransform|Perspective"
)
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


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


class Normalisation(NamedTuple):
    """(value - mean) / std. Each holds one number, or one for each band."""

    mean: NDArray[np.float64]
    std: NDArray[np.float64]

    @classmethod
    def of(cls, mean: Any, std: Any) -> "Normalisation":
        return cls(np.array(mean, float).ravel(), np.array(std, float).ravel())

    def then(self, later: "Normalisation") -> "Normalisation":
        return Normalisation(self.mean + later.mean * self.std, self.std * later.std)


class UnknownTransform(ValueError):
    """A transform whose effect on the values is unknown. The message names it."""


def in_transforms(data: Mapping[str, Any]) -> Normalisation | None:
    """The training transforms' normalisation, which the evaluation ones must match. None if none changes values."""
    stages = ("train_transform", *_EVALUATION, "transform", "transforms")
    by_stage = {
        stage: normalisation
        for stage in stages
        if (normalisation := _combined(data.get(stage), stage not in _EVALUATION))
    }
    first = next(iter(by_stage.values()), None)
    for stage, normalisation in by_stage.items():
        if first and not all(np.allclose(*pair) for pair in zip(first, normalisation, strict=True)):
            raise UnknownTransform(f"{stage}, whose normalisation differs from that of {next(iter(by_stage))}")
    return first


def on_batches(data: Mapping[str, Any]) -> Normalisation | None:
    """A data module's `aug` takes the place of its `means` and `stds`."""
    return _combined(data.get("aug"), True)


def _combined(steps: Any, may_augment: bool) -> Normalisation | None:
    total = None
    for path, arguments in _flattened(steps):
        name = path.rpartition(".")[2]
        is_random = may_augment and (_AUGMENTS.fullmatch(name) or arguments.get("p", 1) < 1)
        if step := _normalisation(path, arguments):
            total = total.then(step) if total else step
        elif not is_random and not _KEEPS_VALUES.fullmatch(name):
            raise UnknownTransform(path)
    return total


def _flattened(steps: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for step in steps if isinstance(steps, list) else [steps] if steps else []:
        path = str(step.get("class_path") if isinstance(step, Mapping) else step)
        arguments = (
            {**(step.get("dict_kwargs") or {}), **(step.get("init_args") or {})} if isinstance(step, Mapping) else {}
        )
        if path.endswith(("Compose", "Sequential")):
            yield from _flattened(arguments.get("transforms") or arguments.get("args"))
        else:
            yield path, arguments


def _normalisation(path: str, arguments: Mapping[str, Any]) -> Normalisation | None:
    name, options = path.rpartition(".")[2], {key: value for key, value in arguments.items() if value is not None}
    if options.get("p", 1) < 1 and name in ("Normalize", "ToFloat"):
        raise UnknownTransform(f"{path} on only some samples")
    if name == "ToFloat" and "max_value" in options:
        return Normalisation.of(0, options["max_value"])
    if name != "Normalize":
        return None
    if path.startswith(("kornia", "torchvision")):
        return Normalisation.of(options["mean"], options["std"])
    if (
        path.partition(".")[0] not in ("albumentations", "A", name)
        or options.get("normalization", "standard") != "standard"
    ):
        raise UnknownTransform(f"{path} with {options['normalization']}" if "normalization" in options else path)
    options = {**_IMAGENET, "max_pixel_value": 255, **options}
    return Normalisation.of(0, options["max_pixel_value"]).then(Normalisation.of(options["mean"], options["std"]))
