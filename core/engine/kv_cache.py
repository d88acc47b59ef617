"""A KV cache with one slot per answer. It is written in place and never copied to add a token."""

import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mmtool.core.loading.checkpoint import Checkpoint

LayerStates = tuple[Tensor, Tensor]
"""One layer's keys and values, each (rows, heads, positions, head size)."""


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


class SlotCache:
    """The slots in use are always the first ones, so that a step attends over a plain view."""

    def __init__(self, slots: int, stored_as: CacheFormat | None = None) -> None:
        self.slots = slots
        self._format = stored_as
        self.lengths: list[int] = []
        self._capacity = 0
        self._layers: list[list[Tensor]] = []
        self._rows = self._columns = torch.empty(0)
        self._width = 0

    def admit(self, states: Sequence[LayerStates], room: int) -> None:
        """Add prefilled rows, with room for `room` positions in each."""
        states = [self._packed(index, *layer) for index, layer in enumerate(states)]
        count, _, length, _ = states[0][0].shape
        if room > self._capacity:
            self._grow(states, -(-room // 32) * 32)
        start = len(self.lengths)
        for stores, layer in zip(self._layers, states, strict=True):
            for store, new in zip(stores, layer, strict=True):
                store[start : start + count, :, :length] = new
        self.lengths += [length] * count

    def release(self, row: int, *, scrub: bool = False) -> None:
        """Free a slot by moving the last row into it. `scrub` clears NaN, which a mask does not hide."""
        last = len(self.lengths) - 1
        for store in (store for stores in self._layers for store in stores):
            if scrub:
                store[row] = 0
            if row != last:
                store[row, :, : self.lengths[last]] = store[last, :, : self.lengths[last]]
        self.lengths[row] = self.lengths[last]
        self.lengths.pop()

    def advance(self) -> None:
        """Make the next `update` of each layer write one more position in every row."""
        device = self._layers[0][0].device
        self._rows = torch.arange(len(self.lengths), device=device)
        self._columns = torch.tensor(self.lengths).to(device)
        self.lengths = [length + 1 for length in self.lengths]
        self._width = max(self.lengths)

    def mask(self, dtype: torch.dtype, window: int | None = None) -> Tensor:
        """(rows, 1, 1, positions), to be added to the attention scores."""
        behind = self._columns[:, None] - torch.arange(self._width, device=self._columns.device)
        hidden = behind < 0 if window is None else (behind < 0) | (behind >= window)
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)[:, None, None]

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: object, **__: object) -> LayerStates:
        """The call that transformers' attention modules make on a cache."""
        dtype, (stored_keys, stored_values) = keys.dtype, self._layers[layer]
        keys, values = self._packed(layer, keys, values)
        stored_keys[self._rows, :, self._columns] = keys[:, :, 0]
        stored_values[self._rows, :, self._columns] = values[:, :, 0]
        rows = len(self.lengths)
        keys, values = stored_keys[:rows, :, : self._width], stored_values[:rows, :, : self._width]
        if self._format is None:
            return keys, values
        return self._format.unpack(layer, 0, keys, dtype), self._format.unpack(layer, 1, values, dtype)

    def _packed(self, layer: int, keys: Tensor, values: Tensor) -> LayerStates:
        if self._format is None:
            return keys, values
        return self._format.pack(layer, 0, keys), self._format.pack(layer, 1, values)

    def _grow(self, like: Sequence[LayerStates], capacity: int) -> None:
        rows, width = len(self.lengths), max(self.lengths, default=0)
        self._layers = self._layers or [list(layer) for layer in like]
        for stores in self._layers:  # one tensor at a time, so that the old and the new cache never both exist
            for index, old in enumerate(stores):
                stores[index] = _zeros((self.slots, old.shape[1], capacity, old.shape[3]), old)
                stores[index][:rows, :, :width] = old[:rows, :, :width]
        self._capacity = capacity


def _zeros(shape: tuple[int, ...], like: Tensor) -> Tensor:
    if like.device.type != "cpu":
        return like.new_zeros(shape)
    # Fresh pages are zero and cost nothing until written, so short answers do not pay for the token limit.
    pages = mmap.mmap(-1, math.prod(shape) * like.element_size(), flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=like.dtype).view(shape)
