"""Checks that every memory access is ordered after the conflicting earlier accesses to the same bytes."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...data.errors import ErrorCode
from ...data.layouts.addresses import ARENA_BASE, ARGS_BASE
from ...data.tables.base import NONE
from ...data.tables.findings import Finding
from ...data.tables.graph import Buffer
from ...simulator.device.operations import AccessMode, BoundOperation
from ...simulator.device.trace import NO_CONTEXT, ExecutionTrace
from ...simulator.host.diagnosis import Diagnosis
from ...simulator.host.program import Program
from ..common.ordering import AncestorSet

_DISCARDED = -2
_DISCARD, _READING_MODES = AccessMode.DISCARD, (AccessMode.READ, AccessMode.ACCUMULATE)
_ADDRESS_LIMIT = 1 << 128  # above any sum of an encoded address and size


@dataclass(slots=True)
class _Range:
    """Bytes with the same history: the last writing step, the buffer that it wrote, and the readers since."""

    writer: int
    buffer: int
    readers: list[int]


class _Access(NamedTuple):
    start: int
    end: int
    buffer: int


class AccessHistory:
    """The accesses to one address space, and the conflicts among them."""

    def __init__(self, sequence_numbers: Sequence[int]) -> None:
        """`sequence_numbers` gives each step's index in a sequential execution of the graph, or NONE."""
        self.sequence_numbers = sequence_numbers
        self.starts, self.ranges = [0, _ADDRESS_LIMIT], [_Range(NONE, NONE, [])]
        # By the earlier and the later step.
        self.races: dict[tuple[int, int], _Access] = {}
        self.inversions: dict[tuple[int, int], _Access] = {}
        self.bad_reads: dict[tuple[int, int], tuple[_Access, int]] = {}  # with the buffer last written

    def _split_range(self, address: int) -> int:
        """Return the index of the range that starts at `address`, splitting a range if necessary."""
        index = bisect_right(self.starts, address) - 1
        if self.starts[index] == address:
            return index
        history = self.ranges[index]
        self.starts.insert(index + 1, address)
        self.ranges.insert(index + 1, _Range(history.writer, history.buffer, history.readers.copy()))
        return index + 1

    def record_access(
        self, step: int, ancestors: AncestorSet, start: int, end: int, mode: AccessMode, buffer: int
    ) -> None:
        first = self._split_range(start)
        last = first + 1 if self.starts[first + 1] == end else self._split_range(end)
        numbers, number = self.sequence_numbers, self.sequence_numbers[step]
        for index in range(first, last):
            history = self.ranges[index]
            for earlier in (history.writer, *history.readers) if mode else (history.writer,):
                if earlier == NONE:
                    continue
                # An op may work in place on one buffer, but not on two different buffers that overlap.
                if not ancestors.has_step(earlier) and (earlier != step or history.buffer != buffer):
                    self.races.setdefault((earlier, step), self._get_access(index, buffer))
                elif history.buffer == buffer and numbers[earlier] > number != NONE:
                    self.inversions.setdefault((earlier, step), self._get_access(index, buffer))
            if history.buffer != buffer and mode in _READING_MODES:
                self.bad_reads.setdefault(
                    (history.writer, step), (self._get_access(index, buffer), history.buffer)
                )
            if not mode:
                history.readers.append(step)
        if mode:
            if last > first + 1:
                del self.starts[first + 1 : last], self.ranges[first + 1 : last]
            self.ranges[first] = _Range(step, _DISCARDED if mode == _DISCARD else buffer, [])

    def _get_access(self, index: int, buffer: int) -> _Access:
        return _Access(self.starts[index], self.starts[index + 1], buffer)


