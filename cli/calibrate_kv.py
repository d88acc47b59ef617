"""`mmtool calibrate-kv`."""

from typing import Annotated, Any

import typer

from mmtool.cli.console import count, plain, say
from mmtool.cli.kv_scores import show_evaluation, warn_of_damage
from mmtool.cli.options import Debug, Quiet, option, with_flags
from mmtool.cli.outcome import SHOWN_ERRORS
from mmtool.cli.progress import step_progress
from mmtool.cli.session import SOME_ERRORS, command
from mmtool.quant.flags import CalibrationFlags

EXAMPLES = """Examples:

`mmtool calibrate-kv chats.jsonl -m HuggingFaceTB/SmolLM2-135M-Instruct --export vllm`

`mmtool calibrate-kv photos/ --format int4 -o kv-int4/`

`mmtool calibrate-kv articles.txt -m HuggingFaceTB/SmolLM2-135M-Instruct --compare --max-kl 0.02`
"""


@with_flags(CalibrationFlags)
def calibrate_kv(
    keywords: dict[str, Any],
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SOURCE...]", help="Text files, JSONL, Parquet, datasets or images. Default: samples."),
    ] = None,
    output: Annotated[
        str, option("-o", "--output", group="Common", metavar="FOLDER", help="Where the results go.")
    ] = "kv-calibration/",
    *,
    quiet: Quiet = False,
    debug: Debug = False,
) -> None:
    """Find a KV cache's quantization scales layer by layer, and measure what they cost. Run it again to resume."""
    with command(quiet=quiet, debug=debug):
        from mmtool import quant

        with step_progress("layer", quiet=quiet) as on_layer:
            report = quant.calibrate_kv(sources or (), output, **keywords, on_layer=on_layer)
        if not quiet:
            if "kl" in report:
                show_evaluation(report, output)
            seen = report["calibration"]
            layers = count(len(report["attention_modules"]), "layer")
            data = f"{count(seen['samples'], 'sample')} ({seen['tokens']:,} tokens)"
            say(f"Calibrated {layers} on {data}. Output: {plain(output)}")
        warn_of_damage(report)
        if report["skipped"]:
            say(f"Left out {count(len(report['skipped']), 'bad input')}; see `skipped` in report.json.", "yellow")
            for problem in report["skipped"][:SHOWN_ERRORS]:
                say(f"  {plain(problem['path'])}: {plain(problem['error'])}")
            raise typer.Exit(SOME_ERRORS)
