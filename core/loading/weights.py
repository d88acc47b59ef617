"""A checkpoint's tensors: their files and names, and their values, dequantized one at a time as they are read."""

import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mmtool.core.errors import MmtoolError, describe
from mmtool.core.loading.checkpoint import ADAPTER_WEIGHTS, Checkpoint
from mmtool.core.loading.four_bit import dequantized, packed_weights
from mmtool.core.loading.quantization import (
    Quantization,
    quantization_of,
    refusal,
    refuse_unless_held,
    stated_quantization,
)
from mmtool.core.storage import fs

Renamer = Callable[[str], tuple[str, bool]]
"""Maps a stored name to the model's, and says whether transformers must convert the tensor (as in joining experts)."""

_FLOATS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_CODES = ("F8_E4M3", "F8_E5M2", "I8", "U8")
_COMPANIONS = re.compile(r"(.+?)_(scale|scale_inv|zero_point|shape|g_idx)")
_FOREIGN = {
    "qweight": "AWQ or GPTQ",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "weight_global_scale": "NVFP4",
    "weight_scale_2": "NVFP4",
    "pre_quant_scale": "ModelOpt's AWQ or SmoothQuant",
}
"""Tensor names that identify an unsupported scheme, whatever the config says."""


def tensor_files(checkpoint: Checkpoint) -> dict[str, Path]:
    """The file of each tensor, by its stored name. The files are those that transformers would read."""
    folder = checkpoint.with_weights()
    index = folder / "model.safetensors.index.json"
    paths = [path] if fs.exists(path := folder / "model.safetensors") else fs.matching(folder, "*.safetensors")
    if fs.exists(index) and not fs.exists(path):
        paths = sorted({folder / Path(name).name for name in json.loads(fs.read_bytes(index))["weight_map"].values()})
    files: dict[str, Path] = {}
    for path in paths:
        if path.name not in ADAPTER_WEIGHTS:
            with opened(path) as file:
                files |= dict.fromkeys(file.keys(), path)
    return files


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Open a safetensors file. Pages that were read stay in memory until the file and its tensors are freed."""
    with read_errors(path), safe_open(fs.local_path(path), "pt") as file:
        yield file


@contextmanager
def read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise MmtoolError(f"Cannot read the weights in {path}: {describe(error)}.") from error


def renamer(model: Any) -> Renamer:
    """Map stored tensor names to the model's. Files keep the layout of the transformers release that wrote them."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    mapping, tensors = get_model_conversion_mapping(model), model.state_dict(keep_vars=True)
    rules = [[rule for rule in mapping if isinstance(rule, kind)] for kind in (WeightRenaming, WeightConverter)]
    names = dict.fromkeys(tensors, True)  # not the tensors, which would be kept alive

    def renamed(key: str) -> tuple[str, bool]:
        name, pattern = rename_source_key(key, *rules, model.base_model_prefix, names)
        return (key, False) if name not in names and key in names else (name, pattern is not None)

    return renamed


