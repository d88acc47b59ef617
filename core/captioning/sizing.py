"""How much to hold at once."""

from dataclasses import dataclass

from mmtool.core.captioning.family import CaptionFamily, SteppingFamily
from mmtool.core.captioning.options import CaptionOptions
from mmtool.core.hardware import Hardware, Runtime, free_memory
from mmtool.core.registry import registry


@dataclass(frozen=True)
class Sizes:
    batch: int
    """Answers written at once."""
    group: int
    """Items that go through the vision tower at once."""
    look_ahead: int


def choose_sizes(family: CaptionFamily, options: CaptionOptions, hardware: Hardware, runtime: Runtime) -> Sizes:
    on_cpu = runtime.device.type == "cpu"
    if not isinstance(family, SteppingFamily) or family.why_not_stepping:
        batch = hardware.batch_size or 8
        return Sizes(batch, batch, 2 * batch)
    positions = family.positions(registry.process(family, [family.dummy_input()]))
    slot_bytes = (positions + options.max_new_tokens) * family.cache_shape.values_per_token * runtime.dtype.itemsize
    room = min(free_memory(runtime.device), hardware.memory or 1 << 62) // 2
    batch = hardware.batch_size or max(1, min(64 if on_cpu else 256, room // slot_bytes))
    group = max(1, min(batch, (320 if on_cpu else 2048) // positions))
    return Sizes(batch, group, max(4, 2 * group))
