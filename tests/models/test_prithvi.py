import json
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from mmtool.core import TileInput
from mmtool.core.compute.hardware import Hardware
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.models.prithvi.config import TaskConfig
from mmtool.models.prithvi.family import Prithvi
from mmtool.models.prithvi.network import Network, VersionQuirks
from tests.helpers import cli, needs_shared
from tests.scenes import FLOOD, PRITHVI, SCENES, SPAIN, counts, read, segment, segment_one, write

pytestmark = needs_shared
CASES = sorted(str(path.relative_to(PRITHVI)) for path in PRITHVI.glob("*/cases/*.npz"))
BURN, TEMPORAL, LEGACY = (PRITHVI / name for name in ("b-burnscars-unet", "c-temporal-fcn", "d-flood-legacy-keys"))
WEIGHTS = "Prithvi-EO-V2-300M-TL-Sen1Floods11.pt"


def logits_of(folder, case, version):
    family = Prithvi(ModelChoice(folder).find(), version)
    family.load(Hardware("cpu").runtime("float32"))
    image = torch.tensor(case["image"])
    coords = [
        torch.tensor(case[name]).float() if name in case else None for name in ("temporal_coords", "location_coords")
    ]
    tiles = [
        TileInput(one if one.ndim == 4 else one[:, None], *(None if c is None else c[n] for c in coords))
        for n, one in enumerate(image)
    ]
    with torch.inference_mode():
        return family.predict(tiles).numpy()


def softmax(logits):
    return torch.tensor(logits).softmax(0).numpy()


def edited_config(change, source=FLOOD / "config.yaml"):
    config = yaml.safe_load(source.read_text())
    change(config["model"]["init_args"]["model_args"], config)
    Path("edited.yaml").write_text(yaml.safe_dump(config))
    return "edited.yaml"


@pytest.mark.parametrize("name", CASES)
def test_logits_match_terratorch(name):
    case, folder = np.load(PRITHVI / name), PRITHVI / name.split("/")[0]
    np.testing.assert_allclose(logits_of(folder, case, (1, 2, 11)), case["logits"], atol=1e-4)
    if (as_published := "logits_last_block_x2" if folder == BURN else "logits") in case:
        np.testing.assert_allclose(logits_of(folder, case, None), case[as_published], atol=1e-4)
    if "logits_recomputed_pos" in case:
        np.testing.assert_allclose(logits_of(folder, case, (0, 99, 7)), case["logits_recomputed_pos"], atol=1e-4)


@pytest.mark.parametrize(
    ("config", "keys", "channels"),
    [
        (FLOOD / "config.yaml", "keys-flood.txt", 256),
        (BURN / "burn_scars_config.yaml", "keys-burnscars.txt", [512, 256, 128, 64]),
    ],
)
def test_full_size_models_have_the_published_keys(config, keys, channels):
    document = yaml.safe_load(config.read_text())
    arguments = document["model"]["init_args"]["model_args"]
    for name in ("embed_dim", "depth", "num_heads"):
        del arguments[f"backbone_{name}"]
    arguments["decoder_channels"], arguments["necks"][0]["indices"] = channels, [5, 11, 17, 23]
    with torch.device("meta"):
        state = Network(TaskConfig.parse(document), VersionQuirks()).state_dict()
    lines = [line.split("\t") for line in (PRITHVI / keys).read_text().splitlines() if line[0] != "#"]
    assert {f"model.{key}": list(value.shape) for key, value in state.items()} == {
        k: json.loads(s) for k, s, _ in lines
    }


@pytest.mark.parametrize("model", [[FLOOD], [LEGACY], [FLOOD / WEIGHTS, "--config", FLOOD / "config.yaml"]])
def test_a_real_chip_gives_terratorchs_mask(model):
    expected = np.load(FLOOD / "scene-Spain_7370579.npz")
    row = segment_one(SPAIN, "--probabilities", *model[1:], model=model[0])
    valid = row["mask"] != 255
    assert valid.mean() > 0.999
    assert (row["mask"] != expected["mask"])[valid].sum() <= 18  # the ties
    found = read(row["probabilities_path"])[:, ::4, ::4]
    np.testing.assert_allclose(
        found[:, valid[::4, ::4]], softmax(expected["logits_every_4th"])[:, valid[::4, ::4]], atol=1e-4
    )
    assert (row["bands"], row["scale"], row["warnings"]) == (["B2", "B3", "B4", "B8A", "B11", "B12"], [1e-4] * 6, [])


def test_a_multi_date_file_with_coordinates():
    from rasterio.transform import from_origin

    case = np.load(TEMPORAL / "cases/64-coords.npz")
    (lat, lon), dates = case["location_coords"][0].tolist(), case["temporal_coords"][0].astype(int)
    raw = case["raw"].reshape(6, 3, 64, 64).swapaxes(0, 1).reshape(18, 64, 64)
    name = "scene_" + "_".join(f"{year}{day:03}" for year, day in dates) + ".tif"
    write(name, raw, crs="EPSG:4326", transform=from_origin(lon - 0.032, lat + 0.032, 0.001, 0.001))
    row = segment_one(name, "--coords", "--probabilities", model=TEMPORAL)
    np.testing.assert_allclose(read(row["probabilities_path"]), softmax(case["logits"][0]), atol=1e-4)
    assert (segment_one(name, model=TEMPORAL)["mask"] != row["mask"]).any()
    assert "3 dates" in segment_one(write("one.tif", counts(7)), model=TEMPORAL, status=3)["error"]


