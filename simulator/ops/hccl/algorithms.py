"""Decomposes one rank's part of a collective into exchanges with its peers.

Within a server, every rank exchanges with all others at once, as in HCCL's mesh algorithm. A group with
equal parts in several servers has one such stage inside each server and one between the servers.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from ....data.layouts.collectives import Collective, Communicator
from ....data.tensors.dtypes import get_item_size

_SLOT_ALIGNMENT = 32
# A small AllReduce sends its whole input to every peer, in one exchange. Both limits are inferred from times.
_MAX_ONE_SHOT_BYTES, _MAX_ONE_SHOT_TOTAL_BYTES = 256 << 10, 2 << 20


class Piece(NamedTuple):
    """A byte range of one of the collective's operands."""

    operand: Literal["input", "output", "workspace"]
    offset: int
    size: int

    def slice_bytes(self, start: int, size: int) -> Piece:
        start = min(start, self.size)
        return Piece(self.operand, self.offset + start, min(size, self.size - start))


class Exchange(NamedTuple):
    """The rank sends each piece of `sends` to its peer, and then fills each piece of `receives` in order.

    A receive from the rank itself takes `own_piece`. A receive into a piece that is already filled reduces.
    """

    members: tuple[int, ...]  # the ranks that take part; each has one slot in the buffer of every other
    sends: Sequence[tuple[int, Piece]]
    receives: Sequence[tuple[int, Piece]]
    own_piece: Piece = Piece("input", 0, 0)
    reduces: bool = False


