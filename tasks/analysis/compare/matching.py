"""Groups the kernels of a capture and of a plan that compute the same nodes."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Literal, NamedTuple

from ....simulator.ops.cost.catalogue import classify_op_type
from ....simulator.ops.work import CUBE_KINDS
from ...common.disjoint_set import DisjointSet
from .capture import CapturedKernel
from .names import NodeNameIndex
from .plan import PlannedKernel

Status = Literal["same_nodes", "fused_differently", "capture_only", "plan_only"]
Evidence = Literal["names", "shapes", "op_type"]

# A global pooling is the vendor's ReduceMeanD, and a convolution of a 1x1 image its FullyConnection.
_MERGED_KINDS = {**dict.fromkeys(CUBE_KINDS, "cube"), "pool": "reduce", "composite": "elementwise"}


class KernelGroup(NamedTuple):
    status: Status
    evidence: Evidence | None  # None if one side is empty
    captured_kernels: list[CapturedKernel]
    planned_kernels: list[PlannedKernel]


def classify_kernel(kernel: CapturedKernel | PlannedKernel) -> str:
    """Return a kind that is the same for the vendor's op type and for npuflow's."""
    kind = classify_op_type(kernel.op).kind
    return _MERGED_KINDS.get(kind, kind)


def _get_signature(kernel: CapturedKernel | PlannedKernel, with_operands: bool) -> Hashable:
    kind = classify_kernel(kernel)
    if not with_operands or kind == "fill":  # the operands of a memset are not the memory that it clears
        return kind
    largest_input_size = max((tensor.size for tensor in kernel.inputs), default=0)
    return kind, largest_input_size, *((tensor.size, tensor.dtype) for tensor in kernel.outputs)


def _has_same_nodes(group: KernelGroup, captured_nodes: set[str]) -> bool:
    """Return whether `group` is one kernel on each side, and `captured_nodes` cover its explicit steps."""
    # The kernels of a loop body, or the slices of a node, occur more than once in a capture.
    if len({kernel.name for kernel in group.captured_kernels}) > 1 or len(group.planned_kernels) > 1:
        return False
    steps = group.planned_kernels[0].steps
    return all(step.is_implicit or not captured_nodes.isdisjoint(step.nodes) for step in steps)


def _match_by_names(
    captured_kernels: Sequence[CapturedKernel], planned_kernels: Sequence[PlannedKernel]
) -> Iterator[tuple[int, KernelGroup]]:
    """Yield each set of kernels that share nodes, with the index of its first kernel in the capture."""
    owners: dict[str, list[int]] = defaultdict(list)
    for planned_index, kernel in enumerate(planned_kernels):
        for node in kernel.nodes:
            owners[node].append(planned_index)
    name_index, components = NodeNameIndex(owners), DisjointSet[int]()
    captured_nodes = [name_index.find_nodes(kernel.name, kernel.original_ops) for kernel in captured_kernels]
    for nodes in filter(None, captured_nodes):
        for planned_index in (index for node in nodes for index in owners[node]):
            components.merge_sets(owners[nodes[0]][0], planned_index)
    captured_members, planned_members = defaultdict(list), defaultdict(list)
    for index, nodes in enumerate(captured_nodes):
        if nodes:
            captured_members[components.find_root(owners[nodes[0]][0])].append(index)
    for index, kernel in enumerate(planned_kernels):
        planned_members[components.find_root(index)].append(kernel)
    for root, indices in captured_members.items():
        members = [captured_kernels[index] for index in indices]
        group = KernelGroup("same_nodes", "names", members, planned_members[root])
        is_same = _has_same_nodes(group, {node for index in indices for node in captured_nodes[index]})
        yield indices[0], group if is_same else group._replace(status="fused_differently")


def match_kernels(
    captured_kernels: Sequence[CapturedKernel], planned_kernels: Sequence[PlannedKernel]
) -> list[KernelGroup]:
    """Return groups that contain each kernel once, in the order of the capture, and then of the plan.

    1. Kernels that share a source node are in one group.
    2. Each other captured kernel is paired with the first other planned kernel of the same kind and operand
       sizes. Inserted conversions have no nodes, so they are always paired like this.
    3. If the capture records no operands for a kernel, only the kind is compared.
    """
    groups = dict(_match_by_names(captured_kernels, planned_kernels))  # rule 1
    matched_ids = {
        id(kernel)
        for group in groups.values()
        for kernel in (*group.captured_kernels, *group.planned_kernels)
    }
    candidates: dict[Hashable, deque[PlannedKernel]] = defaultdict(deque)
    for kernel in planned_kernels:
        for signature in {_get_signature(kernel, with_operands) for with_operands in (True, False)}:
            candidates[signature].append(kernel)
    unmatched = [entry for entry in enumerate(captured_kernels) if id(entry[1]) not in matched_ids]
    for index, kernel in sorted(unmatched, key=lambda entry: not entry[1].outputs):
        queue = candidates[_get_signature(kernel, with_operands=bool(kernel.outputs))]  # rules 2 and 3
        while queue and id(queue[0]) in matched_ids:
            queue.popleft()
        if queue:
            matched_ids.add(id(queue[0]))
            evidence = "shapes" if kernel.outputs else "op_type"
            groups[index] = KernelGroup("same_nodes", evidence, [kernel], [queue[0]])
        else:
            groups[index] = KernelGroup("capture_only", None, [kernel], [])
    unmatched_planned = [kernel for kernel in planned_kernels if id(kernel) not in matched_ids]
    return [
        *(groups[index] for index in sorted(groups)),
        *(KernelGroup("plan_only", None, [], [kernel]) for kernel in unmatched_planned),
    ]
