"""Traced NumPy code gives NumPy's results, or raises an exception."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from npuflow.data.process.threads import THREAD_LIMIT_VARIABLES, count_compute_threads
from npuflow.data.tensors.dtypes import to_numpy_dtype
from npuflow.data.tensors.formats import compute_storage_shape, unpack_tensor
from npuflow.simulator.native import executor
from npuflow.simulator.native.expressions import load_view
from npuflow.simulator.native.program import FIRST_OPERAND_SLOT, BoundProgram, Program
from npuflow.simulator.native.tracing import TracedArray
from npuflow.simulator.native.views import UntraceableError, View, create_dense_axes, create_storage_axes
from support.runs import make_noise

pytestmark = pytest.mark.skipif(not executor.is_supported(), reason="the native routines cannot run here")


def run_traced(function, *arrays, dtype="float32"):
    """Return the result of `function`, and whether it is in fp16's normal range."""
    program = Program(len(arrays) + 1)
    views = [
        View(FIRST_OPERAND_SLOT + index, 0, array.dtype.name, create_dense_axes(array.shape))
        for index, array in enumerate(arrays, 1)
    ]
    result = function(*(TracedArray(program, load_view(view), view.dtype == "bool", True) for view in views))
    result.store_into(
        View(FIRST_OPERAND_SLOT, 0, dtype, create_dense_axes(result.shape)), program.add_range()
    )
    output = np.full(result.size + 16, 7, to_numpy_dtype(dtype))
    inputs = [np.append(array, np.zeros(64, array.dtype)) for array in arrays]
    runner = executor.Executor()
    bound = BoundProgram(program, [output, *inputs], runner)
    is_in_range = runner.run_launch(bound.launch_address)
    assert (output[result.size :] == output[-1]).all() and output[-1] == output.dtype.type(7)
    return output[: result.size].reshape(result.shape), is_in_range


def compute_softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return np.divide(powers, powers.sum(axis, keepdims=True), out=powers)


