"""`mmtool calibrate-kv`."""

from typing import Annotated

import typer

from mmtool.cli import options as shared
from mmtool.cli.console import count, plain, say
from mmtool.cli.kv_scores import show_evaluation, warn_of_damage
from mmtool.cli.options import flag
from mmtool.cli.outcome import SHOWN_ERRORS
from mmtool.cli.progress import step_progress
from mmtool.cli.session import SOME_ERRORS, command
from mmtool.core.registry.defaults import DEFAULT_CAPTION_MODEL, DEFAULT_FRAMES
from mmtool.quant.settings import (
    DEFAULT_ANSWER_TOKENS,
    DEFAULT_EVAL_SAMPLES,
    DEFAULT_MAX_KL,
    DEFAULT_SAMPLES,
    DEFAULT_SEQ_LEN,
)

EXAMPLES = """Examples:

`mmtool calibrate-kv chats.jsonl -m HuggingFaceTB/SmolLM2-135M-Instruct --export vllm`

`mmtool calibrate-kv photos/ --format int4 -o kv-int4/`

`mmtool calibrate-kv articles.txt -m HuggingFaceTB/SmolLM2-135M-Instruct --compare --max-kl 0.02`
"""


def calibrate_kv(
    context: typer.Context,
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SOURCE...]", help="Text files, JSONL, Parquet, datasets or images. Default: samples."),
    ] = None,
    output: Annotated[
        str, flag("-o", "--output", panel="Output", metavar="FOLDER", help="Where the results go.")
    ] = "kv-calibration/",
    model: shared.Model = DEFAULT_CAPTION_MODEL,
    revision: shared.Revision = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    format: Annotated[str, flag("--format", panel="Scales", metavar="fp8|int8|int4", help="Of the cache.")] = "fp8",
    granularity: Annotated[
        str | None,
        flag(
            "--granularity",
            panel="Scales",
            metavar="tensor|head|channel",
            help="Of static scales. Default: tensor for fp8; integers are rotated.",
        ),
    ] = None,
    symmetric: Annotated[
        bool | None, flag("--symmetric/--asymmetric", panel="Scales", help="For static integer scales.")
    ] = None,
    samples: Annotated[
        int, flag("--samples", "--limit", panel="Input", metavar="N", help="To calibrate on.")
    ] = DEFAULT_SAMPLES,
    seq_len: Annotated[
        int, flag("--seq-len", panel="Input", metavar="N", help="Tokens in a sample of text.")
    ] = DEFAULT_SEQ_LEN,
    text_column: Annotated[
        str | None, flag("--text-column", panel="Input", metavar="COLUMN", help="Default: input_ids, messages or text.")
    ] = None,
    image_column: shared.ImageColumn = None,
    split: shared.Split = None,
    subset: shared.Subset = None,
    prompt: shared.Prompt = None,
    max_new_tokens: shared.MaxNewTokens = DEFAULT_ANSWER_TOKENS,
    detail: shared.Detail = "low",
    max_pixels: shared.MaxPixels = None,
    frames: shared.Frames = DEFAULT_FRAMES,
    eval: Annotated[
        list[str] | None,
        flag("--eval", panel="Evaluation", metavar="SOURCE", help="Default: samples held out of the sources."),
    ] = None,
    no_eval: Annotated[
        bool, flag("--no-eval", panel="Evaluation", help="Do not evaluate the quantized cache.")
    ] = False,
    eval_samples: Annotated[
        int, flag("--eval-samples", panel="Evaluation", metavar="N", help="To score.")
    ] = DEFAULT_EVAL_SAMPLES,
    compare: Annotated[
        bool, flag("--compare", panel="Evaluation", help="Score fp8, int8 and int4, and recommend one.")
    ] = False,
    max_kl: Annotated[
        float, flag("--max-kl", panel="Evaluation", metavar="KL", help="What a recommended format must stay under.")
    ] = DEFAULT_MAX_KL,
    export: Annotated[
        list[str] | None,
        flag("--export", panel="Output", metavar="vllm|sglang|aphrodite", help="Also write its files."),
    ] = None,
    tensor_parallel: Annotated[
        int, flag("--tensor-parallel", panel="Output", metavar="N", help="Ranks, for sglang and aphrodite.")
    ] = 1,
    device: Annotated[str, flag("--device", panel="Hardware", help="auto, cpu, mps, cuda or cuda:N.")] = "auto",
    precision: Annotated[
        str, flag("--precision", panel="Hardware", help="auto, float32, bfloat16 or float16.")
    ] = "auto",
    batch_size: shared.BatchSize = "auto",
    memory: shared.Memory = None,
    null: shared.Null = False,
    overwrite: shared.Overwrite = False,
    quiet: shared.Quiet = False,
    debug: shared.Debug = False,
) -> None:
    """Find a KV cache's quantization scales layer by layer, and measure what they cost. Run it again to resume."""
    with command(quiet=quiet, debug=debug):
        from mmtool import quant

        with step_progress("layer", quiet=quiet) as on_layer:
            flags = shared.typed_flags(context, "sources", "output")
            report = quant.calibrate_kv(sources or (), output, **flags, on_layer=on_layer)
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
