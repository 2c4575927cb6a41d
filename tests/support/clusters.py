"""Builds the graph files of a cluster's ranks, and runs them."""

import json
from pathlib import Path
from tempfile import mkdtemp

import onnx

from npuflow.flows import Job, run_job
from support.runs import CompletedRun, save_inputs


def create_node(name, op, *inputs, hints=(), **attributes):
    return {"name": name, "op": op, "inputs": list(inputs), "attributes": attributes, **dict(hints)}


def create_graph(*nodes, shape=(16, 4), dtype="float32", outputs=None, **fields):
    """The graph has the input x unless `shape` is None. By default every node is an output."""
    inputs = [] if shape is None else [{"name": "x", "shape": list(shape), "dtype": dtype}]
    outputs = [node["name"] for node in nodes] if outputs is None else outputs
    return {"npuflow_graph": 1, "inputs": inputs, "nodes": list(nodes), "outputs": outputs} | fields


def save_rank_models(directory, models):
    """Equal graphs share one file."""
    paths = []
    for model in models:
        if isinstance(model, onnx.ModelProto):
            onnx.save(model, path := directory / f"rank{models.index(model)}.onnx")
        else:
            (path := directory / f"rank{models.index(model)}.json").write_text(json.dumps(model))
        paths.append(path)
    return paths


def run_ranks(tmp_path, models, inputs=(), **options):
    directory = Path(mkdtemp(dir=tmp_path))
    paths, input_paths = save_rank_models(directory, models), save_inputs(directory, inputs)
    return CompletedRun(
        run_job(Job(rank_models=paths, input=input_paths, output=directory / "run", **options))
    )


def list_errors(summary):
    return [finding for finding in summary["findings"] if finding["severity"] == "error"]
