"""Checks each FFTS+ task's counters against its edges, and that every context is reachable."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain

from ...data.errors import DeviceFaultError, ErrorCode
from ...data.layouts.ffts import Context, ContextType
from ...data.tables.findings import Finding
from ...simulator.device.ffts import has_default_case, list_prefetch_contexts
from ...simulator.device.trace import TaskLocation
from ...simulator.host.diagnosis import Diagnosis
from ...simulator.host.runtime import Runtime


def _list_counted_targets(contexts: list[Context], index: int) -> list[int]:
    """Return the contexts whose counters include a signal from context `index`."""
    context = contexts[index]
    if context.type == ContextType.AT_END:
        return context.alternates
    targets = [*context.successors, *context.alternates]
    is_case_switch = context.type == ContextType.CASE_SWITCH and context.fields["load0_enable"]
    return [*targets, index + 1] if is_case_switch and has_default_case(contexts, index) else targets


def _find_problems(contexts: list[Context], ready_count: int) -> Iterator[tuple[int, ErrorCode, str]]:
    """Yield the context, the code and the message predicate of each problem."""
    targets = [_list_counted_targets(contexts, index) for index in range(len(contexts))]
    prefetches = [list_prefetch_contexts(context) for context in contexts]
    signal_counts = Counter(chain.from_iterable(targets))
    expected_counts = signal_counts.copy()
    for index, context in enumerate(contexts):
        for target in (*context.successors, *context.alternates, *prefetches[index]):
            if target >= len(contexts):
                problem = f"refers to context {target}, but the task has {len(contexts)}"
                yield index, ErrorCode.CONTEXT_ID_OUT_OF_RANGE, problem
                return
        for prefetch in prefetches[index]:
            expected_counts[prefetch] = 1 + signal_counts[prefetch]
        if context.type == ContextType.AT_END and context.successors:
            for out_label in context.alternates:
                expected_counts[out_label] = contexts[context.successors[0]].fields["thread_dim"]
    reachable, stack = set(range(ready_count)), list(range(ready_count))
    while stack:
        index = stack.pop()
        unvisited = {*targets[index], *prefetches[index]} - reachable
        reachable |= unvisited
        stack += unvisited
    for index, context in enumerate(contexts):
        count, expected = context.pred_cnt, expected_counts[index]
        is_or_join = context.type == ContextType.LABEL and count == 1 and expected == signal_counts[index] > 1
        if index not in reachable:
            yield index, ErrorCode.UNREACHABLE_CONTEXT, "never runs: no path leads to it from a ready context"
        elif index < ready_count and expected:
            yield index, ErrorCode.COUNTER_MISMATCH, f"starts at launch, but {expected} contexts signal it"
        elif count != expected and not is_or_join:
            yield index, ErrorCode.COUNTER_MISMATCH, f"has counter {count}, but is signaled {expected} times"
        elif count != context.pred_cnt_init:
            problem = f"has counter {count}, but reloads {context.pred_cnt_init} for its next run"
            yield index, ErrorCode.COUNTER_MISMATCH, problem


def check_contexts(runtime: Runtime, diagnosis: Diagnosis) -> Iterator[Finding]:
    for index, entry in enumerate(runtime.program.entries):
        if entry.kind == "ffts":
            try:
                sqe, contexts = runtime.decoder.decode_task(entry.sqe)
            except DeviceFaultError:
                continue  # execution reports this fault
            for context, code, problem in _find_problems(contexts, sqe.ready_contexts):
                location = TaskLocation(index, context)
                message = f"{diagnosis.describe_location(location)} {problem}."
                yield diagnosis.create_finding(code, message, [location])
