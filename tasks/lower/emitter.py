"""Writes the lowered graph as tables."""

from collections.abc import Hashable, Iterator
from functools import lru_cache

from ...data.graph.hints import NO_HINTS
from ...data.storage.names import UniqueNames
from ...data.tables.base import NONE, TableWriter
from ...data.tables.control_flow import ControlFlow
from ...data.tables.graph import ROOT, Binding, Buffer, Core, Edge, KernelCode, Space, Tensor
from ...data.tables.graph import Node as NodeRow
from ...data.tables.source import WeightRecipe
from ...data.tensors.dtypes import is_float
from ...data.tensors.formats import UNKNOWN, Shape
from ...simulator.ops.base import Operand
from ...simulator.ops.kernel.definition import ABSENT, OUTPUT_STAGE_ATTRIBUTE, Kernel, Port, Step
from ...simulator.ops.pseudo import DATA, NET_OUTPUT
from .input_shapes import ShapeRange
from .ir import ConstantFolder, Graph, LoopSubgraphs, Node, Value

_MAX_HOST_INPUT_BYTES = 1024  # an AI CPU op's integer constants up to this size can be passed in its args


def _select_core(node: Node, split_cores: bool) -> Core:
    if node.engine != "aicore" or node.subgraphs:
        return ""
    if node.op.unit != "cube":
        return "vector"
    later_steps = node.fused_steps[node.attrs.get(OUTPUT_STAGE_ATTRIBUTE, 0) :]
    has_vector_work = node.op.uses_vector_unit or not all(step.op.in_cube_pipe for step in later_steps)
    return "mix" if split_cores and has_vector_work else "cube"


def _build_kernel(node: Node, inputs: list[Value], core: Core) -> Kernel:
    values = [*inputs, *(step.outputs[0] for step in node.steps)]
    indices = {value: index for index, value in enumerate(values)}
    # The first step has one kernel input per port, even if it reads the same value twice.
    ports = iter(range(len(inputs)))
    operand_indices = [[next(ports) if value else ABSENT for value in node.inputs]]
    for step in node.fused_steps:
        operand_indices.append([indices[value] if value else ABSENT for value in step.inputs])
    steps = tuple(
        Step(step.op.name, step.attrs, step_indices, step.outputs[0].dtype)
        for step, step_indices in zip(node.steps, operand_indices, strict=True)
    )
    input_ports, output_ports = (
        tuple(Port(value.dtype, value.format, value.groups) for value in port_values)
        for port_values in (inputs, node.kernel_outputs)
    )
    return Kernel(steps, input_ports, output_ports, core, node.hints.registry, node.hints.overflow_address)


def _build_kernel_key(node: Node, inputs: list[Value], core: Core) -> Hashable:
    """Return a key that is equal only for nodes with equal kernels. It is faster to build than a kernel."""
    ports = [
        value and (value.dtype, value.format, value.groups) for value in node.inputs + node.kernel_outputs
    ]
    hints = node.hints
    key = [node.op, repr(node.attrs), core, hints.registry, hints.overflow_address, len(node.inputs), *ports]
    if node.fused_steps:
        values = [None, *inputs, *[step.outputs[0] for step in node.steps]]
        key += [(values.index(value), value.dtype, value.format, value.groups) for value in values[1:]]
        key += [(step.op, repr(step.attrs), *map(values.index, step.inputs)) for step in node.fused_steps]
    return tuple(key)


@lru_cache(maxsize=4096)
def _compute_storage(shape: Shape, dtype: str, format: str, groups: int) -> tuple[Shape, Shape, int]:
    """Return the origin shape, the storage shape and the size in bytes."""
    shape = tuple(map(int, shape))  # an op may return NumPy integers
    operand = Operand(shape, dtype, format, groups)
    return (shape, shape, UNKNOWN) if UNKNOWN in shape else (shape, operand.storage_shape, operand.nbytes)


