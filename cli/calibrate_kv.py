"""`mmtool calibrate-kv`."""

import math
import os
from collections.abc import Mapping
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
    in_vllm = {_vllm_name(cache): cache for cache in report.get("vllm", [])}
    titles = "Cache", "Bits", "KL", "± 95%", "99th %", "Top-1", "Perplexity", "Bytes/token"
    table, size = (
        Table(*titles, box=None, padding=(0, 1, 0, 0), pad_edge=False),
        f"{report['cache_bytes_per_token_16_bit']:,}",
    )
    table.add_row("unquantized", "16", "", "", "", "", _number(report["exact_perplexity"], ".2f"), size)
    for name, cache in (caches | scale_one | in_vllm).items():
        margin = _kl(ends[1] - cache["kl"]) if (ends := cache.get("kl_interval")) else ""
        scores = _kl(cache["kl"]), margin, _number(cache.get("kl_p99"), ".2g")
        rest = f"{cache['top1_agreement']:.1%}", _number(cache["perplexity"], ".2f")
        table.add_row(name, f"{cache['bits_per_value']:.3g}", *scores, *rest, f"{cache['cache_bytes_per_token']:,}")
    console.print(table)
    say(f"Over {report['scored_positions']:,} positions of {count(report['held_out']['samples'], 'unseen sample')}.")
    if in_vllm:
        say("vLLM's are emulated as they run on a GPU, where fp8 and nvfp4 round the queries too.")
    if "kl_by_position" in report:
        _show_positions(report, caches)
    for name, cache in caches.items():
        _show_layers(name, cache)
    if "comparison" in report:
        _show_recommendation(report, output)
    elif report.get("calibration_helps") is False:
        say("Calibration gains nothing here: plain fp8, at scale 1.0, does about as well.")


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
    from mmtool.quant.recommending import smallest_under, worst_kl

    limit, in_vllm = report["max_kl"], report.get("vllm", [])
    for plain_cache in (cache for cache in in_vllm if not (cache["exact_layers"] or cache["wide_keys"])):
        mixed = [cache for cache in in_vllm if cache["format"] == plain_cache["format"]]
        for cache in () if worst_kl(plain_cache) <= limit else (own for own in mixed if worst_kl(own) <= limit):
            setting = _serving(cache, output) if cache["flags"] else "vLLM has no such setting for this format"
            kept = "twice the bits for keys" if cache["wide_keys"] else f"{len(cache['exact_layers'])} exact layers"
            say(f"With {kept}, {_vllm_name(plain_cache)} comes under the limit: {setting}.")
    say(f"\nThe smallest cache whose KL stays under {limit:g}, on the samples and on them joined:")
    unquantized = "none. Keep the cache unquantized, or raise --max-kl."
    if in_vllm and (best := smallest_under([cache for cache in in_vllm if cache["flags"]], limit)):
        say(f"For vLLM: {_serving(best, output)}", "bold")
        if (best.get("kl_interval") or [math.inf])[-1] > limit:
            say("Its interval reaches past the limit. To be sure, score more text with --eval-samples.", "yellow")
    elif in_vllm:
        say(f"For vLLM: {unquantized}", "bold")
    scales = report["recommended"] and plain(os.path.join(output, report["recommended_scales"]))
    say(f"For mmtool caption: {f'--kv-cache {scales}' if scales else unquantized}", "bold")


def _serving(cache: Mapping[str, Any], output: str) -> str:
    export = f", on {plain(os.path.join(output, 'vllm'))}, which --export vllm writes"
    return f"{cache['flags']}{export if cache['needs_export'] else ''}"


def _vllm_name(cache: Report) -> str:
    exact = f", {len(cache['exact_layers'])} exact" * bool(cache["exact_layers"])
    keys = f", keys in {8 if cache['format'].endswith('4') else 16}" * cache["wide_keys"]
    return f"vLLM {cache['format']}{exact}{keys}"


def _name(entries: Report) -> str:
    return str(Scheme(entries["format"], entries["granularity"], entries["symmetric"]))


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _kl(value: float) -> str:
    return f"{value:.4f}" if value >= 0.001 else f"{max(value, 0):.5f}"


def _interval(ends: list[float] | None) -> str:
    return "-".join(map(_kl, ends)) if ends else "one sample"