FUNCTIONS = {
    "broadcast": lambda a, b: a * b[:1, :, :1] - b[0, 0] / 3,
    "transpose": lambda a, b: (a + b).transpose(2, 0, 1).reshape(-1, len(a))[::-1],
    "slices": lambda a, b: a[..., None, ::2][-1] + b[0, :, None, ::2],
    "take": lambda a, b: a.take(np.array([[0, -1], [0, 0]]), 1).reshape(len(a), -1),
    "concatenate": lambda a, b: np.concatenate([a, b * 2, a[:, :1]], 1),
    "stack": lambda a, b: np.stack([a, b], -2) + 1,
    "pad": lambda a, b: np.pad(a, [(0, 0), (2, 1), (0, 3)], constant_values=5),
    "where": lambda a, b: np.where(
        np.logical_or(a > b, np.isnan(a)), np.clip(a, -0.5, 0.5), np.sqrt(np.abs(b))
    ),
    "row softmax": lambda a, b: compute_softmax(a, -1),
    "column softmax": lambda a, b: compute_softmax(a, 1),
    "mean": lambda a, b: np.square(a).mean((0, 2)),
    "batched product": lambda a, b: a @ b.swapaxes(1, 2),
    "shared product": lambda a, b: a.swapaxes(1, 2) @ b[0],
    "broadcast product": lambda a, b: a[:, None, :1] @ b.swapaxes(1, 2),
    "depthwise": lambda a, b: np.einsum(
        "...Ac,Ac->...c",
        np.moveaxis(sliding_window_view(np.pad(a, [(0, 0), (1, 1), (0, 0)]), [3], [1]), 2, -1),
        np.stack([b[0, 0], b[0, -1], a[0, 0]]),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_traced_function_matches_numpy(name, dtype):
    for shape in [(1, 1, 1), (2, 7, 15), (3, 33, 16), (2, 49, 301)]:
        arrays = [make_noise(*shape, seed=seed).astype(to_numpy_dtype(dtype)) for seed in range(2)]
        expected = FUNCTIONS[name](*(array.astype(np.float64) for array in arrays))
        actual, _ = run_traced(FUNCTIONS[name], *arrays)
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6 * np.abs(expected).max())


@pytest.mark.parametrize(
    "function", [np.exp, np.tanh, np.negative, lambda x: np.maximum(x, 0), lambda x: np.minimum(0, x)]
)
def test_function_is_accurate_over_all_magnitudes(function):
    x = np.concatenate([np.geomspace(1e-44, 3e38, 4000), np.linspace(0, 110, 4000), [np.inf, np.nan]])
    x = np.concatenate([x, -x]).astype(np.float32)
    with np.errstate(over="ignore"):
        expected = function(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(run_traced(function, x)[0], expected, rtol=5e-7, atol=3e-45)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_matches_numpy(dtype):
    x = (
        np.random.default_rng(0)
        .integers(1 << 20, size=50_000, dtype=np.uint32)
        .__lshift__(12)
        .view(np.float32)
    )
    with np.errstate(all="ignore"):
        expected = x.astype(to_numpy_dtype(dtype)).astype(np.float32)
        np.testing.assert_array_equal(run_traced(lambda x: x, x, dtype=dtype)[0].astype(np.float32), expected)
    np.testing.assert_array_equal(run_traced(lambda x: x.round_to(dtype), x)[0], expected)


@pytest.mark.parametrize(
    ("value", "is_in_range"),
    [
        (0, True),
        (65519, True),
        (-65520, False),
        (np.nan, False),
        (np.inf, False),
        (2**-14, True),
        (6e-5, False),
    ],
)
def test_one_value_outside_float16_range_is_detected(value, is_in_range):
    for index in (0, 20_000, -1):
        x = np.zeros((1001, 37), np.float32)
        x.flat[index] = value
        assert run_traced(lambda x: x, x, dtype="float16")[1] == is_in_range


def add_to_view(x):
    total = x + 1
    part = total[0]
    part += 1
    return total


@pytest.mark.parametrize("function", [add_to_view, np.asarray, lambda x: x if x.max() > 0 else -x])
def test_untraceable_code_raises(function):
    with pytest.raises(UntraceableError):
        run_traced(function, make_noise(3, 4))


@pytest.mark.parametrize(
    ("format", "shape"),
    [
        ("NC1HWC0", (2, 35, 3, 5)),
        ("NC1HWC0_C04", (2, 3, 4, 5)),
        ("FRACTAL_NZ", (2, 19, 35)),
        ("FRACTAL_Z", (19, 35)),
        ("FRACTAL_Z", (19, 35, 3, 2)),
    ],
)
def test_storage_axes_match_unpacking(format, shape):
    storage_shape = compute_storage_shape(shape, "float32", format)
    offsets = np.arange(np.prod(storage_shape), dtype=np.float32).reshape(storage_shape)
    axes = create_storage_axes(shape, "float32", format, 1)
    np.testing.assert_array_equal(
        sum(np.ix_(*(axis.list_offsets() for axis in axes))), unpack_tensor(offsets, shape, format)
    )


def multiply_noise(_=None):
    return run_traced(lambda a, b: np.tanh(a @ b), make_noise(200, 600), make_noise(600, 90, scale=0.05))[0]


def test_result_does_not_depend_on_threads(monkeypatch):
    results = []
    for thread_count in (1, 5):
        monkeypatch.setattr(executor, "count_compute_threads", lambda count=thread_count: count)
        executor._get_worker_pool.cache_clear()
        initial_count, workers = threading.active_count(), executor._get_worker_pool()
        with ThreadPoolExecutor(3) as pool:
            results += pool.map(multiply_noise, range(6))
        workers.stop_workers()
        assert threading.active_count() <= initial_count
    executor._get_worker_pool.cache_clear()
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_computes_while_parent_holds_pool():
    expected = multiply_noise()
    with executor._get_worker_pool().lock:
        if not (pid := os.fork()):
            try:
                os._exit(
                    not np.array_equal(multiply_noise(), expected)
                    or executor._get_worker_pool().lock.locked()
                )
            finally:
                os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize(("limit", "expected"), [("3", 3), ("2,1", 2), ("64", 8), ("0", 8), ("all", 8)])
def test_thread_count_respects_environment(monkeypatch, limit, expected):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    for name in THREAD_LIMIT_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    assert count_compute_threads() == expected
