"""The FFTS+ scheduler's state for one running task: its counters, lanes and pending signals."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ...data.errors import DeviceFaultError, ErrorCode
from ...data.layouts.ffts import MAX_COUNTER, SRC_SLOTS, Context, ContextType, Sqe


class ReadyContext(NamedTuple):
    context: int
    thread: int
    predecessors: Sequence[int]


def list_prefetch_contexts(context: Context) -> list[int]:
    if not (enabled := context.fields.get("prefetch_enable")):
        return []
    return [context.fields[name] for slot, name in enumerate(SRC_SLOTS) if enabled >> slot & 1]


def has_default_case(contexts: Sequence[Context], switch: int) -> bool:
    following = contexts[switch + 1 : switch + 2]
    return any(
        context.type == ContextType.CASE_SWITCH and not context.fields["load0_enable"]
        for context in following
    )


class RunningTask:
    def __init__(self, sqe: Sqe, contexts: list[Context]) -> None:
        self.sqe, self.contexts = sqe, contexts
        self.counters = [context.pred_cnt for context in contexts]
        self.active_count = sqe.ready_contexts  # of contexts that are ready or running
        self.final_steps: dict[int, None] = {}  # an ordered set of the steps that have no successor yet
        self._senders: dict[int, list[int]] = {}  # by context, the steps that signalled it since it last ran
        self._slice_counts: defaultdict[int, int] = defaultdict(int)  # by at_start context
        self._run_counts: dict[int, int] = {}  # by context, since the last switch

    def get_context(self, index: int) -> Context:
        if index >= len(self.contexts):
            message = f"it references context {index} of {len(self.contexts)}"
            raise DeviceFaultError(ErrorCode.CONTEXT_ID_OUT_OF_RANGE, message)
        return self.contexts[index]

    def begin_context(self, ready: ReadyContext) -> int:
        """Return the index of the slice that this run of the context processes."""
        index, fields = ready.context, self.contexts[ready.context].fields
        self._run_counts[index] = run_count = self._run_counts.get(index, 0) + 1
        if run_count > MAX_COUNTER:
            raise DeviceFaultError(ErrorCode.HANG, "it is in a cycle of contexts that contains no switch")
        if self.contexts[index].type != ContextType.AT_START:
            return ready.thread if fields.get("aten") else 0
        self._slice_counts[index] += 1
        return fields["thread_id_init"] + (self._slice_counts[index] - 1) * fields["thread_window_size"]

    def finish_context(
        self, finished: ReadyContext, thread: int, step: int, choice: int | None
    ) -> list[ReadyContext]:
        """Signal the successors of `finished`, which ran as `step`, and return those that become ready."""
        for predecessor in finished.predecessors:
            self.final_steps.pop(predecessor, None)
        self.final_steps[step] = None
        ready = []
        for target in self._select_successors(finished.context, thread, choice):
            context = self.get_context(target)
            self._senders.setdefault(target, []).append(step)
            self.counters[target] = (self.counters[target] - 1) & MAX_COUNTER
            if not self.counters[target]:
                self.counters[target] = context.pred_cnt_init
                ready.append(ReadyContext(target, thread, self._senders.pop(target)))
        self.active_count += len(ready) - 1
        return ready

    def _select_successors(self, index: int, thread: int, choice: int | None) -> Sequence[int]:
        context = self.contexts[index]
        if context.type == ContextType.AT_END:
            restarted = (start for start in context.successors if self._has_next_slice(start, thread))
            return [*context.alternates, *restarted]
        if choice is None:
            return context.successors
        self._run_counts.clear()
        if context.type == ContextType.COND_SWITCH:
            return context.alternates if choice else context.successors
        if choice < len(context.successors):
            return [context.successors[choice]]
        if not has_default_case(self.contexts, index):
            message = "its index can be out of range, and it has no default case"
            raise DeviceFaultError(ErrorCode.CASE_OUT_OF_RANGE, message)
        return [index + 1]

    def _has_next_slice(self, at_start: int, thread: int) -> bool:
        fields = self.get_context(at_start).fields
        if thread + fields["thread_window_size"] < fields["thread_dim"]:
            return True
        self._slice_counts.pop(at_start, None)
        return False

    def find_stalled_context(self) -> tuple[int, DeviceFaultError] | None:
        """Return the first context that has received some, but not all, of its signals, and its fault."""
        for index, senders in sorted(self._senders.items()):
            count = self.contexts[index].pred_cnt
            message = (
                f"it never becomes ready: its counter is {count}, but it was signalled {len(senders)} times"
            )
            return index, DeviceFaultError(ErrorCode.HANG, message)
        return None
