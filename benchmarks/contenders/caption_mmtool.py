"""mmtool through its Python API, which reports the time after the model was loaded."""

import json
import sys
import tempfile

import pyarrow.parquet as pq

from mmtool.core import caption

job = json.loads(sys.argv[1])
with tempfile.TemporaryDirectory() as folder:
    output = f"{folder}/captions.parquet"
    options = {"model": job["model"], "prompt": job["prompt"], "max_new_tokens": job["tokens"]}
    options["stop_on_loop"] = job.get("is_default", False)  # the peers write every token of a loop
    summary = caption(job["photos"], output, precision=job["precision"], save_features=job.get("features"), **options)
    precision = json.loads(pq.read_schema(output).metadata[b"mmtool"])["precision"]
    table = pq.read_table(output).to_pydict()
timing = {"began": summary.started, "seconds": summary.seconds, "precision": precision}
print(json.dumps({**timing, "captions": table["caption"], "tokens": sum(table["tokens"])}))
