"""A slot cache that holds codes in place of keys and values."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mmtool.core.compute.backends.base import Backend
from mmtool.core.compute.backends.coding import CodedLayer, Coding
from mmtool.core.compute.backends.ops import Heads, Ops
from mmtool.core.engine.kv_cache import SlotCache
from mmtool.core.errors import MmtoolError
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.registry.caption_family import LayerStates, Rotary

log = logging.getLogger(__name__)

_TOLERANCE = 0.1
"""The error allowed, relative to the result's norm. A value on the border of two levels may round either way."""


class CacheFormat(ABC):
    """A quantized storage format for keys (`which` is 0) and values (`which` is 1)."""

    bits: int
    counted_bits: float
    """Bits per value, including its share of everything that is stored beside the codes."""
    setting: str
    """Names the format and its scales in a table's footer."""
    made_with: Mapping[str, Any]
    """The footer of the calibration table that the scales came from."""
    keeps_first: bool
    """Whether a sequence's first token stays unquantized. As an attention sink, it is an outlier."""
    needs_rotary: bool

    @abstractmethod
    def check(self, checkpoint: Checkpoint) -> None:
        """Refuse a model that the scales were not calibrated for."""

    @abstractmethod
    def note_length(self, length: int) -> None:
        """Record that a sequence has reached this length."""

    @abstractmethod
    def angles(self, layer: int, embeddings: Any) -> Tensor | None:
        """Convert a layer's entry in `Rotary` to the angles for `pack` and `unpack`: (rows, 1, positions, channels)."""

    @abstractmethod
    def pack(self, layer: int, which: int, states: Tensor, angles: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def unpack(
        self, layer: int, which: int, codes: Tensor, dtype: torch.dtype, angles: Tensor | None = None
    ) -> Tensor: ...

    @abstractmethod
    def coding(self, layer: int, heads: Heads) -> Coding | None:
        """This format described for a kernel, or None if `Coding` cannot express it."""


def slot_cache(backend: Backend, stored_as: CacheFormat | None) -> SlotCache:
    return SlotCache(backend) if stored_as is None else QuantizedCache(backend, stored_as)


class QuantizedCache(SlotCache):
    """A layer's stores are its keys, its values and perhaps its first token. RoPE's angles follow the last layer."""

    def __init__(self, backend: Backend, stored_as: CacheFormat) -> None:
        super().__init__(backend)
        self._format = stored_as
        self._angles_of: list[int | None] = []
        """For each layer, the index of the angles that it uses. In most models all layers share one set."""
        self._new_angles: list[Tensor] = []
        self._angle_views: dict[tuple[int, torch.device], Tensor] = {}
        self._kernel_is_right: bool | None = None

    def turn_by(self, rotary: Callable[[], Rotary]) -> None:
        if not self._format.needs_rotary:
            return
        if not (layers := rotary()):
            raise MmtoolError("This model's family does not give its rotary positions. Calibrate with --format fp8.")
        places: dict[int, int] = {}
        self._angles_of, self._new_angles, self._angle_views = [], [], {}
        for layer, embeddings in enumerate(layers):
            if id(embeddings) not in places and (angles := self._format.angles(layer, embeddings)) is not None:
                places[id(embeddings)] = len(self._new_angles)
                self._new_angles.append(angles)
            self._angles_of.append(places.get(id(embeddings)))

    def admit(self, states: Sequence[LayerStates], slots: int, max_length: int, lengths: Sequence[int] = ()) -> None:
        stores: list[list[Tensor]] = []
        for layer, pair in enumerate(states):
            angles = self._angles_to_write(layer, pair[0].device)
            stores.append([self._format.pack(layer, which, tensor, angles) for which, tensor in enumerate(pair)])
            if self._format.keeps_first:
                stores[-1].append(torch.cat([tensor[:, :, :1].float() for tensor in pair], dim=2))
        stores += [[angles.expand(len(states[0][0]), -1, -1, -1)] for angles in self._new_angles]
        self._admit(stores, slots, max_length, lengths)

    def advance(self) -> int:
        rows = super().advance()
        self._format.note_length(max(self.lengths))
        return rows

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: object, **__: object) -> LayerStates:
        new_angles, angles = self._angles_to_write(layer, keys.device), self._angles_so_far(layer, keys.device)
        stores, restored = self._layers[layer], []
        for which, new in enumerate((keys, values)):
            codes = self._written(stores[which], self._format.pack(layer, which, new, new_angles))
            restored.append(self._format.unpack(layer, which, codes, new.dtype, angles))
            if self._format.keeps_first:
                restored[-1][:, :, 0] = stores[2][: len(new), :, which]
        return restored[0], restored[1]

    def storage(self, layer: int) -> None:
        return None

    def attend(self, mixed: Tensor, heads: Heads, layer: int) -> Tensor | None:
        if self._kernel_is_right is False or (coding := self._format.coding(layer, heads)) is None:
            return None
        keys, values, *firsts = self._layers[layer]
        place = self._place_of_angles(layer) if coding.turns else None
        if place is not None and self._new_angles[place].shape[-1] != heads.size:
            return None
        self._angles_so_far(layer, mixed.device)
        stored = CodedLayer(
            coding, keys, values, next(iter(firsts), None), None if place is None else self._angles(place)
        )
        attended = self._backend.attend_in_codes(mixed, heads, stored, self._columns)
        if attended is not None and self._kernel_is_right is None:
            self._kernel_is_right = self._agrees(attended, mixed, heads, layer)
            return self.attend(mixed, heads, layer)  # run again: the check overwrote the kernel's codes
        return attended

    def _agrees(self, attended: Tensor, mixed: Tensor, heads: Heads, layer: int) -> bool:
        """Whether the kernel's result matches plain torch's. A kernel is used only after it has passed this check."""
        queries, keys, values = heads.split(mixed.float())
        grouped, mask = queries.reshape(len(mixed), heads.keys, -1, heads.size), self.mask(torch.float32, heads.window)
        expected = Ops(torch.float32).decode_attention(grouped, *self.update(keys, values, layer), mask, heads.scale)
        if is_wrong := bool((attended.flatten() - expected.flatten()).norm() > _TOLERANCE * expected.norm()):
            log.warning("The kernel for a quantized cache is wrong here, so steps run through torch, which is slower.")
        return not is_wrong

    def _place_of_angles(self, layer: int) -> int | None:
        return self._angles_of[layer] if self._angles_of else None

    def _angles(self, place: int) -> Tensor:
        return self._layers[len(self._angles_of) + place][0]

    def _angles_to_write(self, layer: int, device: torch.device) -> Tensor | None:
        return None if (place := self._place_of_angles(layer)) is None else self._new_angles[place].to(device)

    def _angles_so_far(self, layer: int, device: torch.device) -> Tensor | None:
        """The angles of all cached positions. The first layer to ask in a step stores that step's angles."""
        if (place := self._place_of_angles(layer)) is None:
            return None
        if (place, device) not in self._angle_views:
            self._angle_views[place, device] = self._written(self._angles(place), self._new_angles[place]).to(device)
        return self._angle_views[place, device]
