"""KV calibration: speed beside llm-compressor, and memory on a model far larger than it may hold."""

import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import pyarrow.parquet as pq
from harness import MMTOOL, SHARED, contender, measure, print_header, print_machine, print_row
from peers import python_of

MODEL, IDS = "HuggingFaceTB/SmolLM2-135M-Instruct", SHARED / "data/kv/calib-ids.json"
ROUNDS = 3
"""The contenders take turns, and the median counts. That also sets aside a first run from a cold disk."""
LARGE = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28, "vocab_size": 128256}


def speed(folder):
    python = python_of("llmcompressor")
    print_header("Calibration, whole command", "Contender", "Seconds", "mmtool's lead", "Largest difference", "Peak GB")
    command = (MMTOOL, "calibrate-kv", IDS, "-m", MODEL, "--no-eval", "--export", "vllm", "--overwrite", "-qo")
    job = {"model": MODEL, "ids": IDS, "output": folder / "peer"}
    runs = defaultdict(list)
    for _ in range(ROUNDS):
        runs["mmtool"].append(measure(*command, folder / "own"))
        for batch in (1, 4):
            peer = contender("calibrate_llmcompressor.py", python, **job, batch=batch)
            runs[f"llm-compressor, batch {batch}"].append(peer)
    medians = {name: sorted(own, key=lambda run: run.seconds)[ROUNDS // 2] for name, own in runs.items()}
    ours, scales = medians.pop("mmtool"), pq.read_table(folder / "own/scales.parquet")["k_scale"].to_pylist()
    print_row("mmtool", f"{ours.seconds:.1f}", "", "", ours.gigabytes)
    for name, peer in medians.items():
        difference = max(abs(own[0] / other - 1) for own, other in zip(scales, peer.result["k_scale"], strict=True))
        figures = (f"{peer.seconds:.1f}", f"{peer.seconds / ours.seconds:.2f}x", f"{difference:.0e}", peer.gigabytes)
        print_row(name, *figures)


def formats(folder):
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=49152, initializer_range=0.1)).save_pretrained(folder / "plain")
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "plain")
    job = {"model": folder / "plain", "ids": IDS, "output": folder}
    print_header("Tiny checkpoints that llm-compressor wrote", "Format", "Largest difference of a scale")
    for name, expected in contender("quantize_llmcompressor.py", python_of("llmcompressor"), **job).result.items():
        flags = "--no-eval", "--precision", "float32", "--export", "vllm", "-qo", folder / f"{name}-kv"
        measure(MMTOOL, "calibrate-kv", IDS, "-m", folder / name, *flags)
        table = pq.read_table(folder / f"{name}-kv/scales.parquet")
        scales = [own[0] for kind in "kv" for own in table[f"{kind}_scale"].to_pylist()]
        print_row(name, f"{max(abs(own / other - 1) for own, other in zip(scales, expected, strict=True)):.0e}")


def save_large(folder):
    """Llama 3.2 3B's sizes, a layer to a file. The layers share their random numbers, which are slow to draw."""
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        **LARGE, num_attention_heads=24, num_key_value_heads=8, tie_word_embeddings=True, dtype="bfloat16"
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in LlamaForCausalLM(config).named_parameters()}
    numbers, shards = (torch.randn(1 << 24) / 50).bfloat16(), {}
    for name in shapes:
        shards.setdefault("-".join(name.split(".")[:3]), []).append(name)
    for shard, names in shards.items():
        tensors = {
            name: numbers.repeat(shapes[name].numel() // len(numbers) + 1)[: shapes[name].numel()].view(shapes[name])
            for name in names
        }
        save_file(
            {name: t.fill_(1) if t.ndim == 1 else t for name, t in tensors.items()}, folder / f"{shard}.safetensors"
        )


def memory(folder):
    subprocess.run([sys.executable, __file__, "save", folder], check=True)
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    (folder / "ids.json").write_text(
        json.dumps({"input_ids": [row[:128] for row in json.loads(IDS.read_text())["input_ids"][:5]]})
    )
    run = measure(MMTOOL, "calibrate-kv", folder / "ids.json", "-m", folder, "-qo", folder / "out")
    print_header("Calibration with evaluation", "Weights, GB", "Peak GB", "Share", "Seconds")
    print_row(f"{size / 1e9:.2f}", run.gigabytes, f"{run.peak / size:.0%}", f"{run.seconds:.0f}")


if sys.argv[1:2] == ["save"]:
    save_large(Path(sys.argv[2]))
else:
    print_machine()
    for part in sys.argv[1:] or ["speed", "formats", "memory"]:
        with tempfile.TemporaryDirectory() as scratch:
            {"speed": speed, "formats": formats, "memory": memory}[part](Path(scratch))
