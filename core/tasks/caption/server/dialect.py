"""Probing a server with a plain picture, to learn which request fields it accepts and which settings it applies."""

import json
import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from PIL import Image

from mmtool.core.engine.options import GenerationOptions
from mmtool.core.errors import ItemError, MmtoolError, UsageError, flag_of, require
from mmtool.core.flags.caption import SamplingFlags
from mmtool.core.flags.declaration import several
from mmtool.core.storage.names import printable
from mmtool.core.tasks.caption.schema import AnswerSchema
from mmtool.core.tasks.caption.server.choices import holds, named_choice
from mmtool.core.tasks.caption.server.client import Forbidden, Refusal, Server
from mmtool.core.tasks.caption.server.payload import image_part, lossless
from mmtool.core.tasks.caption.server.replies import Completion, parse_completion

log = logging.getLogger(__name__)

_LIMITS = ("max_completion_tokens", "max_tokens")
"""OpenAI's reasoning models take only the first, and Ollama reads only the second."""
_PENALTIES = {"repetition_penalty": {"vllm", "sglang"}, "repeat_penalty": {"llamacpp", "organization_owner"}}
"""The servers that read each field name, by `owned_by`. `organization_owner` is LM Studio."""
_FAITHFUL = {"vllm", "sglang", "llamacpp", "library", "openai"}
"""The servers that are known to apply a seed and any temperature. `library` is Ollama."""
_THINKING = "chat_template_kwargs"
_DO_SAMPLE = "generation_config"
"""Without it, `transformers serve` decodes greedily at any temperature."""
_PROBE, _PATIENT_TOKENS = "Name the colour in one word.", 1024
_TOP_LOGPROBS, _FEWER_LOGPROBS = 20, 5
"""OpenAI's limit on `top_logprobs`, and the lower limit of several other hosts."""
_SAMPLING = ("temperature", *SamplingFlags.declared(), "seed")
_HAS_A_FLAG = {
    **dict.fromkeys(_LIMITS, "--max-new-tokens"),
    **{name: flag_of(name) for name in _SAMPLING},
    "response_format": "--schema",
    "model": "-m",
    "messages": "-p",
}


