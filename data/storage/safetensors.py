"""Locates the tensors of a safetensors checkpoint. Only headers are read; the weights are mapped later."""

import json
from math import prod
from pathlib import Path
from typing import NamedTuple

from ..errors import ErrorCode, InvalidInputError
from ..limits import MAX_JSON_BYTES
from ..options.model_directory import read_json_object
from .containment import is_relative_subpath, resolve_weight_file

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
FLOAT_DTYPES = {"F64": ("float64", 8), "F32": ("float32", 4), "F16": ("float16", 2), "BF16": ("bfloat16", 2)}
"""The name and the item size of each dtype code."""
_LENGTH_BYTES = 8


class StoredTensor(NamedTuple):
    file: str  # relative to the model's directory
    offset: int
    dtype_code: str
    shape: tuple[int, ...]


def find_index_file(config_path: Path) -> Path | None:
    """Return the index of a sharded checkpoint. As in transformers, a single file takes precedence."""
    if (config_path.parent / SINGLE_FILE).is_file() or not (config_path.parent / INDEX_FILE).is_file():
        return None
    resolve_weight_file(config_path, INDEX_FILE)
    return config_path.parent / INDEX_FILE


def list_checkpoint_files(config_path: Path) -> list[str]:
    """Return the names of the safetensors files beside `config_path`, or [] if it has no checkpoint."""
    names = [SINGLE_FILE] if (config_path.parent / SINGLE_FILE).is_file() else []
    if index_path := find_index_file(config_path):
        weight_map = read_json_object(index_path).get("weight_map")
        if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
            message = f"{index_path}: weight_map must map tensor names to file names. Download it again."
            raise InvalidInputError(ErrorCode.BAD_MODEL, message)
        names = sorted(set(weight_map.values()))
    for name in names:
        if not is_relative_subpath(name):
            message = f"{index_path} lists {name!r}, outside the model's directory. Put that file beside it."
            raise InvalidInputError(ErrorCode.WEIGHTS_OUTSIDE_DIRECTORY, message)
        if not resolve_weight_file(config_path, name).is_file():
            message = f"{index_path} lists {name!r}, which is missing. Download that file."
            raise InvalidInputError(ErrorCode.MISSING_WEIGHTS, message)
    return names


def _create_format_error(path: Path, cause: object) -> InvalidInputError:
    return InvalidInputError(
        ErrorCode.BAD_MODEL,
        f"{path} is not a complete safetensors file ({cause}). Download it again; in a Git checkout, run "
        "`git lfs pull`.",
    )


def read_header_size(path: Path) -> int:
    """Return the offset at which the tensors' data starts."""
    with path.open("rb") as file:
        size = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
    if size > min(path.stat().st_size, MAX_JSON_BYTES):
        raise _create_format_error(path, "its header length is invalid")
    return size


def read_stored_tensors(config_path: Path, file_name: str) -> dict[str, StoredTensor]:
    path, tensors = config_path.parent / file_name, {}
    header_size = read_header_size(path)
    data_size = path.stat().st_size - header_size
    with path.open("rb") as file:
        header = file.read(header_size)[_LENGTH_BYTES:]
    try:
        for name, entry in json.loads(header).items():
            if name == "__metadata__":
                continue
            (start, stop), code, shape = entry["data_offsets"], str(entry["dtype"]), tuple(entry["shape"])
            if not all(type(number) is int and number >= 0 for number in (start, stop, *shape)):
                raise ValueError(f"tensor {name!r} has an invalid shape or offset")
            if code in FLOAT_DTYPES and stop - start != prod(shape) * FLOAT_DTYPES[code][1]:
                raise ValueError(f"the size of tensor {name!r} does not match its shape")
            if stop > data_size:
                raise ValueError(f"tensor {name!r} extends past the end of the file")
            tensors[name] = StoredTensor(file_name, header_size + start, code, shape)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise _create_format_error(path, error) from error
    return tensors
