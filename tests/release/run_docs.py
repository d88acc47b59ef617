"""Run the commands that the docs show, in a new environment outside the checkout. Give `wheel` or `git`.

What the docs take for granted is made here: photos, scenes, a bucket and servers on loopback. So is a stand-in for each
model that is too large, or is on no hub at hand.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import zipfile
from pathlib import Path

import geopandas
import pyarrow as pa
import pyarrow.parquet as pq
import rasterio
from reportlab.pdfgen.canvas import Canvas
from shapely import box

from tests.core.tasks.caption.test_server_dialects import Handler, Mock
from tests.helpers import ROOT, SAMPLES, pack
from tests.models.test_photo_segmenter import saved, segformer
from tests.scenes import counts, write
from tests.servers import S3, serving

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOT_RUN = {
    "make demo": "it is for a clone",
    "--ray auto": "Ray needs a network namespace, as in tests/core/run/cluster",
    "mmtool review": "it serves until it is stopped, as in tests/core/tasks/test_review.py",
    "--engine llama.cpp": "it needs the engines, as in `make engines`",
    "MMTOOL_FLOOD_MODEL": "it needs the published weights",
}


def install(way, folder):
    subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
    pip = [folder / "env/bin/python", "-m", "pip", "--quiet"]
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    package = f"mmtool[clip,docling,s3,video] @ git+file://localhost{folder}/clone"
    if way == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, folder / "clone"], check=True)
        package = f"{next(folder.glob('*.whl'))}[clip,docling,s3,video]"
    subprocess.run([*pip, "install", package], check=True)
    shutil.rmtree(folder / "clone")


def make_inputs(web):
    shutil.copytree(ROOT / "samples", "samples")
    shutil.copytree(SAMPLES, "photos")
    urls = [f"{web.url}/{path.name}" for path in SAMPLES.iterdir()]
    pq.write_table(pa.table({"URL": urls, "TEXT": ["Some text"] * len(urls)}), "urls.parquet")
    for seed, name in enumerate(["S2A_MSIL2A_dry", "S2B_MSIL2A_flood"]):
        with zipfile.ZipFile(f"{name}.SAFE.zip", "w") as product:
            for band, values in zip(["B03", "B11"], counts(seed=seed), strict=False):
                product.write(
                    write("band.tif", values[None], None), f"{name}.SAFE/T33UUP_20210501T100031_{band}_10m.tif"
                )
    with rasterio.open("band.tif") as scene:
        area = geopandas.GeoDataFrame({"name": ["Valley"]}, geometry=[box(*scene.bounds)], crs=scene.crs)
    area.to_crs(4326).to_file("valley.geojson"), area.to_file("districts.gpkg")
    write("worldpop.tif", counts(1).astype("float32"))
    for folder, name in ("dry", "S2A_MSIL2A_dry"), ("flood", "S2B_MSIL2A_flood"):
        os.mkdir(folder), shutil.copy(f"{name}.SAFE.zip", folder)
    os.mkdir("scans")
    invoice = Canvas("scans/a.pdf")
    invoice.drawString(72, 720, "This invoice is due at the end of May."), invoice.save()


def blocks(page):
    for language, text in re.findall(r"^```(sh|console|python)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        yield language, "\n".join(re.findall(r"^\$ (.*)", text, re.MULTILINE)) if language == "console" else text


def run_page(page, stand_ins, environment):
    """Returns how many of its blocks failed."""
    failures = 0
    for language, text in blocks(page):
        if reason := next((why for words, why in NOT_RUN.items() if words in text), None):
            sys.stdout.write(f"Not run, because {reason}: {text.splitlines()[0]}\n")
            continue
        for shown, used in stand_ins.items():
            text = text.replace(shown, used)
        command = ["python", "-c", text] if language == "python" else ["bash", "-exo", "pipefail", "-c", text]
        if subprocess.run(command, env=environment).returncode:
            sys.stdout.write(f"FAILED in {page.name}: {text}\n")
            failures += 1
    return failures


def main(way):
    with tempfile.TemporaryDirectory() as scratch, Mock(("127.0.0.1", 0), Handler) as server:
        install(way, folder := Path(scratch))
        os.chdir(shutil.copytree(SAMPLES, folder / "served"))
        server.requests, s3 = [], S3().new_bucket()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        pack(2, 1, "laion", (64, 64))
        s3.put("laion")
        write("scene.tif", counts())
        saved(segformer)
        environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
        environment |= {
            "PATH": f"{folder}/env/bin:{os.defpath}",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        with serving(folder / "served") as web:
            stand_ins = {
                "s3://bucket": s3.url,
                "{00000..00999}": "{000..001}",
                "https://example.org": web.url,
                "localhost:8000": f"127.0.0.1:{server.server_port}",
                "--fetch-urls": "--fetch-urls --allow-private-urls",
                "nvidia/segformer-b0-finetuned-ade-512-512": f"{folder}/served/model",
            }
            failures = 0
            for page in PAGES:
                (folder / page.stem).mkdir()
                os.chdir(folder / page.stem)
                make_inputs(web)
                failures += run_page(page, stand_ins, environment)
    sys.exit(f"{failures} blocks failed." if failures else 0)


if __name__ == "__main__":
    main(sys.argv[1])
