"""Edits the contexts of one FFTS+ task, keeping its lists and counters within the hardware limits."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import NamedTuple

from ...data.errors import DeviceFaultError, ErrorCode
from ...data.layouts.ffts import LAYOUTS, MAX_COUNTER, MAX_PREFETCHES, SRC_SLOTS, Context, ContextType

# In these types each slot index has its own meaning, which a spill label would not preserve.
_UNSPILLABLE_TYPES = (ContextType.CASE_SWITCH, ContextType.AT_END)
_PRIORITY_FIELD = "policy_pri"


class _SuccessorList(NamedTuple):
    """A reference to the `successors` or the `alternates` of a context."""

    owner: int
    alternate: bool = False


def instantiate_template(template: Context) -> Context:
    """Return a context with every field of `template`, and no counter or successor list."""
    return Context(template.type, 0, 0, [], [], template.fields.copy())


def supports_priority(context: Context) -> bool:
    return _PRIORITY_FIELD in LAYOUTS[context.type].fields


def get_lane(context: Context) -> int | None:
    """Return the lane of an auto-mode context, which runs once per slice, or None for other contexts."""
    return context.fields.get("thread_id", 0) if context.fields.get("aten") else None


class ContextEditor:
    """Edits `contexts` in place, appending labels as needed. Ids are indices.

    A list that exceeds its slots continues in a chain of spill labels. The editor tracks these labels,
    because any other label in the last slot may have more inputs. A method changes counters only if its
    docstring says so.
    """

    def __init__(self, contexts: list[Context]) -> None:
        self.contexts = contexts
        self._spill_labels: set[int] = set()
        self._next_parts: dict[_SuccessorList, _SuccessorList] = {}
        self._last_parts: dict[_SuccessorList, _SuccessorList] = {}

    def list_successors(self, source: int, alternate: bool = False) -> list[int]:
        """Return the complete list of `source`, including the targets of its spill labels."""
        parts = self._iterate_chain(_SuccessorList(source, alternate))
        return [target for part in parts for target in self._get_targets(part)]

    def add_successor(self, source: int, target: int, alternate: bool = False) -> None:
        """Append `target` to the list of `source`, even if it is already there."""
        self._check_endpoints(source, [target])
        self._append_target(_SuccessorList(source, alternate), target, [])

    def replace_successor(
        self, source: int, old_target: int, new_target: int, alternate: bool = False
    ) -> None:
        """Replace the first occurrence of `old_target` in the list of `source`."""
        self._get_context(new_target)
        for part in self._iterate_chain(_SuccessorList(source, alternate)):
            if old_target in (targets := self._get_targets(part)):
                self._get_slots(part)[targets.index(old_target)] = new_target
                return
        message = f"Context {old_target} is not a successor of context {source}."
        raise DeviceFaultError(ErrorCode.SUCCESSOR_NOT_FOUND, message)

    def rewrite_successors(self, source: int, targets: Sequence[int]) -> None:
        """Replace the list of `source`, reusing its spill labels. An unused label gets counter 0."""
        self._check_endpoints(source, targets)
        head = _SuccessorList(source)
        self._check_capacity(head, len(targets))
        targets, parts = list(targets), list(self._iterate_chain(head))
        self._last_parts.pop(head, None)
        for part in parts:
            self._get_slots(part).clear()
            self._next_parts.pop(part, None)
        spare_labels = [part.owner for part in reversed(parts[1:])]
        for target in targets:
            self._append_target(head, target, spare_labels)
        for label in spare_labels:
            self.add_to_counter(label, -1)

    def add_to_counter(self, target: int, delta: int) -> None:
        """Set both counters of `target` to `pred_cnt + delta`, which may exceed 255 until `split_fan_in`."""
        context = self._get_context(target)
        count = context.pred_cnt + delta
        if count < 0:
            message = f"Adding {delta} makes the counter of context {target} {count}."
            raise DeviceFaultError(ErrorCode.NEGATIVE_COUNTER, message)
        context.pred_cnt = context.pred_cnt_init = count

    def split_fan_in(self) -> None:
        """Reduce every counter to at most 255, by merging each group of 255 signals in a label."""
        signals: dict[int, list[_SuccessorList]] = {
            target: [] for target, context in enumerate(self.contexts) if context.pred_cnt > MAX_COUNTER
        }
        for source, context in enumerate(self.contexts if signals else ()):
            for alternate, slots in ((False, context.successors), (True, context.alternates)):
                for target in slots:
                    if target in signals:
                        signals[target].append(_SuccessorList(source, alternate))
        for target, sources in signals.items():
            if len(sources) != (count := self.contexts[target].pred_cnt):
                message = f"Context {target} has counter {count} but {len(sources)} slots refer to it."
                raise DeviceFaultError(ErrorCode.COUNTER_MISMATCH, message)
            while len(sources) > MAX_COUNTER:
                grouped_count = len(sources) - len(sources) % MAX_COUNTER
                groups = batched(sources[:grouped_count], MAX_COUNTER, strict=True)
                sources = [self._merge_signals(group, target) for group in groups] + sources[grouped_count:]

    def route_through_write_backs(self, source: int, at_end: int) -> None:
        """Make `at_end` and its counter wait for the write-backs of `source`, if any, instead of it."""
        targets = self.list_successors(source)
        if at_end not in targets:
            message = f"Context {at_end} is not a successor of context {source}."
            raise DeviceFaultError(ErrorCode.SUCCESSOR_NOT_FOUND, message)
        write_backs = [
            target for target in targets if self.contexts[target].type == ContextType.WRITEBACK_DATA
        ]
        if not write_backs:
            return
        targets.remove(at_end)
        self.rewrite_successors(source, targets)
        for write_back in write_backs:
            if at_end not in self.list_successors(write_back):
                self.add_successor(write_back, at_end)
                self.add_to_counter(at_end, 1)
        self.add_to_counter(at_end, -1)

    def add_prefetch(self, consumer: int, prefetch: int) -> None:
        """Put `prefetch` in the next source slot of `consumer`, which then starts it."""
        if self._get_context(prefetch).type != ContextType.FLUSH_DATA:
            message = f"Context {prefetch} must be FLUSH_DATA to serve as a prefetch."
            raise DeviceFaultError(ErrorCode.NOT_A_PREFETCH, message)
        fields = self._get_fields(consumer, "prefetch_enable")
        slot = fields.get("prefetch_enable", 0).bit_length()
        if slot >= MAX_PREFETCHES:
            message = f"Context {consumer} already has {MAX_PREFETCHES} prefetches."
            raise DeviceFaultError(ErrorCode.TOO_MANY_PREFETCHES, message)
        fields[SRC_SLOTS[slot]] = prefetch
        for bitmap in ("prefetch_enable", "prefetch_once"):
            fields[bitmap] = fields.get(bitmap, 0) | 1 << slot
        fields["prefetch_config"] = fields["prefetch_enable"] | fields["prefetch_once"] << MAX_PREFETCHES

    def set_priority(self, target: int, priority: int) -> None:
        fields = self._get_fields(target, _PRIORITY_FIELD)
        width = LAYOUTS[self.contexts[target].type].fields[_PRIORITY_FIELD].width
        if priority >> width:
            message = f"Context {target}: priority {priority} must fit in {width} bits."
            raise DeviceFaultError(ErrorCode.FIELD_OUT_OF_RANGE, message)
        fields[_PRIORITY_FIELD] = priority

    def _get_context(self, index: int) -> Context:
        if not 0 <= index < len(self.contexts):
            message = f"Context id {index} is out of range for {len(self.contexts)} contexts."
            raise DeviceFaultError(ErrorCode.CONTEXT_ID_OUT_OF_RANGE, message)
        return self.contexts[index]

    def _get_fields(self, index: int, name: str) -> dict[str, int]:
        context = self._get_context(index)
        if name not in LAYOUTS[context.type].fields:
            message = f"Context {index}, of type {context.type.name}, has no {name}."
            raise DeviceFaultError(ErrorCode.UNKNOWN_FIELD, message)
        return context.fields

    def _check_endpoints(self, source: int, targets: Sequence[int]) -> None:
        for index in (source, *targets):
            self._get_context(index)
            if index in self._spill_labels:
                message = f"Label {index} is a spill label; edit the context that owns its list."
                raise DeviceFaultError(ErrorCode.SPILL_LABEL_EDITED, message)

    def _get_slots(self, part: _SuccessorList) -> list[int]:
        context = self._get_context(part.owner)
        return context.alternates if part.alternate else context.successors

    def _get_targets(self, part: _SuccessorList) -> list[int]:
        return self._get_slots(part)[:-1] if part in self._next_parts else self._get_slots(part)

    def _iterate_chain(self, part: _SuccessorList) -> Iterator[_SuccessorList]:
        yield part
        while part in self._next_parts:
            part = self._next_parts[part]
            yield part

    def _get_capacity(self, part: _SuccessorList) -> int:
        layout = LAYOUTS[self.contexts[part.owner].type]
        return (layout.alternates if part.alternate else layout.successors).capacity

    def _check_capacity(self, head: _SuccessorList, count: int) -> None:
        kind, capacity = self.contexts[head.owner].type, self._get_capacity(head)
        if count > capacity and (kind in _UNSPILLABLE_TYPES or not capacity):
            message = f"Context {head.owner}, of type {kind.name}, needs {count} slots and has {capacity}."
            raise DeviceFaultError(ErrorCode.TOO_MANY_SUCCESSORS, message)

    def _append_target(self, head: _SuccessorList, target: int, spare_labels: list[int]) -> None:
        last_part = self._last_parts.get(head, head)
        slots = self._get_slots(last_part)
        if len(slots) >= self._get_capacity(last_part):
            self._check_capacity(last_part, len(slots) + 1)
            label = spare_labels.pop() if spare_labels else self._create_label(1, lane_source=head.owner)
            last_part = self._last_parts[head] = self._add_spill_label(last_part, label)
            slots = self._get_slots(last_part)
        slots.append(target)

    def _add_spill_label(self, full_list: _SuccessorList, label: int) -> _SuccessorList:
        """Move the last slot of `full_list`, or a whole branch of a switch, into `label`."""
        slots = self._get_slots(full_list)
        kept_count = 0 if self.contexts[full_list.owner].type == ContextType.COND_SWITCH else len(slots) - 1
        self.contexts[label].successors = slots[kept_count:]
        slots[kept_count:] = [label]
        self._spill_labels.add(label)
        self._next_parts[full_list] = _SuccessorList(label)
        return self._next_parts[full_list]

    def _merge_signals(self, sources: Sequence[_SuccessorList], target: int) -> _SuccessorList:
        label = self._create_label(len(sources), lane_source=target)
        for source in sources:
            self.replace_successor(source.owner, target, label, source.alternate)
        self.add_successor(label, target)
        self.add_to_counter(target, 1 - len(sources))
        return _SuccessorList(label)

    def _create_label(self, counter: int, lane_source: int) -> int:
        thread_id = get_lane(self.contexts[lane_source])
        fields = {} if thread_id is None else {"aten": 1, "thread_id": thread_id}
        self.contexts.append(Context(ContextType.LABEL, counter, counter, fields=fields))
        return len(self.contexts) - 1
