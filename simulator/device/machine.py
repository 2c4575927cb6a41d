"""The resumable device loop: it runs streams and FFTS+ tasks in one legal order, without timing."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from heapq import heappop, heappush
from random import Random

from ...data.errors import DeviceFaultError, ErrorCode
from ...data.layouts.ffts import CONTEXT_BYTES, ContextType
from .aicpu import AiCpuOperation
from .decoder import Decoder
from .ffts import ReadyContext, RunningTask, list_prefetch_contexts
from .operations import BoundOperation, Switch
from .queue import QueueEntry, Signal
from .trace import END, NO_CONTEXT, NO_STEP, START, Driver, ExecutionTrace, SignalUse, Step, TaskLocation

MAX_SWITCH_EXECUTIONS = 20_000  # of one switch; iterations within a constant trip count do not count
_SIGNAL_KINDS = frozenset(("record", "wait", "reset", "take"))
_NOTIFY_ACTIONS = {ContextType.NOTIFY_RECORD: "record", ContextType.NOTIFY_WAIT: "take"}
_CONTEXT_ID_LIMIT = 0x10000


class MachineStatus(Enum):
    IDLE = auto()  # every enqueued entry has run
    BLOCKED = auto()  # `trace.blocked` lists each waiting task and its signal
    FAULTED = auto()  # `trace.fault` has the cause; the machine cannot resume


class _Stream:
    def __init__(self) -> None:
        self.entries: list[int] = []  # indices into `Machine.entries`
        self.label_positions: dict[int, int] = {}
        self.position = 0
        self.is_idle = True  # it had no entry to run when it was last scheduled
        self.last_step: tuple[int, ...] = ()
        self.task: RunningTask | None = None
        self.base_priority = 0.0

    def get_location(self, ready: ReadyContext | None) -> TaskLocation:
        return TaskLocation(self.entries[self.position], ready.context if ready else NO_CONTEXT)


class Machine:
    """One device. The host enqueues entries and calls `advance_streams`, as often as it needs.

    The ready entry with the lowest index runs first; with `rng`, the order is random. `count_visit` takes a
    switch's location and its choice, and returns the count that MAX_SWITCH_EXECUTIONS limits.
    """

    def __init__(
        self,
        decoder: Decoder,
        driver: Driver,
        rng: Random | None = None,
        count_visit: Callable[[TaskLocation, int], int] = lambda *_: 0,
    ) -> None:
        self.entries: list[QueueEntry] = []
        self.trace = ExecutionTrace()
        self.awaits_collectives = False  # an `hccl` entry runs only after the cluster has raised its signal
        self._decoder, self._driver, self._rng, self._count_visit = decoder, driver, rng, count_visit
        self._streams: defaultdict[int, _Stream] = defaultdict(_Stream)
        self._main_stream = 0
        self._ready: list[tuple[float, int, _Stream, ReadyContext | None]] = []  # a heap
        self._push_count = 0  # breaks ties in the heap
        self._waiters: defaultdict[Signal, list[tuple[_Stream, ReadyContext | None]]] = defaultdict(list)
        self._jumps: set[TaskLocation] = set()  # since the last switch

    def enqueue_entries(self, entries: Iterable[QueueEntry]) -> None:
        """Append `entries` to their streams. A label must be enqueued before a jump to it runs."""
        first_index = len(self.entries)
        self.entries += entries
        for index, entry in enumerate(self.entries[first_index:], first_index):
            stream = self._streams[entry.stream]
            if entry.kind == "label":
                stream.label_positions.update(dict.fromkeys(entry.labels, len(stream.entries)))
            stream.entries.append(index)

    def start_run(self, input_write: BoundOperation, last_stream: int | None = None) -> None:
        """Add the caller's write of the inputs, which stream 0 waits for.

        With `last_stream`, all enqueued streams wait for it and that one ends the run, as in a vendor model.
        """
        self._main_stream = last_stream or 0
        main_stream = self._streams[self._main_stream]
        step = self._add_step(START, (), input_write)
        for stream in (main_stream,) if last_stream is None else self._streams.values():
            stream.last_step = (step,)

    def advance_streams(self) -> MachineStatus:
        """Run until no stream can continue. Call it again after `enqueue_entries` or `record_signal`."""
        trace = self.trace
        trace.blocked = []
        for stream in self._streams.values():
            if stream.is_idle:
                stream.is_idle, stream.base_priority = False, self._rng.random() if self._rng else 0
                self._schedule_stream(stream)
        while self._ready and not trace.fault:
            _, _, stream, ready = heappop(self._ready)
            try:
                if ready:
                    self._run_context(stream, ready)
                else:
                    self._run_entry(stream)
            except DeviceFaultError as fault:
                trace.fault = (stream.get_location(ready), fault)
        if trace.fault:
            return MachineStatus.FAULTED
        trace.blocked = [
            (stream.get_location(ready), signal)
            for signal, waiters in self._waiters.items()
            for stream, ready in waiters
        ]
        return MachineStatus.BLOCKED if trace.blocked else MachineStatus.IDLE

    def record_signal(self, signal: Signal, step: int = NO_STEP) -> None:
        """Raise `signal` and make its waiters ready. Omit `step` if another device recorded it."""
        self.trace.raised_signals[signal] = step
        for stream, ready in self._waiters.pop(signal, ()):
            self._schedule_stream(stream, ready)

    def get_last_steps(self, stream: int) -> tuple[int, ...]:
        """Return the predecessors of the next entry of `stream`."""
        return self._streams[stream].last_step

    def finish_run(self, output_read: BoundOperation) -> None:
        """Add the caller's read of the outputs. The machine must be idle."""
        self._add_step(END, self._streams[self._main_stream].last_step, output_read)

    def _schedule_stream(self, stream: _Stream, ready: ReadyContext | None = None) -> None:
        if stream.position == len(stream.entries):
            stream.is_idle = True
            return
        if self._rng:
            priority = stream.base_priority + self._rng.random() / 2
        else:
            priority = stream.entries[stream.position] + (ready.context / _CONTEXT_ID_LIMIT if ready else 0)
        self._push_count += 1
        heappush(self._ready, (priority, self._push_count, stream, ready))

    def _add_step(
        self,
        entry: int,
        predecessors: Sequence[int],
        work: BoundOperation | None = None,
        context: int = NO_CONTEXT,
        thread: int = 0,
    ) -> int:
        """Append a step to the trace, pass its `work` to the driver, and return its index."""
        step = len(self.trace.steps)
        self.trace.steps.append(Step(entry, context, thread, predecessors, work))
        if work and entry >= 0:
            self._driver.execute_work(TaskLocation(entry, context, thread), work)
            if isinstance(work.operation, AiCpuOperation) and work.operation.completion_event is not None:
                self._apply_signal_action(step, "record", Signal("event", work.operation.completion_event))
        return step

    def _apply_signal_action(self, step: int, action: str, signal: Signal) -> None:
        self.trace.signal_uses.append(SignalUse(step, action, signal))
        if action == "record":
            self.record_signal(signal, step)
        elif action != "wait":
            self.trace.raised_signals.pop(signal, None)

    def _wait_for_signal(
        self, action: str, signal: Signal, stream: _Stream, ready: ReadyContext | None
    ) -> tuple[int, ...] | None:
        """Return the predecessors that `action` adds, or block the task and return None."""
        if action not in ("wait", "take"):
            return ()
        if (step := self.trace.raised_signals.get(signal)) is not None:
            return () if step == NO_STEP else (step,)
        self._waiters[signal].append((stream, ready))
        return None

    def _choose_branch(self, location: TaskLocation, work: BoundOperation | None) -> int:
        if not (work and isinstance(work.operation, Switch)):
            if location in self._jumps:
                raise DeviceFaultError(ErrorCode.HANG, "it jumps in a cycle that contains no switch")
            self._jumps.add(location)
            return 0
        self._jumps.clear()
        choice = self._driver.choose_branch(location, work.operation, work.addresses)
        if self._count_visit(location, choice) > MAX_SWITCH_EXECUTIONS:
            message = f"its loop has not ended after {MAX_SWITCH_EXECUTIONS:,} iterations, npuflow's limit"
            raise DeviceFaultError(ErrorCode.HANG, message)
        self.trace.choices[len(self.trace.steps) - 1] = choice
        return choice

    def _run_entry(self, stream: _Stream) -> None:
        index = stream.entries[stream.position]
        entry = self.entries[index]
        kind = entry.kind
        if kind in _SIGNAL_KINDS:
            if (records := self._wait_for_signal(kind, entry.signal, stream, None)) is None:
                return
            step = self._add_step(index, stream.last_step + records)
            self._apply_signal_action(step, kind, entry.signal)
        elif kind == "ffts":
            task = stream.task = RunningTask(*self._decoder.decode_task(entry.sqe))
            launch = (self._add_step(index, stream.last_step),)
            for context in range(task.active_count):
                self._schedule_stream(stream, ReadyContext(context, 0, launch))
            return
        else:
            if kind == "hccl" and self.awaits_collectives:
                if self._wait_for_signal("take", Signal(kind, index), stream, None) is None:
                    return
                del self.trace.raised_signals[Signal(kind, index)]
            work = None if kind in ("label", "goto") else self._decoder.decode_entry(entry)
            step = self._add_step(index, stream.last_step, work)
            if kind in ("goto", "switch"):
                choice = self._choose_branch(TaskLocation(index), work)
                label = entry.labels[choice] if choice < len(entry.labels) else None
                if label is None or label not in stream.label_positions:
                    message = f"it jumps to label {label}, which is not in its stream"
                    raise DeviceFaultError(ErrorCode.MISSING_LABEL, message)
                stream.position = stream.label_positions[label] - 1
        self._finish_entry(stream, step)

    def _finish_entry(self, stream: _Stream, step: int) -> None:
        stream.last_step, stream.task = (step,), None
        stream.position += 1
        self._schedule_stream(stream)

    def _add_context_step(
        self, entry: int, task: RunningTask, context: int, thread: int, predecessors: Sequence[int]
    ) -> int:
        address = task.sqe.context_address + CONTEXT_BYTES * context
        work = self._decoder.decode_context(task.get_context(context), address, thread)
        return self._add_step(entry, predecessors, work, context, thread)

    def _run_context(self, stream: _Stream, ready: ReadyContext) -> None:
        index, task = stream.entries[stream.position], stream.task
        assert task
        context, records, notify = task.contexts[ready.context], (), None
        if action := _NOTIFY_ACTIONS.get(context.type, ""):
            notify = Signal("notify", context.fields["id_base"])
            if (records := self._wait_for_signal(action, notify, stream, ready)) is None:
                return
        thread = task.begin_context(ready)
        prefetches = [
            self._add_context_step(index, task, source, thread, ready.predecessors)
            for source in list_prefetch_contexts(context)
        ]
        predecessors = (*ready.predecessors, *records, *prefetches)
        step = self._add_context_step(index, task, ready.context, thread, predecessors)
        if notify:
            self._apply_signal_action(step, action, notify)
        work, choice = self.trace.steps[step].work, None
        if work and isinstance(work.operation, Switch):
            choice = self._choose_branch(TaskLocation(index, ready.context), work)
        for successor in task.finish_context(ready, thread, step, choice):
            self._schedule_stream(stream, successor)
        if task.active_count:
            return
        if stalled := task.find_stalled_context():
            context_id, fault = stalled
            self.trace.fault = (TaskLocation(index, context_id), fault)
        else:
            self._finish_entry(stream, self._add_step(index, tuple(task.final_steps)))
