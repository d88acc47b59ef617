import itertools
import os
import pickle

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from mmtool.core import Captioner, UsageError
from tests.helpers import paint_folder


def test_it_loads_once_and_streams_rows_in_order(swatch):
    expected, captioner = paint_folder(5), Captioner(model=swatch.folder)
    endless = (Image.new("RGB", (8, 8), (0, 0, number)) for number in itertools.count())
    assert next(captioner(endless))["caption"] == "#000000"
    assert swatch.seen == ["#000000"]
    assert [(row["path"], row["caption"]) for row in captioner.caption("photos")] == list(expected.items())
    twice = list(captioner(["photos/0001.png", b"junk", "photos/0001.png", "photos/0001.png"]))
    assert [row["caption"] for row in twice] == ["#000001", None, "#000001", "#000001"]
    assert (swatch.loads, len(pickle.dumps(captioner)) < 5000) == (1, True)
    with pytest.raises(UsageError, match="sidecar"):
        Captioner(swatch.folder, sidecar=".txt")


@pytest.mark.parametrize("batched", [False, True])
def test_in_datasets_map_with_an_error_after_the_first_batch(swatch, batched):
    expected = paint_folder(4)
    data = datasets.Dataset.from_dict({"image": [*expected, None], "caption": list("abcde")}).cast_column(
        "image", datasets.Image()
    )
    captioner = Captioner(model=swatch.folder, prompt="say {caption}", column_prefix="new_")
    mapped = data.map(captioner, batched=batched, batch_size=2, writer_batch_size=2)
    assert list(mapped["new_caption"]) == ["#000000a", "#000001b", "#000002c", "#000003d", None]
    assert [bool(error) for error in mapped["new_error"]] == [False] * 4 + [True]
    assert mapped.data["image"] == data.data["image"]
    assert mapped._fingerprint == data.map(captioner, batched=batched, batch_size=2, writer_batch_size=2)._fingerprint
    assert swatch.loads == 1


def test_rows_and_batches_of_arrays_as_ray_gives_them(swatch):
    captioner = Captioner(swatch.folder, prompt=["say a", "say b"])
    images = np.arange(2, dtype=np.uint8).reshape(2, 1, 1, 1) * np.ones((2, 6, 8, 3), np.uint8)
    batch = captioner({"image": images, "id": np.arange(2)})
    assert (batch["caption"], batch["image"] is images) == ([["#000000a", "#000000b"], ["#010101a", "#010101b"]], True)
    assert captioner({"image": images[1]})["caption"] == batch["caption"][1]
    grey = captioner({"image": images[..., 0], "id": np.arange(2)})
    assert grey["caption"] == batch["caption"]
    assert "must be uint8" in captioner({"image": images.astype(np.float32)})["error"][0][0]


def test_a_process_that_is_forked_after_its_use_waits_for_no_openmp_team(swatch, two_threads):
    next(Captioner(swatch.folder)(Image.new("RGB", (8, 8))))
    if not (child := os.fork()):
        os._exit(torch.get_num_threads())
    assert (os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), torch.get_num_threads()) == (1, 2)
