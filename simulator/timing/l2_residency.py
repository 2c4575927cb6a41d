"""Estimates, from the order of a run's tasks, how much of each operand has left L2 when its task starts.

1. A clock counts the bytes that tasks bring into L2. An operand's reuse distance is the advance of this clock
   since its last access.
2. Inferences repeat, as in a benchmark or a service. So the reuse distance of a weight or a model input at
   its first access is the footprint of the run: all bytes that it accesses, each counted once.
3. The missing fraction of an operand rises from 0 to 1 as its reuse distance passes the size of L2.
4. A write of a few rows of a KV cache does not count as an access to the cache.

The formula adds the misses that a kernel's own bytes cause.
"""

from collections.abc import Sequence

from ...data.chips.profiles import Chip
from ...data.layouts.addresses import ARENA_BASE
from ..device.operations import BoundOperation
from ..device.trace import START, Step

SHARPNESS = 3  # the exponent of the decline of the hit rate; assumed
MISS_LEVELS = 4  # fractions are rounded, so that equal kernels in repeated layers share one estimate


def _compute_footprint(steps: Sequence[Step]) -> int:
    """Return the size of the union of the address ranges that the tasks access."""
    ranges = {
        address_range
        for step in steps
        if step.work and step.entry >= 0
        for address_range in zip(step.work.addresses, step.work.operation.accessed_bytes, strict=False)
    }
    footprint = covered_end = 0
    for address, size in sorted(ranges):
        footprint += max(0, address + size - max(address, covered_end))
        covered_end = max(covered_end, address + size)
    return footprint


class L2Residency:
    def __init__(self, steps: Sequence[Step], chip: Chip) -> None:
        self._capacity, self._clock = chip.l2_mib * 2**20, 0
        self._footprint = _compute_footprint(steps)
        input_write = steps[0].work if steps and steps[0].entry == START else None
        self._last_access = dict.fromkeys(input_write.addresses if input_write else (), -self._footprint)

    def _compute_miss_fraction(self, distance: int) -> float:
        hit_rate = 1 / (1 + (min(distance, self._footprint) / self._capacity) ** SHARPNESS)
        return round(MISS_LEVELS * (1 - hit_rate)) / MISS_LEVELS

    def record_access(self, work: BoundOperation) -> tuple[float, ...]:
        """Return the fraction of each operand of `work` that is not in L2. Call it in execution order."""
        start_clock, last_access, fractions = self._clock, self._last_access, []
        operation, addresses = work.operation, work.addresses
        sizes, modes = operation.accessed_bytes, operation.access_modes
        for slot, address in enumerate(addresses):
            if modes[slot]:
                distance = 0
                self._clock += sizes[slot]
            else:
                # An arena address without an earlier access is inside a tensor that a task has written.
                first_access = -self._footprint if address < ARENA_BASE else start_clock
                if distance := start_clock - last_access.get(address, first_access):
                    self._clock += sizes[slot]
            fractions.append(self._compute_miss_fraction(distance) if distance else 0.0)
        if operation.cache_slots:
            addresses = [
                address for slot, address in enumerate(addresses) if slot not in operation.cache_slots
            ]
        for address in addresses:
            last_access[address] = self._clock
        return tuple(fractions)
