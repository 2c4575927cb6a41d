"""An HCCL task, as the device decodes it from its args."""

from collections.abc import Sequence

from ...data.chips.profiles import Chip
from ...data.errors import DeviceFaultError, ErrorCode
from ...data.layouts.collectives import HCCL_ARGS_HEAD, Collective, unpack_collective
from ...data.layouts.packing import ADDRESS_SIZE
from ..ops.cost import Cost
from ..ops.hccl.algorithms import compute_operand_sizes
from ..ops.hccl.cost import estimate_collective_cost
from .memory import Memory
from .operations import AccessMode, BoundOperation, DeviceOperation, NumericState, check_operand_sizes


class CollectiveOperation(DeviceOperation):
    """A whole collective as one step, to verify and time a rank alone. A cluster runs its expansion."""

    unit, access_modes = "HCCL", (AccessMode.READ, AccessMode.WRITE, AccessMode.WRITE)

    def __init__(self, collective: Collective) -> None:
        check_operand_sizes(collective.nbytes)
        self.collective, self.sizes = collective, compute_operand_sizes(collective)

    def estimate_cost(self, chip: Chip, cold: tuple[float, ...]) -> Cost:
        return estimate_collective_cost(self.collective, chip)

    def run(self, numerics: NumericState, addresses: Sequence[int]) -> None:
        raise DeviceFaultError(ErrorCode.BAD_TASK, "its result depends on other ranks, which are not running")


def decode_collective(memory: Memory, args: int) -> BoundOperation:
    *addresses, size = HCCL_ARGS_HEAD.unpack(memory.read_bytes(args, HCCL_ARGS_HEAD.size))
    operation = CollectiveOperation(unpack_collective(memory.read_bytes(args + HCCL_ARGS_HEAD.size, size)))
    return BoundOperation(
        operation, addresses, range(args, args + ADDRESS_SIZE * len(addresses), ADDRESS_SIZE)
    )
