"""Reads a table of whole-network latencies: each row's graph, compiler flags, metric and family."""

from collections.abc import Iterator
from math import isnan
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ....data.errors import ErrorCode, InvalidInputError
from ..predict.dialects import parse_durations
from ..predict.files import read_table
from .networks import NETWORKS

GRAPH_DIRECTORY = "networks"  # next to the table
KERNEL_SUM, DEVICE_TIME, HOST_TIME = "kernel_sum", "device_time", "host_time"
METRICS = (DEVICE_TIME, KERNEL_SUM, HOST_TIME, "batch_over_throughput")
_REQUIRED_COLUMNS = ("model", "chip", "batch", "precision", "latency_ms")
_PRECISIONS = ("float16", "int8")
_TRUE_VALUES = ("yes", "true", "1")
# The graphs of the rows that have no `graph` column and no builder.
_GRAPH_BY_MODEL = {
    "BERT-base SQuAD": "bertforquestionanswering-bert-base-uncased-512",
    "BERT-base": "bertforquestionanswering-bert-base-uncased-128",
    "ET-BERT (12 layers, width 768)": "bertforquestionanswering-bert-base-uncased-128",
}
# A name belongs to the first family that has a keyword in it. Any other name is a family of its own.
_FAMILY_KEYWORDS = {
    "ResNet": ("resnet", "resnext"),
    "BERT": ("bert",),
    "Swin": ("swin",),
    "ViT": ("vit", "beit", "deit", "siglip"),
    "YOLO": ("yolo",),
    "MobileNet": ("mobilenet",),
    "EfficientNet": ("efficientnet",),
    "VGG": ("vgg",),
}


class NetworkRow(NamedTuple):
    location: str  # the file and row number, for messages
    model: str
    family: str  # cross-validation holds out a whole family
    graph: Path | str | None  # an ONNX file, a key of `NETWORKS`, or None if the row cannot be compiled
    is_exact: bool  # False if the graph only approximates the measured one
    chip: str
    batch: int
    is_int8: bool
    has_aipp: bool
    has_small_channel: bool
    metric: str
    measured_us: float
    source: str  # the table's file name
    publication: str  # rows with the same one were measured together


def find_network_family(name: str) -> str:
    """Return the family of architectures of the network or capture `name`."""
    matches = (
        family
        for family, keywords in _FAMILY_KEYWORDS.items()
        if any(keyword in name.casefold() for keyword in keywords)
    )
    return next(matches, name)


def is_network_table(table: pa.Table) -> bool:
    return set(_REQUIRED_COLUMNS) <= {name.casefold() for name in table.column_names}


def _read_text_rows(path: Path) -> list[dict[str, str]]:
    return [
        {name.casefold(): "" if value is None else str(value) for name, value in row.items()}
        for row in read_table(path).to_pylist()
    ]


def _read_aipp_settings(table_path: Path) -> dict[str, dict[str, str]]:
    """Return, by model, the rows of NAME-aipp.csv. It is optional, and adds columns to NAME.csv."""
    path = table_path.with_name(f"{table_path.name.partition('.')[0]}-aipp.csv")
    return {row.get("model", ""): row for row in _read_text_rows(path)} if path.is_file() else {}


def _find_graph(row: dict[str, str], directory: Path, location: str) -> Path | str | None:
    name = row.get("graph") or _GRAPH_BY_MODEL.get(row["model"])
    if not name:
        model = row["model"].removesuffix(" int8")
        return model if model in NETWORKS else None
    candidates = directory / name, directory / GRAPH_DIRECTORY / f"{name}.onnx.gz"
    path = next(filter(Path.is_file, candidates), None)
    if not path and row.get("graph"):
        message = f"{location}: neither {candidates[0]} nor {candidates[1]} exists. Correct its graph."
        raise InvalidInputError(ErrorCode.MISSING_FILE, message)
    return path


def read_network_rows(path: Path) -> Iterator[NetworkRow]:
    rows, aipp_settings = _read_text_rows(path), _read_aipp_settings(path)
    latencies = parse_durations([row["latency_ms"] for row in rows], 1e3)
    for row_number, (cells, measured_us) in enumerate(zip(rows, latencies, strict=True), 1):
        row, location = aipp_settings.get(cells["model"], {}) | cells, f"{path}: row {row_number}"
        precision, metric = row["precision"].casefold(), row.get("metric", "").casefold() or DEVICE_TIME
        graph = _find_graph(row, path.parent, location) if precision in _PRECISIONS else None
        batch = int(row["batch"]) if row["batch"].isdecimal() else 0
        if graph and (not batch or isnan(measured_us)):
            message = f"{location} needs a positive batch and latency_ms. Correct it."
            raise InvalidInputError(ErrorCode.BAD_KERNEL_TABLE, message)
        if graph and metric not in METRICS:
            message = f"{location} has the metric {metric!r}. Use one of: {', '.join(METRICS)}."
            raise InvalidInputError(ErrorCode.BAD_KERNEL_TABLE, message)
        yield NetworkRow(
            location=location,
            model=row["model"],
            family=row.get("family") or find_network_family(row["model"]),
            graph=graph,
            is_exact=row.get("graph_match", "").casefold() != "approximate",
            chip=row["chip"],
            batch=batch,
            is_int8=precision == "int8",
            has_aipp=row.get("aipp", "").casefold() in _TRUE_VALUES,
            has_small_channel=row.get("small_channel", "").casefold() in _TRUE_VALUES,
            metric=metric,
            measured_us=measured_us,
            source=path.name,
            publication=row.get("path", ""),
        )
