"""Applies a work rule to a kernel call, and provides the parts that the library's rules share."""

import re
from collections.abc import Callable
from math import prod
from typing import Any

from ....data.errors import ErrorCode, InvalidInputError
from ....data.tensors.formats import FRACTAL, FRACTAL_Z, NC1HWC0, Shape
from ..base import Invalid
from ..kernel.workload import BUFFER_BLOCK_BYTES
from ..work import (
    CUBE_KINDS,
    KernelCall,
    Product,
    StoredTensor,
    Work,
    WorkClass,
    count_vector_cycles,
    find_largest,
    make_stored_tensor,
    sum_bytes,
    sum_transcendental_passes,
)

FLOAT32_CUBE_PASSES = 4  # a quarter of the float16 rate
HF32_CUBE_PASSES = 2  # convolutions round float32 operands to HF32 by default
MIN_BROADCAST_ROW = 256  # elements; a shorter broadcast row is first repeated to this length
# A kernel with this many passes computes in float32 for any dtype, so a wide operand adds few cycles.
MIN_WIDENING_PASSES, WIDE_OPERAND_FACTOR = 6, 0.65
_WIDENING_KINDS = ("elementwise", "composite", "norm")
_KINDS_WITH_EMPTY_OPERANDS = ("fill", "collective", "slice")
_SCALAR_INPUTS = (make_stored_tensor((), "float32"),)


def _compute_transcendental_share(op: WorkClass) -> float:
    own_passes = 0 if op.kind in CUBE_KINDS else op.passes
    passes = op.fused_transcendental_passes
    if op.kind == "elementwise":
        passes += sum_transcendental_passes([own_passes])
    return passes and min(1, passes / (own_passes + op.fused_passes))


def describe_call(call: KernelCall, describe: Callable[[KernelCall], Work] | None = None) -> Work:
    """Return the work of `call`, by the rule `describe` or else by that of its work class.

    The rule gets at least one input and no empty operand. Raises `unpriced_op` if it rejects the operands.
    """
    work_class, inputs, outputs, attrs = call
    if not inputs and not outputs and not attrs.get("message_bytes"):
        raise InvalidInputError(ErrorCode.UNPRICED_OP, "no operands were recorded")
    if not inputs or 0 in [tensor.size for tensor in inputs + outputs]:
        inputs, outputs = (tuple([tensor for tensor in side if tensor.size]) for side in (inputs, outputs))
        call = KernelCall(work_class, inputs or _SCALAR_INPUTS, outputs, attrs)
        if work_class.kind not in _KINDS_WITH_EMPTY_OPERANDS:
            # An empty operand leaves no product to compute and no window to slide.
            call = call.with_variant(kind="elementwise", describe=describe_elementwise)
    try:
        work = (describe or call.op.describe)(call)
    except Invalid as error:
        raise InvalidInputError(ErrorCode.UNPRICED_OP, str(error)) from error
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        message = f"its operands or attributes are invalid for a {work_class.kind} op"
        raise InvalidInputError(ErrorCode.UNPRICED_OP, message) from error
    work = work._replace(
        operands=len(inputs) + max(1, len(outputs)),
        transcendental=work.vector * _compute_transcendental_share(work_class),
    )
    if kernels := attrs.get("kernels"):
        return work._replace(launches=max(1, sum(map(int, re.findall(r"\*(\d{1,4})", str(kernels))))))
    return work


def describe_streaming(
    call: KernelCall, main: StoredTensor, element_count: float, run_length: float = 0, **fields: Any
) -> Work:
    """Return the work of a kernel that reads or writes each operand once, with `fields` replaced.

    Its passes cover `element_count` elements. A contiguous segment has `run_length` elements of `main`.
    """
    cycles = count_vector_cycles(call.op.passes + call.op.fused_passes, element_count, main.width, main.dtype)
    is_wide = main.dtype in ("float32", "bfloat16")
    if is_wide and call.op.passes >= MIN_WIDENING_PASSES and call.op.kind in _WIDENING_KINDS:
        cycles *= WIDE_OPERAND_FACTOR
    work = Work(
        call.op,
        read=sum_bytes(call.inputs),
        written=sum_bytes(call.outputs) if call.outputs else main.nbytes,
        width=main.width,
        vector=cycles,
        runs=main.size / run_length if run_length else 0,
        run_bytes=run_length * main.width,
        span=main.nbytes,
    )
    return work._replace(**fields) if fields else work


