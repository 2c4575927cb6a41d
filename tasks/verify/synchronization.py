"""Checks forks and joins, signals and their reuse, and contexts that run more than once."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ...data.errors import ErrorCode
from ...data.tables.base import NONE
from ...data.tables.findings import Finding, Severity
from ...data.tables.program import Task
from ...simulator.device.queue import Signal
from ...simulator.device.trace import END, NO_CONTEXT, ExecutionTrace, SignalUse, Step
from ...simulator.host.diagnosis import Diagnosis, format_signal
from ...simulator.host.program import Program
from ..common.ordering import NO_ANCESTORS, AncestorSet

_HOST_SIGNALS = ("host", "sync")  # each record creates a new signal, which lasts for one run
_WAIT_ACTIONS = ("wait", "take")
_MAX_COMPARED_WAITS = 64  # among the waits before one task
_START_STEP = 0
_MESSAGES = {
    ErrorCode.NOT_FORKED: "{0} does not wait for the start of the run, so it can overlap the previous run, "
    "or start before the inputs are copied. An event from stream 0 is missing.",
    ErrorCode.NOT_JOINED: "stream 0 ends without waiting for {0}, which can therefore overlap the next run. "
    "An event to stream 0 is missing.",
    ErrorCode.COUNTER_MISMATCH: "{0} can be restarted before it has finished: "
    "more contexts signal it than its counter waits for.",
    ErrorCode.EVENT_RACE: "{0} and {1} use {signal} in no fixed order, "
    "so a wait can complete too early or never. Use another event.",
    ErrorCode.EVENT_NOT_RESET: "{0} records {signal} again with no reset since {1}, "
    "so a later wait can complete too early.",
    ErrorCode.EVENT_LEFT_SET: "{0} leaves {signal} set, so the next run's wait for it completes immediately. "
    "Reset it after its wait.",
    ErrorCode.EVENT_NEVER_AWAITED: "{0} records {signal}, but no task waits for it.",
    ErrorCode.NEEDLESS_EVENT: "{0} is redundant: other events already imply the order that {signal} adds.",
}
_SEVERITIES: dict[ErrorCode, Severity] = {
    ErrorCode.NEEDLESS_EVENT: "note",
    ErrorCode.EVENT_NEVER_AWAITED: "warning",
}


@dataclass(slots=True)
class _SignalHistory:
    """The uses of a signal since its last reset."""

    uses: list[int] = field(default_factory=list)  # the step of the record, then those of the waits
    reset_step: int = NONE
    anchor: int = NONE  # the last step before the record, on its stream, that is not a record or a reset
    record_ancestors: AncestorSet = NO_ANCESTORS


class SynchronizationCheck:
    def __init__(self, program: Program, trace: ExecutionTrace, diagnosis: Diagnosis) -> None:
        self.entries, self.trace, self.diagnosis = program.entries, trace, diagnosis
        self.uses = {use.step: use for use in trace.signal_uses}
        self.awaited_signals = {use.signal for use in trace.signal_uses if use.action in _WAIT_ACTIONS}
        self.histories: dict[Signal, _SignalHistory] = {}
        self.problems: dict[tuple[ErrorCode, object], tuple[int, ...]] = {}  # by code and subject, the steps
        self.last_context_steps: dict[tuple[int, int], int] = {}  # by context
        # By stream.
        self.steps_to_join: dict[int, int] = {}
        self.stream_ancestors: dict[int, AncestorSet] = {}
        self.anchors: dict[int, int] = {}
        # Each is the wait's step, and the anchor and the ancestors of its record.
        self.adjacent_waits: dict[int, list[tuple[int, int, AncestorSet]]] = {}

    def _record_problem(self, code: ErrorCode, subject: object, *steps: int) -> None:
        self.problems.setdefault((code, subject), steps)

    def visit_step(self, index: int, step: Step, ancestors: AncestorSet) -> None:
        if step.entry < 0:
            if step.entry == END:
                self._check_end(ancestors)
            return
        stream, use = self.entries[step.entry].stream, self.uses.get(index)
        if step.work or (use and use.signal in self.awaited_signals and use.signal[0] not in _HOST_SIGNALS):
            self.steps_to_join[stream] = index
            if not ancestors.has_step(_START_STEP):
                self._record_problem(ErrorCode.NOT_FORKED, stream, index)
        if use:
            self._check_signal_use(use, step, stream, ancestors)
        if step.context != NO_CONTEXT:
            key = (step.entry, step.context)
            if not ancestors.has_step(self.last_context_steps.get(key, NONE)):
                self._record_problem(ErrorCode.COUNTER_MISMATCH, key, index)
            self.last_context_steps[key] = index
            return
        action = use.action if use and not step.work else ""
        if stream in self.adjacent_waits and action in ("", "record"):
            self._check_adjacent_waits(self.adjacent_waits.pop(stream))
        if action not in ("record", "reset"):
            self.anchors[stream] = index
        self.stream_ancestors[stream] = ancestors

    def _check_signal_use(self, use: SignalUse, step: Step, stream: int, ancestors: AncestorSet) -> None:
        index, action, signal = use
        if signal not in self.awaited_signals:
            if action == "record" and signal[0] != "sync":
                self._record_problem(ErrorCode.EVENT_NEVER_AWAITED, signal, index)
            return
        history = self.histories.get(signal) or self.histories.setdefault(signal, _SignalHistory())
        # A wait always follows its record, so only its other ancestors are relevant.
        waits_on_stream = action in _WAIT_ACTIONS and step.context == NO_CONTEXT
        prior_ancestors = self.stream_ancestors.get(stream, NO_ANCESTORS) if waits_on_stream else ancestors
        prior_steps = step.predecessors[:-1] if waits_on_stream else ()
        # A "take" waits and resets, so it conflicts with the other waits but not with the record.
        conflicts = () if action == "wait" else history.uses[1:] if action == "take" else history.uses
        for earlier_step in (history.reset_step, *conflicts):
            if not prior_ancestors.has_step(earlier_step) and earlier_step not in prior_steps:
                self._record_problem(ErrorCode.EVENT_RACE, signal, earlier_step, index)
        if action == "record":
            if history.uses:
                self._record_problem(ErrorCode.EVENT_NOT_RESET, signal, index, history.uses[0])
            # A blocking kernel records its own event, so no other event can imply it.
            history.anchor = NONE if step.work else self.anchors.get(stream, NONE)
            history.uses, history.record_ancestors = [index], ancestors
            return
        if waits_on_stream and history.anchor != NONE:
            if prior_ancestors.has_step(history.anchor) or history.anchor in prior_steps:
                self._record_problem(ErrorCode.NEEDLESS_EVENT, index, index)
            else:
                self.adjacent_waits.setdefault(stream, []).append(
                    (index, history.anchor, history.record_ancestors)
                )
        history.anchor, history.record_ancestors = NONE, NO_ANCESTORS
        if action == "wait":
            history.uses.append(index)
        else:
            history.uses, history.reset_step = [], index

    def _check_adjacent_waits(self, waits: list[tuple[int, int, AncestorSet]]) -> None:
        """Report each of the adjacent `waits` whose anchor is an ancestor of a later wait's record."""
        for index, (step, anchor, _) in enumerate(waits):
            later_waits = waits[index + 1 : index + _MAX_COMPARED_WAITS]
            if any(ancestors.has_step(anchor) for _, _, ancestors in later_waits):
                self._record_problem(ErrorCode.NEEDLESS_EVENT, step, step)

    def _check_end(self, ancestors: AncestorSet) -> None:
        for stream, index in self.steps_to_join.items():
            if not ancestors.has_step(index):
                self._record_problem(ErrorCode.NOT_JOINED, stream, index)
        for signal, index in self.trace.raised_signals.items():
            if signal in self.awaited_signals and signal[0] not in _HOST_SIGNALS:
                self._record_problem(ErrorCode.EVENT_LEFT_SET, signal, index)

    def report_findings(self) -> Iterator[Finding]:
        diagnosis = self.diagnosis
        # GE's sync blocks are redundant by design, so only the model's own events are reported.
        tasks = diagnosis.graph.tables.read_rows(Task)
        model_waits = {task.id for task in tasks if task.phase == "model" and "wait" in task.kind}
        for (code, _), steps in self.problems.items():
            locations = [self.trace.steps[index].location for index in steps]
            if code != ErrorCode.NEEDLESS_EVENT or self.entries[locations[0].entry].task in model_waits:
                signal = format_signal(self.uses[steps[0]].signal) if steps[0] in self.uses else ""
                message = _MESSAGES[code].format(*map(diagnosis.describe_location, locations), signal=signal)
                severity = _SEVERITIES.get(code, "error")
                yield diagnosis.create_finding(code, message, locations, severity)
