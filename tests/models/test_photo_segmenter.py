"""Tiny random segmentation models on photos, against transformers' own post-processing."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image, ImageOps

from mmtool.models import photo_segmenter
from tests.helpers import SAMPLES, cli, rows

NAMES = dict(enumerate(["wall", "sky", "tree", "road", "cat"]))
SIZE = {"height": 64, "width": 64}


def backbone():
    stages = ["stage1", "stage2", "stage3", "stage4"]
    return tf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 32, 32], depths=[1] * 4, out_features=stages)


def segformer():
    config = tf.SegformerConfig(hidden_sizes=[8, 16, 20, 32], depths=[1] * 4, decoder_hidden_size=16, id2label=NAMES)
    return tf.SegformerForSemanticSegmentation(config), tf.SegformerImageProcessor(size=SIZE)


def upernet():
    config = tf.UperNetConfig(backbone_config=backbone(), hidden_size=16, auxiliary_in_channels=32, id2label=NAMES)
    return tf.UperNetForSemanticSegmentation(config), tf.SegformerImageProcessor(size=SIZE)


def mask2former():
    widths = dict.fromkeys(["feature_size", "mask_feature_size", "hidden_dim", "dim_feedforward"], 32)
    config = tf.Mask2FormerConfig(
        backbone_config=backbone(), encoder_layers=1, decoder_layers=2, num_queries=12, id2label=NAMES, **widths
    )
    size = {"shortest_edge": 64, "longest_edge": 128}
    return tf.Mask2FormerForUniversalSegmentation(config), tf.Mask2FormerImageProcessor(size=size)


def saved(build):
    torch.manual_seed(0)
    model, processor = build()
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.kaiming_normal_(parameter)
    model.eval().save_pretrained("model"), processor.save_pretrained("model")
    return model, processor


@pytest.mark.parametrize("a_class_at_a_time", [False, True])
@pytest.mark.parametrize("build", [segformer, upernet, mask2former])
def test_masks_equal_the_processors(build, a_class_at_a_time, monkeypatch):
    if a_class_at_a_time:
        monkeypatch.setattr(photo_segmenter, "_MAX_SCORES", 0)
    model, processor = saved(build)
    Path("in").mkdir()
    photo, exif = Image.open(SAMPLES / "coffee.png").convert("RGB"), Image.Exif()
    exif[0x0112] = 6
    photo.save("in/turned.jpg", exif=exif), photo.resize((90, 70)).save("in/small.png")
    cli("segment", "in", "-m", "model", "--precision", "float32")
    for row in rows("segments.parquet"):
        image = ImageOps.exif_transpose(Image.open(row["path"]))
        with torch.no_grad():
            outputs = model(**processor(image, return_tensors="pt"))
        expected = processor.post_process_semantic_segmentation(outputs, [image.size[::-1]])[0].numpy()
        mask = Image.open(row["mask_path"])
        assert (mask.format, mask.mode, mask.size) == ("PNG", "P", (row["width"], row["height"]))
        assert (np.asarray(mask) == expected).all()
        assert len(np.unique(expected)) > 1
        totals = zip(NAMES.values(), np.bincount(expected.ravel(), minlength=5), strict=True)
        assert [(own["name"], own["pixels"]) for own in row["classes"]] == list(totals)


def test_resume_extras_and_wrong_flags(monkeypatch):
    saved(segformer)
    shutil.copytree(SAMPLES, "in"), Path("in/bad.jpg").write_text("no")
    job = "segment", "in", "-m", "model", "--masks", "in/masks"
    assert "Segmented 4 photos" in cli(*job, status=3).stderr
    monkeypatch.setattr(photo_segmenter.PhotoSegmenter, "load", lambda *_: pytest.fail("the model was loaded"))
    Path("truth").mkdir(), shutil.copy(next(Path("in/masks").glob("coffee.*")), "truth/coffee.png")
    for _ in range(2):
        cli(*job, "--labels", "truth", "--report", "report.html", status=3)
    assert {row["path"]: row["iou"] for row in rows("segments.parquet") if row["iou"]} == {"in/coffee.png": 1}
    assert (len(rows("segments.parquet")), Path("report.html").read_text().count("<img")) == (5, 4)
    for flags in ["--tile", 64], ["--polygons", "a.gpkg"], ["--aoi", "1,2,3,4"]:
        assert f"{flags[0]} is for scenes" in cli(*job, *flags, status=2).stderr
    assert "No GeoTIFFs" in cli("segment", SAMPLES, "-m", "mndwi", "-o", "-", status=2).stderr


@pytest.mark.slow
def test_photos_and_masks_in_an_object_store(s3):
    saved(segformer)
    shutil.copytree(SAMPLES, "in")
    s3.put("in")
    cli("segment", "in", "-m", "model", "-o", "local.parquet")
    cli("segment", f"{s3.url}/in", "-m", "model", "--masks", f"{s3.url}/masks", "--preview")
    for local, remote in zip(rows("local.parquet"), rows("segments.parquet"), strict=True):
        assert s3.read(remote["mask_path"].removeprefix(f"{s3.url}/")) == Path(local["mask_path"]).read_bytes()
        assert remote["sha256"] == local["sha256"]
