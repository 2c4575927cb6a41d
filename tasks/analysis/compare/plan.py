"""Reads the kernels of a simulated plan, with the source nodes of each step."""

from collections import defaultdict
from typing import NamedTuple

from ....data.tables.base import NONE, Tables
from ....data.tables.graph import Node
from ....data.tables.results import Span
from ....simulator.host.graph import HostGraph
from ....simulator.ops.work import StoredTensor, make_stored_tensor
from ...common.step_names import StepNameResolver


class PlannedStep(NamedTuple):
    """One step of a kernel. Graph fusions and folding give it several source nodes."""

    nodes: tuple[str, ...]
    is_implicit: bool = False  # the vendor's kernel names may omit it, as they do FixPipe and quantization


class PlannedKernel(NamedTuple):
    name: str
    op: str
    steps: tuple[PlannedStep, ...]  # empty for a kernel that the compiler inserted
    inputs: tuple[StoredTensor, ...]
    outputs: tuple[StoredTensor, ...]
    predicted_us: float

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for step in self.steps for name in step.nodes))


def _list_steps(node: Node, resolver: StepNameResolver) -> tuple[PlannedStep, ...]:
    if node.kernel == NONE:
        return ()
    steps, ops = [], resolver.graph.get_kernel(node).ops
    for index, (name, op) in enumerate(zip(resolver.resolve_step_names(node), ops, strict=False)):
        is_quantization = op.quantizes or op.dequantizes
        if name.inserted or (is_quantization and "quant" not in resolver.get_source_op(name.name).lower()):
            continue
        if nodes := tuple(source for source in name.sources if source in resolver.source_nodes):
            is_output_stage = ops[0].unit == "cube" and (op.in_cube_pipe or op.operator == "+")
            steps.append(PlannedStep(nodes, index > 0 and (is_output_stage or is_quantization)))
    return tuple(steps)


def read_planned_kernels(tables: Tables, is_vendor_plan: bool) -> list[PlannedKernel]:
    """Return the kernels that take time, in the order of their first runs."""
    graph, durations = HostGraph(tables), defaultdict[tuple[int, str], float](float)
    for span in tables.read_rows(Span):
        if span.op and span.node != NONE and span.end_us > span.start_us:
            durations[span.node, span.op] += span.end_us - span.start_us
    resolver, kernels = StepNameResolver(graph), []
    for (node_id, op), predicted_us in durations.items():
        node = graph.nodes[node_id]
        if op != node.op:  # a memset or a copy that belongs to the node
            kernels.append(PlannedKernel(f"{node.name}/{op}", op, (), (), (), predicted_us))
            continue
        inputs, outputs = (
            tuple(
                make_stored_tensor(tensor.storage_shape, tensor.dtype, tensor.format)
                for tensor in map(graph.tensors.__getitem__, tensor_ids)
            )
            for tensor_ids in (node.inputs, node.outputs)
        )
        # The kernels of a vendor file have the names that its captures record.
        steps = (PlannedStep((node.name,)),) if is_vendor_plan else _list_steps(node, resolver)
        kernels.append(PlannedKernel(node.name, op, steps, inputs, outputs, predicted_us))
    return kernels
