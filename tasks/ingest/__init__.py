"""The `ingest` stage: a model file becomes nodes, tensors and edges, with references to its weights."""

import json

from ...data.errors import Refusal
from ...data.tables.findings import Finding
from ...data.tables.source import Catalogue, SourceEdge, SourceGraph, SourceNode, SourceTensor, ThreadScope
from ..out_nodes import cut
from ..sources import WEIGHT_FILES
from ..stage import StageContext
from .graphs import GraphReader
from .json_file import open_graph_file
from .onnx_file import open_onnx
from .schemas import domain_notes
from .tensors import weight_file_sizes


def run(context: StageContext) -> None:
    path = context.job.model_path
    if not path.stat().st_size:
        raise Refusal("empty_file", f"{path} is empty. Download or export the model again.")
    model = open_graph_file(path) if path.suffix.lower() == ".json" else open_onnx(path)
    notes = domain_notes(model.proto)
    if model.proto.functions:
        from .inlining import inline_functions

        inline_functions(model.proto)
    reader = GraphReader(model)
    reader.graphs[0] = cut(reader.graphs[0], context.job.out_nodes, reader.nodes, reader.tensors)
    context.out.write(SourceGraph, reader.graphs)
    context.out.write(SourceNode, reader.nodes)
    context.out.write(SourceTensor, reader.tensors)
    context.out.write(SourceEdge, reader.edges)
    context.out.write(ThreadScope, model.thread_scopes)
    context.out.write(Catalogue, model.catalogues)
    context.out.write(Finding, notes)
    (context.out.folder / WEIGHT_FILES).write_text(json.dumps(weight_file_sizes(reader.tensors)), "utf-8")
