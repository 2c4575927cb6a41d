"""Creates the job that compiles a row of a latency table with its publisher's settings."""

import gzip
import zlib
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from ....data.errors import ErrorCode, InvalidInputError
from ....data.options.job import Job
from .network_table import NetworkRow
from .networks import NETWORKS

# The values of the normalization do not affect the time.
_AIPP_CONFIG = "aipp_op { aipp_mode: static input_format: RGB888_U8 min_chn_0: 128 var_reci_chn_0: 0.017 }"
_WEIGHT_FILE = "model.weights"
_WEIGHT_STRIDE = 64  # bytes


def _read_model(path: Path) -> onnx.ModelProto:
    try:
        content = path.read_bytes()
        return onnx.load_from_string(gzip.decompress(content) if path.suffix == ".gz" else content)
    except (OSError, EOFError, zlib.error, DecodeError) as error:
        message = f"{path} cannot be read as an ONNX model ({error}). Correct the table's graph column."
        raise InvalidInputError(ErrorCode.UNREADABLE_FILE, message) from error


def _list_constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    constants = {tensor.name: tensor for tensor in graph.initializer}
    return constants | {
        node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"
    }


def _write_zero_weights(graph: onnx.GraphProto, directory: Path) -> None:
    """Map the external weights to overlapping ranges of one file of zeros, which is quick to digest."""
    file_size = 0
    for index, tensor in enumerate(_list_constants(graph).values()):
        entries = {entry.key: entry for entry in tensor.external_data}
        if {"location", "offset", "length"} <= entries.keys():
            entries["location"].value, entries["offset"].value = _WEIGHT_FILE, str(index * _WEIGHT_STRIDE)
            file_size = max(file_size, index * _WEIGHT_STRIDE + int(entries["length"].value))
    with (directory / _WEIGHT_FILE).open("wb") as file:
        file.truncate(file_size)


def _set_batch_size(graph: onnx.GraphProto, batch: int) -> None:
    """Set the first dimension of each input. If it was 1, Reshape targets that start with 1 follow it."""
    constants = _list_constants(graph)
    shapes = [entry.type.tensor_type.shape for entry in graph.input if entry.name not in constants]
    dims = [shape.dim[0] for shape in shapes if shape.dim]
    if batch > 1 and all(dim.dim_value == 1 for dim in dims):
        for node in graph.node:
            if node.op_type == "Reshape" and (target := constants.get(node.input[-1])):
                sizes = numpy_helper.to_array(target).copy()
                if sizes.size and sizes[0] == 1:
                    sizes[0] = batch
                    target.CopyFrom(numpy_helper.from_array(sizes, target.name))
    for dim in dims:
        dim.dim_value = batch
    graph.ClearField("value_info")
    for output in graph.output:
        output.type.tensor_type.ClearField("shape")


def create_network_job(row: NetworkRow, directory: Path) -> Job:
    """Write the files of the job to `directory`."""
    if isinstance(row.graph, Path):
        model = _read_model(row.graph)
        _write_zero_weights(model.graph, directory)
        _set_batch_size(model.graph, row.batch)
    else:
        model = NETWORKS[str(row.graph)].build_model(row.batch)
    model_path, aipp_path = directory / "model.onnx", directory / "aipp.cfg"
    model_path.write_bytes(model.SerializeToString())
    aipp_path.write_text(_AIPP_CONFIG, "utf-8")
    return Job(
        model=model_path,
        insert_op_conf=aipp_path if row.has_aipp else None,
        enable_small_channel=1 if row.has_small_channel else 0,
        quantization="int8" if row.is_int8 else None,
    )
