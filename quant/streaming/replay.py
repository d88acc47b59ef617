"""Running one decoder layer, with everything around it done by the model's own code.

The decoder is called as usual, so it builds its own masks and positions, and does whatever it does between layers.
The layers before the chosen one do nothing, the chosen one gets a stored input, and the next one ends the call.
"""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mmtool.core.compute.out_of_memory import is_out_of_memory
from mmtool.core.errors import MmtoolError, describe
from mmtool.quant.rope import NONE, UNKNOWN, Rope, at_rest, rope_between
from mmtool.quant.streaming.model import StreamedModel, forward_of, refusal

KVHook = Callable[[Tensor, Tensor, Any], tuple[Tensor, Tensor]]
"""Gets a layer's keys and values on their way into the cache, and its position embeddings.

Attention sees what it returns.
"""
Shared = dict[str, tuple[Tensor, ...]]
"""Keys and values that later layers reuse, by the type of layer."""
Call = dict[str, Any]
"""The decoder's arguments for one batch."""

_PROBE_TOKENS = 6
_SHARED = "shared_kv_states"


@dataclass(frozen=True)
class Batch:
    call: Call
    ids: list[list[int]]
    first_scored: int
    """The first position whose prediction is scored. A prediction at an image position means nothing."""
    samples: list[int] | None = None
    """For one row of joined samples: each position's sample, or -1 where its prediction does not count."""


@dataclass(frozen=True)
class Carried:
    """The state that passes from one layer to the next."""

    hidden: Tensor
    """(rows, positions, width). Gemma 3n has several streams, on an axis in front."""
    shared: Shared = field(default_factory=dict)

    @classmethod
    def joined(cls, parts: Sequence["Carried"]) -> "Carried":
        if len(parts) == 1:
            return parts[0]
        shared = {
            kind: tuple(map(torch.cat, zip(*(part.shared[kind] for part in parts), strict=True)))
            for kind in parts[0].shared
        }
        return cls(torch.cat([part.hidden for part in parts], dim=-3), shared)

    def rows(self, part: slice) -> "Carried":
        shared = {kind: tuple(tensor[part] for tensor in pair) for kind, pair in self.shared.items()}
        return Carried(self.hidden[..., part, :, :], shared)


class _EarlyExit(Exception):
    def __init__(self, value: Any) -> None:
        self.value = value


def ending(hook: KVHook) -> KVHook:
    """Wrap a hook so that the forward pass stops right after it, for a layer whose output is not needed."""

    def last(keys: Tensor, values: Tensor, embeddings: Any) -> tuple[Tensor, Tensor]:
        hook(keys, values, embeddings)
        raise _EarlyExit(keys.new_empty(0, 0, 0))

    return last


