"""A KV cache with one slot per sequence. It is written in place and never copied to add a token."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mmtool.core.compute.backends.base import Backend
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.registry.caption_family import KVCache, LayerStates


def cache_capacity(length: int) -> int:
    """Rounded up, so that prompts of nearly one length do not each resize the cache."""
    return -(-length // 32) * 32


class CacheFormat(ABC):
    """How keys (`which` is 0) and values (1) are stored, where not as they are."""

    bits: int
    setting: str
    """Names the format and its scales in a table's footer."""
    made_with: Mapping[str, Any]
    """The footer of the calibration."""

    @abstractmethod
    def check(self, checkpoint: Checkpoint) -> None:
        """Refuse a model that the scales are not for."""

    @abstractmethod
    def pack(self, layer: int, which: int, states: Tensor) -> Tensor: ...

    @abstractmethod
    def unpack(self, layer: int, which: int, codes: Tensor, dtype: torch.dtype) -> Tensor: ...


class SlotCache(KVCache):
    """The slots in use are always the first ones, so that a step attends over a plain view."""

    def __init__(self, backend: Backend, stored_as: CacheFormat | None = None) -> None:
        self.slots = 0
        self._backend = backend
        self._format = stored_as
        self.lengths: list[int] = []
        self._capacity = 0
        self._layers: list[list[Tensor]] = []
        self._columns = torch.empty(0)
        self._indexes: dict[torch.device, tuple[Tensor, Tensor]] = {}
        """The rows and the columns that this step writes, on each device that holds layers."""
        self._width = 0

    def admit(self, states: Sequence[LayerStates], slots: int, max_length: int, lengths: Sequence[int] = ()) -> None:
        """Add prefilled rows. From now on there are at most `slots`, and no row, old or new, grows past `max_length`.

        Give their `lengths` where they are padded.
        """
        states = [self._packed(index, *layer) for index, layer in enumerate(states)]
        count, _, length, _ = states[0][0].shape
        if not self._backend.zeros_are_lazy:  # double as needed, so that a small job takes a small cache
            slots = min(slots, max(self.slots, 1 << (len(self.lengths) + count - 1).bit_length()))
        if slots != self.slots or max_length > self._capacity:
            self._resize(states, slots, cache_capacity(max_length))
        start = len(self.lengths)
        for stores, layer in zip(self._layers, states, strict=True):
            for store, new in zip(stores, layer, strict=True):
                store[start : start + count, :, :length] = new
        self.lengths += lengths or [length] * count

    def release(self, row: int, *, scrub: bool = False) -> None:
        """Free a slot by moving the last row into it. `scrub` clears NaN, which a mask does not hide."""
        last = len(self.lengths) - 1
        for store in (store for stores in self._layers for store in stores):
            if scrub:
                store[row] = 0
            if row != last:
                store[row, :, : self.lengths[last]] = store[last, :, : self.lengths[last]]
            self._backend.discard(store[last])  # or one long answer would leave its pages in every slot that it visits
        self.lengths[row] = self.lengths[last]
        self.lengths.pop()

    def advance(self) -> int:
        """Make the next `update` of each layer write one more position in every row. Returns the step's rows.

        Rows and positions are padded to the back end's buckets. A padding row writes to the start of a free slot.
        """
        rows = min(self._backend.bucket(len(self.lengths)), self.slots)
        self._indexes = {}
        self._columns = self._backend.send(torch.tensor(self.lengths + [0] * (rows - len(self.lengths))))
        self.lengths = [length + 1 for length in self.lengths]
        assert max(self.lengths) <= self._capacity
        self._width = min(self._backend.bucket(max(self.lengths)), self._capacity)
        return rows

    def mask(self, dtype: torch.dtype, window: int | None = None) -> Tensor:
        behind = self._columns[:, None] - torch.arange(self._width, device=self._columns.device)
        hidden = behind < 0 if window is None else (behind < 0) | (behind >= window)
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)[:, None, None]

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: object, **__: object) -> LayerStates:
        """transformers' attention modules pass further arguments."""
        dtype, (stored_keys, stored_values) = keys.dtype, self._layers[layer]
        keys, values = self._packed(layer, keys, values)
        if (device := keys.device) not in self._indexes:
            self._indexes[device] = torch.arange(len(self._columns), device=device), self._columns.to(device)
        rows, columns = self._indexes[device]
        stored_keys[rows, :, columns] = keys[:, :, 0]
        stored_values[rows, :, columns] = values[:, :, 0]
        keys, values = stored_keys[: len(rows), :, : self._width], stored_values[: len(rows), :, : self._width]
        if self._format is None:
            return keys, values
        return self._format.unpack(layer, 0, keys, dtype), self._format.unpack(layer, 1, values, dtype)

    def storage(self, layer: int) -> tuple[Tensor, Tensor, Tensor] | None:
        keys, values = self._layers[layer]
        return (keys, values, self._columns) if self._format is None else None

    def _packed(self, layer: int, keys: Tensor, values: Tensor) -> LayerStates:
        if self._format is None:
            return keys, values
        return self._format.pack(layer, 0, keys), self._format.pack(layer, 1, values)

    def _resize(self, like: Sequence[LayerStates], slots: int, capacity: int) -> None:
        rows, width = len(self.lengths), max(self.lengths, default=0)
        self._layers = self._layers or [list(layer) for layer in like]
        for stores in self._layers:  # one tensor at a time, so that the old and the new cache never both exist
            for index, old in enumerate(stores):
                stores[index] = self._backend.zeros((slots, old.shape[1], capacity, old.shape[3]), old)
                stores[index][:rows, :, :width] = old[:rows, :, :width]
        self.slots, self._capacity = slots, capacity
