"""The `mmtool` command. Each subcommand imports the library only when it runs, so that --help is quick."""

import atexit
import gc
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from mmtool.cli import calibrate_kv, caption, dedupe, edit, embed, export, profile, review, search, segment, show


class _Commands(TyperGroup):
    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        """Typer's help shows `<bool>` beside a switch, which takes no value."""
        command = super().get_command(ctx, cmd_name)
        for option in [*self.get_params(ctx), *(command.get_params(ctx) if command else ())]:
            if getattr(option, "is_flag", False):
                option.metavar = ""
        return command


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
app.command(epilog=caption.EXAMPLES)(caption.caption)
app.command(epilog=show.EXAMPLES)(show.show)
app.command(epilog=review.EXAMPLES)(review.review)
app.command(epilog=edit.EXAMPLES)(edit.edit)
app.command(epilog=export.EXAMPLES)(export.export)
app.command(epilog=embed.EXAMPLES)(embed.embed)
app.command(epilog=search.EXAMPLES)(search.search)
app.command(epilog=dedupe.EXAMPLES)(dedupe.dedupe)
app.command(epilog=segment.EXAMPLES)(segment.segment)
app.command(epilog=calibrate_kv.EXAMPLES)(calibrate_kv.calibrate_kv)
app.command(epilog=profile.EXAMPLES)(profile.profile)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"mmtool {version('mmtool')}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _mmtool(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, metavar="", help="Show the version.")
    ] = False,
) -> None:
    """Run multimodal models over whole folders and datasets, and write Parquet."""


def main() -> None:
    # Collecting among the million objects that torch and transformers import costs seconds, at the start and the end.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    app(prog_name="mmtool")
