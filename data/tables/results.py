"""The tables that `simulate` writes."""

from typing import Literal, NamedTuple

from .base import declare_table

HOST_STREAM = -1
InputSource = Literal["none", "given", "zero", "random"]


@declare_table("timeline")
class Span(NamedTuple):
    """One run of a task or a context. `context` is -1 for a stream task, and `stream` is -1 on the host."""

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
    bound: str  # its bottleneck without contention
    macs: int
    bytes: int
    critical: bool  # on the critical path
    basis: str = ""  # of its time: calibrated, borrowed or extrapolated


@declare_table("outcome")
class Outcome(NamedTuple):
    """One row. `ended` is false if there is no latency: the run hung or faulted, or timing was skipped."""

    ended: bool
    latency_us: float
    memory_bytes: int
    inputs: InputSource
    peak_live_bytes: int = 0  # set if it depends on the run, as with dynamic shapes
    critical_path_us: float = 0.0  # this and `resource_us` are lower bounds for any schedule
    resource_us: float = 0.0


@declare_table("outputs")
class Output(NamedTuple):
    name: str
    path: str  # relative to the run directory


@declare_table("host_copies")
class HostCopy(NamedTuple):
    """An input or output of the timed run. Run directories of release 0.1.0 have no such table."""

    direction: Literal["input", "output"]
    name: str
    shape: tuple[int, ...]
    bytes: int  # -1 if unknown


@declare_table("allocations")
class Allocation(NamedTuple):
    """A block from the host's pools, from the device's first access to its last. Optional."""

    buffer: int  # -1 for a workspace that is sized at launch
    offset: int
    size: int
    start_us: float
    end_us: float
    first_node: int  # -1 for the caller
    last_node: int


@declare_table("launches")
class HostLaunch(NamedTuple):
    """Args that the dynamic executor built, as the device received them."""

    task: int
    node: int
    address: int
    host_inputs: int
    descriptor: bytes  # rtArgsEx_t or rtAicpuArgsEx_t; its pointers into host memory are 0
    relocations: bytes  # the host input table, then the kernel offset table
    data: bytes
