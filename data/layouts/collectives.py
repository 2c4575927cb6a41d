"""The args of an HCCL task: its addresses, and then its description as JSON. The layout is npuflow's own."""

import json
import struct
from functools import cache, lru_cache
from typing import Literal, NamedTuple

from pydantic import NonNegativeInt, PositiveInt, TypeAdapter

from ..chips.topologies import ExpansionMode, Topology, load_topologies
from ..errors import DeviceFaultError, ErrorCode
from ..tensors.dtypes import ONNX_NUMBERS, get_item_size

CollectiveKind = Literal[
    "AllReduce", "AllGather", "ReduceScatter", "AllToAll", "Broadcast", "Reduce", "Send", "Receive"
]
Reduction = Literal["", "sum", "prod", "max", "min"]

WORLD_GROUP = "hccl_world_group"
ADJACENT_PEER = -1
"""The peer of a Send is the next rank of its group, and that of a Receive the previous one."""

HCCL_ARGS_HEAD = struct.Struct("<QQQQ")
"""The addresses of the input, the output and the workspace, and the size of the description."""


class Communicator(NamedTuple):
    name: str
    ranks: tuple[NonNegativeInt, ...]
    topology_name: str
    expansion_mode: ExpansionMode
    buffer_bytes: PositiveInt  # on each of its ranks

    @property
    def topology(self) -> Topology:
        return load_topologies()[self.topology_name]


class Collective(NamedTuple):
    kind: CollectiveKind
    communicator: Communicator
    dtype: str
    element_count: NonNegativeInt  # of the input, or of the output of a Receive
    reduction: Reduction = ""
    peer: int = 0  # the root, destination or source, as an index into the communicator's ranks
    tag: int = 0

    @property
    def nbytes(self) -> int:
        return self.element_count * get_item_size(self.dtype)

    @property
    def is_point_to_point(self) -> bool:
        return self.kind in ("Send", "Receive")

    def resolve_peer(self, index: int) -> int:
        """Return `peer` for the member with `index`."""
        if self.peer != ADJACENT_PEER:
            return self.peer
        return (index + (1 if self.kind == "Send" else -1)) % len(self.communicator.ranks)


def pack_hccl_args(addresses: tuple[int, int, int], collective: Collective) -> bytes:
    description = json.dumps(collective, separators=(",", ":")).encode()
    return HCCL_ARGS_HEAD.pack(*addresses, len(description)) + description


@cache
def _create_adapter() -> TypeAdapter[Collective]:
    return TypeAdapter(Collective)


@lru_cache(maxsize=1024)
def unpack_collective(description: bytes) -> Collective:
    try:
        collective = _create_adapter().validate_json(description)
    except ValueError as error:
        raise DeviceFaultError(ErrorCode.BAD_TASK, "the description in its HCCL args is corrupt") from error
    communicator = collective.communicator
    if (
        collective.dtype not in ONNX_NUMBERS
        or communicator.topology_name not in load_topologies()
        or not ADJACENT_PEER <= collective.peer < len(communicator.ranks)
        or len(set(communicator.ranks)) < max(1, len(communicator.ranks))
        or communicator.buffer_bytes < 1 << 20
    ):
        message = "its HCCL args have an invalid dtype, topology, peer, rank list or buffer size"
        raise DeviceFaultError(ErrorCode.BAD_TASK, message)
    return collective
