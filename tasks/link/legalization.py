"""Converts context drafts and one edge set to a task that is within the hardware limits.

Counters and successor lists are both derived from that edge set, so they always agree. Ids are assigned last.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import StrEnum
from operator import itemgetter
from typing import NamedTuple

from ...data.errors import DeviceFaultError, ErrorCode
from ...data.layouts.ffts import MAX_CONTEXTS, MAX_COUNTER, SRC_SLOTS, Context, ContextType
from ..common.ordering import find_transitive_edges, sort_startable_steps
from .editing import ContextEditor, get_lane, instantiate_template, supports_priority


class EdgeKind(StrEnum):
    PLAIN = "plain"
    TRUE = "true"
    FALSE = "false"
    CASE = "case"
    """The next slot of a case switch."""
    DEFAULT = "default"
    """From a case switch to its default, which must be the next draft. It is counted, but takes no slot."""
    REARM = "rearm"
    """From an at_end to its at_start, whose counter excludes it."""
    OUT = "out"
    """From an at_end to the out label, whose counter is its own `thread_dim` field."""
    PREFETCH = "prefetch"
    """From a data context to the kernel that starts it."""


Edge = tuple[int, int, EdgeKind]


class LegalTask(NamedTuple):
    contexts: list[Context]
    ids: dict[int, int]
    """The id of each draft, by its index. An unused label has none."""
    ready_count: int


_OUTGOING_KINDS = {
    ContextType.COND_SWITCH: (EdgeKind.TRUE, EdgeKind.FALSE),
    ContextType.CASE_SWITCH: (EdgeKind.CASE, EdgeKind.DEFAULT),
    ContextType.AT_END: (EdgeKind.REARM, EdgeKind.OUT),
}
_ORDINARY_KINDS = (EdgeKind.PLAIN, EdgeKind.PREFETCH)
_BRANCH_KINDS = (EdgeKind.TRUE, EdgeKind.FALSE, EdgeKind.CASE)
_ALTERNATE_KINDS = (EdgeKind.FALSE, EdgeKind.OUT)
_UNCOUNTED_KINDS = (EdgeKind.REARM, EdgeKind.PREFETCH)
_SPECIAL_KINDS = (*_UNCOUNTED_KINDS, EdgeKind.OUT)  # they constrain a counter
_TARGET_TYPES = {
    EdgeKind.REARM: ContextType.AT_START,
    EdgeKind.OUT: ContextType.LABEL,
    EdgeKind.DEFAULT: ContextType.CASE_SWITCH,
}


def legalize_task(
    contexts: Sequence[Context],
    edges: Iterable[Edge],
    or_joins: Collection[int] = (),
    priorities: Mapping[int, int] | None = None,
) -> LegalTask:
    """Derive the counters and successor lists of `contexts` from `edges`, without modifying the drafts.

    `or_joins` are the labels that start on any one signal. An entry of `priorities` is ignored if the
    context's type has no priority field.
    """
    _check_size(sum(context.type != ContextType.LABEL for context in contexts))
    or_joins = set(or_joins)
    edges = _deduplicate_edges(edges)
    _check_drafts(contexts, or_joins)
    _check_edges(contexts, edges, or_joins)
    fixed_counters = _compute_fixed_counters(contexts, edges, or_joins) if edges or or_joins else {}
    implied_edges = _find_implied_edges(contexts, edges, or_joins) if edges or or_joins else set()

    editor = ContextEditor([instantiate_template(context) for context in contexts])
    _connect_contexts(editor, [edge for edge in edges if edge not in implied_edges], fixed_counters)
    editor.split_fan_in()
    for index, context in enumerate(contexts):
        if priorities and index in priorities and supports_priority(context):
            editor.set_priority(index, priorities[index])
    return _assign_context_ids(editor.contexts, len(contexts))


def _check_size(count: int) -> None:
    if count > MAX_CONTEXTS:
        message = f"The task has at least {count} contexts; the limit is {MAX_CONTEXTS}."
        raise DeviceFaultError(ErrorCode.TOO_MANY_CONTEXTS, message)


def _deduplicate_edges(edges: Iterable[Edge]) -> list[Edge]:
    seen_edges: set[Edge] = set()
    distinct_edges: list[Edge] = []
    for edge in edges:
        if edge not in seen_edges or edge[2] == EdgeKind.CASE:
            seen_edges.add(edge)
            distinct_edges.append(edge)
    return distinct_edges


def _check_drafts(contexts: Sequence[Context], or_joins: set[int]) -> None:
    for index, context in enumerate(contexts):
        has_counter = context.pred_cnt or context.pred_cnt_init
        if has_counter or context.successors or context.alternates or context.fields.get("prefetch_enable"):
            message = f"Draft {index} has a counter, a successor list or a prefetch; use edges instead."
            raise DeviceFaultError(ErrorCode.DRAFT_ALREADY_LINKED, message)
    for index in or_joins:
        if not 0 <= index < len(contexts) or contexts[index].type != ContextType.LABEL:
            message = f"The OR-join {index} must be a label of the task."
            raise DeviceFaultError(ErrorCode.JOIN_NOT_A_LABEL, message)


def _check_edges(contexts: Sequence[Context], edges: Sequence[Edge], or_joins: set[int]) -> None:
    branches: set[tuple[int, int]] = set()
    for source, target, kind in edges:
        if not (0 <= source < len(contexts) and 0 <= target < len(contexts)):
            message = f"The edge {source} to {target} is out of range for {len(contexts)} contexts."
            raise DeviceFaultError(ErrorCode.CONTEXT_ID_OUT_OF_RANGE, message)
        source_type, target_type = contexts[source].type, contexts[target].type
        is_valid_source = kind in _OUTGOING_KINDS.get(source_type, _ORDINARY_KINDS)
        if not is_valid_source or target_type != _TARGET_TYPES.get(kind, target_type):
            message = (
                f"No {kind} edge can connect {source_type.name} {source} to {target_type.name} {target}."
            )
            raise DeviceFaultError(ErrorCode.WRONG_EDGE_KIND, message)
        if kind in _BRANCH_KINDS and target not in or_joins:
            if (source, target) in branches:
                message = f"Two branches of switch {source} lead to {target}, which must be an OR-join."
                raise DeviceFaultError(ErrorCode.BRANCHES_NEED_JOIN, message)
            branches.add((source, target))


def _compute_fixed_counters(
    contexts: Sequence[Context], edges: Sequence[Edge], or_joins: set[int]
) -> dict[int, int]:
    """Return, by context, the counters that are not the number of incoming edges."""
    counters = dict.fromkeys(or_joins, 1)
    special_edges = [edge for edge in edges if edge[2] in _SPECIAL_KINDS]
    input_counts = Counter(
        [target for _, target, kind in edges if kind not in _SPECIAL_KINDS] if special_edges else ()
    )
    for source, target, kind in special_edges:
        if kind == EdgeKind.PREFETCH:
            _check_inputs("Prefetch", source, input_counts[source], 0)
            counters[source] = 1
        elif kind == EdgeKind.REARM:
            # One signal from the at_end must be sufficient to start the next slice.
            _check_inputs("The at_start", target, input_counts[target], 1)
        elif kind == EdgeKind.OUT:
            _check_inputs("Out label", target, input_counts[target], 0)
            slice_count = counters[target] = contexts[target].fields.get("thread_dim", 0)
            if not 1 <= slice_count <= MAX_COUNTER:
                message = f"Out label {target} has thread_dim {slice_count}; it must be 1 to {MAX_COUNTER}."
                raise DeviceFaultError(ErrorCode.SLICE_COUNT_OUT_OF_RANGE, message)
    return counters


def _check_inputs(role: str, index: int, actual_count: int, expected_count: int) -> None:
    if actual_count != expected_count:
        message = f"{role} {index} has {actual_count} ordinary inputs instead of {expected_count}."
        raise DeviceFaultError(ErrorCode.WRONG_INPUT_COUNT, message)


def _compute_start_order(contexts: Sequence[Context], edges: Sequence[Edge], or_joins: set[int]) -> list[int]:
    """Return an order in which the contexts could first start if every branch ran."""
    predecessors: list[list[int]] = [[] for _ in contexts]
    for source, target, kind in edges:
        if kind not in _UNCOUNTED_KINDS:
            predecessors[target].append(source)
    order = sort_startable_steps(predecessors, or_joins)
    if len(order) < len(contexts):
        index = min(set(range(len(contexts))).difference(order))
        message = f"Draft {index} can never start: it depends on a cycle, or on an OR-join with no input."
        raise DeviceFaultError(ErrorCode.CONTEXT_NEVER_STARTS, message)
    return order


def _find_implied_edges(contexts: Sequence[Context], edges: Sequence[Edge], or_joins: set[int]) -> set[Edge]:
    """Return the edges that a longer path implies.

    Only unconditional edges are considered: the target needs the edge in every execution, and runs as often
    as the source. That excludes the edges of a switch, edges into an OR-join (including back edges) or an
    at_start, and edges that enter or leave a lane.
    """
    lanes = [get_lane(context) for context in contexts]
    unconditional_edges = [
        (source, target)
        for source, target, kind in edges
        if kind == EdgeKind.PLAIN
        and target not in or_joins
        and contexts[target].type != ContextType.AT_START
        and lanes[source] == lanes[target]
    ]
    start_order = _compute_start_order(contexts, edges, or_joins)
    # An implied edge has a source with another successor, and a target with another predecessor.
    output_counts, input_counts = (Counter(map(itemgetter(end), unconditional_edges)) for end in (0, 1))
    if not any(output_counts[source] > 1 < input_counts[target] for source, target in unconditional_edges):
        return set()
    steps = [index for index in start_order if index in output_counts or index in input_counts]
    step_indices = {index: step for step, index in enumerate(steps)}
    predecessors: list[list[int]] = [[] for _ in steps]
    for source, target in unconditional_edges:
        predecessors[step_indices[target]].append(step_indices[source])
    pairs = ((steps[source], steps[target]) for source, target in find_transitive_edges(predecessors))

    # An edge from a context with write-backs to an at_end is later rerouted through them, so it must stay.
    writers = {source for source, target, _ in edges if contexts[target].type == ContextType.WRITEBACK_DATA}
    return {
        (source, target, EdgeKind.PLAIN)
        for source, target in pairs
        if source not in writers or contexts[target].type != ContextType.AT_END
    }


def _connect_contexts(
    editor: ContextEditor, edges: Sequence[Edge], fixed_counters: Mapping[int, int]
) -> None:
    for index, count in fixed_counters.items():
        editor.add_to_counter(index, count)
    for source, target, kind in edges:
        if kind == EdgeKind.PREFETCH:
            editor.add_prefetch(target, source)
        elif kind != EdgeKind.DEFAULT:
            editor.add_successor(source, target, alternate=kind in _ALTERNATE_KINDS)
        if kind not in _UNCOUNTED_KINDS and target not in fixed_counters:
            editor.add_to_counter(target, 1)
    for source, target, kind in edges:
        if kind == EdgeKind.CASE:
            switch = editor.contexts[source]
            switch.fields["label_list_len"] = len(switch.successors)
        elif kind == EdgeKind.PLAIN and editor.contexts[target].type == ContextType.AT_END:
            editor.route_through_write_backs(source, target)


def _assign_context_ids(contexts: Sequence[Context], draft_count: int) -> LegalTask:
    """Remove unused labels, and give the lowest ids to the contexts with counter 0."""
    ready_indices = [
        index
        for index, context in enumerate(contexts)
        if not context.pred_cnt and (context.successors or context.type != ContextType.LABEL)
    ]
    order = ready_indices + [index for index, context in enumerate(contexts) if context.pred_cnt]
    _check_size(len(order))
    ids = {index: new_id for new_id, index in enumerate(order)}
    ordered_contexts = [contexts[index] for index in order]
    for context in ordered_contexts:
        context.successors = [ids[target] for target in context.successors]
        context.alternates = [ids[target] for target in context.alternates]
        for slot in SRC_SLOTS[: context.fields.get("prefetch_enable", 0).bit_length()]:
            context.fields[slot] = ids[context.fields[slot]]
    draft_ids = {index: ids[index] for index in range(draft_count) if index in ids}
    return LegalTask(ordered_contexts, draft_ids, len(ready_indices))