class HazardCheck(AccessHistory):
    def __init__(
        self, program: Program, trace: ExecutionTrace, diagnosis: Diagnosis, sequence_numbers: Sequence[int]
    ) -> None:
        super().__init__(sequence_numbers)
        self.program, self.trace, self.diagnosis = program, trace, diagnosis
        self.out_of_bounds_accesses: list[tuple[int, _Access]] = []

    def visit_step(self, step: int, work: BoundOperation, ancestors: AncestorSet) -> None:
        program, operation = self.program, work.operation
        addresses, slots, modes = work.addresses, work.slots, operation.access_modes
        for index, size in enumerate(operation.sizes):
            address, mode = addresses[index], modes[index]
            if not size:
                continue
            buffer, end = program.slot_buffers.get(slots[index], NONE), address + size
            if buffer == NONE:
                if mode or not ARGS_BASE <= address <= end <= ARGS_BASE + len(program.control):
                    self.out_of_bounds_accesses.append((step, _Access(address, end, buffer)))
                continue
            base = program.bases[buffer]
            if address < base or end > base + program.sizes[buffer] or (mode and base < ARENA_BASE):
                self.out_of_bounds_accesses.append((step, _Access(address, end, buffer)))
            if address >= ARENA_BASE:
                self.record_access(step, ancestors, address, end, mode, buffer)

    def _describe_buffer(self, buffer: int) -> str:
        buffer = self.program.declared_buffers.get(buffer, buffer)
        return f"buffer {buffer} ({self.diagnosis.graph.tables.read_rows(Buffer)[buffer].name!r})"

    def _describe_step(self, step: int) -> str:
        return self.diagnosis.describe_location(self.trace.steps[step].location)

    def _describe_access(self, access: _Access) -> str:
        start, end = access.start - ARENA_BASE, access.end - ARENA_BASE
        return f"arena bytes {start:,} to {end:,}, in {self._describe_buffer(access.buffer)}"

    def _create_finding(self, code: ErrorCode, message: str, *steps: int) -> Finding:
        locations = [self.trace.steps[step].location for step in steps]
        return self.diagnosis.create_finding(code, message, locations)

    def report_findings(self) -> Iterator[Finding]:
        yield from (self._report_race(*pair, access) for pair, access in self.races.items())
        racing_steps = {step for pair in self.races for step in pair}
        for (earlier, later), access in () if racing_steps else self.inversions.items():
            message = (
                f"{self._describe_step(earlier)} uses {self._describe_access(access)}, before "
                f"{self._describe_step(later)}, and one of them writes. The graph has the opposite order."
            )
            yield self._create_finding(ErrorCode.WRONG_ORDER, message, earlier, later)
        for (writer, reader), (access, written_buffer) in self.bad_reads.items():
            if reader not in racing_steps:
                yield self._report_bad_read(writer, reader, access, written_buffer)
        yield from (self._report_out_of_bounds(step, access) for step, access in self.out_of_bounds_accesses)

    def _report_race(self, earlier: int, later: int, access: _Access) -> Finding:
        name, byte_range = self._describe_step(earlier), self._describe_access(access)
        if earlier == later:
            message = f"{name} has two operands on {byte_range}, and writes one. Change one of the offsets."
            return self._create_finding(ErrorCode.OPERANDS_OVERLAP, message, earlier)
        first, second = self.trace.steps[earlier], self.trace.steps[later]
        is_same_task = first.entry == second.entry and first.context != NO_CONTEXT
        dependency = "An edge between the contexts" if is_same_task else "An event between the streams"
        message = (
            f"{name} and {self._describe_step(later)} can run in either order, and one writes {byte_range}, "
            f"which the other uses. {dependency} is missing, or their buffers must not overlap."
        )
        return self._create_finding(ErrorCode.RACE, message, earlier, later)

    def _report_bad_read(self, writer: int, reader: int, access: _Access, written_buffer: int) -> Finding:
        prefix = f"{self._describe_step(reader)} reads {self._describe_access(access)}"
        if writer == NONE:
            return self._create_finding(ErrorCode.UNWRITTEN_READ, f"{prefix}, before any write.", reader)
        is_discarded = written_buffer == _DISCARDED
        cause = "invalidated them" if is_discarded else f"wrote {self._describe_buffer(written_buffer)} there"
        message = f"{prefix}, after {self._describe_step(writer)} {cause}."
        return self._create_finding(ErrorCode.OVERWRITTEN_READ, message, writer, reader)

    def _report_out_of_bounds(self, step: int, access: _Access) -> Finding:
        size = access.end - access.start
        prefix = f"{self._describe_step(step)} uses {size:,} bytes"
        if access.buffer == NONE:
            message = f"{prefix} at {access.start:#x}, but no relocation refers to a buffer there."
            return self._create_finding(ErrorCode.OUT_OF_BOUNDS, message, step)
        offset = access.start - self.program.bases[access.buffer]
        buffer_size = self.program.sizes[access.buffer]
        name = self._describe_buffer(access.buffer)
        if 0 <= offset <= buffer_size - size:
            message = f"{prefix} of {name}, and writes to that constant."
            return self._create_finding(ErrorCode.WRITES_WEIGHTS, message, step)
        message = f"{prefix} at offset {offset:,} of {name}, which has {buffer_size:,}."
        return self._create_finding(ErrorCode.OUT_OF_BOUNDS, message, step)
