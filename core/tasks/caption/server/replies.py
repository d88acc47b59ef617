"""Reading a chat completion, in the forms that servers give it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mmtool.core.errors import ItemError
from mmtool.core.loading.chat_template import MARKERS, Reply, is_marker, split_reply
from mmtool.core.storage.names import printable

_BROKEN_OFF = ("content_filter", "abort", "error", "server_interrupted", "tool_calls", "function_call")
"""How a `finish_reason` begins if the text before it is a fragment. Gemini adds the kind of filter."""


class Step(NamedTuple):
    token: str
    logprob: float
    others: list[tuple[str, float]]
    """The likeliest tokens that were not chosen."""


@dataclass(frozen=True)
class Completion:
    reply: Reply
    finish: str | None
    """The server's `finish_reason`."""
    tokens: int | None
    has_thought: bool
    awaited_marker: str
    """A closing marker that had no opening one in the reply: the server's template opens every reply's reasoning."""
    problem: str | None
    steps: list[Step]
    """Empty where the server gives no log-probabilities."""
    model: str | None


def parse_completion(body: Mapping[str, Any], awaited: str = "") -> Completion:
    try:
        choice, usage = body["choices"][0], body.get("usage") or {}
        message, finish, tokens = (
            choice.get("message") or {},
            choice.get("finish_reason"),
            usage.get("completion_tokens"),
        )
        text, thought = _texts(message.get("content"))
        thought = thought or message.get("reasoning_content") or message.get("reasoning") or ""
        if not (message or finish):
            raise LookupError
        uncounted = _uncounted_tokens(usage)
        is_hidden = bool((usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or uncounted)
        text, thought, finish = printable(text), printable(thought).strip(), finish and printable(finish)[:40]
    except (LookupError, TypeError, AttributeError) as error:
        raise ItemError("its answer is not a chat completion") from error
    closing = next((end for start, end in MARKERS.items() if is_marker(end, text) and start not in text), "")
    reply = split_reply(text, closing or (awaited if finish == "length" or awaited in text else ""))
    if thought or is_hidden:
        reply = replace(reply, reasoning=thought or None, is_thinking=finish == "length" and not reply.answer.strip())
    problem = f"the server gave no whole answer ({finish})" if (finish or "").startswith(_BROKEN_OFF) else None
    if refusal := message.get("refusal"):
        problem = f"the model refused: {printable(str(refusal))[:300]}"
    has_thought = bool(reply.reasoning or reply.is_thinking or is_hidden)
    tokens = tokens + uncounted if type(tokens) is int else None
    model = printable(body["model"]) if isinstance(body.get("model"), str) else None
    return Completion(reply, finish or None, tokens, has_thought, closing, problem, _steps(choice), model or None)


def _uncounted_tokens(usage: Mapping[str, Any]) -> int:
    """Gemini's reasoning shows only in the total, and counts towards the token limit."""
    counts: list[Any] = [usage.get(f"{kind}_tokens") for kind in ("total", "prompt", "completion")]
    return max(0, counts[0] - sum(counts[1:])) if all(type(count) is int for count in counts) else 0


def _steps(choice: Mapping[str, Any]) -> list[Step]:
    try:
        listed = [(chosen, chosen.get("top_logprobs") or []) for chosen in choice["logprobs"]["content"]]
        return [
            Step(
                str(chosen["token"]),
                float(chosen["logprob"]),
                [(str(other["token"]), float(other["logprob"])) for other in top if other["token"] != chosen["token"]],
            )
            for chosen, top in listed
        ]
    except (LookupError, TypeError, ValueError, AttributeError):
        return []


def _texts(content: Any) -> tuple[str, str]:
    """The answer and the reasoning in a message's content, which Mistral returns as a list of parts."""
    if content is None or isinstance(content, str):
        return content or "", ""
    thoughts = (_texts(part["thinking"])[0] for part in content if "thinking" in part)
    return "".join(part.get("text", "") for part in content), "".join(thoughts)
