"""`mmtool profile`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Column, Table

from mmtool.cli.console import console, count, plain, print_json, print_line, say
from mmtool.cli.options import Debug, Output, Quiet, with_flags
from mmtool.cli.progress import duration
from mmtool.cli.session import command
from mmtool.core.compute.memory import size_text
from mmtool.core.flags.profile import ProfileFlags

if TYPE_CHECKING:
    from mmtool.core import Profile

EXAMPLES = """Examples:

`mmtool profile photos/ --memory 8GiB`

`mmtool profile --estimate -m omni-research/Tarsier-7b --frames 6 --device cuda --memory 24GiB`

`mmtool profile --estimate -m Qwen/Qwen3-8B --context 8192 --concurrency 32 --device cuda --memory 80GiB`

`mmtool profile -m Qwen/Qwen3-8B --gpu L4 --vllm-args "--max-model-len 32K --enforce-eager"`
"""
_ERROR = 0.05
_PARTS = {
    "process": "Before the model",
    "weights": "Weights",
    "loading": "Peak while loading",
    "vision": "Vision peak",
    "prefill": "Prefill peak",
    "cache": "KV cache",
    "activations": "Activations",
    "graphs": "CUDA graphs",
    "reserve": "Kept free by vLLM",
}


@with_flags(ProfileFlags)
def profile(
    keywords: dict[str, Any],
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SOURCE...]", help="The job's sources. Default: worst-case dummy input."),
    ] = None,
    output: Output = "profile.parquet",
    *,
    quiet: Quiet = False,
    debug: Debug = False,
) -> None:
    """Find out whether a job fits, how long it takes, and which batch size to use."""
    with command(quiet=quiet, debug=debug, resumable=False):
        from mmtool import core

        table = None if output == "-" else output
        result = core.profile(sources or (), table, **keywords)
        if result.engine_command:
            print_line(result.engine_command)
            return
        for row in result.rows if table is None else []:
            print_json(row)
        if not quiet:
            _show(result)
            if table:
                say(f"Output: {plain(table)}")


def _show(result: "Profile") -> None:
    budget = size_text(result.budget) + (
        " each" if result.devices or result.deployment.get("tensor_parallel", 1) > 1 else ""
    )
    kind = "Estimate" if result.is_estimate else "Profile"
    say(f"{kind}: {plain(result.model)} ({result.precision} on {result.device}), in {budget}", "bold")
    say(f"For {plain(result.largest)}.\n")
    parts = Table(box=None, pad_edge=False, show_header=False)
    for name, size in result.memory.items():
        parts.add_row(_PARTS[name], size_text(size))
    for name, size in () if result.deployment else result.kv_bytes_per_token.items():
        parts.add_row(
            f"KV cache in {name}", f"{size_text(size)} a token; {result.kv_tokens_that_fit[name]:,} tokens fit"
        )
    for name, seconds in result.stages.items():
        note = " (the bottleneck)" if name == result.bottleneck else ""
        parts.add_row(
            f"Time to {name}" if name != "vision" else "Time in vision", f"{seconds * 1000:,.1f} ms/{result.unit}{note}"
        )
    console.print(parts, "")
    if result.devices:
        _show_devices(result)
    titles = ("Batch", "Predicted peak", "Measured peak", f"{result.unit.title()}s/s")
    sizes = Table(*(Column(title, justify="right") for title in titles), "", box=None, pad_edge=False)
    for row in result.rows:
        measured, speed = row["measured_peak_bytes"], row["items_per_second"]
        figures = (
            size_text(row["predicted_peak_bytes"]),
            size_text(measured) if measured else "",
            f"{speed:.3g}" if speed else "",
        )
        sizes.add_row(
            str(row["batch_size"]),
            *figures,
            "recommended" if row["recommended"] and not result.deployment else "" if row["fits"] else "does not fit",
        )
    if not (result.deployment and result.is_estimate):
        console.print(sizes, "")
    if result.items and result.job_seconds:
        say(f"The whole job, {count(result.items, result.unit)}, should take {duration(result.job_seconds)}.")
    if result.deployment:
        show_deployment(result)
    elif result.command:
        say(f"It fits. Run: {plain(result.command)}")
    else:
        needed = size_text(result.rows[0]["predicted_peak_bytes"])
        say(f"It does not fit: a batch of {result.rows[0]['batch_size']} needs {needed}.", "yellow")


def _show_devices(result: "Profile") -> None:
    batch = result.recommended or result.rows[0]["batch_size"]
    titles = ("Device", "Layers", "Weights", "KV cache a token", f"Peak at batch {batch}")
    shares = Table(*(Column(title, justify="right") for title in titles), box=None, pad_edge=False)
    for device in result.devices:
        sizes = (size_text(device[name]) for name in ("weights", "kv_bytes_per_token", "predicted_peak_bytes"))
        shares.add_row(device["device"], str(device["layers"]), *sizes)
    console.print(shares, "")


def show_deployment(result: "Profile") -> None:
    facts = result.deployment
    titles = ("A token", "In all", "Most sequences", "Longest context", "Fewest GPUs")
    table = Table("Cache", *(Column(title, justify="right") for title in titles), box=None, pad_edge=False)
    for name, sizing in facts["formats"].items():
        sizes = size_text(result.kv_bytes_per_token[name]), size_text(sizing["cache_bytes"])
        room = _limit(sizing["most_sequences"]), _limit(sizing["longest_context"]), str(sizing["fewest_gpus"] or "-")
        table.add_row(name + " *" * (name == facts["kv_cache"]), *sizes, *room)
    console.print(table)
    layers = ", ".join(f"{number} {kind}" for kind, number in facts["layers"].items())
    say(f"Layers: {layers}. The weights are counted from the {facts['weights_from']}.\n")
    if facts["unmodelled_flags"]:
        names = plain(", ".join(facts["unmodelled_flags"]))
        say(f"Not modelled: {names}. The answer and the command below are without them.", "yellow")
    if facts["starts"]:
        _show_start(result)
    else:
        say(f"vLLM does not start: {facts['reason']}.", "yellow")
    is_answered = facts["fits"] or (facts["change"] and (facts["concurrency"] == 1 or not facts["fewest_gpus"]))
    if facts["change"] and is_answered:
        say(f"The smallest change that starts it: {facts['change']}")
    if facts["starts"] or is_answered:
        say(plain(facts["vllm_command"]))
    if not is_answered and facts["fewest_gpus_command"] not in (None, facts["vllm_command"]):
        gpus = count(facts["fewest_gpus"], "GPU")
        say(f"To serve {plain(result.largest)}, on {gpus}:\n{plain(facts['fewest_gpus_command'])}")


def _show_start(result: "Profile") -> None:
    facts, asked = result.deployment, result.rows[-1]
    room, concurrency = size_text(facts["kv_cache_bytes"]), facts["max_concurrency"]
    say(
        f"vLLM starts, with {room} for the cache: {facts['kv_cache_tokens']:,} tokens, or a concurrency of "
        f"{concurrency:,.2f}x at {facts['context']:,} tokens.",
        "bold",
    )
    if facts["kv_cache_bytes"] * (1 - facts["concurrency"] / concurrency) < _ERROR * result.budget and facts["fits"]:
        say(f"That is close: the estimate can be off by {_ERROR:.0%} of the card.", "yellow")
    peak = size_text(max(asked["predicted_peak_bytes"], asked["measured_peak_bytes"] or 0))
    if facts["fits"]:
        say(f"It fits: {peak} of {size_text(result.budget)}.")
    else:
        say(f"It does not fit {plain(result.largest)}, only {facts['most_sequences']:,} at once.", "yellow")


def _limit(number: int) -> str:
    from mmtool.core.tasks.profile.serving.deployment import MOST

    return f"{number:,}" + " or more" * (number == MOST)