class Emitter:
    def __init__(
        self, constants: ConstantFolder, split_cores: bool, input_ranges: dict[str, ShapeRange]
    ) -> None:
        self.constants, self.split_cores, self.input_ranges = constants, split_cores, input_ranges
        self.nodes: list[NodeRow] = []
        self.edges: list[Edge] = []
        self.tensors: list[Tensor] = []
        self.buffers: list[Buffer] = []
        self.weights: list[WeightRecipe] = []
        self.kernels: dict[bytes, KernelCode] = {}
        self._kernel_ids: dict[object, int] = {}
        self._tensor_ids: dict[Value, int] = {}
        self._weight_buffer_ids: dict[tuple[int, str, str, int], int] = {}
        self._node_names = UniqueNames()

    def _emit_buffer(self, value: Value, byte_count: int) -> int:
        buffer_id = len(self.buffers)
        if is_constant := value.recipe != NONE:
            key = (value.recipe, value.dtype, value.format, value.groups)
            if key in self._weight_buffer_ids:
                return self._weight_buffer_ids[key]
            self._weight_buffer_ids[key] = buffer_id
            self.weights.append(WeightRecipe(buffer_id, value.name, *key))
        space = "weight" if is_constant else "activation"
        self.buffers.append(Buffer(buffer_id, value.name, space, byte_count))
        return buffer_id

    def _emit_tensor(self, value: Value, graph_id: int) -> int:
        """Add the row for `value`, whose base must have one, and return its id."""
        dtype, format, groups = value.dtype, value.format, value.groups
        shape, storage_shape, size = _compute_storage(value.shape, dtype, format, groups)
        if value.base:
            base = self.tensors[self._tensor_ids[value.base]]
            buffer_id, offset = base.buffer, base.buffer_offset + int(value.offset)
            if UNKNOWN != self.buffers[buffer_id].size < offset + size:  # a cache grows
                self.buffers[buffer_id] = self.buffers[buffer_id]._replace(size=offset + size)
        else:
            buffer_id, offset = self._emit_buffer(value, size), 0
        tensor_id = self._tensor_ids[value] = len(self.tensors)
        # Keyword arguments are measurably slower.
        tensor = Tensor(
            tensor_id, value.name, dtype, shape, format, storage_shape, groups, size,
            buffer_id, offset, False, b"", graph_id,
        )  # fmt: skip
        self.tensors.append(tensor)
        return tensor_id

    def _emit_bases(self, value: Value, graph_id: int) -> None:
        bases = []
        while value.base and value.base not in self._tensor_ids:
            bases.append(value := value.base)
        for base in reversed(bases):
            self._emit_tensor(base, graph_id)

    def _emit_tensors(self, values: list[Value], graph_id: int) -> tuple[int, ...]:
        """Return the tensor ids of `values`, after adding the missing rows for them and for their bases."""
        tensor_ids = []
        for value in values:
            if (tensor_id := self._tensor_ids.get(value)) is None:
                if value.base:
                    self._emit_bases(value, graph_id)
                tensor_id = self._emit_tensor(value, graph_id)
            tensor_ids.append(tensor_id)
        return tuple(tensor_ids)

    def _attach_constant_data(self, node: Node) -> None:
        """Store the data of the constants that the host reads in their tensor rows."""
        host_inputs = (*node.op.value_inputs, *node.op.tiling_inputs, *node.hints.infer_depends)
        if not host_inputs and node.engine == "aicore":
            return
        for port, value in enumerate(node.inputs):
            if value and value.is_constant:
                fits_in_args = (
                    node.engine.startswith("aicpu")
                    and not is_float(value.dtype)
                    and value.operand.nbytes <= _MAX_HOST_INPUT_BYTES
                )
                if fits_in_args or node.engine == "host" or node.op.input_name(port) in host_inputs:
                    tensor = self.tensors[self._tensor_ids[value]]
                    data = self.constants.get_array(value).astype(value.dtype).tobytes()
                    self.tensors[tensor.id] = tensor._replace(has_value=True, value=data)

    def _emit_kernel(self, node: Node, inputs: list[Value], core: Core) -> int:
        key = _build_kernel_key(node, inputs, core)
        if (kernel_id := self._kernel_ids.get(key)) is None:
            code = _build_kernel(node, inputs, core).to_bytes()
            if code not in self.kernels:
                self.kernels[code] = KernelCode(len(self.kernels), node.op.name, code)
            kernel_id = self._kernel_ids[key] = self.kernels[code].id
        return kernel_id

    def _emit_node(self, node: Node, graph_id: int, subgraph_ids: tuple[int, ...]) -> None:
        inputs, core, kernel_id = node.kernel_inputs, _select_core(node, self.split_cores), NONE
        if node.subgraphs and node.pseudo_op.is_loop:
            inputs = LoopSubgraphs(*node.subgraphs).condition.outputs
        input_ids = self._emit_tensors(inputs, graph_id)
        if node.engine != "local" and not node.subgraphs:
            kernel_id = self._emit_kernel(node, inputs, core)
            self._attach_constant_data(node)
        sources, step_names = tuple(node.sources), (node.sources[-1],)
        for step in node.fused_steps:
            sources, step_names = (*sources, *step.sources), (*step_names, step.sources[-1])
        name, output_ids = (
            self._node_names.reserve_name(node.name),
            self._emit_tensors(node.kernel_outputs, graph_id),
        )
        hints = "" if node.hints is NO_HINTS else node.hints.model_dump_json(exclude_defaults=True)
        # Keyword arguments are measurably slower.
        row = NodeRow(
            len(self.nodes), name, node.op.name, node.engine, core, input_ids, output_ids, kernel_id,
            sources, step_names, subgraph_ids, node.thread, hints, graph_id,
        )  # fmt: skip
        self.nodes.append(row)

    def _emit_edges(self, graph: Graph, graph_id: int, first_node_id: int) -> None:
        node_ids = {node: node_id for node_id, node in enumerate(graph.nodes, first_node_id)}
        producers = {
            value: (node_id, port)
            for node, node_id in node_ids.items()
            for port, value in enumerate(node.kernel_outputs)
        }
        edges = []
        for node, dst in node_ids.items():
            for value in node.iterate_read_values() if node.subgraphs else node.kernel_inputs:
                # A slice depends on the producer of the tensor that contains it.
                produced = value.base if value.base and value not in producers else value
                if (producer := producers.get(produced)) and producer[0] < dst:
                    edges.append((producer[0], producer[1], dst, self._tensor_ids[produced]))
            for other in node.control_inputs:
                edges.append((node_ids[other], len(other.kernel_outputs), dst, NONE))
        self.edges += [Edge(src, dst, tensor_id, graph_id) for src, _, dst, tensor_id in sorted(edges)]

    def _bind_value(self, space: Space, name: str, value: Value) -> Binding:
        buffer_id = self.tensors[self._tensor_ids[value]].buffer
        self.buffers[buffer_id] = self.buffers[buffer_id]._replace(space=space)
        if space != "input":
            return Binding("output", name, value.dtype, value.shape, buffer_id)
        lowest, highest = self.input_ranges[name] if value.has_dynamic_shape else ((), ())
        return Binding("input", name, value.dtype, value.shape, buffer_id, lowest=lowest, highest=highest)

    def _build_control_flow_rows(self, graphs: list[Graph]) -> Iterator[ControlFlow]:
        for node_id, node in enumerate(node for graph in graphs for node in graph.nodes):
            if facts := node.control_facts:
                limit_ids = tuple(self._tensor_ids[value] for value in facts.limits)
                yield ControlFlow(node_id, facts.branches, facts.trip_count, limit_ids)

    def write_tables(self, root: Graph, output_names: list[str], writer: TableWriter) -> None:
        input_nodes = [
            Node(value.name, DATA, {}, inputs=[], outputs=[value], sources=[value.name], engine="local")
            for value in root.inputs
        ]
        name = NET_OUTPUT.name
        output_node = Node(name, NET_OUTPUT, {}, root.outputs, outputs=[], sources=[name], engine="local")
        root.nodes = [*input_nodes, *root.nodes, output_node]
        graphs, first_node_ids = [root], []
        for graph_id, graph in enumerate(graphs, ROOT):  # breadth first: the loop extends `graphs`
            first_node_ids.append(len(self.nodes))
            for node in graph.nodes:
                subgraph_ids = range(len(graphs), len(graphs) + len(node.subgraphs)) if node.subgraphs else ()
                self._emit_node(node, graph_id, tuple(subgraph_ids))
                graphs += node.subgraphs
        for graph_id, graph in enumerate(graphs, ROOT):
            self._emit_edges(graph, graph_id, first_node_ids[graph_id])
        bindings = [self._bind_value("input", value.name, value) for value in root.inputs]
        bindings += (
            self._bind_value("output", name, value)
            for name, value in zip(output_names, root.outputs, strict=True)
        )
        if control_flow_rows := list(self._build_control_flow_rows(graphs)):
            writer.write_rows(ControlFlow, control_flow_rows)
        writer.write_rows(NodeRow, self.nodes, share=True)
        writer.write_rows(Edge, self.edges, share=True)
        writer.write_rows(Tensor, self.tensors, share=True)
        writer.write_rows(Buffer, self.buffers, share=True)
        writer.write_rows(Binding, bindings)
        writer.write_rows(KernelCode, self.kernels.values())
        writer.write_rows(WeightRecipe, self.weights)
