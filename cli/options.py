"""A command's options, made from the flags that `mmtool.core.flags` declares."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import wraps
from types import NoneType, UnionType
from typing import Annotated, Any, get_args

import typer

from mmtool.core.errors import flag_of
from mmtool.core.flags.caption import JOIN_HELP, MATCH_HELP
from mmtool.core.flags.declaration import GROUPS, Flag, Flags


def option(*names: str, group: str, help: str, **more: Any) -> Any:
    return typer.Option(*names, rich_help_panel=group, help=help, **more)


TableName = Annotated[str, typer.Argument(metavar="TABLE", help="A .parquet file, or a folder of parts.")]
Output = Annotated[
    str, option("-o", "--output", group="Common", metavar="PATH", help="name.parquet, folder/, or - for JSON Lines.")
]
Where = Annotated[
    str | None, option("--where", group="Common", metavar="SQL", help="Only these rows, as a DuckDB expression.")
]
Join = Annotated[list[str] | None, option("--join", group="Input", metavar="TABLE", help=JOIN_HELP)]
Match = Annotated[str | None, option("--match", group="Input", metavar="any|all", help=MATCH_HELP)]
Paths = Annotated[bool, option("--paths", group="Common", help="Print only paths, for a pipe.")]
NullEnded = Annotated[bool, option("-0", "--null", group="Common", help="End each path with NUL, for xargs -0.")]
ReportFile = Annotated[str | None, option("--report", group="Output", metavar="FILE", help="Write an HTML page.")]
TrustRemoteCode = Annotated[
    bool, option("--trust-remote-code", group="Model", help="Let the table's model run its own code.")
]
Quiet = Annotated[bool, option("-q", "--quiet", group="Messages", help="Show only warnings and errors.")]
Debug = Annotated[bool, option("--debug", group="Messages", help="Show tracebacks and the libraries' own messages.")]


def with_flags(flags: type[Flags]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add the flags as a command's options. Its first parameter gets the options the user typed, as API keywords."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        _, *handled = inspect.signature(command).parameters.values()

        @wraps(command)
        def call(invocation: typer.Context, **values: Any) -> None:
            arguments = {parameter.name: values.pop(parameter.name) for parameter in handled}
            command(_typed_keywords(invocation, values), **arguments)

        context = _parameter("invocation", typer.Context, inspect.Parameter.empty)
        positional = [parameter for parameter in handled if parameter.kind != parameter.KEYWORD_ONLY]
        parameters = [context, *positional, *_options(flags), *handled[len(positional) :]]
        call.__signature__ = inspect.Signature([param.replace(kind=param.KEYWORD_ONLY) for param in parameters])  # type: ignore[attr-defined]
        call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return call

    return decorate


def _typed_keywords(invocation: typer.Context, values: dict[str, Any]) -> dict[str, Any]:
    sources = {name: invocation.get_parameter_source(name) for name in values}
    typed = {name: values[name] for name, source in sources.items() if source and source.name == "COMMANDLINE"}
    for switch in [name for name in typed if name.endswith("__off")]:
        if (name := switch.removesuffix("__off")) in typed:
            raise typer.BadParameter(f"Give {flag_of(name)} or {flag_of('no_' + name)}, not both.")
        typed[name] = not typed.pop(switch)
    return typed


def _options(flags: type[Flags]) -> Iterator[inspect.Parameter]:
    declared: dict[str, Flag] = flags.declared()
    columns = [column for column in fields(flags) if column.name in declared]
    for column in sorted(columns, key=lambda column: GROUPS.index(declared[column.name].group)):
        flag, name = declared[column.name], flag_of(column.name)
        negated = flag.negation or flag_of(f"no_{column.name}")
        kind = list[str] if flag.repeats else _option_type(column.type)
        names = [f"{name}/{negated}" if flag.negatable and kind is bool else name, *filter(None, [flag.alias])]
        default: object = column.default
        shown: str | bool = True
        if isinstance(default, tuple):
            shown = ", ".join(default) or False
            default = None
        typer_option = option(*names, group=flag.group, help=flag.help, metavar=flag.metavar, show_default=shown)
        yield _parameter(column.name, Annotated[kind | None, typer_option], default)
        if flag.negatable and kind is not bool:  # it takes a value, so turning it off is a switch of its own
            switch = option(negated, group=flag.group, help=f"Use no {name[2:].replace('-', ' ')}.")
            yield _parameter(f"{column.name}__off", Annotated[bool, switch], False)


def _option_type(annotation: Any) -> Any:
    """A value that may be of several types is passed on as text."""
    kinds = set(get_args(annotation)) - {NoneType} if isinstance(annotation, UnionType) else {annotation}
    return kinds.pop() if len(kinds) == 1 and kinds <= {bool, int, float} else str


def _parameter(name: str, annotation: Any, default: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
