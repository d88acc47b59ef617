import json
from pathlib import Path

import pytest
from PIL import Image

from mmtool.core import CaptionFamily, ItemError, MmtoolError, Modality
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.media.video import Video
from mmtool.core.registry.registry import Registry
from tests.helpers import SAMPLES, finish, json_rows, paint, start
from tests.plugin.mmtool_swatch import Swatch


def checkpoint(**config):
    Path("llava-qwen").mkdir(exist_ok=True)  # the name must not matter
    Path("llava-qwen/config.json").write_text(json.dumps(config))
    return ModelChoice("llava-qwen").find()


@pytest.mark.slow
def test_an_installed_package_adds_a_family(swatch):
    colour = paint("a.png", 0xC0FFEE)
    out, _ = finish(start(*swatch.command("a.png", "-o", "-")))
    assert [row["caption"] for row in json_rows(out)] == [colour]


@pytest.mark.parametrize(("kind", "family"), [("gemma3", "Gemma3"), ("idefics3", "Idefics3"), ("paligemma", "General")])
def test_specific_families_come_before_the_general_one(kind, family):
    assert Registry().family_for(checkpoint(model_type=kind), CaptionFamily).__name__ == family


def test_an_unknown_model_lists_the_families():
    with pytest.raises(
        MmtoolError, match=r"its type, novel\.\nSupported families: florence2, gemma3, got-ocr2, idefics3"
    ):
        Registry().family_for(checkpoint(model_type="novel"), CaptionFamily)


def test_registering_a_name_twice_warns_and_the_later_wins():
    registry = Registry()
    with pytest.warns(UserWarning, match="'llava' is registered twice"):
        registry.register_family("llava", Swatch)
    assert registry.families(CaptionFamily)["llava"] is Swatch


def test_modalities_are_found_by_type_and_a_family_can_replace_their_processor():
    class Sound:
        pass

    class Song(Sound):
        pass

    class Listener(Swatch):
        processors = {"sound": lambda family, sounds: "own"}  # noqa: RUF012

    registry = Registry()
    assert registry.modality_of(Image.open(SAMPLES / "rocket.jpg")).name == "image"
    with pytest.raises(ItemError, match=r"no modality takes a Song; supported: image \(Image\)"):
        registry.modality_of(Song())
    registry.register_modality(Modality("sound", Sound, lambda family, sounds: "default"))
    assert registry.process(Swatch(None, "low"), [Song()]) == "default"
    assert registry.process(Listener(None, "low"), [Song()]) == "own"
    assert registry.process(Listener(None, "low"), ["hi"]) == [104, 105]


@pytest.mark.filterwarnings("ignore:.*registered twice")
def test_files_stay_readable_when_a_modalitys_name_is_taken_over():
    class Clip:
        pass

    registry, image = Registry(), Image.new("RGB", (2, 2))
    registry.register_modality(Modality("image", Image.Image, lambda family, images: len(images)))
    registry.register_modality(Modality("video", Clip, lambda family, clips: "clip"))
    assert {".png", ".mp4"} <= registry.decodable_files().extensions
    assert registry.process(Swatch(None, "low"), [Clip()]) == "clip"
    assert registry.process(Swatch(None, "low"), [Video([image] * 3)]) == 3
