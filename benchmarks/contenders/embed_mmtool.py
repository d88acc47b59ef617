"""mmtool through its Python API, which reports the time after the model was loaded."""

import json
import sys
import tempfile

import pyarrow.parquet as pq

from mmtool.core import embed

job = json.loads(sys.argv[1])
with tempfile.TemporaryDirectory() as folder:
    summary = embed(job["photos"], output := f"{folder}/t.parquet", model=job["model"], precision=job["precision"])
    vectors = pq.read_table(output).sort_by("path")["embedding"].to_pylist()
print(json.dumps({"began": summary.started, "seconds": summary.seconds, "vectors": vectors}))
