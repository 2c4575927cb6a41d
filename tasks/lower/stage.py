"""The `lower` stage: from the model's nodes to fused kernels on tensors in storage formats."""

from ...data.tables.aipp import AippInput
from ...data.tables.atc_issues import AtcIssue
from ...data.tables.findings import Finding
from ...data.tables.graph import DynamicShapeReason
from ...data.tables.source import Recipe, SourceGraph, SourceTensor
from ..stage import StageContext
from .atc.issues import find_value_issues
from .constants import ConstantEvaluator
from .emitter import Emitter
from .fusion_switches import read_fusion_switches
from .importer.collectives import create_world_communicator
from .importer.graph_importer import Importer
from .input_shapes import resolve_input_ranges, resolve_input_shapes
from .input_values import build_constant_inputs
from .ir import ConstantFolder
from .pass_manager import Pass, PassContext, run_passes
from .passes.affine_folding import fold_affine_ops
from .passes.aipp_fusion import fuse_aipp
from .passes.aipp_insertion import insert_aipp
from .passes.collective_ordering import order_collectives
from .passes.control_flow_analysis import analyze_control_flow
from .passes.copy_elision import mark_elided_copies
from .passes.dead_node_elimination import eliminate_dead_nodes
from .passes.dual_output_fusion import fuse_dual_outputs
from .passes.dynamic_shape_analysis import find_dynamic_shapes
from .passes.elementwise_fusion import fuse_elementwise_ops
from .passes.format_assignment import assign_formats
from .passes.format_conversion_fusion import fuse_format_conversions
from .passes.in_place_updates import assign_in_place_updates
from .passes.int8_estimation import quantize_float_layers
from .passes.model_diagnostics import report_model_issues
from .passes.output_stage_assignment import assign_output_stages
from .passes.padding_folding import fold_padding
from .passes.pattern_fusion import fuse_patterns
from .passes.placement import assign_engines
from .passes.precision import apply_precision
from .passes.qdq_conversion import convert_qdq_layers
from .passes.quantization_folding import fold_quantization
from .passes.quantizer_hoisting import hoist_quantizers
from .passes.scopes import apply_scopes
from .passes.small_channel import select_small_channel

PASSES: tuple[Pass, ...] = (
    insert_aipp,
    eliminate_dead_nodes,
    find_dynamic_shapes,
    analyze_control_flow,
    report_model_issues,
    fuse_patterns,
    fold_padding,
    convert_qdq_layers,
    fold_affine_ops,
    quantize_float_layers,
    hoist_quantizers,
    fold_quantization,
    apply_precision,
    assign_engines,
    select_small_channel,
    fuse_aipp,
    fuse_elementwise_ops,
    fuse_dual_outputs,
    assign_output_stages,
    assign_formats,
    order_collectives,
    assign_in_place_updates,
    apply_scopes,
    mark_elided_copies,
    fuse_format_conversions,
)


def run(context: StageContext) -> None:
    job, chip, tables = context.job, context.chip, context.tables
    tensors, source_graph = tables.read_rows(SourceTensor), tables.read_rows(SourceGraph)[0]
    constants = ConstantFolder(ConstantEvaluator(job.model_path, tensors, [], context.can_read_all_weights))
    inputs = [tensors[tensor_id] for tensor_id in source_graph.inputs]
    shapes = resolve_input_shapes(inputs, job)
    importer = Importer(tables, constants, job.executor != "static", create_world_communicator(job, chip))
    graph = importer.import_model(shapes, build_constant_inputs(inputs, shapes, job))
    atc_issues = []
    if tables.has_table(AtcIssue):
        atc_issues = find_value_issues(tables, importer, chip, job)
        context.out.write_rows(AtcIssue, [*tables.read_rows(AtcIssue), *atc_issues])

    switches = read_fusion_switches(job.fusion_switch_file)
    pass_context = PassContext(
        job, chip, tables, constants, list(switches.findings), disabled_fusions=switches.disabled
    )
    run_passes(PASSES, graph, pass_context)

    emitter = Emitter(constants, chip.split_cores, resolve_input_ranges(inputs, job.input_shape))
    emitter.write_tables(graph, [tensors[tensor_id].name for tensor_id in source_graph.outputs], context.out)
    if pass_context.dynamic_shapes:
        context.out.write_rows(DynamicShapeReason, pass_context.dynamic_shapes)
    if pass_context.aipp_inputs:
        context.out.write_rows(AippInput, pass_context.aipp_inputs)
    context.out.write_rows(Finding, [*(issue.to_finding() for issue in atc_issues), *pass_context.findings])
    context.out.write_rows(Recipe, constants.recipes)
