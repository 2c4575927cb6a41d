"""The base class of ops. One subclass declares an op's shapes, formats, tiling, numerics and work."""

from collections.abc import Callable, Container, Sequence
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np

from ...data.tensors.dtypes import get_item_size, to_numpy_dtype
from ...data.tensors.formats import ND, Shape, compute_storage_shape
from .work import KernelCall, Product, Work

Attrs = dict[str, Any]

USED_OUTPUTS_ATTRIBUTE = "wanted_outputs"
SMALL_CHANNEL_ATTRIBUTE = "_small_channel"  # on a convolution or on AIPP: C0 is 4

ANY_FORMAT = ""
"""The format of a constant during format selection. It can be packed into any format at compile time."""


class Invalid(Exception):  # noqa: N818 (a released name)
    """The operands or attributes are invalid for the op. The caller adds the node's name to the message."""


class UnsupportedOpError(Invalid):
    """The node is valid in ONNX, but this op does not implement it."""


class InvalidDataError(Invalid):
    """An operand holds an invalid value, such as an index that is out of range."""


class MissingValueError(Invalid):
    """A method read the value of an input that is not a constant."""

    def __init__(self, operand: Operand) -> None:
        super().__init__("an input that determines its shape or tiling is not a constant")
        self.operand = operand


class Operand(NamedTuple):
    shape: Shape
    dtype: str
    format: str = ND
    groups: int = 1
    data: bytes | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def storage_shape(self) -> Shape:
        return compute_storage_shape(self.shape, self.dtype, self.format, self.groups)

    @property
    def storage_size(self) -> int:
        return prod(self.storage_shape)

    @property
    def nbytes(self) -> int:
        return self.storage_size * get_item_size(self.dtype)

    @property
    def value(self) -> np.ndarray:
        if self.data is None:
            raise MissingValueError(self)
        return np.frombuffer(self.data, to_numpy_dtype(self.dtype)).reshape(self.shape)


# An absent optional input is None. Elements are `Any`, because each op has different optional inputs.
Operands = Sequence[Any]


class Formats(NamedTuple):
    """The storage format of each input and output. Those that are not listed are ND."""

    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    groups: int = 1


class AxisMap(NamedTuple):
    """One axis of the computation, as an axis of each operand. None marks an input that is read whole."""

    inputs: Sequence[int | None]
    outputs: Sequence[int]


class Pole(NamedTuple):
    """The finite operands for which an op's exact result is infinite."""

    matches: Callable[..., Any]  # takes the operands, and returns a mask of the result
    description: str


