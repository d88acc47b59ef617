"""A JSON schema for answers: checking it, and turning its fields into typed columns."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from llguidance import LLMatcher

from mmtool.core.engine.spellings import JsonPath
from mmtool.core.errors import ItemError, MmtoolError, UsageError, describe, require
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.text import file_lines
from mmtool.core.table.values import type_of_values

MAX_DEPTH = 32
MAX_BYTES = 1 << 20
MAX_FIELDS = 2000

_SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_DESCRIBING = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}


@dataclass(frozen=True)
class _Column:
    type: pa.DataType
    convert: Callable[[Any], Any] = lambda value: value

    def value(self, value: Any) -> Any:
        return None if value is None else self.convert(value)


_AS_JSON = _Column(pa.string(), lambda value: json.dumps(value, ensure_ascii=False))


class AnswerSchema:
    def __init__(self, source: AnyPath | Mapping[str, Any]) -> None:
        name = "The schema" if isinstance(source, Mapping) or not schema_file(source) else f"The schema {source}"
        self.document = dict(source) if isinstance(source, Mapping) else _read(os.fspath(source), name)
        require(max(_depths(self.document)) <= MAX_DEPTH, f"{name} is nested deeper than the limit of {MAX_DEPTH}.")
        require(
            isinstance(self.document, dict) and _DESCRIBING & set(self.document),
            f'{name} describes nothing. A JSON schema looks like {{"type": "object", "properties": {{...}}}}.',
        )
        # `additionalProperties: false` on one part of a composed schema would contradict the other parts.
        is_composed = any(f'"{word}"' in json.dumps(self.document) for word in ("allOf", "minProperties"))
        self.closed = self.document if is_composed else _closed(self.document)
        self.grammar = _grammar(self.closed, name)
        self.choices: dict[JsonPath, list[Any]] = {}
        """The values of each boolean and enum."""
        self._fields_seen = 0
        root, _ = self._resolved(self.document, ())
        self._is_record = bool(root.get("properties"))
        fields = root["properties"] if self._is_record else {"answer": self.document}
        self._columns = {
            field: self._column(inner, (), (field,) if self._is_record else ()) for field, inner in fields.items()
        }

    @property
    def types(self) -> dict[str, pa.DataType]:
        return {field: column.type for field, column in self._columns.items()}

    def fields(self, text: str) -> dict[str, Any]:
        try:
            answer = json.loads(text)
            record = (answer or {}) if self._is_record else {"answer": answer}
            values = {field: column.value(record.get(field)) for field, column in self._columns.items()}
            pa.scalar(values, pa.struct(self.types))
        except (ValueError, TypeError, AttributeError, OverflowError) as error:
            raise ItemError(f"the answer does not fit its columns ({describe(error)}): {text[:200]}") from error
        return values

    def _resolved(self, node: Any, trail: tuple[str, ...]) -> tuple[dict[str, Any], tuple[str, ...]]:
        """Follow `$ref` and unwrap "X or null". A node that refers to itself comes back empty."""
        if not isinstance(node, dict) or node.get("$ref") in trail or len(trail) > MAX_DEPTH:
            return {}, trail
        if reference := node.get("$ref"):
            target: Any = self.document
            for step in reference.split("/")[1:]:
                target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
            return self._resolved(target, (*trail, reference))
        branches = node.get("anyOf") or node.get("oneOf") or node.get("allOf") or []
        choices = [choice for choice in branches if choice != {"type": "null"}]
        return self._resolved(choices[0], trail) if len(choices) == 1 and "properties" not in node else (node, trail)

    def _column(self, node: Any, trail: tuple[str, ...], path: JsonPath) -> _Column:
        self._fields_seen += 1
        require(self._fields_seen <= MAX_FIELDS, f"The schema has more fields than the limit of {MAX_FIELDS:,}.")
        node, trail = self._resolved(node, trail)
        stated = node.get("type") or ("object" if "properties" in node else [])
        kinds = {stated} if isinstance(stated, str) else set(stated) - {"null"}
        if choices := _choices(node):
            self.choices[path] = choices
        if not kinds and (values := [node["const"]] if "const" in node else node.get("enum")):
            value_type = type_of_values(values)
            is_text = all(isinstance(value, str | None) for value in values)
            return _Column(value_type) if is_text or value_type != pa.string() else _AS_JSON
        kind = kinds.pop() if len(kinds) == 1 else None
        if kind in _SCALARS:
            return _Column(_SCALARS[kind], float) if kind == "number" else _Column(_SCALARS[kind])
        if kind == "array" and "prefixItems" not in node:
            inner = self._column(node.get("items"), trail, (*path, None))
            return _Column(pa.list_(inner.type), lambda values: list(map(inner.value, values)))
        if kind == "object" and node.get("properties"):
            fields = {name: self._column(field, trail, (*path, name)) for name, field in node["properties"].items()}
            struct = pa.struct({name: field.type for name, field in fields.items()})
            return _Column(struct, lambda value: {name: field.value(value.get(name)) for name, field in fields.items()})
        return _AS_JSON


def _choices(node: Any) -> list[Any]:
    """All values that the node allows, if they are a fixed set of scalars. Otherwise an empty list."""
    if not isinstance(node, dict):
        return []
    if branches := node.get("anyOf") or node.get("oneOf"):
        branch_values = list(map(_choices, branches))
        return [value for allowed in branch_values for value in allowed] if all(branch_values) else []
    if values := [node["const"]] if "const" in node else node.get("enum"):
        return [] if any(isinstance(value, dict | list) for value in values) else list(values)
    kinds = {stated} if isinstance(stated := node.get("type", []), str) else set(stated)
    return [True, False] * ("boolean" in kinds) + [None] * ("null" in kinds) if kinds <= {"boolean", "null"} else []


def schema_file(source: AnyPath | Mapping[str, Any] | None) -> AnyPath | None:
    """The schema's path, or None if the schema is given inline, as a mapping or as JSON."""
    is_json = isinstance(source, str) and source.lstrip().startswith("{") and not fs.exists(source)
    return None if is_json or isinstance(source, Mapping) else source