class Replayer:
    def __init__(self, streamed: StreamedModel) -> None:
        self._streamed = streamed
        self._config = streamed.model.config
        self._wraps: list[Callable[[Tensor], Any]] = []
        self.attention: dict[int, nn.Module] = {}
        """For each layer with a KV cache, the module that writes it."""
        self._expected: list[Tensor] = []
        self._probe_shared: Shared = {}
        with self._refusing():
            self._probe()

    def call_of(self, inputs: Mapping[str, Any]) -> Call:
        """What the whole model, given these inputs, would pass to its decoder."""

        def capture(*arguments: Any, **keywords: Any) -> None:
            raise _EarlyExit(keywords | ({"input_ids": arguments[0]} if arguments else {}))

        try:
            with forward_of({self._streamed.decoder: capture}):
                self._streamed.model(**inputs, use_cache=False)
        except _EarlyExit as early_exit:
            return {name: value for name, value in early_exit.value.items() if name not in ("cache", "use_cache")}
        raise refusal(self._streamed.checkpoint, "it does not call its decoder")

    def run(self, index: int, call: Call, carried: Carried | None, hook: KVHook, *, turns: bool = True) -> Carried:
        """From this layer's input to the next one's, or after the last layer to the decoder's output.

        With `turns` false, the layer gets position embeddings that apply no rotation.
        """
        layers, real = self._streamed.layers, self._streamed.layers[index].forward
        embeddings: Any = None
        shared: MutableMapping[str, tuple[Tensor, ...]] = {}

        def skip(wrap: Callable[[Tensor], Any], hidden: Tensor, *_: Any, **__: Any) -> Any:
            return wrap(hidden)

        def work(hidden: Tensor, *arguments: Any, **keywords: Any) -> Any:
            nonlocal embeddings, shared
            embeddings = next(filter(_is_rope, [keywords.get("position_embeddings"), *arguments]), None)
            if not turns:
                arguments = tuple(at_rest(value) if value is embeddings else value for value in arguments)
                keywords = {name: at_rest(value) if value is embeddings else value for name, value in keywords.items()}
            if isinstance(offered := keywords.get(_SHARED), MutableMapping):
                shared = offered
                shared.update(carried.shared if carried else {})
            return real(carried.hidden if carried else hidden, *arguments, **keywords)

        def stop(hidden: Tensor, *_: Any, **__: Any) -> None:
            raise _EarlyExit(hidden)

        forwards: dict[nn.Module, Any] = {layers[n]: partial(skip, self._wraps[n]) for n in range(index)}
        forwards |= dict(zip(layers[index:], (work, stop), strict=False))
        cache = self._cache(lambda keys, values: hook(keys, values, embeddings))
        try:
            with forward_of(forwards):
                result: Tensor = self._streamed.decoder(**call, cache=cache, use_cache=True)[0]
        except _EarlyExit as early_exit:
            result = early_exit.value
        return Carried(result, {kind: tuple(pair) for kind, pair in shared.items()})

    def verify(self, index: int) -> None:
        """Refuse a model in which more than the hidden states pass between layers. The layer must be loaded."""
        with self._refusing():
            actual = self.run(index, self._probe_call, self._probe_input(index), lambda k, v, _: (k, v)).hidden
        expected = self._expected[index + 1]
        if expected.isfinite().all() and not torch.allclose(
            actual, expected, rtol=1e-3, atol=1e-4 * float(expected.abs().max())
        ):
            raise refusal(self._streamed.checkpoint, f"layer {index} depends on more than the layer before it")

    def ropes(self, index: int) -> tuple[list[str], int]:
        """The RoPE layouts of a loaded layer's keys and values, and the number of channels that RoPE rotates."""
        cached: list[tuple[Tensor, Tensor, Any]] = []

        def keep(keys: Tensor, values: Tensor, embeddings: Any) -> tuple[Tensor, Tensor]:
            cached.append((keys, values, embeddings))
            return keys, values

        self.run(index, self._probe_call, self._probe_input(index), ending(keep))
        if (embeddings := cached[0][2]) is None:
            config = self._config.get_text_config(decoder=True)
            turns_inside = any(getattr(config, name, None) for name in ("rope_parameters", "rope_theta", "rotary_dim"))
            return [UNKNOWN if turns_inside else NONE, NONE], 0
        self.run(index, self._probe_call, self._probe_input(index), ending(keep), turns=False)
        names = [rope_between(cached[1][which], cached[0][which], embeddings) for which in (0, 1)]
        rope = next(filter(None, map(Rope.named, names)), None)
        return names, rope.angles(embeddings).shape[-1] if rope else 0

    def _probe_input(self, index: int) -> Carried | None:
        return Carried(self._expected[index], self._probe_shared) if index else None

    def logits(self, hidden: Tensor) -> Tensor:
        """(positions, width) of the decoder's output, through the head and whatever the model does after it."""
        output = self._output_type(last_hidden_state=hidden[None])
        with forward_of({self._streamed.decoder: lambda *_, **__: output}):
            ids = self._probe_ids[:, :1].expand(1, len(hidden))
            logits: Tensor = self._streamed.model(input_ids=ids, use_cache=False).logits[0]
        return logits

    def _cache(self, hook: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> Any:
        from transformers import DynamicCache

        cache = DynamicCache(config=self._config)
        cache.update = lambda keys, values, *_, **__: hook(keys, values)
        return cache

    def _probe(self) -> None:
        """Run a real forward pass of a few tokens, to learn each layer's interface and record outputs for `verify`."""
        streamed = self._streamed
        active: list[nn.Module] = []
        vocabulary = self._config.get_text_config(decoder=True).vocab_size
        self._probe_ids = streamed.runtime.send(torch.arange(_PROBE_TOKENS)[None] + vocabulary // 3)
        self._probe_call = self.call_of({"input_ids": self._probe_ids})

        def note_write(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            if keys.ndim != 4 or keys.shape[2] != _PROBE_TOKENS or len(self._wraps) in self.attention:
                raise refusal(streamed.checkpoint, "its cache does not hold one key and value a head and position")
            self.attention[len(self._wraps)] = active[-1]
            return keys, values

        def note_output(_: nn.Module, __: Any, keywords: Any, output: Any) -> None:
            self._probe_shared |= keywords.get(_SHARED) or {}
            rest = () if isinstance(output, Tensor) else [None] * (len(output) - 1)
            self._wraps.append(
                (lambda hidden: hidden) if isinstance(output, Tensor) else lambda hidden: (hidden, *rest)
            )

        handles = []
        for layer in streamed.layers:
            handles.append(
                layer.register_forward_pre_hook(lambda _, arguments: self._expected.append(arguments[0].clone()))
            )
            handles.append(layer.register_forward_hook(note_output, with_kwargs=True))
            for module in layer.modules():
                handles.append(module.register_forward_pre_hook(lambda module, _: active.append(module)))
                handles.append(module.register_forward_hook(lambda *_: active.__delitem__(-1)))
        with streamed.streaming():
            output = streamed.decoder(**self._probe_call, cache=self._cache(note_write), use_cache=True)
        for handle in handles:
            handle.remove()
        self._expected.append(output[0])
        self._output_type = type(output)
        if len(self._wraps) != len(streamed.layers):
            raise refusal(streamed.checkpoint, "it does not run each layer once")
        if not self.attention:
            raise refusal(streamed.checkpoint, "it has no KV cache")

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, MmtoolError) or is_out_of_memory(error):
                raise
            raise refusal(self._streamed.checkpoint, f"its layers do not run one by one ({describe(error)})") from error


def _is_rope(value: object) -> bool:
    """Whether a value is RoPE's position embeddings: cosines and sines, or both as complex numbers."""
    if isinstance(value, Tensor):
        return value.is_complex()
    return isinstance(value, tuple) and len(value) == 2 and all(isinstance(part, Tensor) for part in value)
