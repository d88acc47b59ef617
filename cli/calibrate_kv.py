"""`mmtool calibrate-kv`."""

import os
from typing import Annotated, Any

import typer
from rich.table import Table

from mmtool.cli.console import console, count, plain, say
from mmtool.cli.options import Debug, Quiet, option, with_flags
from mmtool.cli.progress import SHOWN_ERRORS, step_progress
from mmtool.cli.session import SOME_ERRORS, command
from mmtool.quant.flags import CalibrationFlags
from mmtool.quant.settings import Scheme

EXAMPLES = """Examples:

`mmtool calibrate-kv chats.jsonl -m HuggingFaceTB/SmolLM2-135M-Instruct --export vllm`

`mmtool calibrate-kv photos/ --format int4 -o kv-int4/`

`mmtool calibrate-kv articles.txt -m HuggingFaceTB/SmolLM2-135M-Instruct --compare --max-kl 0.02`
"""

Report = dict[str, Any]

_LARGE_KL = 0.05
_ENGINES = {"vllm": "vLLM", "sglang": "SGLang", "aphrodite": "Aphrodite"}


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


def show_evaluation(report: Report, output: str) -> None:
    caches = {_name(cache): cache for cache in report.get("comparison", [report])}
    scale_one = {"fp8, scale 1.0": report | report["scale_one"]} if "scale_one" in report else {}
    table = Table("Cache", "Bits", "KL", "95% interval", "Top-1", "Perplexity", "Bytes/token", box=None, pad_edge=False)
    size = f"{report['cache_bytes_per_token_16_bit']:,}"
    table.add_row("unquantized", "16", "", "", "", _number(report["exact_perplexity"], ".2f"), size)
    for name, cache in (caches | scale_one).items():
        scores = _kl(cache["kl"]), _interval(cache.get("kl_interval")), f"{cache['top1_agreement']:.1%}"
        size = f"{cache['cache_bytes_per_token']:,}"
        table.add_row(name, f"{cache['bits_per_value']:.3g}", *scores, _number(cache["perplexity"], ".2f"), size)
    console.print(table)
    say(f"Over {report['scored_positions']:,} positions of {count(report['held_out']['samples'], 'unseen sample')}.")
    if "kl_by_position" in report:
        _show_positions(report, caches)
    for name, cache in caches.items():
        _show_layers(name, cache)
    if report.get("calibration_helps") is False:
        say("Calibration gains nothing here: plain fp8, at scale 1.0, does about as well.")
    if "comparison" in report:
        _show_recommendation(report, output)


def warn_of_damage(report: Report) -> None:
    if "kl" not in report:
        return
    if not report.get("scored_past_calibration"):
        say(
            "The held-out samples were too short, or the model's context is, to score past the calibration length. "
            "The KL says nothing of later positions; name more text with --eval.",
            "yellow",
        )
    spans = [span["kl"] for span in report.get("kl_by_position", []) if span["positions"] >= 64]
    if (worst := max(report["kl"], report.get("kl_joined") or 0, *spans)) > _LARGE_KL:
        is_static_integer = report["format"] != "fp8" and report["granularity"] != "vector"
        remedy = "--format alone, for the rotated scheme" if is_static_integer else "--format int8"
        say(
            f"The KL reaches {worst:.3f}, and above {_LARGE_KL} answers change noticeably. Consider {remedy}.", "yellow"
        )


def _show_positions(report: Report, caches: dict[str, Report]) -> None:
    table = Table("KL at positions", *caches, box=None, pad_edge=False)
    for spans in zip(*(cache["kl_by_position"] for cache in caches.values()), strict=True):
        table.add_row(f"{spans[0]['start']:,} to {spans[0]['stop'] - 1:,}", *(_kl(span["kl"]) for span in spans))
    if report["joined_length"]:
        table.add_row(
            f"all {report['joined_length']:,}, joined", *(_kl(cache["kl_joined"]) for cache in caches.values())
        )
        table.add_row("its 95% interval", *(_interval(cache["kl_joined_interval"]) for cache in caches.values()))
    console.print("", table, sep="\n")
    say(f"It was calibrated on up to {report['calibrated_length']:,} positions.")


def _show_layers(name: str, scores: Report) -> None:
    shares = {entry["layer"]: entry["share"] for entry in scores.get("layer_errors", [])}
    if costliest := ", ".join(f"{layer} ({shares[layer]:.0%})" for layer in scores.get("costliest_layers", [])):
        say(f"The layers that cost most in {name}: {costliest}.")
    share, layer = max((max(entry["keys"], entry["values"]), entry["layer"]) for entry in scores["clipped"])
    if share:
        say(f"The most clipped in {name} is layer {layer}, with {share:.3%} of its values.")


def _show_recommendation(report: Report, output: str) -> None:
    for cache in report["comparison"]:
        others = [_ENGINES[engine] for engine in cache["engines"]]
        say(f"{_name(cache)} loads in {', '.join(['mmtool', *others]) if others else 'mmtool only'}.")
    if best := report["recommended"]:
        scales = plain(os.path.join(output, report["recommended_scales"]))
        say(f"Recommended: {best}, the smallest with a KL under {report['max_kl']:g}. Use --kv-cache {scales}", "bold")
    else:
        say(f"No format has a KL under {report['max_kl']:g}. Keep the cache unquantized, or raise --max-kl.", "bold")


def _name(entries: Report) -> str:
    return str(Scheme(entries["format"], entries["granularity"], entries["symmetric"]))


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _kl(value: float) -> str:
    return f"{value:.4f}" if value >= 0.001 else f"{max(value, 0):.5f}"


def _interval(ends: list[float] | None) -> str:
    return "-".join(map(_kl, ends)) if ends else "one sample"
