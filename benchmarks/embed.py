"""`embed` beside transformers and OpenVINO, what int8 costs it, and `search` and `dedupe` on large tables."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import (
    CACHE,
    HERE,
    MMTOOL,
    PHOTOS,
    command_of,
    contender,
    has_bfloat16,
    measure,
    print_header,
    print_machine,
    print_row,
)
from peers import python_of
from turns import in_turns

from mmtool.core import dedupe, embed
from mmtool.core.flags.embed import DEFAULT_EMBED_MODEL
from mmtool.core.storage.names import digest
from mmtool.core.table import parquet
from mmtool.core.tasks.embed.dedupe import near_groups
from mmtool.core.tasks.embed.queries import Queries

sys.path.insert(0, str(HERE.parent))

from tests.embedding import COPIES, save_copies

ROWS_A_GROUP, ROWS_A_PART = 8192, 100_000
DEDUPED, SEARCHED = (10_000, 100_000), 1_000_000

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=["large", "speed", "copies"])
parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
arguments = parser.parse_args()
photos = sorted(PHOTOS.glob("*.jpg"))


def unit(vectors):
    return (np.asarray(vectors) / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


def speed(folder):
    job = {"model": DEFAULT_EMBED_MODEL, "photos": photos}
    static = {"python": python_of("openvino"), "exported": CACHE / "siglip2-openvino.xml", "calibration": photos[:8]}
    if not static["exported"].exists():
        contender("embed_openvino.py", **job | static)
    entries = {
        "mmtool": (command_of("embed_mmtool.py", **job, precision="auto"), 1),
        "mmtool, float32": (command_of("embed_mmtool.py", **job, precision="float32"), 2),
        "OpenVINO, static int8": (command_of("embed_openvino.py", **job | static), 1),
    }
    for precision in ["float32", "bfloat16"][: 1 + has_bfloat16()]:
        for batch in 4, 20:
            command = command_of("embed_transformers.py", **job, precision=precision, batch=batch)
            entries[f"transformers, {precision}, batch {batch}"] = command, 2
    embed(photos[:1], folder / "one.parquet")  # the proof is not timed
    runs, queries = (
        in_turns(entries),
        Queries(json.loads(pq.read_schema(folder / "one.parquet").metadata[b"mmtool"]), False),
    )
    listed = {row["file"]: row for row in map(json.loads, (PHOTOS / "references.jsonl").read_text().splitlines())}
    texts = np.array([queries.of_text(listed[photo.name]["captions"][0]) for photo in photos])
    exact = unit(runs["transformers, float32, batch 20"].result["vectors"])
    print_header("Embedding", "Contender", "ms/image", "Lead", "Mean cosine", "Least", "Found first", "Peak GB")
    for name, run in runs.items():
        vectors, lead = unit(run.result["vectors"]), f"{run.seconds / runs['mmtool'].seconds:.2f}x"
        cosines, found = (vectors * exact).sum(1), ((texts @ vectors.T).argmax(1) == range(len(photos))).sum()
        figures = f"{1000 * run.seconds / len(photos):.0f}", lead, f"{cosines.mean():.5f}", f"{cosines.min():.5f}"
        print_row(name, *figures, found, run.gigabytes)


def copies(folder):
    save_copies(photos, folder / "copies")
    print_header("Copies of the photos that are found", "Model", *COPIES, "All", "Groups of different photos")
    for number, model in enumerate([DEFAULT_EMBED_MODEL, "google/siglip-base-patch16-224", "facebook/dinov2-small"]):
        embed(folder / "copies", table := folder / f"copies-{number}.parquet", model=model)
        groups = [[Path(one.path) for one in group] for group in dedupe(table)]
        found = [path.stem for group in groups if "original" in (one.stem for one in group) for path in group]
        shares = [found.count(kind) / len(photos) for kind in COPIES]
        mixed = sum(len({path.parent for path in group}) > 1 for group in groups)
        print_row(model, *(f"{share:.0%}" for share in shares), f"{np.mean(shares):.1%}", mixed)


def synthetic(real, count, chance):
    """Noisy blends of real embeddings. Every tenth is a copy of the one before, at a cosine of 0.9 to 1."""
    blends = unit(chance.dirichlet([0.03] * len(real), count) @ real)
    vectors = unit(blends + 0.55 * unit(chance.standard_normal(blends.shape, np.float32)))
    originals = vectors[: count - 1 : 10]
    spread = np.tan(np.arccos(chance.uniform(0.9, 1, (len(originals), 1))))
    vectors[1::10] = unit(originals + spread * unit(chance.standard_normal(originals.shape)))
    return vectors


def save_large(first, count, folder):
    real, chance, usual = np.array(first["embedding"].to_pylist()), np.random.default_rng(0), first.slice(0, 1)

    def group(numbers):
        vectors = pa.FixedSizeListArray.from_arrays(synthetic(real, len(numbers), chance).ravel(), real.shape[1])
        ids = dict.fromkeys(("item_id", "work_id", "sha256"), pa.array(digest(str(number)) for number in numbers))
        own = {"embedding": vectors, "path": pa.array(f"photos/{number:07}.jpg" for number in numbers), **ids}
        columns = (own.get(name) or pa.repeat(usual[name][0], len(numbers)) for name in first.column_names)
        return pa.table(list(columns), first.schema)

    folder.mkdir()
    for start in range(0, count, ROWS_A_PART):
        numbers = range(start, min(count, start + ROWS_A_PART))
        groups = (group(numbers[n : n + ROWS_A_GROUP]) for n in range(0, len(numbers), ROWS_A_GROUP))
        parquet.write_groups(folder / f"part-{start:07}-{0:012}.parquet", first.schema, groups)
    return folder


def save_tables(folder):
    embed(photos, folder / "real.parquet")
    for count in *DEDUPED, SEARCHED:
        save_large(pq.read_table(folder / "real.parquet"), count, folder / str(count))


def print_recall(table):
    vectors = pq.read_table(table, columns=["embedding"])["embedding"].combine_chunks()
    matrix, layouts = vectors.flatten().to_numpy().reshape(len(vectors), -1), np.zeros((len(vectors), 64), np.uint8)
    found, wanted = (
        {number for group in near_groups(matrix, layouts, 0.89, is_exact=is_exact) for number, _ in group[1:]}
        for is_exact in (False, True)
    )
    print(f"{len(found & wanted) / len(wanted):.1%} of {len(wanted):,}")


def large(folder):
    """What takes much memory runs in a process of its own, since a child's peak begins at its parent's."""
    measure(sys.executable, __file__, "tables", "--folder", folder)
    print_header("dedupe, the whole command", "Rows", "Seconds", "Peak GB", "Recall against exact search")
    for count in DEDUPED:
        run = measure(MMTOOL, "dedupe", table := folder / str(count), "--paths")
        recall = measure(sys.executable, __file__, "recall", "--folder", table).stdout.strip()
        print_row(f"{count:,}", f"{run.seconds:.1f}", run.gigabytes, recall)
    print_header("search, the median of five whole commands", "Flags", "60 rows, s", "A million, s", "Peak GB")
    for flags in [], ["--where", "path LIKE '%7.jpg'"]:
        tables = folder / "real.parquet", folder / str(SEARCHED)
        pairs = [[measure(MMTOOL, "search", table, "a dog on a beach", *flags) for table in tables] for _ in range(5)]
        few, many = (sorted(runs, key=lambda run: run.seconds)[2] for runs in zip(*pairs, strict=True))
        print_row(" ".join(flags), f"{few.seconds:.1f}", f"{many.seconds:.1f}", many.gigabytes)


if arguments.folder:
    {"tables": save_tables, "recall": print_recall}[arguments.parts[0]](arguments.folder)
else:
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        for part in arguments.parts:
            {"speed": speed, "copies": copies, "large": large}[part](Path(scratch))
