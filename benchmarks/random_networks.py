"""Models for the benchmarks of numerics: the measured graphs with random weights, and recurrent networks."""

import gzip
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

NETWORK_DIRECTORY = Path(os.environ.get("NPUFLOW_REFERENCE_DATA", "../shared"), "measurements", "networks")
RECURRENT_NETWORKS = {"lstm": ("LSTM", 4, 1, 256), "gru": ("GRU", 3, 8, 128)}  # op, gates, batch, hidden size
_NOISE = np.random.default_rng(0).standard_normal(1_000_003, np.float32)


def list_network_names() -> list[str]:
    return sorted(path.name.removesuffix(".onnx.gz") for path in NETWORK_DIRECTORY.glob("*.onnx.gz"))


def _create_weight(tensor: onnx.TensorProto, op: str, port: int) -> np.ndarray:
    """Return values that keep the magnitude of the activations near 1."""
    shape, dtype = tuple(tensor.dims), helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if dtype.kind != "f":
        return np.zeros(shape, dtype)
    noise = np.resize(np.roll(_NOISE[: 1_000 + np.prod(shape)], len(tensor.name)), shape)
    if op in ("Conv", "ConvTranspose", "Gemm", "MatMul") and port < 2:
        noise *= (shape[0] if op == "MatMul" else np.prod(shape[1:])) ** -0.5 * 0.8
    elif op in ("Mul", "Div") or (op.endswith("Normalization") and port in (1, 4)):
        noise = (1 if port == 4 else 0.7) + 0.05 * noise
    else:
        noise *= 0.2
    return noise.astype(dtype, copy=False)


def _create_inputs(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    inputs, rng = {}, np.random.default_rng(1)
    for info in model.graph.input:
        tensor_type = info.type.tensor_type
        shape = [dim.dim_value or 1 for dim in tensor_type.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
        if dtype.kind == "f":
            inputs[info.name] = rng.standard_normal(shape).astype(dtype)
        else:
            inputs[info.name] = (
                rng.integers(1000, size=shape)
                if "input_ids" in info.name
                else np.full(shape, "mask" in info.name)
            ).astype(dtype)
    return inputs


def _build_recurrent_network(op: str, gate_count: int, batch: int, size: int) -> onnx.ModelProto:
    """Return two bidirectional layers over 100 time steps."""
    rng, nodes, initializers = np.random.default_rng(0), [], {"shape": np.array([0, 0, -1])}
    for layer, input_size in enumerate((size, 2 * size)):
        shapes = {
            "w": (gate_count * size, input_size),
            "r": (gate_count * size, size),
            "b": (2 * gate_count * size,),
        }
        for name, shape in shapes.items():
            initializers[f"{name}{layer}"] = rng.standard_normal((2, *shape), np.float32) * size**-0.5
        inputs = [f"{name}{layer}" for name in "xwrb"]
        nodes += [
            helper.make_node(op, inputs, [f"y{layer}"], hidden_size=size, direction="bidirectional"),
            helper.make_node("Transpose", [f"y{layer}"], [f"t{layer}"], perm=[0, 2, 1, 3]),
            helper.make_node("Reshape", [f"t{layer}", "shape"], [f"x{layer + 1}"]),
        ]
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (100, batch, width))
        for name, width in (("x0", size), ("x2", 2 * size))
    )
    tensors = [numpy_helper.from_array(array, name) for name, array in initializers.items()]
    graph = helper.make_graph(nodes, op, [x], [y], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def build_network(name: str) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """Return the model and its inputs."""
    if name in RECURRENT_NETWORKS:
        model = _build_recurrent_network(*RECURRENT_NETWORKS[name])
        return model, _create_inputs(model)
    model = onnx.load_from_string(gzip.decompress((NETWORK_DIRECTORY / f"{name}.onnx.gz").read_bytes()))
    tensors, consumers = {tensor.name: tensor for tensor in model.graph.initializer}, {}
    for node in model.graph.node:
        if node.op_type == "Constant":
            tensors[node.output[0]] = node.attribute[0].t
        consumers |= {value: (node.op_type, port) for port, value in enumerate(node.input)}
    for value, tensor in tensors.items():
        if tensor.external_data:
            tensor.raw_data = _create_weight(tensor, *consumers.get(value, ("", 0))).tobytes()
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return model, _create_inputs(model)
