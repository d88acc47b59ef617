"""Reading a model's config, in JSON or YAML."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmtool.core.errors import MmtoolError, describe
from mmtool.core.storage import fs
from mmtool.core.storage.text import decode_text

MAX_CONFIG_BYTES = 16 << 20
_MAX_VALUES = 1_000_000


def read_config(path: Path) -> Mapping[str, Any]:
    import yaml

    try:
        data = fs.read_bytes(path, MAX_CONFIG_BYTES + 1)
        if len(data) > MAX_CONFIG_BYTES:
            raise ValueError("it is over the limit of 16 MiB")
        text = decode_text(data)
        config = json.loads(text) if path.suffix.lower() == ".json" else _checked(yaml.safe_load(text))
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        reason = " ".join(str(error).split())[:300] if isinstance(error, yaml.YAMLError) else describe(error)
        raise MmtoolError(f"Cannot read the model's config, {path}: {reason}.") from error
    if not isinstance(config, dict):
        raise MmtoolError(f"The model's config, {path}, holds no names and values.")
    return config


def _checked(config: Any) -> Any:
    """Refuse a config that expands too far: YAML's aliases let a few lines stand for billions of values."""
    pending = [config]
    for _ in range(_MAX_VALUES):
        if not pending:
            return config
        value = pending.pop()
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    raise ValueError(f"it expands to over {_MAX_VALUES:,} values")
