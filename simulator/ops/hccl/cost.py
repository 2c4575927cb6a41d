"""The link model: the time of a collective's transfers, notifies and reductions."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ....data.chips.profiles import Chip
from ....data.chips.topologies import ExpansionCosts, ExpansionMode, Link, load_expansion_costs
from ....data.layouts.collectives import ADJACENT_PEER, Collective, CollectiveKind
from ..cost import Cost
from ..cost.calibration import Basis
from .algorithms import Exchange, compute_operand_sizes, plan_exchanges

ANY_RANK = -1


class Port(NamedTuple):
    """One direction of a link. It carries one transfer at a time."""

    link: str
    source: int  # ANY_RANK for the receiving side of a shared link
    target: int  # ANY_RANK for its sending side


def list_ports(link: Link, source: int, target: int) -> tuple[Port, ...]:
    if link.shared:
        return Port(link.name, source, ANY_RANK), Port(link.name, ANY_RANK, target)
    return (Port(link.name, source, target),)


def compute_transfer_us(link: Link, size: int, kind: CollectiveKind) -> float:
    return size / (link.gbps * link.efficiency.get(kind, 1) * 1e3)


def select_expansion_mode(collective: Collective, family: str) -> ExpansionMode:
    """Return the communicator's mode, or aicpu if the collective is too large for that mode."""
    mode = collective.communicator.expansion_mode
    is_whole = collective.kind == "AllGather" or collective.is_point_to_point
    part_size = collective.nbytes // (1 if is_whole else len(collective.communicator.ranks))
    return "aicpu" if part_size > load_expansion_costs()[mode].max_part_bytes.get(family, part_size) else mode


def _select_representative_rank(collective: Collective) -> int:
    """Return the root, a neighbor of the peer, or the first rank."""
    ranks = collective.communicator.ranks
    if not collective.is_point_to_point:
        return ranks[collective.peer]
    if collective.peer == ADJACENT_PEER:
        return ranks[0 if collective.kind == "Send" else 1 % len(ranks)]
    return ranks[(collective.peer + (-1 if collective.kind == "Send" else 1)) % len(ranks)]


class CollectiveTiming:
    """The costs of one collective, if all its ranks start together and no other collective uses its links.

    A copy out of the communication buffer overlaps with the transfer into it, so only a reduction adds time.
    """

    def __init__(
        self, collective: Collective, family: str, memory_gbps: float, costs: ExpansionCosts
    ) -> None:
        self.topology, self.memory_gbps, self.costs = collective.communicator.topology, memory_gbps, costs
        self.kind: CollectiveKind = collective.kind
        rank = _select_representative_rank(collective)
        self.transfer_us, self.exchange_us, self.sent_bytes = 0.0, 0.0, 0
        bases: set[Basis] = {"calibrated" if family in costs.calibrated_families else "borrowed"}
        for exchange in plan_exchanges(collective, rank):
            self._add_exchange(exchange, rank)
            peers = (peer for peer, _ in (*exchange.sends, *exchange.receives) if peer != rank)
            bases.update(self.topology.find_link(rank, peer).basis for peer in peers)
        self.basis: Basis = next(basis for basis in _BASES_WEAKEST_FIRST if basis in bases)
        peer_count = 1 if collective.is_point_to_point else len(collective.communicator.ranks) - 1
        floor_us = (
            max(costs.floor_us, costs.floor_peer_us.get(self.kind, 0) * peer_count) if peer_count else 0
        )
        self.launch_us = max(0.0, floor_us - self.transfer_us - self.exchange_us)

    def compute_handshake_us(self, rank: int, peers: Sequence[int]) -> float:
        """Return the time of the notifies of one exchange in which `rank` sends to `peers`."""
        latency_us = max(self.topology.find_link(rank, peer).latency_us for peer in peers)
        return self.costs.exchange_us + self.costs.peer_us * len(peers) + 2 * latency_us

    def compute_reduction_us(self, size: int) -> float:
        return size / (self.memory_gbps * 1e3)

    def _add_exchange(self, exchange: Exchange, rank: int) -> None:
        busy_us: defaultdict[Port, float] = defaultdict(float)
        transfers = [(rank, peer, piece.size) for peer, piece in exchange.sends]
        transfers += [(peer, rank, piece.size) for peer, piece in exchange.receives if peer != rank]
        for source, target, size in transfers:
            link = self.topology.find_link(source, target)
            for port in list_ports(link, source, target):
                busy_us[port] += compute_transfer_us(link, size, self.kind)
        if transfers:
            peers = [peer for peer, _ in exchange.sends] or [transfers[-1][0]]
            self.exchange_us += self.compute_handshake_us(rank, peers)
            self.transfer_us += max(busy_us.values())
        if exchange.reduces:
            self.transfer_us += self.compute_reduction_us(
                sum(piece.size for _, piece in exchange.receives[1:])
            )
        self.sent_bytes += sum(piece.size for _, piece in exchange.sends)

    @property
    def total_us(self) -> float:
        return self.launch_us + self.exchange_us + self.transfer_us

    @property
    def bound(self) -> str:
        return "link" if 2 * self.transfer_us > self.total_us else "launch"


_BASES_WEAKEST_FIRST: tuple[Basis, ...] = ("extrapolated", "borrowed", "calibrated")


@lru_cache(maxsize=4096)
def _compute_timing(collective: Collective, family: str, memory_gbps: float) -> CollectiveTiming:
    costs = load_expansion_costs()[select_expansion_mode(collective, family)]
    return CollectiveTiming(collective, family, memory_gbps, costs)


def get_collective_timing(collective: Collective, chip: Chip) -> CollectiveTiming:
    return _compute_timing(collective, chip.family, chip.memory_gbps)


def estimate_collective_cost(collective: Collective, chip: Chip) -> Cost:
    """Return the cost of `collective` as one task, for a rank that is timed without the others."""
    timing = get_collective_timing(collective, chip)
    return Cost(
        launch_us=chip.overheads.kernel + timing.total_us,
        bound=timing.bound,
        bytes=sum(compute_operand_sizes(collective)),
        basis=timing.basis,
    )
