"""Expands the `hccl` tasks of one rank into copies, reducing copies and notifies, as HCCL does at load.

In each exchange, a receiver first tells its senders that their slots in its buffer are free. Each sender then
copies to its slot and says that it is done. The receiver copies or reduces from the slots, in a fixed order.
"""

from collections.abc import Iterator
from functools import lru_cache

from ...data.layouts.collectives import Collective
from ...data.tables.base import NONE
from ...data.tables.cluster import CollectiveTask
from ..ops.hccl.algorithms import Exchange, compute_slot_size, plan_exchanges


def _mark_concurrent(tasks: list[CollectiveTask]) -> list[CollectiveTask]:
    return [*tasks[:1], *(task._replace(concurrent=True) for task in tasks[1:])]


def _expand_exchange(exchange: Exchange, rank: int, slot_size: int) -> Iterator[CollectiveTask]:
    slots = {member: index * slot_size for index, member in enumerate(exchange.members)}
    senders = [peer for peer, _ in exchange.receives if peer != rank]
    receivers = [peer for peer, _ in exchange.sends]
    sends = [
        CollectiveTask(
            NONE, "send", peer, False, "", piece.operand, piece.offset, "buffer", slots[rank], piece.size
        )
        for peer, piece in exchange.sends
    ]
    yield from _mark_concurrent([CollectiveTask(NONE, "record", peer, notify="ready") for peer in senders])
    yield from _mark_concurrent([CollectiveTask(NONE, "wait", peer, notify="ready") for peer in receivers])
    yield from _mark_concurrent(sends)
    yield from _mark_concurrent([CollectiveTask(NONE, "record", peer, notify="done") for peer in receivers])
    yield from _mark_concurrent([CollectiveTask(NONE, "wait", peer, notify="done") for peer in senders])
    copies = []
    for index, (peer, piece) in enumerate(exchange.receives):
        region, offset = exchange.own_piece[:2] if peer == rank else ("buffer", slots[peer])
        if piece.size and (region, offset) != piece[:2]:
            kind = "reduce" if exchange.reduces and index else "copy"
            copies.append(CollectiveTask(NONE, kind, peer, False, "", region, offset, *piece))
    yield from copies if exchange.reduces else _mark_concurrent(copies)


@lru_cache(maxsize=1024)
def expand_collective(collective: Collective, rank: int) -> tuple[CollectiveTask, ...]:
    """Return the tasks of `rank`, which must be a member. Their `task` column is NONE."""
    return tuple(
        task
        for exchange in plan_exchanges(collective, rank)
        for task in _expand_exchange(
            exchange, rank, compute_slot_size(collective.communicator, len(exchange.members))
        )
    )
