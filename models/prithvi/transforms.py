"""What a training config's transforms do to the values, as one mean and deviation for each band."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_EVALUATION = ("predict_transform", "test_transform", "val_transform")
_KEEPS_VALUES = re.compile(
    r"ToTensorV2|NoOp|D4|SquareSymmetry|Transpose|\w*(Flip|Crop\w*|Resize\w*|MaxSize|Rotat\w+)|Pad(IfNeeded)?|Affine"
    r"|(Un)?[Ff]latten(Temporal|Samples)\w+"
)
_AUGMENTS = re.compile(
    r"Random\w+|\w*(Noise|Blur|Dropout|Jitter|Distortion)|OneOf|SomeOf|HueSaturationValue|ElasticTransform|Perspective"
)
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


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
