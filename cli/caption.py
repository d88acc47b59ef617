"""`mmtool caption`."""

import sys
from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

from mmtool.cli import options as shared
from mmtool.cli.console import console, count, plain, print_json, say
from mmtool.cli.options import flag
from mmtool.cli.outcome import exit_if_errors, report
from mmtool.cli.progress import progress
from mmtool.cli.session import command
from mmtool.core.captioning.options import DEFAULT_MAX_NEW_TOKENS, DEFAULT_MODEL, DEFAULT_PROMPT

EXAMPLES = """Examples:

`mmtool caption photos/ -o captions.parquet`

`find . -name '*.jpg' -print0 | mmtool caption - -0 -o - | jq -r .caption`
"""
SHOWN_CAPTIONS = 5


def caption(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help="Files, folders, globs, or - for stdin.")],
    output: shared.Output = "captions.parquet",
    model: shared.Model = DEFAULT_MODEL,
    revision: shared.Revision = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    prompt: Annotated[
        list[str] | None,
        flag(
            "-p", "--prompt", panel="Captions", show_default=DEFAULT_PROMPT, help="Repeat it for several rows an image."
        ),
    ] = None,
    system: Annotated[str | None, flag("--system", panel="Captions", help="A system prompt.")] = None,
    max_new_tokens: Annotated[
        int, flag("--max-new-tokens", panel="Captions", metavar="N", help="The longest caption.")
    ] = DEFAULT_MAX_NEW_TOKENS,
    detail: Annotated[
        str, flag("--detail", panel="Captions", metavar="low|high", help="One view, or the model's own tiling.")
    ] = "low",
    temperature: Annotated[float, flag("--temperature", panel="Captions", help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, flag("--top-p", panel="Captions", help="Sample from this share of the probability.")] = 1.0,
    seed: Annotated[int, flag("--seed", panel="Captions", help="Applied per item, so order does not matter.")] = 0,
    repetition_penalty: Annotated[
        float | None, flag("--repetition-penalty", panel="Captions", help="Above 1 curbs loops. Default: the model's.")
    ] = None,
    whole_sentences: Annotated[
        bool, flag("--whole-sentences", panel="Captions", help="Trim a cut caption to its last full sentence.")
    ] = False,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    batch_size: shared.BatchSize = "auto",
    memory: shared.Memory = None,
    null: shared.Null = False,
    limit: shared.Limit = None,
    overwrite: shared.Overwrite = False,
    quiet: shared.Quiet = False,
    debug: shared.Debug = False,
) -> None:
    """Caption images with a vision-language model. Run the same command again to finish an interrupted job."""
    streams = output == "-"
    first_rows: list[dict[str, Any]] = []

    def remember(row: dict[str, Any]) -> None:
        if len(first_rows) < SHOWN_CAPTIONS and row["error"] is None:
            first_rows.append(row)

    with command(quiet=quiet, debug=debug, resumable=not streams):
        from mmtool import core

        with progress("image", quiet=quiet or (streams and sys.stdout.isatty())) as on_progress:
            summary = core.caption(
                sources,
                None if streams else output,
                model=model,
                revision=revision,
                trust_remote_code=trust_remote_code,
                prompt=prompt or DEFAULT_PROMPT,
                system=system,
                max_new_tokens=max_new_tokens,
                detail=detail,
                temperature=temperature,
                top_p=top_p,
                seed=seed,
                repetition_penalty=repetition_penalty,
                whole_sentences=whole_sentences,
                device=device,
                precision=precision,
                batch_size=batch_size,
                memory=memory,
                null=null,
                limit=limit,
                overwrite=overwrite,
                on_row=print_json if streams else remember,
                on_progress=on_progress,
            )
        if not quiet:
            _show(first_rows)
            report(summary, "Captioned", "image", output)
            if cut := summary.counts["cut"]:
                remedy = "" if whole_sentences else ", or trim them with --whole-sentences"
                say(f"{count(cut, 'caption')} reached the token limit. Raise --max-new-tokens{remedy}.")
        exit_if_errors(summary, "image")


def _show(rows: list[dict[str, Any]]) -> None:
    if not rows:
        return
    table = Table(box=None, pad_edge=False, show_header=False)
    table.add_column(style="cyan", overflow="fold", max_width=40)
    table.add_column(overflow="fold")
    for row in sorted(rows, key=lambda row: str(row["path"])):
        text = " ".join(row["caption"].split())
        table.add_row(Text(plain(row["path"])), Text(plain(text if len(text) <= 240 else text[:237] + "...")))
    console.print(table)
