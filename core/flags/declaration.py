"""A flag is one dataclass field. Its option, its Python keyword and its place in a table's footer follow from that."""

import inspect
import json
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self, TypeVar

from mmtool.core.errors import flag_of, require

T = TypeVar("T")

GROUPS = (
    *("Common", "Model", "Captions", "Mask", "Combining", "Quantization", "Evaluation", "Deployment"),
    *("Input", "Scenes", "Text", "Output", "Hardware", "Scale"),
)
"""The sections of `--help`, in their order."""


@dataclass(frozen=True)
class Flag:
    group: str
    help: str
    metavar: str | None = None
    alias: str | None = None
    """Another spelling, such as -m."""
    repeats: bool = False
    """Whether it may be given several times. The field then holds a tuple."""
    negatable: bool = False
    """Whether `--no-NAME` gives False."""
    negation: str | None = None
    """Its spelling, where that is not `--no-NAME`."""
    valid: tuple[Callable[[Any], bool], str] | None = None
    """A test of any value but None, and the words that follow "must be" where it fails."""
    recorded: bool = False
    """Whether it changes results. A table then stores it, refuses another value, and supplies it when left out."""
    from_footer: Callable[[Any], Any] | None = None
    """Turns the stored form into the flag's value, or into None if it must be given again."""


def flag(default: T, group: str, help: str, metavar: str | None = None, **more: Any) -> T:
    return field(default=default, metadata={"flag": Flag(group, help, metavar, **more)})


def several(values: Any) -> tuple[Any, ...]:
    """One value or many, without repeats."""
    is_many = isinstance(values, Iterable) and not isinstance(values, str)
    return tuple(dict.fromkeys(values)) if is_many else (values,)


@dataclass(frozen=True, kw_only=True)
class Flags:
    @classmethod
    def declared(cls) -> dict[str, Flag]:
        return {column.name: column.metadata["flag"] for column in fields(cls) if "flag" in column.metadata}

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], footer: Mapping[str, Any] | None = None) -> Self:
        """A recorded flag that is not among the keywords takes its value from the `footer` of the existing table."""
        declared = cls.declared()
        if unknown := keywords.keys() - declared.keys():
            raise TypeError(f"Unexpected keyword {min(unknown)!r}.")
        values = {**cls._stored_values(footer or {}), **keywords}
        for name, value in values.items():
            if declared[name].repeats and not isinstance(value, Mapping):
                values[name] = () if value is None else several(value)
        return cls(**values)

    @classmethod
    def within(cls, flags: "Flags", **more: Any) -> Self:
        """This class's share of a command's flags."""
        return cls(**{name: getattr(flags, name) for name in cls.declared()} | more)

    @classmethod
    def recorded_defaults(cls) -> dict[str, Any]:
        """What a table means that was written before one of the flags existed."""
        defaults = {column.name: column.default for column in fields(cls)}
        return {name: _as_stored(defaults[name]) for name, declared in cls.declared().items() if declared.recorded}

    def check_values(self) -> None:
        for name, declared in self.declared().items():
            if declared.valid and (value := getattr(self, name)) is not None:
                is_valid, rule = declared.valid
                require(is_valid(value), f"{flag_of(name)} must be {rule}, not {value!r}.")

    def footer(self) -> dict[str, Any]:
        return {
            name: _as_stored(getattr(self, name)) for name, declared in self.declared().items() if declared.recorded
        }

    @classmethod
    def command_line(cls, words: Iterable[str], keywords: Mapping[str, Any]) -> str:
        """The shell command that these keywords stand for, after its first `words`."""
        line, declared = list(words), cls.declared()
        for name, value in keywords.items():
            if isinstance(value, bool):
                negated = [flag_of(f"no_{name}")] if declared[name].negatable else []
                line += negated if not value else [] if declared[name].metavar else [flag_of(name)]
            elif value is not None:
                for text in several(value) if declared[name].repeats else [_as_text(value)]:
                    line += [flag_of(name), str(text)]
        return shlex.join(line)

    @classmethod
    def keywords_of(cls, function: T) -> T:
        """A decorator that shows these flags in place of a function's `**keywords`, for `help` and editors."""
        assert callable(function)
        signature, declared = inspect.signature(function), cls.declared()
        named = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
        keywords = [
            inspect.Parameter(column.name, inspect.Parameter.KEYWORD_ONLY, default=column.default)
            for column in fields(cls)
            if column.name in declared and column.name not in signature.parameters
        ]
        function.__signature__ = signature.replace(parameters=named + keywords)  # type: ignore[attr-defined]
        return function

    @classmethod
    def _stored_values(cls, footer: Mapping[str, Any]) -> dict[str, Any]:
        values = {
            name: declared.from_footer(footer[name]) if declared.from_footer else footer[name]
            for name, declared in cls.declared().items()
            if declared.recorded and footer.get(name) is not None
        }
        return {name: value for name, value in values.items() if value is not None}


def _as_stored(value: object) -> object:
    return list(value) or None if isinstance(value, tuple) else value


def _as_text(value: object) -> str:
    if isinstance(value, Mapping):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, Iterable) and not isinstance(value, str):
        return ",".join(f'"{part}"' if "," in str(part) else str(part) for part in value)
    return str(value)
