"""Stages give the same result whether or not they share rows and the loaded plan in one process."""

from dataclasses import replace

import numpy as np
import pytest

from npuflow.data.storage.store import Store
from npuflow.data.tables.base import Tables
from npuflow.flows import Job
from npuflow.tasks.execution.request import ProcessCache, run_stage
from npuflow.tasks.execution.runner import run_pipeline
from support.runs import make_noise, parse_model, save_model_file

STRAIGHT_MODEL = parse_model(
    """g (float[1, 16, 8, 8] x) => (float[16, 8] y, int64[?, ?] indices) {
        a = Conv(x, w) b = Relu(a) c = Softmax(x) d = Concat<axis=1>(b, c) e = Reshape(d, shape)
        y = MatMul(e, v) indices = ArgMax<axis=1>(y)
    }""",
    w=make_noise(16, 16, 1, 1),
    v=make_noise(128, 8),
    shape=np.array([16, 128]),
)
BRANCHING_MODEL = parse_model(
    """g (float[64] x, bool c) => (float[64] y) {
        y = If(c) <then_branch = t () => (float[64] a) { a = Neg(x) },
                   else_branch = e () => (float[64] b) { s = Softmax(x) b = Softmax(s) }>
    }"""
)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (STRAIGHT_MODEL, {"schedule": "parallel"}),
        (STRAIGHT_MODEL, {"schedule": "ffts", "shuffle": 1}),
        (STRAIGHT_MODEL, {"executor": "dynamic"}),
        (BRANCHING_MODEL, {}),
    ],
    ids=["parallel", "shuffled", "dynamic", "branches"],
)
def test_sharing_changes_no_artifact(tmp_path, model, options):
    job, caches = Job(model=save_model_file(tmp_path, model), **options), []

    def run_shared(request):
        caches.append(request.cache)
        return run_stage(request)

    def run_isolated(request):
        return run_stage(replace(request, cache=ProcessCache()))

    shared, isolated = (
        [stage.artifact for stage in run_pipeline(job, Store(tmp_path / name), runner=runner).stages.values()]
        for name, runner in (("shared", run_shared), ("isolated", run_isolated))
    )
    assert shared == isolated
    tables = {path: rows for path, rows in caches[0].rows.items() if rows}
    assert {"nodes", "tasks", "timeline"} <= {path.stem for path in tables}
    for path, rows in tables.items():
        # Unlike ==, repr distinguishes 1 from 1.0 and from a NumPy scalar.
        assert repr(rows) == repr(Tables([path.parent]).read_rows(type(rows[0])))
