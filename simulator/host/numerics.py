"""Chooses how the device computes the kernels of a plan."""

from math import prod
from random import Random

from ...data.chips.profiles import Chip
from ...data.tables.graph import Tensor
from ..device.memory import Memory
from ..device.operations import NumericState
from .graph import HostGraph

MIN_TRACED_ELEMENTS = 1 << 20  # NumPy computes a smaller plan in a few milliseconds


def create_numeric_state(
    graph: HostGraph, memory: Memory, chip: Chip, rng: Random | None = None
) -> NumericState:
    """The choice depends only on the plan, so that every run of a plan gives the same bits."""
    shapes = graph.tables.read_column(Tensor, "shape")
    if sum(abs(prod(shape)) for shape in shapes) < MIN_TRACED_ELEMENTS:  # a dynamic dimension counts as 1
        return NumericState(memory, chip, rng)
    from ..device.traced_kernels import KernelBinder

    return NumericState(memory, chip, rng, binder=KernelBinder(memory))
