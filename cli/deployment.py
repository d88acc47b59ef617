"""What `profile` says of a deployment, after its table of batch sizes."""

from typing import TYPE_CHECKING

from rich.table import Column, Table

from mmtool.cli.console import console, count, plain, say
from mmtool.core.compute.memory import size_text

if TYPE_CHECKING:
    from mmtool.core import Profile


def show_deployment(found: "Profile") -> None:
    facts = found.deployment
    titles = ("A token", "In all", "Most sequences", "Longest context")
    table = Table("Cache", *(Column(title, justify="right") for title in titles), "", box=None, pad_edge=False)
    for name, own in facts["formats"].items():
        sizes = size_text(found.kv_bytes_per_token[name]), size_text(own["cache_bytes"])
        room = _limit(own["most_sequences"]), _limit(own["longest_context"])
        table.add_row(name + " *" * (name == facts["kv_cache"]), *sizes, *room, "" if own["fits"] else "does not fit")
    console.print(table)
    say(f"Layers: {', '.join(f'{number} {kind}' for kind, number in facts['layers'].items())}.\n")
    asked = found.rows[-1]
    peak, budget = (
        size_text(max(asked["predicted_peak_bytes"], asked["measured_peak_bytes"] or 0)),
        size_text(found.budget),
    )
    if facts["fits"]:
        say(f"It fits: {peak} of {budget}.")
    else:
        say(f"It does not fit: it needs {peak} of {budget}.", "yellow")
    if facts["most_sequences"] or facts["longest_context"]:
        sequences = f"{count(facts['most_sequences'], 'sequence')} of {facts['context']:,} tokens"
        say(f"There is room for {sequences}, or {facts['concurrency']:,} of {_limit(facts['longest_context'])}.")
    say(f"The matching flags, which have not been run:\n{plain(facts['vllm_command'])}")
    if facts["kv_cache"] in ("int8", "int4"):
        say("vLLM's integer caches are its own schemes, of about this size. mmtool's KL figures do not apply to them.")


def _limit(number: int) -> str:
    from mmtool.core.tasks.profile.serving.sizing import MOST

    return f"{number:,}" + " or more" * (number == MOST)
