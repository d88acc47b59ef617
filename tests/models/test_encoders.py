"""Encoders against transformers and against the reference outputs of Prithvi's authors."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image

from mmtool import core
from tests.embedding import ENCODERS, save_copies
from tests.helpers import SAMPLES, SHARED, cli, footer, needs_avx2, needs_shared, rows

TEXTS = ["A Cat, lying down", "a rocket " * 20, "</s> <pad>"]


def unit(vectors):
    return torch.nn.functional.normalize(vectors.flatten(1).double()).numpy()


def vectors(table="embeddings.parquet"):
    return np.array([row["embedding"] for row in sorted(rows(table), key=lambda row: row["path"])])


@torch.inference_mode()
def expected_of(model, paths):
    processor, network = tf.AutoImageProcessor.from_pretrained(model), tf.AutoModel.from_pretrained(model)
    inputs = processor([Image.open(path).convert("RGB") for path in paths], return_tensors="pt")
    output = getattr(network, "get_image_features", network)(**inputs)
    return unit(output.last_hidden_state[:, 0] if network.config.model_type == "vit" else output.pooler_output)


@pytest.mark.parametrize("name", ENCODERS)
def test_float32_gives_transformers_embeddings_at_any_batch_size(tiny_model, name):
    paths = sorted(map(str, SAMPLES.glob("*.png")))  # the JPEG is not in sRGB
    for batch in 1, 3:
        core.embed(paths, model=tiny_model(name), precision="float32", batch_size=batch, overwrite=True)
        np.testing.assert_allclose(vectors(), expected_of(tiny_model(name), paths), atol=2e-5)


@needs_avx2
@pytest.mark.parametrize("name", ["siglip", "clip", "dinov2", "dinov2_swiglu"])
def test_int8_is_near_and_does_not_depend_on_the_batch(tiny_model, name):
    paths = sorted(map(str, SAMPLES.glob("*.png")))  # the JPEG is not in sRGB
    for batch in 1, 3:
        core.embed(paths, f"{batch}.parquet", model=tiny_model(name), precision="int8", batch_size=batch)
    assert (footer("1.parquet")["precision"], (vectors("1.parquet") == vectors("3.parquet")).all()) == ("int8", True)
    assert 0.99 < (vectors("1.parquet") * expected_of(tiny_model(name), paths)).sum(1).min() < 1 - 1e-7


@pytest.mark.parametrize("name", ["siglip", "clip"])
@torch.inference_mode()
def test_each_model_gets_its_text_as_it_was_trained(tiny_model, name):
    image, model = SAMPLES / "coffee.png", tiny_model(name)
    Path("list.jsonl").write_text("\n".join(json.dumps({"image": str(image), "alt": text}) for text in [*TEXTS, None]))
    core.embed("list.jsonl", model=model, score="alt")
    tokenizer, network = tf.AutoTokenizer.from_pretrained(model), tf.AutoModel.from_pretrained(model)
    scores = {row["alt"]: row["score"] for row in rows("embeddings.parquet")}
    for text in TEXTS:
        plain = tokenizer(text.strip() if name == "clip" else text.strip().lower(), split_special_tokens=True)
        ids = [*plain["input_ids"][:-1][:23], tokenizer.eos_token_id]
        ids += [] if name == "clip" else [tokenizer.pad_token_id] * (24 - len(ids))
        expected = unit(network.get_text_features(torch.tensor([ids])).pooler_output) @ expected_of(model, [image]).T
        assert scores[text] == pytest.approx(expected.item(), abs=1e-4)
    assert scores[None] is None


@needs_shared
@pytest.mark.slow
def test_the_default_model_finds_photos_by_their_captions_and_groups_their_copies():
    folder = SHARED / "data/photos"
    listed = [json.loads(line) for line in (folder / "references.jsonl").read_text().splitlines()][:8]
    photos = [folder / row["file"] for row in listed]
    save_copies(photos, Path("copies")), cli("embed", "copies")
    assert footer("embeddings.parquet")["int8_kl"] < 0.002
    originals = [row for row in rows("embeddings.parquet") if "original" in row["path"]]
    expected = expected_of(footer("embeddings.parquet")["model"], [row["path"] for row in originals])
    assert (np.array([row["embedding"] for row in originals]) * expected).sum(1).min() > 0.99
    groups = [[Path(one.path) for one in group] for group in core.dedupe("embeddings.parquet")]
    assert [(group[0].stem, {path.parent.name for path in group}) for group in groups] == [
        ("original", {photo.stem}) for photo in sorted(photos)
    ]
    assert sum(map(len, groups)) >= 47
    (best,) = core.search("embeddings.parquet", listed[2]["captions"][0].upper(), top=1)
    assert photos[2].stem in best.path
