"""The memory peak of the report, compared with hand-computed sizes and with the planner's own figure."""

import numpy as np
import pytest

from npuflow.tasks.execution.stored_runs import StoredRun
from npuflow.tasks.report.page.live_buffers import compute_memory_use
from support.random_models import build_random_model
from support.runs import get_example_graph, parse_model, run_model

# The input, `a`, `b` and `c` are live while `c` is computed.
_GRAPH = """g (float[N,1024] x) => (float[N,1] y) <int64[1] axes = {1}>
    { a = Softmax(x) b = LogSoftmax(a) c = Sub(a, b) y = ReduceMax(c, axes) }"""


@pytest.mark.parametrize(
    ("options", "row_count"),
    [
        ({"input_shape": "x:8,1024"}, 8),
        ({"input_shape": "x:8,1024", "executor": "dynamic"}, 8),
        ({"input_shape": "x:1~8,1024"}, 8),
        ({"input_shape": "x:1~8,1024", "inputs": [np.zeros((3, 1024), np.float32)]}, 3),
    ],
)
def test_peak_has_the_live_buffers(tmp_path, options, row_count):
    result = run_model(tmp_path, parse_model(_GRAPH), precision_mode_v2="origin", **options)
    memory = compute_memory_use(StoredRun(result.directory).tables)
    live = memory.list_peak_allocations()
    assert [row.size for row in live] == [row_count * 4096] * 4
    assert memory.peak_bytes == 4 * row_count * 4096 == result.summary["peak_live_bytes"]
    offsets = sorted(row.offset for row in live)
    assert offsets[0] >= 0 and offsets[-1] + live[0].size <= result.summary["memory_bytes"]
    assert min(np.diff(offsets)) >= live[0].size


def assert_live_buffers_are_disjoint(result):
    """The verifier has shown that the plan is safe, so an overlap is an error of the lifetimes."""
    memory = compute_memory_use(StoredRun(result.directory).tables)
    start, end, offset, size = (memory.allocations[name] for name in ("start_us", "end_us", "offset", "size"))
    share_time = np.maximum.outer(start, start) < np.minimum.outer(end, end)
    share_bytes = np.maximum.outer(offset, offset) < np.minimum.outer(offset + size, offset + size)
    assert not np.triu(share_time & share_bytes, 1).any()
    assert sum(row.size for row in memory.list_peak_allocations()) == memory.peak_bytes
    assert 0 < memory.peak_bytes <= result.summary["memory_bytes"]


_LOOP = """g (float[4,256] x) => (float[4,256] y, float[4,4,256] s)
    <int64 count = {4}, bool go = {1}, int64 two = {2}> {
    y, s = Loop(count, go, x) <body = body (int64 i, bool c, float[4,256] v)
        => (bool d, float[4,256] w, float[4,256] e) {
        d = Identity(c) a = Softmax(v) b = LogSoftmax(a) early = Less(i, two)
        t = If(early) <
            then_branch = first () => (float[4,256] p) { h = Softmax(b) p = Sub(h, a) },
            else_branch = second () => (float[4,256] q) { q = Softmax(b) }>
        e = Softmax(t) w = LogSoftmax(e) }> }"""


@pytest.mark.parametrize("options", [{}, {"soc_version": "Ascend310P3"}, {"executor": "dynamic"}])
def test_buffers_of_a_loop_are_dead_between_iterations(tmp_path, options):
    assert_live_buffers_are_disjoint(run_model(tmp_path, get_example_graph("control-flow"), **options))
    assert_live_buffers_are_disjoint(
        run_model(tmp_path, parse_model(_LOOP), pure_data_type="zero", **options)
    )


@pytest.mark.parametrize("options", [{"schedule": "parallel"}, {"schedule": "ffts"}, {"executor": "dynamic"}])
@pytest.mark.parametrize("seed", range(2))
def test_live_buffers_of_random_graphs_are_disjoint(tmp_path, seed, options):
    assert_live_buffers_are_disjoint(run_model(tmp_path, *build_random_model(seed, 30), **options))