def _split_piece(piece: Piece, count: int, item_size: int) -> list[Piece]:
    part_size = -(-piece.size // (item_size * count)) * item_size
    return [piece.slice_bytes(index * part_size, part_size) for index in range(count)]


def _split_by_server(communicator: Communicator) -> list[tuple[int, ...]]:
    """Return the ranks by server, or as one part if the servers do not have equal, consecutive parts."""
    server_size = communicator.topology.server_size
    parts = [tuple(ranks) for _, ranks in groupby(communicator.ranks, lambda rank: rank // server_size)]
    return parts if {len(part) for part in parts} == {len(parts[0])} != {1} else [communicator.ranks]


def compute_workspace_size(collective: Collective) -> int:
    """A ReduceScatter over several servers keeps the partial sums of its own server."""
    servers = _split_by_server(collective.communicator)
    return collective.nbytes // len(servers[0]) if collective.kind == "ReduceScatter" and servers[1:] else 0


def compute_operand_sizes(collective: Collective) -> tuple[int, int, int]:
    """Return the bytes of the input, the output and the workspace."""
    size, rank_count = collective.nbytes, len(collective.communicator.ranks)
    output_size = {"AllGather": size * rank_count, "ReduceScatter": size // rank_count}.get(collective.kind)
    return (
        0 if collective.kind == "Receive" else size,
        size if output_size is None else output_size,
        compute_workspace_size(collective),
    )


def compute_slot_size(communicator: Communicator, member_count: int) -> int:
    return communicator.buffer_bytes // member_count // _SLOT_ALIGNMENT * _SLOT_ALIGNMENT


class _Planner:
    def __init__(self, collective: Collective, rank: int) -> None:
        self.collective, self.rank, self.ranks = collective, rank, collective.communicator.ranks
        self.item_size = get_item_size(collective.dtype)
        input_size, output_size, workspace_size = compute_operand_sizes(collective)
        self.input, self.output = Piece("input", 0, input_size), Piece("output", 0, output_size)
        self.workspace = Piece("workspace", 0, workspace_size)
        self.servers = _split_by_server(collective.communicator)
        self.local_ranks = next(server for server in self.servers if rank in server)
        self.local_index = self.local_ranks.index(rank)
        self.remote_ranks = tuple(server[self.local_index] for server in self.servers)

    def _split_by_member(self, piece: Piece, members: Sequence[int]) -> list[Piece]:
        return _split_piece(piece, len(members), self.item_size)

    def _create_exchange(
        self, members: tuple[int, ...], sources: list[Piece], targets: list[Piece], reduces: bool = False
    ) -> Exchange:
        """Send `sources[i]` to member i, and receive `targets[i]` from it."""
        index = members.index(self.rank)
        # In this order the ranks form disjoint pairs at each step, so they do not compete for one port.
        order = sorted(range(len(members)), key=index.__xor__)[1:]
        receives = list(zip(members, targets, strict=True))
        if sources[index] == targets[index]:  # a reduction in place must start from the rank's own part
            receives.insert(0, receives.pop(index))
        sends = [(members[other], sources[other]) for other in order]
        return Exchange(members, sends, receives, sources[index], reduces)

    def _create_reduction(self, members: tuple[int, ...], sources: list[Piece], target: Piece) -> Exchange:
        return self._create_exchange(members, sources, [target] * len(members), reduces=True)

    def _create_gather(self, members: tuple[int, ...], source: Piece, targets: list[Piece]) -> Exchange:
        return self._create_exchange(members, [source] * len(members), targets)

    def plan_all_reduce(self) -> Iterator[Exchange]:
        local_ranks, remote_ranks = self.local_ranks, self.remote_ranks
        max_size = min(_MAX_ONE_SHOT_BYTES, _MAX_ONE_SHOT_TOTAL_BYTES // len(self.ranks))
        if len(remote_ranks) == 1 and self.input.size <= max_size:
            yield self._create_reduction(self.ranks, [self.input] * len(self.ranks), self.output)
            return
        shards = self._split_by_member(self.output, local_ranks)
        shard = shards[self.local_index]
        yield self._create_reduction(local_ranks, self._split_by_member(self.input, local_ranks), shard)
        if len(remote_ranks) > 1:
            parts = self._split_by_member(shard, remote_ranks)
            part = parts[remote_ranks.index(self.rank)]
            yield self._create_reduction(remote_ranks, parts, part)
            yield self._create_gather(remote_ranks, part, parts)
        yield self._create_gather(local_ranks, shard, shards)

    def _split_blocks(self, piece: Piece) -> list[list[Piece]]:
        """Return each rank's block of `piece`, by server."""
        return [
            self._split_by_member(part, self.local_ranks)
            for part in self._split_by_member(piece, self.remote_ranks)
        ]

    def plan_all_gather(self) -> Iterator[Exchange]:
        blocks = self._split_blocks(self.output)
        if len(blocks) == 1:
            yield self._create_gather(self.ranks, self.input, blocks[0])
            return
        yield self._create_gather(self.remote_ranks, self.input, [row[self.local_index] for row in blocks])
        yield from (self._create_gather(self.local_ranks, row[self.local_index], row) for row in blocks)

    def plan_reduce_scatter(self) -> Iterator[Exchange]:
        blocks = self._split_blocks(self.input)
        if len(blocks) == 1:
            yield self._create_reduction(self.ranks, blocks[0], self.output)
            return
        sums = self._split_by_member(self.workspace, self.remote_ranks)
        for row, partial_sum in zip(blocks, sums, strict=True):
            yield self._create_reduction(self.local_ranks, row, partial_sum)
        yield self._create_reduction(self.remote_ranks, sums, self.output)

    def plan_all_to_all(self) -> Iterator[Exchange]:
        ranks = self.ranks
        yield self._create_exchange(
            ranks, self._split_by_member(self.input, ranks), self._split_by_member(self.output, ranks)
        )

    def plan_broadcast(self) -> Iterator[Exchange]:
        """The root scatters its input, and then all ranks gather the parts."""
        ranks, root = self.ranks, self.ranks[self.collective.peer]
        sources, parts = self._split_by_member(self.input, ranks), self._split_by_member(self.output, ranks)
        index = ranks.index(self.rank)
        sends = [pair for pair in zip(ranks, sources, strict=True) if self.rank == root != pair[0]]
        yield Exchange(ranks, sends, [(root, parts[index])], sources[index])
        yield self._create_gather(ranks, parts[index], parts)

    def plan_reduce(self) -> Iterator[Exchange]:
        """The ranks other than the root return their own input."""
        root = self.ranks[self.collective.peer]
        sends, sources = ([], self.ranks) if self.rank == root else ([(root, self.input)], [self.rank])
        yield Exchange(self.ranks, sends, [(rank, self.output) for rank in sources], self.input, reduces=True)

    def _get_peer(self) -> int:
        return self.ranks[self.collective.resolve_peer(self.ranks.index(self.rank))]

    def plan_send(self) -> Iterator[Exchange]:
        peer = self._get_peer()
        yield Exchange((self.rank, peer), [(peer, self.input)], [(self.rank, self.output)], self.input)

    def plan_receive(self) -> Iterator[Exchange]:
        peer = self._get_peer()
        yield Exchange((peer, self.rank), [], [(peer, self.output)])


_ALGORITHMS = {
    "AllReduce": _Planner.plan_all_reduce,
    "AllGather": _Planner.plan_all_gather,
    "ReduceScatter": _Planner.plan_reduce_scatter,
    "AllToAll": _Planner.plan_all_to_all,
    "Broadcast": _Planner.plan_broadcast,
    "Reduce": _Planner.plan_reduce,
    "Send": _Planner.plan_send,
    "Receive": _Planner.plan_receive,
}


def _slice_pieces(pairs: Sequence[tuple[int, Piece]], start: int, size: int) -> list[tuple[int, Piece]]:
    """An empty piece stays in the first round, so that its two ranks still synchronize."""
    return [
        (peer, piece.slice_bytes(start, size)) for peer, piece in pairs if not start or piece.size > start
    ]


def plan_exchanges(collective: Collective, rank: int) -> Iterator[Exchange]:
    """Yield the exchanges of `rank` in order. One whose pieces exceed their slots takes several rounds."""
    for exchange in _ALGORITHMS[collective.kind](_Planner(collective, rank)):
        slot_size = compute_slot_size(collective.communicator, len(exchange.members))
        largest_size = max(piece.size for _, piece in (*exchange.sends, *exchange.receives))
        for start in range(0, largest_size or 1, slot_size):
            yield exchange._replace(
                sends=_slice_pieces(exchange.sends, start, slot_size),
                receives=_slice_pieces(exchange.receives, start, slot_size),
                own_piece=exchange.own_piece.slice_bytes(start, slot_size),
            )