class StoredWeights:
    def __init__(self, checkpoint: Checkpoint, *, layerwise: bool = False) -> None:
        """`layerwise` is for a reader that holds one layer at a time, which can afford any scheme."""
        if not layerwise:
            refuse_unless_held(checkpoint)
        stated = quantization_of(checkpoint)
        self._name, self._scheme = checkpoint.base.name, stated or Quantization()
        self._files = tensor_files(checkpoint)
        self._types: dict[str, str] = {}
        for path in set(self._files.values()):
            with opened(path) as file:
                self._types |= {key: file.get_slice(key).get_dtype() for key in list(file.keys())}
        self._config = stated_quantization(checkpoint)
        self._packed = packed_weights(self._types) if self._scheme.layerwise else {}
        unpacked = self._files.keys() - {key for parts in self._packed.values() for key in parts.values()}
        keys = [key for key in self._files if key in unpacked]
        for key in keys:
            if scheme := _FOREIGN.get(key.rpartition(".")[2]):
                raise refusal(checkpoint, scheme)
        self._kept_open: Callable[[Path], Any] = lru_cache(4)(
            lambda path: safe_open(fs.local_path(path), "pt", backend="pread")
        )
        self._coded = {key.removesuffix("_packed"): key for key in keys if self._holds_codes(key)}
        self.names = [*self._packed, *self._coded, *filter(self._is_plain, keys)]
        """Tensor names as an unquantized checkpoint would have them. Empty if there are no safetensors files."""
        self.is_quantized = bool(stated or self._coded)

    @property
    def precision(self) -> str | None:
        """The one floating-point type of the unquantized tensors, if they have just one. A config can misstate it."""
        plain = (name for name in self.names if not self._is_coded(name) and not name.endswith("_scale"))
        floats = {self._types[name] for name in plain if "F" in self._types[name]}
        return _FLOATS.get(floats.pop()) if len(floats) == 1 else None

    def read(self, name: str) -> Tensor:
        """Read a tensor. A quantized weight is dequantized to float32."""
        return self._dequantized(name) if self._is_coded(name) else self._stored(name)

    def mapped(self, name: str) -> Tensor:
        """Like `read`, but an unquantized tensor is memory-mapped, so only the pages that are used are read."""
        if self._is_coded(name):
            return self._dequantized(name)
        with opened(self._files[name]) as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def _is_coded(self, name: str) -> bool:
        return name in self._coded or name in self._packed

    def _holds_codes(self, key: str) -> bool:
        has_scale = f"{key}_scale" in self._files or f"{key}_scale_inv" in self._files
        is_weight = has_scale or (key.endswith(".weight") and self._types[key] in ("I8", "U8"))
        return key.endswith(".weight_packed") or (self._types[key] in _CODES and is_weight)

    def _is_plain(self, key: str) -> bool:
        companion = _COMPANIONS.fullmatch(key)
        return key.removesuffix("_packed") not in self._coded and not (companion and companion[1] in self._coded)

    def _stored(self, key: str) -> Tensor:
        with read_errors(path := self._files[key]):
            tensor: Tensor = self._kept_open(path).get_tensor(key)
        return tensor

    def _companion(self, name: str, *endings: str) -> Tensor | None:
        return next((self._stored(key) for ending in endings if (key := f"{name}_{ending}") in self._files), None)

    def _dequantized(self, name: str) -> Tensor:
        try:
            if parts := self._packed.get(name):
                return dequantized({ending: self._stored(key) for ending, key in parts.items()}, self._config)
            return self._scaled(name)
        except (ValueError, LookupError, RuntimeError) as error:
            raise MmtoolError(f"The quantized tensor {name} of {self._name} cannot be read: {error}.") from error

    def _scaled(self, name: str) -> Tensor:
        # Despite its name, the `fp8` method's `scale_inv` multiplies the codes too.
        codes, scale = self._stored(self._coded[name]), self._companion(name, "scale", "scale_inv")
        zero, groups, shape = (self._companion(name, ending) for ending in ("zero_point", "g_idx", "shape"))
        if scale is None or not scale.is_floating_point() or codes.dtype == torch.uint8:
            raise ValueError("it has no scale of a known kind")
        if self._coded[name] != name:
            if shape is None:
                raise ValueError("its shape is not stored")
            rows, columns = shape.tolist()[-2:]
            bits = _bits_of(codes.shape[-1], columns)
            codes = _unpacked(codes, bits, columns)
            if zero is not None and zero.dtype == torch.int32:  # packed along the rows
                zero = _unpacked(zero.mT, bits, rows).mT
        values = codes.float()
        if zero is not None:
            values -= self._spread(zero, values.shape, groups)
        return values.mul_(self._spread(scale, values.shape, groups))

    def _spread(self, values: Tensor, shape: torch.Size, groups: Tensor | None) -> Tensor:
        """Expand per-tensor, per-row, per-group or per-block values so that they broadcast over the weight.

        With GPTQ's activation ordering, `groups` gives each column's group.
        """
        values = values.float()
        if values.ndim == 2 * len(shape):  # ModelOpt's blocks: (row blocks, 1, column blocks, 1)
            values = values.reshape(values.shape[::2])
        if values.ndim > len(shape):
            raise ValueError(f"its scale has the shape {tuple(values.shape)}")
        values = values.reshape(*values.shape, *[1] * (len(shape) - values.ndim))
        for axis, (size, count) in enumerate(zip(shape, values.shape, strict=True)):
            if axis == len(shape) - 1 and groups is not None and groups.min() >= 0:
                values = values.index_select(axis, groups.long())
            elif count not in (1, size):
                values = values.index_select(axis, torch.arange(size) // self._block_size(size, count))
        return values

    def _block_size(self, size: int, count: int) -> int:
        fitting = {block for block in self._scheme.block_sizes if math.ceil(size / block) == count}
        if size % count == 0 and (size // count in fitting or not fitting):
            return size // count
        if len(fitting) != 1:
            raise ValueError(f"its config does not say how {count} scales cover {size} values")
        return fitting.pop()


def _bits_of(words: int, columns: int) -> int:
    for bits in (4, 8):
        if words == math.ceil(columns * bits / 32):
            return bits
    raise ValueError("it is packed with neither 4 nor 8 bits a value")


def _unpacked(words: Tensor, bits: int, count: int) -> Tensor:
    """Unpack int32 words. The first value is in the lowest bits, and each is stored offset by half of its range."""
    values = words.contiguous().view(torch.uint8)
    if bits == 4:
        values = torch.stack([values & 15, values >> 4], dim=-1).flatten(-2)
    return values[..., :count].float().sub_(1 << bits - 1)