def describe_movement(call: KernelCall, main: StoredTensor, run_length: float = 0, **fields: Any) -> Work:
    """Like `describe_streaming`, for a kernel that moves the elements of `main` and so never widens them."""
    cycles = count_vector_cycles(call.op.passes + call.op.fused_passes, main.size, min(main.width, 4))
    work = describe_streaming(call, main, main.size, run_length, vector=cycles, **fields)
    # A segment that is shorter than a buffer block still takes a transfer of its own.
    return work._replace(bursts=work.runs) if work.run_bytes < BUFFER_BLOCK_BYTES else work


def describe_product(
    call: KernelCall, main: StoredTensor, product: Product, weight_bytes: float, features: tuple[float, ...]
) -> Work:
    """Return the work of a cube kernel that computes `product` in the dtype of `main`."""
    result_size = product.batch * product.m * product.n
    float32_passes = HF32_CUBE_PASSES if "conv" in call.op.kind else FLOAT32_CUBE_PASSES
    return Work(
        call.op,
        read=sum_bytes(call.inputs),
        written=sum_bytes(call.outputs) or result_size * max(2, main.width),
        width=main.width,
        vector=count_vector_cycles(call.op.fused_passes, result_size, 2),
        weights=weight_bytes,
        product=product,
        cube_passes=1 if main.width < 4 else float32_passes,
        features=features,
    )


def get_nonscalar_shape(tensor: StoredTensor) -> Shape:
    return tensor.shape or (1,)


def count_float32_cycles(call: KernelCall, main: StoredTensor) -> float:
    """Return the vector cycles of a kernel that casts each narrow operand of `main`'s size to float32."""
    cast_count = sum([tensor.size == main.size and tensor.width < 4 for tensor in call.inputs + call.outputs])
    return count_vector_cycles(call.op.passes + call.op.fused_passes + cast_count, main.size, 4)


def mark_parameters_uncached(work: Work, main: StoredTensor) -> Work:
    """Filters, and float32 vectors and matrices, are usually trained parameters, which are not in L2."""
    is_dense = main.dtype == "float32" and len(main.shape) <= 2 and min(get_nonscalar_shape(main)) > FRACTAL
    return work._replace(weights=work.read) if is_dense or main.format == FRACTAL_Z else work


def _compute_broadcast_run(full_shape: Shape, input_shape: Shape) -> int:
    """Return the size of the trailing axes of `full_shape` that are either all broadcast or all not."""
    run_length, is_broadcast = 1, None
    padded_dims = (*reversed(input_shape), *(1,) * len(full_shape))
    for full_dim, input_dim in zip(reversed(full_shape), padded_dims, strict=False):
        if full_dim > 1:
            if is_broadcast is not None and is_broadcast != (input_dim == 1):
                break
            run_length, is_broadcast = run_length * full_dim, input_dim == 1
    return run_length


def describe_elementwise(call: KernelCall) -> Work:
    """The rule of elementwise ops, and of every vector op that has no rule of its own."""
    main = find_largest(call.inputs + call.outputs)
    row_length, run_length = get_nonscalar_shape(main)[-1], 0
    for tensor in call.inputs:
        if tensor.dtype == "uint8":  # a bit mask
            if 8 * tensor.size == main.size and call.op.name == "ReluGrad":
                call = call.with_variant(name="MaskedReluGrad")
        elif 1 < tensor.size < main.size:
            if main.format == NC1HWC0 and len(main.shape) > 2:
                input_run = prod(main.shape[2:])  # one instruction applies a C0 block to a whole feature map
            else:
                input_run = _compute_broadcast_run(main.shape, tensor.shape)
            if input_run == tensor.size and row_length == get_nonscalar_shape(tensor)[-1] > 1:
                input_run = max(input_run, MIN_BROADCAST_ROW)
            run_length = min(run_length or input_run, input_run)
    full_input_count = sum([tensor.size == main.size for tensor in call.inputs])
    work = describe_streaming(call, main, main.size, run_length, features=(full_input_count, row_length))
    # Each further full-size input takes as long as the first.
    extra_passes = (full_input_count - 1) * (2 if call.op.name == "Sum" else 1)
    extra_cycles = count_vector_cycles(extra_passes, main.size, 4 if main.dtype == "bfloat16" else main.width)
    return mark_parameters_uncached(work._replace(vector=work.vector + max(0, extra_cycles)), main)
