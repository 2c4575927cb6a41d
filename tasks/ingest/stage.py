"""The `ingest` stage: a model file becomes nodes, tensors and edges, with references to its weights."""

import json
from collections.abc import Iterable

from ...data.errors import ErrorCode, InvalidInputError
from ...data.limits import MAX_NODES, check_limit
from ...data.options.declared_inputs import write_declared_inputs
from ...data.tables.atc_issues import AtcIssue, SourceOpset
from ...data.tables.declared_counts import DeclaredCount
from ...data.tables.findings import Finding
from ...data.tables.source import Catalogue, SourceEdge, SourceGraph, SourceNode, SourceTensor, ThreadScope
from ..pipeline import WEIGHT_FILE_LIST
from ..stage import StageContext
from .atc.issues import find_source_issues
from .atc.model_rules import find_model_issues, read_opsets
from .frontends.onnx_file import ParsedModel, read_onnx_file
from .graph_reader import GraphReader
from .out_nodes import select_outputs
from .tensors import describe_weight_files


def run(context: StageContext) -> None:
    path = context.job.model_path
    if not path.stat().st_size:
        raise InvalidInputError(ErrorCode.EMPTY_FILE, f"{path} is empty. Download or export the model again.")
    is_onnx = path.suffix.lower() != ".json"
    if is_onnx:
        model = read_onnx_file(path)
        check_limit("The number of nodes", len(model.proto.graph.node), MAX_NODES)
        atc_issues = find_model_issues(model.proto)
    else:
        from .frontends.graph_file import read_graph_file

        model, atc_issues = read_graph_file(path), None
    if model.proto.functions:
        from .inlining import inline_functions

        inline_functions(model.proto)
    # ONNX has no collectives, so ATC's parser never reads the model of a rank.
    write_source_tables(context, model, None if context.job.rank_size else atc_issues)


def write_source_tables(
    context: StageContext,
    model: ParsedModel,
    atc_issues: list[AtcIssue] | None = None,
    findings: Iterable[Finding] = (),
) -> None:
    """`atc_issues` is None if `model` is not from an ONNX file, so that ATC's rules do not apply."""
    reader = GraphReader(model)
    reader.graphs[0] = select_outputs(reader.graphs[0], context.job.out_nodes, reader.nodes, reader.tensors)
    context.out.write_rows(SourceGraph, reader.graphs)
    context.out.write_rows(SourceNode, reader.nodes, share=True)
    context.out.write_rows(SourceTensor, reader.tensors, share=True)
    context.out.write_rows(SourceEdge, reader.edges, share=True)
    context.out.write_rows(ThreadScope, model.thread_scopes)
    context.out.write_rows(Catalogue, model.catalogues)
    if model.declared_counts:
        context.out.write_rows(DeclaredCount, model.declared_counts)
    if atc_issues is not None:
        opsets = read_opsets(model.proto)
        atc_issues = find_source_issues(reader, atc_issues, opsets)
        context.out.write_rows(SourceOpset, map(SourceOpset._make, opsets.items()))
        context.out.write_rows(AtcIssue, atc_issues)
    context.out.write_rows(Finding, [*findings, *(issue.to_finding() for issue in atc_issues or ())])
    inputs = (reader.tensors[tensor_id] for tensor_id in reader.graphs[0].inputs)
    write_declared_inputs(context.out.directory, [tensor.to_declared_input() for tensor in inputs])
    weight_files = describe_weight_files(reader.tensors)
    (context.out.directory / WEIGHT_FILE_LIST).write_text(json.dumps(weight_files), "utf-8")
