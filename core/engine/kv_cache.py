"""A KV cache with one slot per sequence. It is written in place and never copied to add a token."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mmtool.core.compute.backends.base import Backend
from mmtool.core.registry.caption_family import KVCache, LayerStates, Rotary


def cache_capacity(length: int) -> int:
    """Rounded up, so that prompts of nearly one length do not each resize the cache."""
    return -(-length // 32) * 32


class SlotCache(KVCache):
    """The slots in use are always the first ones, so that a step attends over a plain view."""

    def __init__(self, backend: Backend) -> None:
        self.slots = 0
        self._backend = backend
        self.lengths: list[int] = []
        self._capacity = 0
        self._layers: list[list[Tensor]] = []
        self._columns = torch.empty(0)
        self._indexes: dict[torch.device, tuple[Tensor, Tensor]] = {}
        """The rows and the columns that this step writes, on each device that holds layers."""
        self._width = 0

    def admit(self, states: Sequence[LayerStates], slots: int, max_length: int, lengths: Sequence[int] = ()) -> None:
        """Add prefilled rows. `slots` caps the number of rows, and `max_length` the length of every row, old or new.

        Pass `lengths` if the rows are padded.
        """
        self._admit(states, slots, max_length, lengths)

    def turn_by(self, rotary: Callable[[], Rotary]) -> None:
        """Supply RoPE for the positions that the next `admit` or step writes. `rotary` is called only if needed."""

    def _admit(self, states: Sequence[Sequence[Tensor]], slots: int, max_length: int, lengths: Sequence[int]) -> None:
        count, _, length, _ = states[0][0].shape
        if not self._backend.zeros_are_lazy:  # double as needed, so that a small job takes a small cache
            slots = min(slots, max(self.slots, 1 << (len(self.lengths) + count - 1).bit_length()))
        if slots != self.slots or max_length > self._capacity:
            self._resize(states, slots, cache_capacity(max_length))
        start = len(self.lengths)
        for stores, layer in zip(self._layers, states, strict=True):
            for store, new in zip(stores, layer, strict=True):
                store[start : start + count, :, : new.shape[2]] = new
        self.lengths += lengths or [length] * count

    def release(self, row: int, *, scrub: bool = False) -> None:
        """Free a slot by moving the last row into it. `scrub` clears NaN, which a mask does not hide."""
        last = len(self.lengths) - 1
        for store in (store for stores in self._layers for store in stores):
            if scrub:
                store[row] = 0
            if row != last:
                store[row, :, : max(2, self.lengths[last])] = store[last, :, : max(2, self.lengths[last])]
            self._backend.discard(store[last])  # otherwise a long answer leaves pages in every slot it moves through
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
        """The extra arguments, which transformers' attention modules pass, are ignored."""
        stored_keys, stored_values = self._layers[layer][:2]
        return self._written(stored_keys, keys), self._written(stored_values, values)

    def storage(self, layer: int) -> tuple[Tensor, Tensor, Tensor] | None:
        keys, values = self._layers[layer]
        return keys, values, self._columns

    def _written(self, store: Tensor, new: Tensor) -> Tensor:
        """Write this step's position into each row, and return the part of the store that the step attends to."""
        if (device := new.device) not in self._indexes:
            self._indexes[device] = torch.arange(len(self._columns), device=device), self._columns.to(device)
        rows, columns = self._indexes[device]
        store[rows, :, columns] = new[:, :, 0]
        return store[: len(rows), :, : self._width]

    def _resize(self, like: Sequence[Sequence[Tensor]], slots: int, capacity: int) -> None:
        rows, width = len(self.lengths), max(self.lengths, default=0)
        self._layers = self._layers or [list(layer) for layer in like]
        for stores in self._layers:  # one tensor at a time, so that the old and the new cache never both exist
            for index, old in enumerate(stores):
                grows = index < 2  # any store after a layer's keys and values has a fixed size
                shape, kept = (
                    (slots, old.shape[1], capacity if grows else old.shape[2], old.shape[3]),
                    width if grows else None,
                )
                stores[index] = self._backend.zeros(shape, old)
                stores[index][:rows, :, :kept] = old[:rows, :, :kept]
        self.slots, self._capacity = slots, capacity
