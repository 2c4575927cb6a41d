"""The tables of a cluster's run."""

from typing import Literal, NamedTuple

from .base import NONE, declare_table

Region = Literal["", "input", "output", "workspace", "buffer"]


@declare_table("collective_tasks")
class CollectiveTask(NamedTuple):
    """One rank's `hccl` tasks, expanded. The rows of one `task` run in order.

    A `send` copies to the communication buffer of `peer`. A `copy` or `reduce` is local; from the buffer, it
    takes what `peer` sent. A `record` raises the `notify` at `peer`, and a `wait` clears that from `peer`.
    """

    task: int
    kind: Literal["record", "wait", "send", "copy", "reduce"]
    peer: int
    concurrent: bool = False  # it starts together with the previous row
    notify: Literal["", "ready", "done"] = ""
    source: Region = ""
    source_offset: int = 0
    target: Region = ""
    target_offset: int = 0
    bytes: int = 0


@declare_table("transfers")
class Transfer(NamedTuple):
    """One copy over a link. The time from `start_us` includes the notifies and the wait for the link."""

    rank: int
    peer: int
    link: str
    bytes: int
    start_us: float
    end_us: float
    link_us: float  # for which it occupies the link
    task: int = NONE
    name: str = ""


@declare_table("rank_models")
class RankModel(NamedTuple):
    rank: int
    first_rank: int  # the lowest rank that was compiled from the same model, weights and shapes


@declare_table("rank_timeline")
class RankSpan(NamedTuple):
    """The `timeline` tables of all ranks. A collective is one row, from its start on that rank."""

    rank: int
    task: int
    context: int
    stream: int
    node: int
    name: str
    op: str
    unit: str
    start_us: float
    end_us: float
    block_dim: int
    bound: str
    macs: int
    bytes: int
    critical: bool
    basis: str = ""
