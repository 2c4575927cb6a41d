"""Runs the machines of all ranks and their collectives in one legal order, without timing."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from ...data.errors import DeviceFaultError
from ...data.limits import MAX_COLLECTIVE_TASKS, check_limit
from ...data.tables.base import NONE
from ..device.machine import MachineStatus
from ..device.queue import Signal
from ..device.trace import Driver, ExecutionTrace, TaskLocation
from .memory import ClusterMemory
from .program import Channel, CollectiveProgram, RankProgram


class Notify(NamedTuple):
    channel: int  # numbers the distinct `Channel`s of a run
    source: int
    target: int
    name: str


@dataclass(eq=False, slots=True)
class Call:
    """One execution of a collective on one rank. Its steps are indices into `ClusterTrace.steps`."""

    program: CollectiveProgram
    channel: int
    first_step: int
    last_step: int  # the one that the current batch follows
    batch: int = NONE
    pending_tasks: list[int] = field(default_factory=list)  # of the current batch; waits, if it is blocked
    batch_steps: list[int] = field(default_factory=list)

    def get_notify(self, task_index: int) -> Notify:
        task, rank = self.program.tasks[task_index], self.program.rank
        ranks = (rank, task.peer) if task.kind == "record" else (task.peer, rank)
        return Notify(self.channel, *ranks, task.notify)


class ClusterStep(NamedTuple):
    """A step of a rank's own trace, a task of a `call`, or else the start of a `call` or a join within it."""

    predecessors: Sequence[int]
    call: Call | None  # also set on the rank's own step for the collective, which ends the call
    task_index: int = NONE


@dataclass
class ClusterTrace:
    traces: list[ExecutionTrace]  # by rank
    step_indices: list[list[int]]  # by rank, the index in `steps` of each step of its trace
    steps: list[ClusterStep] = field(default_factory=list)  # in topological order
    calls: list[Call] = field(default_factory=list)
    raised_notifies: dict[Notify, int] = field(default_factory=dict)  # with the recording step

    @property
    def blocked_calls(self) -> list[Call]:
        return [call for call in self.calls if call.pending_tasks]

    @property
    def is_complete(self) -> bool:
        return all(trace.is_complete for trace in self.traces)


class _Executor:
    def __init__(
        self,
        ranks: Sequence[RankProgram],
        drivers: Sequence[Driver],
        memory: ClusterMemory | None,
        rng: Random | None,
    ) -> None:
        self.ranks, self.memory, self.rng = ranks, memory, rng
        self.machines = [
            rank.runtime.create_machine(driver, rng) for rank, driver in zip(ranks, drivers, strict=True)
        ]
        for machine in self.machines:
            machine.awaits_collectives = True
        self.trace = ClusterTrace([machine.trace for machine in self.machines], [[] for _ in ranks])
        self._runnable: dict[int | Call, None] = dict.fromkeys(range(len(ranks)))  # an ordered set
        self._active_calls: dict[tuple[int, int], Call] = {}  # by rank and entry
        self._waiters: defaultdict[Notify, list[Call]] = defaultdict(list)
        self._channels: dict[Channel, int] = {}
        self._task_count = 0

    def run_ranks(self) -> None:
        while self._runnable:
            item = self.rng.choice(list(self._runnable)) if self.rng else next(iter(self._runnable))
            del self._runnable[item]
            if isinstance(item, Call):
                try:
                    self._advance_call(item)
                except DeviceFaultError as fault:
                    self.trace.traces[item.program.rank].fault = (TaskLocation(item.program.entry), fault)
            else:
                self._advance_machine(item)

    def _add_step(self, predecessors: Sequence[int], call: Call | None, task_index: int = NONE) -> int:
        self.trace.steps.append(ClusterStep(predecessors, call, task_index))
        return len(self.trace.steps) - 1

    def _advance_machine(self, rank: int) -> None:
        machine, program, indices = self.machines[rank], self.ranks[rank], self.trace.step_indices[rank]
        if machine.advance_streams() == MachineStatus.IDLE:
            machine.finish_run(program.runtime.output_read)
        for step in machine.trace.steps[len(indices) :]:
            call = self._active_calls.pop((rank, step.entry), None)
            predecessors = [call.last_step] if call else [indices[earlier] for earlier in step.predecessors]
            indices.append(self._add_step(predecessors, call))
        for (entry, _, _), signal in machine.trace.blocked:
            if signal.kind == "hccl" and (rank, entry) not in self._active_calls:
                earlier_steps = machine.get_last_steps(program.entries[entry].stream)
                self._start_call(program.collectives[entry], [indices[step] for step in earlier_steps])

    def _start_call(self, program: CollectiveProgram, predecessors: list[int]) -> None:
        self._task_count += len(program.tasks)
        check_limit("The number of collective tasks that run", self._task_count, MAX_COLLECTIVE_TASKS)
        channel, step = self._channels.setdefault(program.channel, len(self._channels)), len(self.trace.steps)
        call = self._active_calls[program.rank, program.entry] = Call(program, channel, step, step)
        self._add_step(predecessors, call)
        self.trace.calls.append(call)
        self._runnable[call] = None

    def _advance_call(self, call: Call) -> None:
        program = call.program
        while call.batch < len(program.batches):
            call.pending_tasks = [index for index in call.pending_tasks if not self._try_task(call, index)]
            if call.pending_tasks:
                return
            if steps := call.batch_steps:
                call.last_step = self._add_step(steps, call) if steps[1:] else steps[0]
            call.batch, call.batch_steps = call.batch + 1, []
            if call.batch < len(program.batches):
                call.pending_tasks = list(program.batches[call.batch])
            else:
                self.machines[program.rank].record_signal(Signal("hccl", program.entry))
                self._runnable[program.rank] = None

    def _try_task(self, call: Call, index: int) -> bool:
        """Run the task with `index`, or return False if it must wait."""
        task, predecessors, raised = call.program.tasks[index], (call.last_step,), self.trace.raised_notifies
        if task.kind == "wait":
            if (notify := call.get_notify(index)) not in raised:
                self._waiters[notify].append(call)
                return False
            predecessors = (call.last_step, raised.pop(notify))
        step = self._add_step(predecessors, call, index)
        call.batch_steps.append(step)
        if task.kind == "record":
            raised[notify := call.get_notify(index)] = step
            self._runnable.update(dict.fromkeys(self._waiters.pop(notify, ())))
        elif self.memory and task.kind != "wait" and task.bytes:
            self.memory.execute_copy(call.program, task)
        return True


def run_cluster(
    ranks: Sequence[RankProgram],
    drivers: Sequence[Driver],
    memory: ClusterMemory | None = None,
    rng: Random | None = None,
) -> ClusterTrace:
    """Run until no rank can continue. Without `memory` no bytes move; with `rng` the order is random."""
    executor = _Executor(ranks, drivers, memory, rng)
    executor.run_ranks()
    return executor.trace
