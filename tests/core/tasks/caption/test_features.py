import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from mmtool.core import caption
from mmtool.models.base.tuned import Tuned
from tests.helpers import SAMPLES, captions, cli, footer, rows


def run(model, *arguments, status=0):
    return cli("caption", "-m", model, "--max-new-tokens", 10, *arguments, status=status)


@pytest.mark.parametrize("name", ["llava", "qwen2_5_vl", "qwen3_vl", "gemma3", "smolvlm", "llava_scaled_rope"])
def test_features_give_the_same_captions_without_the_tower(name, tiny_model, monkeypatch):
    run(tiny_model(name), SAMPLES, "--save-features", "features.parquet", "--detail", "high")
    tower_layers, load = [], Tuned.load

    def spying(self, runtime):
        load(self, runtime)
        names = [name for name, _ in self.model.named_parameters() if "vis" in name]
        tower_layers.append([name for name in names if ".layers." in name or ".blocks." in name])
        self.model.model.get_image_features = lambda pixel_values: pytest.fail("the tower ran")

    monkeypatch.setattr(Tuned, "load", spying)
    run(tiny_model(name), "features.parquet", "-o", "again.parquet")
    assert rows("again.parquet") == [row | {"logprob": pytest.approx(row["logprob"], abs=1e-5)} for row in rows()]
    assert footer("again.parquet") == footer()
    assert tower_layers == [[]]


def test_both_tables_resume_together(tiny_model):
    shutil.copytree(SAMPLES, "photos")
    shutil.copy("photos/rocket.jpg", "photos/twin.jpg")
    Path("photos/bad.png").touch()
    run(tiny_model("llava"), "photos", "--limit", 1)
    for _ in range(2):
        result = run(tiny_model("llava"), "photos", "--save-features", "features/", status=3)
    assert "5 already done" in result.stderr
    stored = {row["path"]: row for row in rows("features")}
    assert len(rows("features")) == len(stored) == 6
    assert stored["photos/twin.jpg"]["features"] == stored["photos/rocket.jpg"]["features"]
    run(tiny_model("llava"), "features", "-o", "again.parquet", status=3)
    assert captions("again.parquet") == captions()


def test_features_of_another_model_or_shape_are_refused(tiny_model):
    run(tiny_model("llava"), SAMPLES, "--save-features", "features.parquet", "--limit", 1)
    result = run(tiny_model("gemma3"), "features.parquet", "-o", "-", status=2)
    assert f"come from {tiny_model('llava')}" in result.stderr
    table = pq.read_table("features.parquet")
    index = table.schema.get_field_index("shape")
    pq.write_table(table.set_column(index, "shape", pa.array([[32, 24]], table["shape"].type)), "features.parquet")
    result = run(tiny_model("llava"), "features.parquet", "-o", "-", status=3)
    assert "the shape (32, 24), and this model needs (16, 48)" in result.stdout


def test_the_api_takes_images_and_tensors(tiny_model):
    path = SAMPLES / "coffee.png"
    image = Image.open(path)
    pixels = torch.tensor(np.asarray(image)).permute(2, 0, 1)
    inputs = [path, image, pixels, pixels / 255, path.read_bytes(), torch.zeros(5, 7), object()]
    summary = caption(inputs, "out.parquet", model=tiny_model("llava"), max_new_tokens=10)
    table = rows("out.parquet")
    assert [row["caption"] for row in table] == [table[0]["caption"]] * 5 + [None] * 2
    assert "shape (5, 7)" in table[5]["error"]
    assert "no modality takes" in table[6]["error"]
    assert (summary.processed, summary.reused, summary.failed) == (4, 1, 2)
