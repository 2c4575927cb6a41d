"""Builds the rows for a model's inputs and constants."""

from collections import defaultdict
from math import prod

import numpy as np
import onnx
from onnx import numpy_helper

from ...data.errors import ErrorCode, InvalidInputError
from ...data.limits import MAX_TENSOR_BYTES, check_limit
from ...data.storage.containment import is_relative_subpath
from ...data.tables.base import NONE
from ...data.tables.source import SourceTensor
from ...data.tensors.dtypes import ONNX_NAMES, compute_file_size
from ..pipeline import MAX_SMALL_WEIGHT_BYTES, WeightFile

MAX_SPARSE_ELEMENTS = 1 << 28  # a sparse tensor is converted to a dense one in memory
_EXTERNAL = onnx.TensorProto.EXTERNAL


def _get_dtype(type_number: int, name: str) -> str:
    if type_number not in ONNX_NAMES:
        is_known = type_number in onnx.TensorProto.DataType.values()
        label = onnx.TensorProto.DataType.Name(type_number).lower() if is_known else type_number
        raise InvalidInputError(
            ErrorCode.UNSUPPORTED_TYPE,
            f"Tensor {name!r} has type {label}, and an NPU supports only numeric types. "
            "Export the model without that part.",
        )
    return ONNX_NAMES[type_number]


def describe_declared_type(row: SourceTensor, info: onnx.ValueInfoProto) -> SourceTensor:
    if not info.type.HasField("tensor_type"):
        raise InvalidInputError(
            ErrorCode.UNSUPPORTED_TYPE,
            f"Input {info.name!r} is not a tensor. Export the model with tensor inputs.",
        )
    tensor = info.type.tensor_type
    return row._replace(
        dtype=_get_dtype(tensor.elem_type, info.name),
        has_shape=tensor.HasField("shape"),
        shape=tuple(max(dim.dim_value, -1) if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim),
        dim_names=tuple(dim.dim_param for dim in tensor.shape.dim),
    )


def _locate_external_data(tensor: onnx.TensorProto, size: int) -> tuple[str, int]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries.get("location", ""), entries.get("offset", "0")
    if not location or not is_relative_subpath(location):
        raise InvalidInputError(
            ErrorCode.WEIGHTS_OUTSIDE_DIRECTORY,
            f"Tensor {tensor.name!r} is stored in {location!r}, outside the model's directory. "
            "Save the model again with its weights in the same directory.",
        )
    if not offset.isdecimal() or entries.get("length", str(size)) != str(size):
        raise InvalidInputError(
            ErrorCode.BAD_MODEL,
            f"Tensor {tensor.name!r} has an invalid offset or length. Export the model again.",
        )
    return location, int(offset)


def describe_constant(
    row: SourceTensor,
    tensor: onnx.TensorProto,
    data_range: tuple[int, int] | None = None,
    has_values: bool = True,
) -> SourceTensor:
    """Return `row` for the constant `tensor`, whose raw bytes may be at `data_range` in the model file."""
    dtype, shape = _get_dtype(tensor.data_type, row.name), tuple(tensor.dims[:])
    size, data, file, offset = compute_file_size(prod(shape), dtype), b"", "", NONE
    if size > MAX_TENSOR_BYTES:
        check_limit(f"The size of tensor {row.name!r} in bytes", size, MAX_TENSOR_BYTES)
    try:
        if shape and min(shape) < 0:
            raise ValueError("a dimension is negative")
        if not has_values:
            pass
        elif tensor.data_location == _EXTERNAL:
            file, offset = _locate_external_data(tensor, size)
        elif data_range is None:
            data = numpy_helper.to_array(tensor).tobytes()
        else:
            offset, end = data_range
            if end - offset != size:
                raise ValueError(f"it has {end - offset} bytes, but its shape requires {size}")
    except ValueError as error:
        raise InvalidInputError(
            ErrorCode.BAD_MODEL, f"Tensor {row.name!r} is corrupt: {error}. Export the model again."
        ) from error
    return SourceTensor(row.id, row.graph, row.name, row.kind, dtype, True, shape, (), data, file, offset)


def convert_to_dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name = sparse.values.name
    check_limit(f"The size of sparse tensor {name!r}", prod(sparse.dims), MAX_SPARSE_ELEMENTS)
    try:
        if _EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
            raise ValueError("it is stored outside the model")
        values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
        array = np.zeros(sparse.dims, values.dtype)
        flat_indices = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)
        array.flat[flat_indices] = values
    except (ValueError, IndexError, TypeError) as error:
        raise InvalidInputError(
            ErrorCode.BAD_MODEL, f"Sparse tensor {name!r} cannot be read: {error}. Make it dense."
        ) from error
    return numpy_helper.from_array(array, name)


def describe_weight_files(tensors: list[SourceTensor]) -> dict[str, WeightFile]:
    ranges_by_file: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
    for tensor in tensors:
        if tensor.file:
            size = compute_file_size(prod(tensor.shape), tensor.dtype)
            ranges_by_file[tensor.file].append((tensor.offset, size))
    return {
        name: WeightFile(
            minimum_size=max(offset + size for offset, size in ranges),
            small_ranges=sorted(
                {(offset, size) for offset, size in ranges if size <= MAX_SMALL_WEIGHT_BYTES}
            ),
        )
        for name, ranges in ranges_by_file.items()
    }
