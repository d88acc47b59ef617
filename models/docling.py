"""Docling's models, which write a page as DocTags. They are Idefics3 checkpoints, so this needs no torch."""

from dataclasses import replace

from mmtool.core.registry.presets import Preset

GRANITE = Preset(
    "ibm-granite/granite-docling-258M",
    {"prompt": "Convert this page to docling.", "detail": "high", "max_new_tokens": 6144},
    reads_documents=True,
    request_fields={"skip_special_tokens": False},
)
SMOL = replace(GRANITE, model="ds4sd/SmolDocling-256M-preview")
