"""How much a calibration may hold at once."""

from typing import Any

from mmtool.core.compute.hardware import Hardware
from mmtool.core.compute.memory import Budget, MemoryModel, layer_working_bytes
from mmtool.quant.streaming.model import HEAD_CHUNK_VALUES, StreamedModel

_MAX_ANSWERS = 64
_SCORED_VALUES = 1 << 24


class Sizing:
    def __init__(self, streamed: StreamedModel, config: Any, hardware: Hardware) -> None:
        runtime = streamed.runtime
        self._asked = hardware.batch_size
        self._budget = Budget.of(hardware, runtime.backend)
        self._max_positions = runtime.backend.limits.calibration_tokens
        size, width = runtime.dtype.itemsize, config.hidden_size
        weights = max(sum(tensor.numel() for tensor in layer.parameters()) for layer in streamed.layers)
        # While a layer is read, its largest tensor is also there in the file's own type.
        self._fixed = self._budget.used + max(
            int(1.25 * weights * size), 2 * HEAD_CHUNK_VALUES * size + 16 * _SCORED_VALUES
        )
        mlp = getattr(config, "intermediate_size", None) or 4 * width
        self._position_bytes = layer_working_bytes(1, width, max(mlp) if isinstance(mlp, list) else mlp, size)
        shared = config.num_attention_heads // (
            getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        )
        self._cached_bytes = 2 * len(streamed.layers) * width // shared * size
        self.scored_positions = max(1, _SCORED_VALUES // config.vocab_size)

    def rows(self, length: int) -> int:
        model = MemoryModel(self._fixed, length * self._position_bytes)
        return self._budget.batch(model, self._asked, max(1, self._max_positions // length), "a shorter --seq-len")

    def longest(self, wanted: int) -> int:
        """The longest row that fits in memory, up to `wanted` positions."""
        return min(wanted, (self._budget.total - self._fixed) // self._position_bytes)

    def answers(self, length: int) -> int:
        model = MemoryModel(self._fixed, length * (self._position_bytes + self._cached_bytes))
        return self._budget.batch(model, self._asked, _MAX_ANSWERS, "--detail low or fewer --frames")
