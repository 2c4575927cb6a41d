"""Builds ONNX models with approximately a given number of nodes."""

import random
from collections.abc import Callable
from itertools import batched, cycle

import numpy as np
import onnx


class _ModelBuilder:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.initializers: list[onnx.TensorProto] = []
        self.rng = np.random.default_rng(0)

    def add_constant(self, array: np.ndarray) -> str:
        self.initializers.append(onnx.numpy_helper.from_array(array, f"w{len(self.initializers)}"))
        return self.initializers[-1].name

    def add_weight(self, *shape: int) -> str:
        return self.add_constant(self.rng.uniform(0.5, 1, shape).astype(np.float32))

    def add_node(self, op: str, *inputs: str) -> str:
        output = f"t{len(self.lines)}"
        self.lines.append(f"{output} = {op}({', '.join(inputs)})")
        return output

    def add_sum_tree(self, tensors: list[str]) -> str:
        while len(tensors) > 1:
            tensors = [self.add_node("Sum", *group) for group in batched(tensors, 10, strict=False)]
        return tensors[0]

    def build_model(self, shape: list[int], output: str) -> onnx.ModelProto:
        header = f'<ir_version: 10, opset_import: ["": 21]> g (float{shape} x) => (float{shape} {output})'
        model = onnx.parser.parse_model(f"{header} {{ {' '.join(self.lines)} }}")
        model.graph.initializer.extend(self.initializers)
        return model


def build_deep_model(node_count: int) -> onnx.ModelProto:
    """Return a chain of ops that cannot be fused."""
    builder, tensor = _ModelBuilder(), "x"
    for _ in range(node_count):
        tensor = builder.add_node("Softmax", tensor)
    return builder.build_model([8, 64], tensor)


def build_wide_model(node_count: int) -> onnx.ModelProto:
    """Return branches from one tensor, which a tree of Sum nodes joins."""
    builder = _ModelBuilder()
    stem = builder.add_node("Softmax", "x")
    branches = [builder.add_node("Softmax", stem) for _ in range(node_count * 9 // 10)]
    return builder.build_model([8, 64], builder.add_sum_tree(branches))


def build_random_model(node_count: int) -> onnx.ModelProto:
    """Return a DAG in which each node reads one or two of the 20 previous tensors."""
    builder, rng, tensors, used_tensors = _ModelBuilder(), random.Random(0), ["x"], set()
    input_counts = {
        "Add": 2,
        "Mul": 2,
        "Sub": 2,
        "Max": 2,
        "Relu": 1,
        "Tanh": 1,
        "Softmax": 1,
        "LogSoftmax": 1,
    }
    for op in rng.choices(list(input_counts), k=node_count):
        inputs = rng.choices(tensors[-20:], k=input_counts[op])
        used_tensors.update(inputs)
        tensors.append(builder.add_node(op, *inputs))
    output = builder.add_sum_tree([tensor for tensor in tensors if tensor not in used_tensors])
    return builder.build_model([8, 64], output)


def build_transformer_model(node_count: int) -> onnx.ModelProto:
    """Return encoder layers with distinct weights."""
    builder, tensor, width = _ModelBuilder(), "x", 32
    add_node, add_weight = builder.add_node, builder.add_weight
    split_shape, joined_shape = (
        builder.add_constant(np.array(dims)) for dims in ([1, 16, 2, -1], [1, 16, -1])
    )
    scale = add_weight()

    def add_linear(source: str, input_width: int = width, output_width: int = width) -> str:
        return add_node(
            "Add", add_node("MatMul", source, add_weight(input_width, output_width)), add_weight(output_width)
        )

    def add_norm(source: str) -> str:
        return add_node("LayerNormalization", source, add_weight(width), add_weight(width))

    while len(builder.lines) < node_count:
        hidden = add_norm(tensor)
        query, key, value = (
            add_node(f"Transpose<perm={axes}>", add_node("Reshape", add_linear(hidden), split_shape))
            for axes in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = add_node("Softmax", add_node("Mul", add_node("MatMul", query, key), scale))
        heads = add_node("Transpose<perm=[0, 2, 1, 3]>", add_node("MatMul", scores, value))
        tensor = add_node("Add", tensor, add_linear(add_node("Reshape", heads, joined_shape)))
        hidden = add_node("Gelu", add_linear(add_norm(tensor), width, 2 * width))
        tensor = add_node("Add", tensor, add_linear(hidden, 2 * width))
    return builder.build_model([1, 16, width], tensor)


def build_convolutional_model(node_count: int) -> onnx.ModelProto:
    """Return residual blocks with distinct weights. Each concatenates a convolution and a pooling branch."""
    builder, tensor = _ModelBuilder(), "x"
    add_node, add_weight = builder.add_node, builder.add_weight
    widths, window = cycle((8, 16, 24, 32)), "kernel_shape=[3, 3], pads=[1, 1, 1, 1]"
    while len(builder.lines) < node_count:
        width = next(widths)
        hidden = add_node("Relu", add_node("Conv", tensor, add_weight(width, 16, 1, 1), add_weight(width)))
        depthwise = add_node(f"Conv<{window}, group={width}>", hidden, add_weight(width, 1, 3, 3))
        activated = add_node("Mul", depthwise, add_node("Sigmoid", depthwise))
        joined = add_node("Concat<axis=1>", activated, add_node(f"MaxPool<{window}>", hidden))
        projected = add_node("Conv", joined, add_weight(16, 2 * width, 1, 1), add_weight(16))
        tensor = add_node("Relu", add_node("Add", tensor, projected))
    return builder.build_model([1, 16, 14, 14], tensor)


MODEL_BUILDERS: dict[str, Callable[[int], onnx.ModelProto]] = {
    "deep": build_deep_model,
    "wide": build_wide_model,
    "random": build_random_model,
    "transformer": build_transformer_model,
    "convolutional": build_convolutional_model,
}
