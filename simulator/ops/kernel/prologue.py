"""A cube op that applies another op, its prologue, to its first input while it loads that input."""

from functools import cache
from typing import Any

import numpy as np

from ....data.tensors.dtypes import is_float, to_numpy_dtype
from ....data.tensors.float16_cast import cast_array
from ..base import Attrs, Formats, Op, Operand, Operands
from ..work import KernelCall, Product, Work, make_stored_tensor

PROLOGUE_ATTRIBUTE = "_prologue"
"""On the head step of a kernel: the prologue's op name and attributes."""


class PrologueOp(Op):
    """Has the name and the properties of `head`. The prologue's result exists only in L1."""

    def __init__(self, head: Op, prologue: Op) -> None:
        for name in Op.__annotations__.keys() | vars(Op).keys():
            if not name.startswith("_") and name != "is_pure" and not callable(getattr(head, name)):
                setattr(self, name, getattr(head, name))
        self.head, self.prologue = head, prologue
        self.preserves_rank_and_dtype, self.fuses_vector_steps = False, False

    def _infer_prologue(self, attrs: Attrs, source: Operand) -> tuple[str, Operand]:
        """Return the format that the prologue reads, and its result."""
        prologue_attrs = attrs[PROLOGUE_ATTRIBUTE][1]
        result = self.prologue.infer(prologue_attrs, source)[0]
        formats = self.prologue.formats(prologue_attrs, [source], result, False)
        return formats.inputs[0], result._replace(format=formats.outputs[0])

    def select_cube_inputs(self, attrs: Attrs, inputs: Operands) -> Operands:
        return [self._infer_prologue(attrs, inputs[0])[1], *inputs[1:]]

    def infer(self, attrs: Attrs, *inputs: Any, **_: Any) -> list[Operand]:
        first, *others = self.select_cube_inputs(attrs, inputs)
        # Shape rules may be given the model's float dtype instead of that of the precision mode.
        first = first._replace(dtype=others[0].dtype) if is_float(first.dtype) else first
        return self.head.infer(attrs, first, *others)

    def formats(self, attrs: Attrs, inputs: Operands, output: Operand, cube_reads_nd: bool) -> Formats:
        formats = self.head.formats(attrs, self.select_cube_inputs(attrs, inputs), output, cube_reads_nd)
        return formats._replace(inputs=(self._infer_prologue(attrs, inputs[0])[0], *formats.inputs[1:]))

    def sliceable(self, attrs: Attrs, inputs: Operands, output: Operand) -> tuple[int, ...]:
        return self.head.sliceable(attrs, self.select_cube_inputs(attrs, inputs), output)

    def product(self, attrs: Attrs, inputs: Operands, output: Operand) -> Product:
        """A core loads the prologue's input, so the growth to its result counts as expansion."""
        cube_inputs = self.select_cube_inputs(attrs, inputs)
        product = self.head.product(attrs, cube_inputs, output)
        growth = max(1.0, cube_inputs[0].nbytes / inputs[0].nbytes)
        return product._replace(expansion=product.expansion * growth)

    def compute(self, attrs: Attrs, source: np.ndarray, *others: Any, **_: Any) -> Any:
        dtype = self._infer_prologue(attrs, Operand(source.shape, source.dtype.name))[1].dtype
        result = self.prologue.compute(attrs[PROLOGUE_ATTRIBUTE][1], source)
        rounded = cast_array(cast_array(result, to_numpy_dtype(dtype)), result.dtype)
        return self.head.compute(attrs, rounded, *others)

    def describe_work(self, call: KernelCall) -> Work:
        source, *others = call.inputs
        result = self._infer_prologue(call.attrs, Operand(source.shape, source.dtype))[1]
        stored = make_stored_tensor(result.storage_shape, result.dtype, result.format)
        work = self.head.describe_work(call._replace(inputs=(stored, *others)))
        return work.with_aipp(source, stored)


@cache
def attach_prologue(head: Op, prologue: Op) -> Op:
    return PrologueOp(head, prologue)
