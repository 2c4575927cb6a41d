"""Marks the copies for which GE creates no task, because the adjacent kernels read or write in place.

npuflow's kernels read and write entire tensors, so a marked copy still moves its bytes, but takes no time.
"""

from math import prod

from ....data.tensors.formats import FRACTAL, FRACTAL_NZ, NC1HWC0
from ....simulator.ops.cost.kernels import NO_TASK_ATTRIBUTE
from ....simulator.ops.kernel.workload import BUFFER_BLOCK_BYTES
from ..fusion_switches import Fusion
from ..ir import Consumers, Graph, Node, Value, map_consumers
from ..pass_manager import PassContext
from ..quantization import is_matrix_product


def _can_write_strided(node: Node) -> bool:
    steps = [step for step in node.steps if not (step.op.dequantizes and step.inputs[0].dtype == "int32")]
    is_short_kernel = not node.op.elementwise and len(steps) <= 2
    return is_short_kernel and all(step.op.supports_strided_output for step in steps)


def _has_contiguous_parts(node: Node, whole: Value, parts: list[Value]) -> bool:
    """Return whether each of `parts` is one aligned range of the bytes of `whole`."""
    axis = node.attrs["axis"] % len(whole.shape)
    if prod(whole.shape[:axis]) != 1 or (whole.format == NC1HWC0 and axis > 1):
        return False
    return not any(part.operand.nbytes % BUFFER_BLOCK_BYTES for part in parts[:-1])


def _has_full_fractals(value: Value) -> bool:
    return value.format == FRACTAL_NZ and not any(size % FRACTAL for size in value.shape[-2:])


def _can_write_transposed(product: Node, transpose: Node) -> bool:
    """Return whether `transpose` moves whole rows of the result of a matrix product with no fused step."""
    permutation = list(transpose.attrs.get("perm", ()))
    return is_matrix_product(product) and not product.fused_steps and permutation[3:] == [3]


def _has_task(node: Node | Graph | None) -> bool:
    return isinstance(node, Node) and node.engine == "aicore" and NO_TASK_ATTRIBUTE not in node.attrs


def _mark_elided(node: Node) -> None:
    node.attrs = {**node.attrs, NO_TASK_ATTRIBUTE: True}


class _CopyAnalyzer:
    """Finds the elided copies of one graph."""

    def __init__(self, graph: Graph, consumers: Consumers) -> None:
        self.consumers = consumers
        self.nodes = [
            node
            for node in graph.nodes
            if node.engine in ("aicore", "local") and node.inputs and not node.has_dynamic_shape
        ]
        self.producers = {value: node for node in self.nodes for value in node.kernel_outputs}
        self.fixed_values = set(graph.outputs)  # their addresses are already determined

    def _trace_views(self, value: Value) -> list[Value]:
        """Return `value` and the values that it is a view of. The last one owns the storage."""
        values = [value]
        while (producer := self.producers.get(values[-1])) and producer.engine == "local":
            values.append(producer.inputs[0])
        return values

    def _find_exclusive_producer(self, value: Value) -> Node | None:
        """Return the kernel that writes `value`, if the result has no other consumer."""
        values = self._trace_views(value)
        is_exclusive = all(len(self.consumers[view]) == 1 for view in values)
        return self.producers.get(values[-1]) if is_exclusive else None

    def elide_concatenation(self, node: Node) -> None:
        traces = [self._trace_views(value) for value in node.inputs]
        owners = {trace[-1] for trace in traces}
        if len(owners) < len(traces) or not all(_has_task(self.producers.get(owner)) for owner in owners):
            return
        if not all(map(self.fixed_values.isdisjoint, traces)):
            return
        output = node.outputs[0]
        if sum(value.operand.nbytes for value in node.inputs) != output.operand.nbytes:
            return  # parts share a block
        if not _has_contiguous_parts(node, output, node.inputs):  # rule 1
            if output.format != NC1HWC0 or node.attrs["axis"] % len(output.shape) != 1:
                return
            writers = map(self._find_exclusive_producer, node.inputs)
            if not all(writer and _can_write_strided(writer) for writer in writers):  # rule 2
                return
        self.fixed_values.update(owners)
        _mark_elided(node)

    def elide_split(self, node: Node) -> None:
        source = node.inputs[0]
        readers = [reader for value in node.outputs for reader in self.consumers[value]]
        if (
            _has_task(self.producers.get(self._trace_views(source)[-1]))
            and self.fixed_values.isdisjoint(node.outputs)
            and all(_has_task(reader) for reader in readers)
            and _has_contiguous_parts(node, source, node.outputs)
        ):
            _mark_elided(node)

    def elide_format_conversions(self, pack: Node, fuses_transpose: bool) -> None:
        transpose = self._find_exclusive_producer(pack.inputs[0])
        if transpose and transpose.op.permutes_axes:
            unpack = self._find_exclusive_producer(transpose.inputs[0])
            if unpack and unpack.op.converts_format and _has_full_fractals(unpack.inputs[0]):
                _mark_elided(unpack)
                _mark_elided(pack)
                product = self._find_exclusive_producer(unpack.inputs[0])
                if fuses_transpose and product and _can_write_transposed(product, transpose):  # rule 5
                    _mark_elided(transpose)


def mark_elided_copies(root: Graph, context: PassContext) -> None:
    """Mark copies on the AI Core whose shapes are static.

    1. A concatenation is elided if each part is one aligned, contiguous range, which any kernel can write.
       A part may have other consumers, but it is in only one elided concatenation, and is no graph output.
    2. A concatenation of NC1HWC0 channels is also elided if each part has no other consumer, and comes from
       an op that declares `supports_strided_output`, followed by at most one such step. The dequantizer of
       its sums is ignored.
    3. The format conversions around a transpose are elided if both tensors consist of full fractals, as
       when GE's ConfusionTransposeD splits or joins attention heads.
    4. A split of a kernel's result is elided if each part is one aligned, contiguous range that only kernels
       read. Concatenations have priority, as in CANN 8.
    5. The transpose of rule 3 is elided too if it has four axes, keeps the last one, and follows a matrix
       product with no fused step, which then writes the transposed result.
       --fusion_switch_file can disable this.
    """
    fuses_transpose = Fusion.TRANSPOSE_AFTER_MATMUL not in context.disabled_fusions
    ops = {node.op for node in root.list_all_nodes()}
    if not any(op.concatenates or op.converts_format or op.splits for op in ops):
        return
    consumers = map_consumers(root)
    for graph in root.iterate_graphs():
        analyzer = _CopyAnalyzer(graph, consumers)
        kernels = [node for node in analyzer.nodes if node.engine == "aicore"]
        for node in kernels:
            if node.op.concatenates and not node.is_pinned:
                analyzer.elide_concatenation(node)
            elif node.op.converts_format and _has_full_fractals(node.outputs[0]):  # rule 3
                analyzer.elide_format_conversions(node, fuses_transpose)
        for node in kernels:
            if node.op.splits and not node.is_pinned:  # rule 4
                analyzer.elide_split(node)