class Op:
    """Subclass this and `register` an instance. `name`, `inputs`, `infer` and `compute` are required.

    The methods get the newest ONNX form of the op: `upgrade` converts older versions, and an attribute that
    has the name of an input becomes that input. `*inputs, **_` lets each op name its own parameters.
    """

    name: str
    inputs: tuple[str, ...] = ("x",)  # "name?" is optional and "name*" is variadic
    value_inputs: tuple[str, ...] = ()  # shape inference reads their values
    tiling_inputs: tuple[str, ...] = ()  # only tiling reads their values
    wide_inputs: tuple[str, ...] = ()  # parameters, such as scales, that no precision mode narrows
    wide_outputs: tuple[int, ...] = ()  # the ports of the outputs that no precision mode narrows
    cache_inputs: tuple[str, ...] = ()  # state that outlives the run, such as a KV cache; any float dtype
    updated_inputs: tuple[str, ...] = ()  # by output port, the cache that it may overwrite, or ""
    unit: Literal["cube", "vector", "aicpu", "copy", "collective", "view"] = "vector"
    elementwise = False  # it can be fused after another op
    in_cube_pipe = False  # the cube's output stage can apply it
    exact = False  # each result is one of its input values, so it needs no rounding
    only_moves = False  # it does no arithmetic, so `compute` may get float16 arrays
    selects = False  # its results are elements of its first input, at indices that its other inputs give
    reads_shapes_only = False
    keeps_types = False  # its operands must be neither widened nor narrowed
    optional_outputs = False  # it returns only the outputs that are used; see `select_outputs`
    shape_from_data = False  # its output shape depends on its input values; see `upper_bound`
    random = False  # it is never constant-folded, and always has a `seed` attribute
    passes: float = 1  # operations per element; they give its cost if it is fused, on a CPU or uncalibrated
    timed_as = ""  # built-in ops only: the name of its work class, if that is not `name`

    # What the compiler's passes may assume about the op. They assume nothing from its name.
    builtin_name = ""  # `register` sets it to `name` for a built-in op; patterns match this name
    operator = ""  # the Python operator that it applies to its two inputs, such as "+", "<=" or "and"
    converts_dtype = False  # it only converts its input to the dtype in the attribute `to`
    converts_format = False  # it only converts its input to another storage format
    quantizes = False  # it scales, rounds and saturates its first input; see `compute_unrounded`
    dequantizes = False  # it only converts its first input, with a scale and a zero point, to real values
    fuses_quantizer = False  # a quantizer can be a step in its kernel, although it is not elementwise
    permutes_axes = False  # it only reorders its input's axes, by the attribute `perm`
    concatenates = False  # it only joins its inputs along the attribute `axis`
    splits = False  # its outputs are consecutive parts of its first input, along the attribute `axis`
    is_all_reduce = False  # --hcom_parallel moves its descendants to other streams
    raises_error = False  # it always fails, with the attribute `message`
    preserves_rank_and_dtype = False  # each output has the rank and the dtype of its first input
    output_shape_port: int | None = None  # the input that lists its output's dimensions
    fuses_after_cube = True  # as an elementwise op, it can be a step in the kernel of a cube op
    fuses_vector_steps = True  # as a cube op, it can be followed by steps that are not `in_cube_pipe`
    is_convolution = False  # a forward convolution of input 0 with the filter in input 1
    preprocesses_images = False  # it is AIPP, whose output dtype no precision mode changes
    uses_vector_unit = False  # as a cube op, it also has vector work, so split cores run a mixed kernel
    assumption = ""  # the part of its definition that is not confirmed; each model with it gets a warning
    supports_strided_output = False  # its kernel can write a range of channels of a larger NC1HWC0 tensor
    transpose_attributes: tuple[str, ...] = ()  # by port, the flag that swaps that input's last two axes
    # Input 2 is added to its result, so a following shift can be folded into it. A following scale can be
    # folded into input 1 if that is a "filter" (by output channel) or a "scale", and not for "bias".
    affine_target: Literal["", "filter", "scale", "bias"] = ""

    # How the simulator explains a result that fp16 cannot represent.
    pole: Pole | None = None
    domain_error = ""  # why finite operands can give NaN
    preserves_mask = False  # a very negative input value stays very negative, or is dropped
    ignores_masked_scores = False  # a very negative value has no effect if its row has a larger one
    mask_port = 0  # the input to which `ignores_masked_scores` applies
    fuses_layer_norm = False  # it can replace a decomposed LayerNorm, whose nodes would compute in fp16

    @property
    def is_pure(self) -> bool:
        """Whether its outputs depend only on its inputs, so that the compiler or the host can compute it."""
        return not self.random and self.unit != "collective"

    def upgrade(self, attrs: Attrs, version: int, outputs: int) -> Attrs:
        """Return `attrs` in the newest form, for a node of schema `version` that has `outputs` outputs."""
        return attrs

    def infer(self, attrs: Attrs, *inputs: Any, **_: Any) -> list[Operand]:
        """Return each output's shape and dtype. Raises `MissingValueError` if a value input has no data."""
        raise NotImplementedError

    def infer_dynamic(self, attrs: Attrs, *inputs: Any, **_: Any) -> list[Operand] | None:
        """Like `infer`, for dynamic dimensions. With None, ONNX's rules or trial sizes are used."""
        return None

    def upper_bound(self, attrs: Attrs, *inputs: Any, **_: Any) -> list[Operand]:
        """Return the largest possible outputs of an op with `shape_from_data`, from the input shapes."""
        raise NotImplementedError

    def compute(self, attrs: Attrs, *inputs: Any, **_: Any) -> Any:
        """Return one array, or one per output. Inputs of narrower float types are passed as float32."""
        raise NotImplementedError

    def compute_unrounded(self, attrs: Attrs, *inputs: Any, **_: Any) -> tuple[np.ndarray, Any]:
        """For an op that `quantizes`, return its input in units of the output's step, and the zero point."""
        raise NotImplementedError

    def is_view(self, attrs: Attrs, inputs: Operands, output: Operand) -> bool:
        """Return whether `output` has the same bytes as the first input."""
        return self.unit == "view"

    def formats(self, attrs: Attrs, inputs: Operands, output: Operand, cube_reads_nd: bool) -> Formats:
        """Return the storage formats that the kernel uses, given the current formats of `inputs`."""
        return Formats()

    def sliceable(self, attrs: Attrs, inputs: Operands, output: Operand) -> tuple[int, ...]:
        """Return the ports to slice on axis 0 to compute that slice of `output`, or () if impossible."""
        return ()

    def map_axis(
        self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int
    ) -> AxisMap | None:
        """Return the counterpart of `axis` of input `port` in each operand, if its indices are independent.

        That is, the op computes every index of the axis separately and in the same way.
        """
        if self.elementwise:
            return map_broadcast_axis(inputs, outputs, axis - inputs[port].rank)
        ports = self.sliceable(attrs, inputs, outputs[0]) if not axis and len(outputs) == 1 else ()
        input_axes = [0 if index in ports else None for index in range(len(inputs))]
        return AxisMap(input_axes, [0]) if port in ports else None

    def tile(self, context: Any) -> Any:
        """Return `VectorTiles` or `CubeTiles` for a `TilingContext`, or None for the default tiling."""
        return None

    def granule(self, attrs: Attrs, inputs: Operands, output: Operand) -> int:
        """Return the number of consecutive output elements that must be in the same block."""
        return 1

    def select_cube_inputs(self, attrs: Attrs, inputs: Operands) -> Operands:
        """Return the operands as the cube reads them from L1."""
        return inputs

    def product(self, attrs: Attrs, inputs: Operands, output: Operand) -> Product:
        raise NotImplementedError

    def depth(self, attrs: Attrs, inputs: Operands, output: Operand) -> int:
        """Return the number of terms in each output element's sum if `partial` can split it, else 0."""
        return 0

    def partial(self, attrs: Attrs, start: int, stop: int, *inputs: Any, **_: Any) -> np.ndarray:
        """Return the partial sums over the terms from `start` to `stop`."""
        raise NotImplementedError

    def elements(self, attrs: Attrs, inputs: Operands, output: Operand) -> int:
        """Return the number of elements that each of the `passes` processes."""
        return max(output.storage_size, inputs[0].storage_size if inputs else 0)

    def describe_work(self, call: KernelCall) -> Work:
        """Return the bytes, cycles and products that determine the kernel's time on the AI Core.

        The default is the rule of the op's work class. An op without one, which includes every user's op,
        gets an estimate from `passes` and `elements`, or from `product`.
        """
        return call.op.describe(call)

    def bytes_read(self, inputs: Operands, output: Operand) -> list[int]:
        return [operand.nbytes if operand else 0 for operand in inputs]

    def list_updated_ports(self) -> list[tuple[int, int]]:
        """Return the input port and the output port of each cache that the op may update in place."""
        names = [formal.rstrip("?") for formal in self.inputs]
        return [(names.index(name), port) for port, name in enumerate(self.updated_inputs) if name]

    def input_name(self, port: int) -> str:
        return self.inputs[min(port, len(self.inputs) - 1)].rstrip("?*")


