"""Our estimate for each of the public start-up logs. `python -m` on this module prints the docs' table."""

import json
import sys
import tempfile
from pathlib import Path

from mmtool.core import profile
from tests.helpers import SHARED

GIB = 1 << 30
LOGS = SHARED / "data/vllm/start-up-logs.json"
UTILIZATION_BEFORE_0_35 = 0.92


def estimated(log):
    flags = f"{log['other_flags']} -tp {log['tensor_parallel']} --max-model-len {log['max_model_len']}"
    flags += f" --gpu-memory-utilization {log['gpu_memory_utilization'] or UTILIZATION_BEFORE_0_35}"
    flags += f" --kv-cache-dtype {log['kv_cache_dtype'] or 'auto'}"
    card = {"gpu": "A100"} if log["gpu"] == "A100" else {"device": "cuda", "memory": f"{log['gpu_gib']}GiB"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(log["config"]))
        return profile((), None, model=folder, estimate=True, vllm_args=flags, **card)


if __name__ == "__main__":
    for log in json.loads(LOGS.read_text()):
        found, logged = estimated(log), log["logged"]
        facts, room = found.deployment, found.deployment["kv_cache_bytes"] / GIB
        cells = log["model"], logged.get("weights_gib", ""), f"{found.memory['weights'] / GIB:.2f}"
        cells += (
            logged["available_kv_gib"],
            f"{room:.2f}",
            f"{(room - logged['available_kv_gib']) / log['gpu_gib']:+.1%}",
        )
        per_gib = logged.get("kv_tokens", 0) / logged["available_kv_gib"]
        cells += f"{facts['kv_cache_tokens'] / room / per_gib - 1:+.1%}" if per_gib else "", facts["change"] or "starts"
        sys.stdout.write(f"| {' | '.join(map(str, cells))} |\n")