def _read(path: str, name: str) -> Any:
    try:
        if not schema_file(path):
            return json.loads(path)
        require(fs.size(path) <= MAX_BYTES, f"{name} is larger than the limit of {MAX_BYTES:,} bytes.")
        return json.loads("\n".join(file_lines(path)))
    except RecursionError:
        raise UsageError(f"{name} is nested deeper than the limit of {MAX_DEPTH}.") from None
    except UsageError:
        raise
    except (OSError, MmtoolError) as error:
        raise UsageError(f"{name} cannot be read: {describe(error)}.") from error
    except ValueError as error:
        raise UsageError(f"{name} is not valid JSON: {error}.") from error


def _depths(node: Any, depth: int = 0) -> Iterator[int]:
    yield depth
    if depth <= MAX_DEPTH and isinstance(node, dict | list):
        for inner in node.values() if isinstance(node, dict) else node:
            yield from _depths(inner, depth + 1)


def _grammar(document: dict[str, Any], name: str) -> str:
    try:
        grammar = LLMatcher.grammar_from_json_schema(
            json.dumps(document),
            defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
        )
        problem = LLMatcher.validate_grammar(grammar)
    except ValueError as error:
        problem = str(error)
    require(not problem, f"{name} cannot be used: {problem.strip().partition(chr(10))[0][:300]}")
    return grammar


def _closed(node: Any) -> Any:
    """The schema with unlisted fields forbidden. Otherwise models add such fields until the token limit."""
    if not isinstance(node, dict):
        return node
    node = dict(node)
    for word in ("properties", "$defs", "definitions"):
        if isinstance(node.get(word), dict):
            node[word] = {name: _closed(inner) for name, inner in node[word].items()}
    if "items" in node:
        node["items"] = _closed(node["items"])
    listed, required = node.get("properties"), node.get("required", [])
    alone = not {"anyOf", "oneOf", "$ref"} & set(node)
    if (
        alone
        and isinstance(listed, dict)
        and listed
        and isinstance(required, list)
        and all(str(r) in listed for r in required)
    ):
        node.setdefault("additionalProperties", False)
        node.setdefault("type", "object")
    return node
