"""Adds the parts that all layers share to a step graph: weights, linear layers, norms and caches."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .....data.tensors.dtypes import ONNX_NUMBERS
from .config import ModelConfig
from .graph import Axis, Dim, Extent, Input, Parameter, Role, StepGraph, Weight, divide_dim
from .quantization import Scheme
from .step import StepShape

Size = int | Extent


class Activation(NamedTuple):
    """A tensor [tokens, channels]. With `scale`, it is int8, and `scale` has one value per token."""

    tensor: str
    scale: str = ""


def count_tokens(step: StepShape) -> int:
    return sum(group.token_count for group in step)


def describe_sequences(step: StepShape) -> dict[str, Any]:
    """Return the attributes that tell a kernel which tokens belong to which request."""
    return {
        "query_lengths": [group.new_tokens for group in step],
        "context_lengths": [group.context_length for group in step],
        "sequence_counts": [group.request_count for group in step],
    }


def quantizes_input(scheme: Scheme | None) -> bool:
    return scheme is not None and scheme.activation_bits == 8


class StepBuilder:
    """A self-contained graph has zeroed caches and computes its rotary tables. In others, both are inputs."""

    def __init__(
        self,
        config: ModelConfig,
        step: StepShape,
        dtype: str,
        prefix: str = "",
        is_self_contained: bool = False,
    ) -> None:
        self.config, self.dtype, self.prefix, self.is_self_contained = (
            config,
            dtype,
            prefix,
            is_self_contained,
        )
        self.step = tuple(sorted(step, key=lambda group: group.new_tokens > 1))  # decoding requests first
        self.graph = StepGraph(dtype, count_tokens(step), config.hidden_size)
        self.vocabulary = Extent(Axis("vocabulary", config.vocab_size))
        self._zeros: dict[tuple[tuple[Size, ...], str], str] = {}
        self._rotary_tables: dict[StepShape, tuple[str, str]] = {}

    def add_input(self, name: str, *shape: Dim, dtype: str = "") -> str:
        self.graph.inputs[name] = Input(name, dtype or self.dtype, shape)
        return name

    def add_cache(self, name: str, step: StepShape, head_count: Size, head_size: int) -> str:
        slot_count = sum(group.request_count * group.context_length for group in step)
        shape = (slot_count, head_count, head_size)
        if self.is_self_contained:
            return self._get_zeros(shape, self.dtype)
        self.graph.inputs[name] = Input(name, self.dtype, shape, "cache")
        return name

    def add_state(self, name: str, *request_shape: Size, dtype: str = "") -> str:
        shape = (sum(group.request_count for group in self.step), *request_shape)
        if self.is_self_contained:
            return self._get_zeros(shape, dtype or self.dtype)
        self.graph.inputs[name] = Input(name, dtype or self.dtype, shape, "state")
        return name

    def _get_zeros(self, shape: tuple[Size, ...], dtype: str) -> str:
        """Return a constant that all layers share. A kernel that updates it gets its own copy."""
        if (shape, dtype) not in self._zeros:
            name = f"{self.prefix}zeros_{len(self._zeros)}"
            zero = self.graph.add_constant(f"{name}/value", [0.0], dtype, ())
            sizes = self.graph.add_constant(f"{name}/shape", shape)
            self._zeros[shape, dtype] = self.graph.apply_op(name, "Expand", zero, sizes)
        return self._zeros[shape, dtype]

    def add_weight(self, name: str, *shape: Size, dtype: str = "") -> str:
        return self._add_fused_weight(name, [Parameter(name, shape)], dtype or self.dtype)

    def _add_fused_weight(self, name: str, parameters: list[Parameter], dtype: str, axis: int = 0) -> str:
        self.graph.weights[name] = Weight(name, dtype, tuple(parameters), axis)
        return name

    def add_matrix(
        self,
        name: str,
        output_sizes: Mapping[str, Size],
        input_size: Size,
        scheme: Scheme | None,
        stack: tuple[Size, ...] = (),
    ) -> tuple[str, str]:
        """Add the matrices of the modules in `output_sizes` as one. Return it and its scale, or ""."""

        def add_part(suffix: str, dtype: str, *columns: Size) -> str:
            parameters = [
                Parameter(f"{module}.{suffix}", (*stack, rows, *columns))
                for module, rows in output_sizes.items()
            ]
            return self._add_fused_weight(f"{name}.{suffix}", parameters, dtype, len(stack))

        if not scheme:
            return add_part("weight", self.dtype, input_size), ""
        dtype = "int8" if scheme.weight_bits == 8 else "uint8"
        weight = add_part("weight", dtype, divide_dim(input_size, 8 // scheme.weight_bits))
        groups = (divide_dim(input_size, scheme.group_size),) if scheme.group_size else ()
        return weight, add_part("weight_scale", self.dtype, *groups)

    def quantize_activation(self, name: str, source: Activation, scheme: Scheme | None) -> Activation:
        if source.scale or not quantizes_input(scheme):
            return source
        return Activation(*self.graph.add_node(name, "npuflow.DynamicQuant", source.tensor, output_count=2))

    def apply_linear(
        self,
        name: str,
        source: Activation,
        input_size: Size,
        output_sizes: Size | Mapping[str, Size],
        scheme: Scheme | None = None,
        has_bias: bool = False,
    ) -> str:
        """`output_sizes` is the size of the module `name`, or the sizes of several modules that are fused."""
        if not isinstance(output_sizes, Mapping):
            output_sizes = {name: output_sizes}
        weight, scale = self.add_matrix(name, output_sizes, input_size, scheme)
        bias = ""
        if has_bias:
            parameters = [Parameter(f"{module}.bias", (size,)) for module, size in output_sizes.items()]
            bias = self._add_fused_weight(f"{name}.bias", parameters, self.dtype)
        role: Role = "sum" if isinstance(input_size, Extent) else ""
        source = self.quantize_activation(f"{name}/quantize", source, scheme)
        if not scheme:
            op, inputs, attributes = "Gemm", [weight], {"transB": 1}
        elif source.scale:
            op, inputs = "npuflow.QuantBatchMatmul", [weight, scale, source.scale]
            attributes = {"bits": scheme.weight_bits, "dtype": self.dtype}
        else:
            op, inputs = "npuflow.WeightQuantBatchMatmul", [weight, scale]
            attributes = {"bits": scheme.weight_bits}
        return self.graph.apply_op(name, op, source.tensor, *inputs, bias, role=role, bias=bias, **attributes)

    def apply_norm(self, name: str, tensor: str, size: int, epsilon: float | None = None) -> str:
        gamma = self.add_weight(f"{name}.weight", size)
        return self.graph.apply_op(
            name, "RMSNormalization", tensor, gamma, epsilon=epsilon or self.config.epsilon
        )

    def apply_residual_norm(
        self, name: str, hidden: str, residual: str, quantizes: bool = False
    ) -> tuple[Activation, str]:
        """Return the normalized sum and the sum. `residual` is "" in the first layer."""
        if not residual:
            return Activation(self.apply_norm(name, hidden, self.config.hidden_size)), hidden
        gamma = self.add_weight(f"{name}.weight", self.config.hidden_size)
        normalized, total, *scale = self.graph.add_node(
            name, "npuflow.AddRmsNorm", hidden, residual, gamma,
            output_count=2 + quantizes, epsilon=self.config.epsilon, quantize=int(quantizes),
        )  # fmt: skip
        return Activation(normalized, *scale), total

    def apply_swiglu(self, name: str, tensor: str, scheme: Scheme | None) -> Activation:
        quantize = int(quantizes_input(scheme))
        return Activation(
            *self.graph.add_node(name, "npuflow.SwiGlu", tensor, output_count=1 + quantize, quantize=quantize)
        )

    def cast_tensor(self, name: str, tensor: str, dtype: str) -> str:
        return self.graph.apply_op(name, "Cast", tensor, to=ONNX_NUMBERS[dtype])

    def get_rotary_tables(self, step: StepShape) -> tuple[str, str]:
        """Return cos and sin for the tokens of `step`. All layers share them."""
        if step not in self._rotary_tables:
            name = f"{self.prefix}rotary_{len(self._rotary_tables)}"
            if self.is_self_contained:
                cos, sin = self._compute_rotary_tables(name, step)
            else:
                shape = (count_tokens(step), self.config.rope.size // 2)
                cos, sin = (self.add_input(f"{name}/{function}", *shape) for function in ("cos", "sin"))
            self._rotary_tables[step] = cos, sin
        return self._rotary_tables[step]

    def _compute_rotary_tables(self, name: str, step: StepShape) -> list[str]:
        """These nodes have only constant inputs, so they are folded in float32."""
        graph, rope = self.graph, self.config.rope
        positions = [
            position
            for group in step
            for position in list(range(group.cached_tokens, group.context_length)) * group.request_count
        ]
        frequencies = rope.compute_frequencies(max(group.context_length for group in step))
        angles = graph.apply_op(
            f"{name}/angles",
            "Mul",
            graph.add_constant(f"{name}/positions", positions, "float32", (len(positions), 1)),
            graph.add_constant(f"{name}/frequencies", frequencies, "float32"),
        )
        amplitude, tables = graph.add_constant(f"{name}/amplitude", [rope.amplitude], "float32"), []
        for op in ("Cos", "Sin"):
            table = graph.apply_op(
                f"{name}/{op}/scaled", "Mul", graph.apply_op(f"{name}/{op}", op, angles), amplitude
            )
            tables.append(self.cast_tensor(f"{name}/{op.lower()}", table, self.dtype))
        return tables
