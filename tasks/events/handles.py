"""Assigns device handles to events.

An event reuses a handle only if the previous user's wait and reset happen before both its record and the
start of its wait. Otherwise that wait could be satisfied by the previous user's record.
"""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from ...data.errors import ErrorCode
from ...data.tables.base import NONE
from ...data.tables.findings import Finding
from ...data.tables.sync import Event, Issue
from ..common.ordering import NO_ANCESTORS, AncestorSet, compute_ancestor_sets, link_stream_steps
from ..streams.graph import RootGraph

type _ReleasedHandles = dict[int, deque[tuple[int, int]]]
"""By stream, oldest first: the step of a wait, and the handle that it released."""


def _compute_signal_ancestors(program: Sequence[Issue]) -> list[tuple[Issue, AncestorSet]]:
    signals = [issue for issue in program if issue.events]
    predecessors = link_stream_steps(issue.stream for issue in signals)
    record_steps: dict[int, int] = {}
    for step, issue in enumerate(signals):
        if issue.op == "send":
            record_steps.update(dict.fromkeys(issue.events, step))
        else:
            predecessors[step] += (record_steps[event] for event in issue.events)
    return list(zip(signals, compute_ancestor_sets(predecessors), strict=True))


def _pop_free_handle(
    released: _ReleasedHandles, record_ancestors: AncestorSet, wait_ancestors: AncestorSet
) -> int:
    """Return a handle whose release is in both ancestor sets, or NONE."""
    for stream, queue in released.items():
        step, handle = queue[0]
        if record_ancestors.has_step(step) and wait_ancestors.has_step(step):
            queue.popleft()
            if not queue:
                del released[stream]
            return handle
    return NONE


def _assign_shared_handles(program: Sequence[Issue], groups: Mapping[int, str]) -> dict[int, int]:
    """Return, for each event, the first event on its handle. Only events of the same group share a handle."""
    signals = _compute_signal_ancestors(program)
    wait_ancestors: dict[int, AncestorSet] = {}
    stream_ancestors: defaultdict[int, AncestorSet] = defaultdict(lambda: NO_ANCESTORS)
    for step, (issue, ancestors) in enumerate(signals):
        if issue.op == "wait":
            wait_ancestors.update(dict.fromkeys(issue.events, stream_ancestors[issue.stream]))
        stream_ancestors[issue.stream] = ancestors.with_step(step)
    handles: dict[int, int] = {}
    released: defaultdict[str, _ReleasedHandles] = defaultdict(dict)
    for step, (issue, ancestors) in enumerate(signals):
        for event in issue.events:
            if event not in groups:
                handles[event] = event
            elif issue.op == "send":
                handle = _pop_free_handle(released[groups[event]], ancestors, wait_ancestors[event])
                handles[event] = event if handle == NONE else handle
            else:
                released[groups[event]].setdefault(issue.stream, deque()).append((step, handles[event]))
    return handles


def _get_multiplexing_groups(graph: RootGraph, events: Sequence[Event]) -> dict[int, str]:
    node_groups = {
        node.id: hints.event_multiplexing for node, hints in zip(graph.nodes, graph.hints, strict=True)
    }
    return {
        event.id: group
        for event in events
        if event.block == "model" and (group := node_groups[event.sender] or node_groups[event.receiver])
    }


def _report_split_groups(groups: Mapping[int, str], handles: Mapping[int, int]) -> list[Finding]:
    first_events = defaultdict(list)
    for event, group in groups.items():
        if handles[event] == event:
            first_events[group].append(event)
    return [
        Finding(
            ErrorCode.EVENT_NOT_MULTIPLEXED,
            "note",
            f"The events of multiplexing group {group!r} need {len(events)} handles, because events "
            f"{events[0]} and {events[1]} can be pending at the same time.",
        )
        for group, events in first_events.items()
        if len(events) > 1
    ]


def assign_handles(
    graph: RootGraph, events: list[Event], program: Sequence[Issue], handle_limit: int
) -> tuple[list[Event], list[Finding]]:
    """Share handles within multiplexing groups, or among all events if `handle_limit` would be exceeded."""
    groups = _get_multiplexing_groups(graph, events)
    if not groups and len(events) <= handle_limit:
        return events, []
    handles = _assign_shared_handles(program, groups) if groups else {event.id: event.id for event in events}
    findings = _report_split_groups(groups, handles)
    if len(set(handles.values())) > handle_limit:
        handles, findings = _assign_shared_handles(program, dict.fromkeys(range(len(events)), "")), []
    handle_ids = {first_event: handle for handle, first_event in enumerate(sorted(set(handles.values())))}
    return [event._replace(handle=handle_ids[handles[event.id]]) for event in events], findings