def parse_server_options(source: Mapping[str, Any] | str | Iterable[str]) -> dict[str, Any]:
    options = dict(source) if isinstance(source, Mapping) else dict(map(_option, several(source)))
    for name in options:
        require(name not in _HAS_A_FLAG, f"--server-option cannot set {name}. Use {_HAS_A_FLAG.get(name)}.")
        require(name not in ("stream", "n"), f"--server-option cannot set {name}: mmtool reads one whole answer.")
    try:
        return dict(json.loads(json.dumps(options, allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise UsageError(f"--server-option takes JSON values: {error}.") from error


def _option(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    with suppress(ValueError, RecursionError):
        if name.strip():
            return name.strip(), json.loads(value)
    raise UsageError(f"""--server-option takes KEY=JSON, such as top_k=20 or 'reasoning_effort="low"', not {text!r}.""")


@dataclass(frozen=True)
class Dialect:
    server: Server
    options: GenerationOptions
    fields: Mapping[str, Any]
    unconfirmed: frozenset[str] = frozenset()
    """The settings that the server refuses, or is not known to apply."""
    awaited_marker: str = ""
    model: str | None = None
    """The model that the server reports as answering."""
    hold: Mapping[str, Any] | None = None
    """The request fields that hold it to `--choices`, if it has any."""

    def with_fields(self, fields: Mapping[str, Any], limit: int) -> "Dialect":
        return replace(self, fields={**fields, **dict.fromkeys(fields.keys() & set(_LIMITS), limit)})

    def held_by(self, hold: Mapping[str, Any]) -> "Dialect":
        """Log-probabilities would then be those after the constraint, which say nothing of the model."""
        plain = {name: value for name, value in self.fields.items() if not name.endswith("logprobs")}
        return self.with_fields(plain | dict(hold), self.options.max_new_tokens)

    def ask(self, images: list[object], text: str, seed: int) -> Completion:
        system = [{"role": "system", "content": self.options.system}] if self.options.system else []
        turns = [*system, {"role": "user", "content": [*images, {"type": "text", "text": printable(text)}]}]
        seeded = {"seed": seed % 2**31} if "seed" in self.fields else {}
        request = {**self.fields, **seeded, "messages": turns, **self.server.options}
        if _THINKING in self.fields and isinstance(request[_THINKING], dict):
            request[_THINKING] = self.fields[_THINKING] | request[_THINKING]
        return parse_completion(self.server.complete(request), self.awaited_marker)

    def sees_images(self) -> bool:
        """Whether the server names two colours differently. A text-only server may silently drop images."""
        fields = {name: value for name, value in self.fields.items() if name != "response_format"}
        fields |= {"temperature": 0} if "temperature" in fields else {}
        plain = replace(
            self.with_fields(fields, self.options.max_new_tokens), options=replace(self.options, system=None)
        )
        with suppress(ItemError):
            return plain.probe("red").reply != plain.probe("blue").reply
        return True

    def probe(self, colour: str = "olive") -> Completion:
        picture = image_part(lossless(Image.new("RGB", (64, 64), colour)), self.options.detail)
        answer = self.ask([picture], _PROBE, 0)
        if answer.finish == "length" and not answer.has_thought and self.options.max_new_tokens < _PATIENT_TOKENS:
            with suppress(ItemError):  # if the template opens the reasoning, only its closing marker reveals it
                return self.with_fields(self.fields, _PATIENT_TOKENS).ask([picture], _PROBE, 0)
        return answer

    def failure(self, error: ItemError) -> MmtoolError:
        if isinstance(error, Forbidden):
            return self.server.wrong_key(error)
        causes = "the model's name in -m" + (" and each --server-option" if self.server.options else "")
        if "response_format" in self.fields:
            causes += ", and whether it takes --schema"
        return MmtoolError(
            f"The server at {self.server.url} is down, or refuses every request: {error}.\n"
            f"Finished work is saved. Check it, {causes}, then run the same command."
        )


def negotiate(server: Server, model: str, options: GenerationOptions, schema: AnswerSchema | None) -> Dialect:
    """Start with every field that might help, and drop those that the server refuses."""
    both = options.repetition_penalty and server.options.keys() & _PENALTIES
    require(not both, "Give the repetition penalty once: with --repetition-penalty, or with --server-option.")
    owners = server.owners() if options.repetition_penalty or options.temperature else set()
    penalties = [name for name, readers in _PENALTIES.items() if owners & readers] or list(_PENALTIES)
    wanted = _wanted_fields(model, options, schema, penalties)
    dialect = Dialect(server, options, wanted)
    tried = [dialect.fields]
    while True:
        try:
            answer = dialect.probe()
            break
        except ItemError as error:
            remedies = _remedies(error, dialect) if isinstance(error, Refusal) else []
            if (fields := next((remedy for remedy in remedies if remedy not in tried), None)) is None:
                raise dialect.failure(error) from error
            log.debug("The server refuses a field (%s).", error)
            dialect, tried = replace(dialect, fields=fields), [*tried, fields]
    user_switch = server.options.get(_THINKING)
    is_left_to_options = "reasoning_effort" in server.options or "thinking" in str(user_switch)
    if answer.has_thought and not options.think and not is_left_to_options:
        with suppress(Refusal):  # the thinking switch of Ollama and OpenAI
            quieter = replace(dialect, fields={**dialect.fields, "reasoning_effort": "none"})
            answer, dialect = quieter.probe(), quieter
    doubts = {name: "refuses" for name in _SAMPLING if name in wanted and name not in dialect.fields}
    doubts = {name: verb for name, verb in doubts.items() if not _is_unasked(name, wanted)}
    if options.temperature and not owners & _FAITHFUL:  # Claude ignores a seed, and caps the temperature at 1
        doubts = dict.fromkeys(["seed", *["temperature"] * (options.temperature > 1)], "may ignore") | doubts
    # A server that refuses one penalty name validates its fields, so it does read the name that it accepts.
    taken = [name for name in penalties if name in dialect.fields]
    if options.repetition_penalty not in (None, 1) and len(taken) != 1:
        doubts["repetition_penalty"] = "may ignore" if taken else "refuses"
    for name, verb in doubts.items():
        flag, value = flag_of(name), getattr(options, name)
        log.warning("The server %s %s %s, so the table does not record it as applied.", verb, flag, value)
    if answer.has_thought != options.think:
        doubts["think"] = "ignores"
        if options.think or not is_left_to_options:
            log.warning(
                "The server's model %s.", "shows no reasoning" if options.think else "thinks, and has no switch"
            )
    if options.choices:
        dialect = replace(dialect, hold=next(filter(partial(_holds, dialect), holds(options.choices)), None))
        if dialect.hold is None:
            log.warning("The server cannot be held to --choices. An answer that names none, or several, is an error.")
    if options.choices and (answer.has_thought or not any(step.others for step in answer.steps)):
        log.warning("The server gives no log-probabilities to score --choices with, so `probability` is null.")
        dialect = replace(dialect.held_by(dialect.hold or {}), hold=None)
    return replace(dialect, unconfirmed=frozenset(doubts), awaited_marker=answer.awaited_marker, model=answer.model)


def _wanted_fields(
    model: str, options: GenerationOptions, schema: AnswerSchema | None, penalties: list[str]
) -> dict[str, Any]:
    fields = {"model": model, **dict.fromkeys(_LIMITS, options.max_new_tokens), "temperature": options.temperature}
    fields[_THINKING] = dict.fromkeys(("enable_thinking", "thinking"), options.think)
    fields["logprobs"] = True
    if options.choices:  # no token is shorter than a byte
        longest = min(options.max_new_tokens, max(len(choice.encode()) for choice in options.choices) + 2)
        fields |= {"top_logprobs": _TOP_LOGPROBS, **dict.fromkeys(_LIMITS, longest)}
    if options.temperature:
        fields |= {name: value for name, value in vars(SamplingFlags.within(options)).items() if value is not None}
        fields |= {"seed": 0, _DO_SAMPLE: '{"do_sample": true}'}
    if options.repetition_penalty:
        fields |= dict.fromkeys(penalties, options.repetition_penalty)
    if schema:
        described = {"name": "answer", "schema": schema.closed, "strict": True}
        fields["response_format"] = {"type": "json_schema", "json_schema": described}
    return fields


def _holds(dialect: Dialect, hold: Mapping[str, Any]) -> bool:
    """Asked for a colour, a model answers with one of the choices only if it is made to."""
    with suppress(ItemError):
        return named_choice(dialect.held_by(hold).probe(), dialect.options.choices) is not None
    return False


def _is_unasked(name: str, fields: Mapping[str, Any]) -> bool:
    """Whether a sampling field is sent only to overrule the server's own default."""
    return name in SamplingFlags.declared() and fields[name] == SamplingFlags.recorded_defaults()[name]


def _remedies(refusal: Refusal, dialect: Dialect) -> list[Mapping[str, Any]]:
    """Sets of fields to try next: without a field that the refusal names, or else without an optional one."""
    fields, names = dialect.fields, "|".join(dialect.fields.keys() - {"model"})
    blamed = re.findall(rf"\b({names})\b", f"{refusal.field} {refusal}")
    blamed.sort(key=lambda name: name not in SamplingFlags.declared())  # of two that clash, the temperature stays
    if isinstance(refusal, Forbidden) and not blamed:
        return []
    roomier = dialect.with_fields(fields, dialect.options.max_new_tokens).fields  # a reasoning model needs some room
    remedies: list[Mapping[str, Any]] = [roomier] if not blamed else []
    hints = _DO_SAMPLE, _THINKING, _LIMITS[0], "logprobs", "response_format"
    for name in blamed[:1] or [hint for hint in hints if hint in fields]:
        rest = {key: value for key, value in fields.items() if key != name}
        if name in _LIMITS:
            rest |= {other: fields[name] for other in _LIMITS if other != name}
        elif name.endswith("logprobs") and fields.get("top_logprobs") == _TOP_LOGPROBS:
            rest = {**fields, "top_logprobs": _FEWER_LOGPROBS}
        elif name.endswith("logprobs"):
            rest = {key: value for key, value in fields.items() if not key.endswith("logprobs")}
        elif name == "response_format":  # OpenAI's strict mode takes only some schemas
            rest[name] = {**fields[name], "json_schema": {**fields[name]["json_schema"], "strict": False}}
        remedies.append(rest)
    return [*remedies, roomier]
