"""Defaults that several commands share. This imports nothing, so that `--help` can show them at once."""

DEFAULT_CAPTION_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
DEFAULT_SEGMENT_MODEL = "ibm-nasa-geospatial/Prithvi-EO-2.0-300M-TL-Sen1Floods11"
DEFAULT_PROMPT = "Write a short caption for this image."
DEFAULT_MAX_NEW_TOKENS = 256
DEFAULT_FRAMES = 8
DEFAULT_SERVER_TIMEOUT = 300.0
DEFAULT_TILE = 512
