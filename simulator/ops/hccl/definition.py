"""The base class of the collective ops, and the validation of their attributes for a cluster."""

from typing import Any, get_args

import numpy as np

from ....data.layouts.collectives import (
    ADJACENT_PEER,
    Collective,
    CollectiveKind,
    Communicator,
    Reduction,
)
from ..attributes import read_attribute, read_list
from ..base import Attrs, Invalid, Op, Operands, UnsupportedOpError
from ..kernel.definition import Kernel

BINDING_ATTRIBUTE = "_collective"
"""The communicator, reduction, peer and tag. A collective without it is in a group of one rank."""

_GROUP_ATTRIBUTES = ("group", "group_ranks", "rank_size")
_IGNORED_ATTRIBUTES = ("fusion", "fusion_id")  # the vendor's hints for merging adjacent collectives
_PEER_ATTRIBUTES = {
    "Broadcast": "root_rank",
    "Reduce": "root_rank",
    "Send": "dest_rank",
    "Receive": "src_rank",
}


class CollectiveOp(Op):
    unit = "collective"
    passes = 0
    attributes: tuple[str, ...] = ()  # besides those of the group

    def __init__(self, kind: CollectiveKind, timed_as: str, *attributes: str, name: str = "") -> None:
        self.kind: CollectiveKind = kind
        self.name, self.timed_as, self.attributes = name or f"Hcom{kind}", timed_as, attributes
        self.is_all_reduce = kind == "AllReduce"

    def compute(self, attrs: Attrs, x: np.ndarray) -> np.ndarray:
        """In a group of one rank, it returns its input. A cluster runs copies instead."""
        return x

    def bind_attributes(self, attrs: Attrs, world: Communicator) -> Attrs:
        """Return `attrs` with `BINDING_ATTRIBUTE`, for a cluster whose ranks are all in `world`."""
        known_names = (*_GROUP_ATTRIBUTES, *self.attributes, *_IGNORED_ATTRIBUTES)
        for name, value in attrs.items():
            if name not in known_names and (name, value) != ("axis", 0):
                cause = "it works on axis 0 only" if name == "axis" else f"it has {', '.join(known_names)}"
                raise UnsupportedOpError(f"attribute {name!r} is not supported; {cause}")
        ranks = tuple(read_list(attrs, "group_ranks", int, list(world.ranks)))
        if not ranks or len(set(ranks)) < len(ranks) or not set(ranks) <= set(world.ranks):
            expected = f"distinct ranks from 0 to {len(world.ranks) - 1}"
            raise Invalid(f"attribute 'group_ranks' is {list(ranks)}, expected {expected}")
        if (rank_size := read_attribute(attrs, "rank_size", int, len(ranks))) != len(ranks):
            raise Invalid(f"attribute 'rank_size' is {rank_size}, but its group has {len(ranks)} ranks")
        communicator = world._replace(name=read_attribute(attrs, "group", str, world.name), ranks=ranks)
        tag = read_attribute(attrs, "sr_tag", int, 0)
        binding = [communicator, self._read_reduction(attrs), self._read_peer(attrs, len(ranks)), tag]
        return attrs | {BINDING_ATTRIBUTE: binding}

    def _read_reduction(self, attrs: Attrs) -> str:
        if "reduction" not in self.attributes:
            return ""
        reduction, choices = read_attribute(attrs, "reduction", str, "sum"), get_args(Reduction)[1:]
        if reduction.lower() not in choices:
            raise Invalid(f"attribute 'reduction' is {reduction!r}, expected one of {', '.join(choices)}")
        return reduction.lower()

    def _read_peer(self, attrs: Attrs, rank_count: int) -> int:
        name = _PEER_ATTRIBUTES.get(self.kind, "")
        if name not in attrs:
            return ADJACENT_PEER if self.kind in ("Send", "Receive") else 0
        if not 0 <= (peer := read_attribute(attrs, name, int)) < rank_count:
            expected = f"an index from 0 to {rank_count - 1} into the ranks of its group"
            raise Invalid(f"attribute {name!r} is {peer}, expected {expected}")
        return peer


def get_communicator(attrs: Attrs) -> Communicator | None:
    """Return the communicator of a node of a cluster's model, or None for any other node."""
    if BINDING_ATTRIBUTE not in attrs:
        return None
    name, ranks, *options = attrs[BINDING_ATTRIBUTE][0]
    return Communicator(name, tuple(ranks), *options)


def describe_collective(kernel: Kernel, operands: Operands) -> Collective | None:
    """`operands` are the kernel's inputs, and then its output."""
    op: Any = kernel.head
    if not (communicator := get_communicator(kernel.attrs)):
        return None
    operand = operands[-1 if op.kind == "Receive" else 0]
    return Collective(
        op.kind, communicator, operand.dtype, operand.size, *kernel.attrs[BINDING_ATTRIBUTE][1:]
    )
