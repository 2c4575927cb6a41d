"""Recognizes a Hugging Face model, and finds the files of its directory."""

import json
import os
from pathlib import Path
from typing import Any

from ..errors import ErrorCode, InvalidInputError
from ..limits import MAX_JSON_BYTES, check_limit

CONFIG_FILE = "config.json"
_CONFIG_KEYS = ("model_type", "architectures", "hidden_size")
_MAX_DETECTED_BYTES = 1 << 20  # a larger file with another name than config.json is a graph file


def read_json_object(path: Path) -> dict[str, Any]:
    check_limit(f"The size of {path} in bytes", path.stat().st_size, MAX_JSON_BYTES)
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(
            ErrorCode.BAD_MODEL, f"{path} is not valid JSON ({error}). Correct it, or download it again."
        ) from error
    if not isinstance(document, dict):
        raise InvalidInputError(ErrorCode.BAD_MODEL, f"{path} is not a JSON object. Download it again.")
    return document


def find_config_file(path: Path) -> Path:
    """Return `path`, or its config.json if it is a directory."""
    config_path = path / CONFIG_FILE if path.is_dir() else path
    if not config_path.is_file():
        raise InvalidInputError(
            ErrorCode.MISSING_FILE,
            f"{config_path} does not exist. Give a Hugging Face model's {CONFIG_FILE}, or its directory.",
        )
    return config_path


def get_model_name(path: Path) -> str:
    """Return the file's stem, or for a Hugging Face model the name of its directory."""
    if path.name == CONFIG_FILE:
        path = path.parent
    return Path(os.path.normpath(path.absolute())).name if os.path.isdir(path) else path.stem  # noqa: PTH112


def is_model_config(path: Path) -> bool:
    """Return whether `path` is the configuration file of a Hugging Face model, under any .json name."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    try:
        keys = read_json_object(path).keys() if path.stat().st_size <= _MAX_DETECTED_BYTES else {}
    except InvalidInputError, OSError:
        keys = {}
    return "npuflow_graph" not in keys and (
        path.name == CONFIG_FILE or any(key in keys for key in _CONFIG_KEYS)
    )
