"""Converts results to JSON values, without message text, npuflow's own run times and paths."""

import csv
import json
from collections.abc import Mapping
from compression import zstd
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

# Keys and columns that hold message text. Only its presence is compared.
MESSAGE_KEYS = frozenset(
    {"message", "reason", "advice", "cause", "evidence", "note", "first_error", "CompareFailReason"}
)
# They depend on the machine's load and on the earlier cases.
VOLATILE_KEYS = frozenset({"seconds", "cached"})
MAX_INLINE_BYTES = 256
MAX_INLINE_ELEMENTS = 64


def compute_digest(content: bytes) -> str:
    return sha256(content).hexdigest()[:16]


def encode_bytes(content: bytes) -> str:
    return content.hex() if len(content) <= MAX_INLINE_BYTES else f"digest {compute_digest(content)}"


def mask_message(value: Any) -> Any:
    if isinstance(value, list):
        return [mask_message(item) for item in value]
    return "<text>" if isinstance(value, str) and value else value


def normalize_object(members: dict[str, Any]) -> dict[str, Any]:
    if MESSAGE_KEYS.isdisjoint(members) and VOLATILE_KEYS.isdisjoint(members):
        return members
    return {
        key: mask_message(value) if key in MESSAGE_KEYS else value
        for key, value in members.items()
        if key not in VOLATILE_KEYS
    }


def parse_json(text: str | bytes) -> Any:
    return json.loads(text, object_hook=normalize_object)


def convert_table(table: pa.Table) -> dict[str, Any]:
    schema = [f"{field.name}: {field.type}" for field in table.schema]
    return {"<schema>": schema} | normalize_object(table.to_pydict())


def read_array(path: Path) -> dict[str, Any]:
    try:
        array = np.load(path)
    except ValueError:  # NumPy writes a header for float8_e5m2 that it cannot read
        return {"digest": compute_digest(path.read_bytes())}
    first_elements = [str(element) for element in array.flat[:MAX_INLINE_ELEMENTS]]
    digest = compute_digest(array.tobytes())
    return {"dtype": str(array.dtype), "shape": array.shape, "elements": first_elements, "digest": digest}


def read_csv(path: Path) -> dict[str, Any]:
    with path.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    columns = {name: [row[index] for row in rows] for index, name in enumerate(header)}
    return {"<header>": header} | normalize_object(columns)


def read_manifest(path: Path) -> dict[str, Any]:
    """Reads run.json. Its digests cover message text, and the chip's fit is large."""
    manifest = json.loads(path.read_bytes())
    chip = {
        key: compute_digest(text.encode()) if len(text := json.dumps(value, sort_keys=True)) > 1000 else value
        for key, value in manifest["chip"].items()
    }
    return manifest | {"files": dict.fromkeys(manifest["files"], "<digest>"), "chip": chip}


def read_result_file(path: Path) -> Any:
    match path.suffix:
        case ".json":
            return read_manifest(path) if path.name == "run.json" else parse_json(path.read_bytes())
        case ".parquet":
            return convert_table(pq.ParquetFile(path).read(use_threads=False))
        case ".arrow":
            return convert_table(pa.ipc.open_file(pa.py_buffer(path.read_bytes())).read_all())
        case ".npy":
            return read_array(path)
        case ".csv":
            return read_csv(path)
        case ".html" | ".md":
            return "<text>"
        case ".cfg":
            return [line for line in path.read_text("utf-8").splitlines() if not line.startswith("#")]
        case _:
            return path.read_bytes()


def read_result_files(directory: Path) -> dict[str, Any]:
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): read_result_file(path) for path in paths}


def write_snapshot(directory: Path, name: str, snapshot: Any, placeholders: Mapping[Path, str]) -> None:
    """Writes atomically, with each path in `placeholders` replaced by its value."""
    text = json.dumps(snapshot, default=encode_bytes)
    for path, placeholder in placeholders.items():
        text = text.replace(json.dumps(str(path))[1:-1], placeholder)
    target_path = get_snapshot_path(directory, name)
    temporary_path = target_path.with_suffix(".partial")
    temporary_path.write_bytes(zstd.compress(text.encode()))
    temporary_path.replace(target_path)


def read_snapshot(directory: Path, name: str) -> Any:
    return json.loads(zstd.decompress(get_snapshot_path(directory, name).read_bytes()))


def get_snapshot_path(directory: Path, name: str) -> Path:
    return directory / f"{name.replace('/', '--')}.json.zst"
