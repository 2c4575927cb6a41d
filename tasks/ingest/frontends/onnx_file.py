"""Reads an ONNX file without loading its weights."""

import mmap
from dataclasses import dataclass, field
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ....data.errors import ErrorCode, InvalidInputError
from ....data.graph.hints import Hints
from ....data.tables.declared_counts import DeclaredCount
from ....data.tables.source import Catalogue, ThreadScope

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_OTHER_FILE_TYPES = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the model with `git lfs pull`",
    b"IMOD": "a compiled .om file. Give the ONNX file that it was compiled from",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint. Export the model to ONNX",
    b"\x1f\x8b": "a gzip archive. Unpack it first",
    b"\x93NUMPY": "a NumPy array. Pass it with --input",
    b"\x89HDF": "an HDF5 file, such as a Keras model. Export the model to ONNX",
    b"<": "a web page. Download the model file itself",
}
_TENSORFLOW_ADVICE = "a TensorFlow model. Convert it to ONNX with tf2onnx"
_CAFFE_ADVICE = "a Caffe model. Convert it to ONNX with caffe2onnx"
_OTHER_SUFFIXES = {
    ".pb": _TENSORFLOW_ADVICE,
    ".tflite": _TENSORFLOW_ADVICE,
    ".prototxt": _CAFFE_ADVICE,
    ".caffemodel": _CAFFE_ADVICE,
    ".safetensors": "a Hugging Face checkpoint. Give the directory that has it and its config.json",
}


@dataclass
class ParsedModel:
    proto: onnx.ModelProto
    data_ranges: dict[int, tuple[int, int]] = field(default_factory=dict)  # byte ranges, by initializer index
    hints: dict[str, Hints] = field(default_factory=dict)  # by node name
    thread_scopes: list[ThreadScope] = field(default_factory=list)
    catalogues: list[Catalogue] = field(default_factory=list)
    declared_counts: list[DeclaredCount] = field(default_factory=list)
    shape_only_names: set[str] = field(default_factory=set)  # the initializers that have no values


def _read_varint(data: mmap.mmap, offset: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[offset] & 0x7F) << shift
        offset += 1
        if data[offset - 1] < 0x80:
            return value, offset
    raise DecodeError("a varint is not terminated")


def _extract_field(
    data: mmap.mmap, start: int, end: int, field_number: int
) -> tuple[bytes, list[tuple[int, int]]]:
    """Return the message in `data[start:end]` without one field, and the byte ranges of that field."""
    remainder, payload_ranges, offset, chunk_start = [], [], start, start
    while offset < end:
        field_start = offset
        # Most varints are one byte long.
        tag, offset = (byte, offset + 1) if (byte := data[offset]) < 0x80 else _read_varint(data, offset)
        wire_type = tag & 7
        if wire_type == _VARINT:
            _, offset = _read_varint(data, offset)
        elif wire_type == _LENGTH_PREFIXED:
            length, offset = (
                (byte, offset + 1) if (byte := data[offset]) < 0x80 else _read_varint(data, offset)
            )
            if tag >> 3 == field_number:
                remainder.append(data[chunk_start:field_start])
                payload_ranges.append((offset, offset + length))
                chunk_start = offset + length
            offset += length
        elif wire_type in _FIXED_WIDTHS:
            offset += _FIXED_WIDTHS[wire_type]
        else:
            raise DecodeError("it is not a protobuf message")
        if offset > end:
            raise DecodeError("a field extends past the end of the file")
        if not tag >> 3:
            raise DecodeError("a field has no number")
    return b"".join([*remainder, data[chunk_start:end]]), payload_ranges


def _parse_model(data: mmap.mmap) -> ParsedModel:
    remainder, graph_ranges = _extract_field(data, 0, len(data), _GRAPH)
    model = ParsedModel(onnx.ModelProto.FromString(remainder))
    for graph_range in graph_ranges:
        remainder, initializer_ranges = _extract_field(data, *graph_range, _INITIALIZER)
        model.proto.graph.MergeFromString(remainder)
        initializers = model.proto.graph.initializer
        for initializer_range in initializer_ranges:
            remainder, raw_ranges = _extract_field(data, *initializer_range, _RAW_DATA)
            if raw_ranges:
                model.data_ranges[len(initializers)] = raw_ranges[-1]
            initializers.add().MergeFromString(remainder)
    graph = model.proto.graph
    has_results = graph.output or any(node.op_type == "HcomSend" for node in graph.node)
    if not (has_results and model.proto.opset_import):
        raise DecodeError("it has no graph outputs or no opset")
    return model


def read_onnx_file(path: Path) -> ParsedModel:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            return _parse_model(data)
        except (DecodeError, IndexError) as error:
            descriptions = (text for magic, text in _OTHER_FILE_TYPES.items() if data[: len(magic)] == magic)
            if description := next(descriptions, _OTHER_SUFFIXES.get(path.suffix.lower())):
                raise InvalidInputError(
                    ErrorCode.NOT_ONNX, f"{path} is not an ONNX model: it looks like {description}."
                ) from None
            cause = error if isinstance(error, DecodeError) else "it ends in the middle of a field"
            raise InvalidInputError(
                ErrorCode.NOT_ONNX,
                f"{path} is not a complete ONNX model ({cause}). If it is a download, it may be truncated: "
                "download or export it again.",
            ) from None