def test_the_version_flag_picks_the_unet():
    case = np.load(BURN / "cases/96.npz")
    write("a.tif", case["raw"][0])
    for flags, name in ([], "logits_last_block_x2"), (["--terratorch-version", "1.2.11"], "logits"):
        row = segment_one("a.tif", "--probabilities", *flags, model=BURN)
        np.testing.assert_allclose(read(row["probabilities_path"]), softmax(case[name][0]), atol=1e-4)
    assert [own["name"] for own in row["classes"]] == ["Not burned", "Burn scar"]


def test_batches_across_scenes_change_nothing():
    for number, size in enumerate([(64, 64), (64, 64), (3, 5), (150, 100)]):
        write(f"in/{number}.tif", counts(6, *size, seed=number))

    def probabilities(batch):
        found = segment("in", "--tile", 64, "--batch-size", batch, "--probabilities", "--overwrite", model=FLOOD)
        return {path: read(row["probabilities_path"]) for path, row in found.items()}

    alone, together = probabilities(1), probabilities(5)
    assert len(alone) == 4
    for path, values in alone.items():
        np.testing.assert_allclose(together[path], values, atol=1e-4)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("model.encoder.norm.bias"), "lack 1 tensors, such as encoder.norm.bias"),
        (lambda state: state.update({"model.extra": torch.ones(1)}), "beyond those expected, 1 tensors"),
        (lambda state: state.update({"model.encoder.norm.bias": torch.ones(1)}), "another shape"),
        (lambda state: state.update(extra=Payload()), "could run code"),
    ],
)
def test_weights_that_do_not_fit_are_refused(change, message):
    stored = torch.load(FLOOD / WEIGHTS, weights_only=True)
    change(stored["state_dict"])
    torch.save(stored, "model.ckpt")
    assert message in cli("segment", SPAIN, "-m", "model.ckpt", "--config", FLOOD / "config.json", status=1).stderr
    assert not Path("ran").exists()


def test_other_tasks_and_missing_statistics_are_refused_by_name():
    for change, message in [
        (
            lambda _, c: c["model"].update(class_path="terratorch.tasks.PixelwiseRegressionTask"),
            "PixelwiseRegressionTask",
        ),
        (lambda _, c: c["data"].update(class_path="Other"), "`means` and `stds`"),
    ]:
        assert message in cli("segment", SPAIN, "-m", FLOOD, "--config", edited_config(change), status=1).stderr
    assert "--config" in cli("segment", SPAIN, "-m", FLOOD / WEIGHTS, status=2).stderr
    assert "takes no time or location" in cli("segment", SPAIN, "-m", BURN, "--coords", status=2).stderr


def test_the_yaml_supplies_what_the_json_leaves_out():
    shutil.copytree(BURN, "model", ignore=shutil.ignore_patterns("cases"))
    expected = segment_one(SPAIN, model="model")["mask"]
    model = yaml.safe_load((BURN / "burn_scars_config.yaml").read_text())["model"]
    Path("model/config.json").write_text(
        json.dumps({"architectures": ["Terratorch"], "pretrained_cfg": {"model": model}})
    )
    assert (segment_one(SPAIN, model="model")["mask"] == expected).all()


@pytest.mark.skipif(find_spec("terratorch") is not None, reason="the terratorch extra is installed")
def test_another_architecture_names_the_extra():
    config = edited_config(lambda arguments, _: arguments.update(backbone="resnet18"))
    message = cli("segment", SPAIN, "-m", FLOOD, "--config", config, status=1).stderr
    assert "the backbone resnet18" in message
    assert "'.[terratorch]'" in message


@pytest.mark.skipif(find_spec("terratorch") is None, reason="needs the terratorch extra")
def test_another_architecture_runs_through_terratorch():
    from terratorch.models import EncoderDecoderFactory

    arguments = {"backbone": "resnet18", "backbone_in_chans": 6, "decoder": "FCNDecoder", "num_classes": 2}
    torch.manual_seed(0)
    network = EncoderDecoderFactory().build_model("segmentation", **arguments).eval()
    torch.save({"state_dict": {f"model.{key}": value for key, value in network.state_dict().items()}}, "model.ckpt")
    config = edited_config(
        lambda _, c: c["model"]["init_args"].update(model_args=arguments | {"backbone_pretrained": True})
    )
    case = np.load(FLOOD / "cases/224.npz")
    row = segment_one(
        write("a.tif", case["raw"].reshape(6, 224, 224)), "--config", config, "--probabilities", model="model.ckpt"
    )
    expected = network(torch.tensor(case["image"])).output[0].softmax(0).detach()
    np.testing.assert_allclose(read(row["probabilities_path"]), expected, atol=1e-4)


@pytest.mark.skipif("MMTOOL_FLOOD_MODEL" not in os.environ, reason="set MMTOOL_FLOOD_MODEL to the published model")
def test_the_published_water_fractions():
    found = segment(
        SCENES / "sen1floods11/*_S2Hand.tif", "--precision", "float32", model=os.environ["MMTOOL_FLOOD_MODEL"]
    )
    fractions = [(row["mask"] == 1).mean() for _, row in sorted(found.items())]
    assert fractions == pytest.approx([0.470, 0.273, 0.056], abs=0.003)
