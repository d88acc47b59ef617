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
    summary = caption(job["photos"], output, precision=job["precision"], save_features=job.get("features"), **options)
    table = pq.read_table(output).to_pydict()
timing = {"began": summary.started, "seconds": summary.seconds}
print(json.dumps({**timing, "captions": table["caption"], "tokens": sum(table["tokens"])}))
