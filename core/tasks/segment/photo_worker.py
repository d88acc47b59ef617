"""The worker for photos. It runs one photo at a time, since their sizes differ."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from mmtool.core.compute.backends.base import Backend
from mmtool.core.compute.out_of_memory import TOO_LARGE, attempt
from mmtool.core.errors import ItemError, describe
from mmtool.core.registry.registry import registry
from mmtool.core.registry.segment_family import PhotoFamily
from mmtool.core.run.task import Job, Jobs, Outcome, Results, Worker
from mmtool.core.tasks.segment.colours import class_colours
from mmtool.core.tasks.segment.columns import class_totals
from mmtool.core.tasks.segment.extras import Extras, read_photo
from mmtool.core.tasks.segment.preview import write_png

Prepared = tuple[Any, tuple[int, int]]
"""The network's input, and the photo's height and width."""


@dataclass
class PhotoWorker(Worker[Prepared]):
    family: PhotoFamily
    backend: Backend
    extras: Extras
    mask_key: str

    def prepare(self, job: Job) -> Prepared:
        photo = read_photo(job.item)
        return registry.process(self.family, [photo]), (photo.height, photo.width)

    @torch.inference_mode()
    def run(self, jobs: Jobs[Prepared], counts: Counter[str]) -> Iterator[Outcome]:
        while taken := jobs.take(1, wait=True):
            yield taken[0][0], self._results(taken[0][0], *taken[0][1])

    def _results(self, job: Job, processed: Any, size: tuple[int, int]) -> Results:
        try:
            classes = attempt(self.backend, partial(self.family.classify, processed, size))
        except (ItemError, RuntimeError, ValueError) as error:  # such as a photo that is too narrow for the network
            return self.extras.failure(describe(error))
        if classes is None:
            return self.extras.failure(TOO_LARGE)
        names, mask = self.family.class_names, Image.fromarray(classes)
        mask.putpalette([part for colour in class_colours(names) for part in colour])
        paths = self.extras.settings.outputs.paths(job.item, job.content or "", self.mask_key)
        write_png(mask, paths["mask_path"])
        totals = class_totals(names, np.array(mask.histogram()), None)
        row = {**paths, "height": size[0], "width": size[1], "classes": totals, "nodata_pixels": 0, "warnings": []}
        return self.extras.added_to(row, job.item)