def select_outputs(attrs: Attrs, outputs: Sequence[Any]) -> list[Any]:
    """Return the `outputs` that the node uses. By default that is only the first."""
    indices = attrs.get(USED_OUTPUTS_ATTRIBUTE, (0,))
    if max(indices) >= len(outputs):
        raise UnsupportedOpError(f"output {max(indices)} is used, but npuflow computes only {len(outputs)}")
    return [outputs[index] for index in indices]


def map_broadcast_axis(inputs: Operands, outputs: Operands, negative_axis: int) -> AxisMap:
    """Return the map of an axis of operands that are aligned at their last axes."""
    input_axes = [
        operand.rank + negative_axis if operand and operand.rank >= -negative_axis else None
        for operand in inputs
    ]
    return AxisMap(input_axes, [output.rank + negative_axis for output in outputs])


def map_unchanged_axis(outputs: Operands, port: int, axis: int, changed: Container[int]) -> AxisMap | None:
    """Return the map of an axis of an op that works along the `changed` axes of its first input only."""
    return None if port or axis in changed else AxisMap([axis], [axis] * len(outputs))


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Invalid(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normalize_axes(axes: Any, rank: int) -> tuple[int, ...]:
    normalized_axes = tuple(normalize_axis(int(axis), rank) for axis in np.ravel(axes))
    if len(set(normalized_axes)) != len(normalized_axes):
        raise Invalid(f"axes {list(normalized_axes)} contain a duplicate")
    return normalized_axes


def replace_axis(shape: Shape, axis: int, *dims: int) -> Shape:
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def read_values(operands: Operands) -> list[Any]:
    """Return the value of each of the constant `operands`, or None for an absent one."""
    return [operand.value if operand else None for operand in operands]


def broadcast_shapes(*shapes: Shape) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise Invalid(
            f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast"
        ) from None


def get_common_dtype(*operands: Operand | None) -> str:
    dtypes = {operand.dtype for operand in operands if operand}
    if len(dtypes) != 1:
        raise Invalid(f"its inputs have different dtypes: {' and '.join(sorted(dtypes))}")
    return dtypes.pop()
