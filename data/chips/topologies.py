"""The links between devices, and the fixed costs of HCCL's expansion modes."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..errors import ErrorCode, InvalidInputError

ExpansionMode = Literal["host", "graph", "aicpu", "aiv"]


class Link(NamedTuple):
    name: str
    gbps: float  # of payload, in one direction
    span: int = 0  # it connects the ranks within each aligned block of this size; 0 means all ranks
    shared: bool = False  # one port per device serves all peers
    between_servers: bool = False
    latency_us: float = 0  # of one notify, in addition to the costs of the expansion mode
    basis: Literal["calibrated", "borrowed", "extrapolated"] = "extrapolated"
    efficiency: dict[str, float] = {}  # by kind of collective, if not 1  # noqa: RUF012


class Topology(NamedTuple):
    name: str
    families: tuple[str, ...]
    expansion_modes: tuple[ExpansionMode, ...]
    links: tuple[Link, ...]

    @property
    def server_size(self) -> int:
        """The number of ranks that reach each other without a link between servers."""
        return max(link.span for link in self.links if not link.between_servers)

    def find_link(self, source: int, target: int) -> Link:
        return next(
            link for link in self.links if not link.span or source // link.span == target // link.span
        )


class ExpansionCosts(NamedTuple):
    exchange_us: float
    peer_us: float = 0
    floor_us: float = 0
    floor_peer_us: dict[str, float] = {}  # by kind of collective  # noqa: RUF012
    calibrated_families: tuple[str, ...] = ()
    max_part_bytes: dict[str, int] = {}  # by family  # noqa: RUF012


@cache
def _read_file() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


@cache
def load_topologies() -> dict[str, Topology]:
    return {
        name: Topology(
            name,
            tuple(fields["families"]),
            tuple(fields["expansion_modes"]),
            tuple(Link(**link) for link in fields["links"]),
        )
        for name, fields in _read_file()["topologies"].items()
    }


@cache
def load_expansion_costs() -> dict[ExpansionMode, ExpansionCosts]:
    return {name: ExpansionCosts(**fields) for name, fields in _read_file()["expansion_modes"].items()}


def resolve_topology(
    family: str, name: str | None, expansion_mode: ExpansionMode | None
) -> tuple[Topology, ExpansionMode]:
    """Return the topology `name` and `expansion_mode`, or for None the default of the chip `family`."""
    topologies = {key: topology for key, topology in load_topologies().items() if family in topology.families}
    topology = topologies.get(name.lower()) if name else next(iter(topologies.values()), None)
    if topology is None:
        message = f"--topology {name!r} is not a topology of {family} chips."
        raise InvalidInputError(ErrorCode.BAD_FLAG, f"{message} Use one of: {', '.join(topologies)}.")
    if expansion_mode not in (None, *topology.expansion_modes):
        message = f"--hccl_op_expansion_mode {expansion_mode} is not available on {family} chips."
        raise InvalidInputError(
            ErrorCode.BAD_FLAG, f"{message} Use one of: {', '.join(topology.expansion_modes)}."
        )
    return topology, expansion_mode or topology.expansion_modes[0]
