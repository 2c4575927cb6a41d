"""Builds and runs models of one node, in any domain."""

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper

from npuflow.simulator.ops.base import Operand
from npuflow.simulator.ops.kernel.definition import Kernel, Port, Step
from npuflow.simulator.ops.kernel.workload import Workload
from npuflow.simulator.ops.registry import find_op
from support.runs import run_model


def make_node_model(op, inputs, outputs=1, constants=(), opset=23, **attributes):
    """`op` may have a domain. An input is an array, or None if absent. `constants` lists input ports.

    `outputs` is a count, or has a flag for each output that says whether it is present.
    """
    domain, _, op_type = op.rpartition(".")
    names = ["" if array is None else f"input{port}" for port, array in enumerate(inputs)]
    flags = [True] * outputs if isinstance(outputs, int) else outputs
    output_names = [f"output{port}" if flag else "" for port, flag in enumerate(flags)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, output_names, "node", domain=domain, **attributes)],
        "single_node",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for port, (name, array) in enumerate(zip(names, inputs, strict=True))
            if name and port not in constants
        ],
        [ValueInfoProto(name=name) for name in output_names if name],
        [numpy_helper.from_array(inputs[port], names[port]) for port in constants if names[port]],
    )
    opsets = [helper.make_opsetid("", opset), *([helper.make_opsetid(domain, 1)] if domain else [])]
    return helper.make_model(graph, opset_imports=opsets, ir_version=11)


def select_model_inputs(inputs, constants=()):
    return [
        np.asarray(array) for port, array in enumerate(inputs) if array is not None and port not in constants
    ]


def run_node(tmp_path, op, inputs, outputs=1, **attributes):
    """Return the outputs of the node, at the model's own precision."""
    model = make_node_model(op, inputs, outputs, **attributes)
    result = run_model(tmp_path, model, select_model_inputs(inputs), precision_mode_v2="origin")
    assert not result.get_finding_codes(), result.summary["findings"][:3]
    return result.outputs


def make_workload(op_name, *operands, **attributes):
    """Return the kernel of one op, on ND operands that are given as (shape, dtype)."""
    op = find_op(op_name)
    attrs, inputs = op.upgrade(attributes, 0, 1), tuple(Operand(*operand) for operand in operands)
    outputs = tuple(op.infer(attrs, *inputs))
    ports = (tuple(Port(operand.dtype, "ND", 1) for operand in side) for side in (inputs, outputs))
    core = "vector" if op.unit != "cube" else "mix" if op.uses_vector_unit else "cube"
    kernel = Kernel((Step(op.name, attrs, range(len(inputs)), outputs[0].dtype),), *ports, core)
    return Workload(kernel, inputs, outputs)
