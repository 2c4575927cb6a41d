import os
from functools import partial

import pytest

from npuflow.data.chips.profiles import load_chip
from npuflow.data.options.batch import WorkerOptions
from npuflow.data.results import Record
from npuflow.data.storage.store import Store
from npuflow.tasks.execution.candidates import Driver, SerialPool, run_analysis, start_parallel_pool
from npuflow.tasks.execution.request import run_stage

COMPUTED_FACTORS = []


class CoreCount(Record):
    value: int


def multiply_cores(factor, chip, store):
    if factor == 3 and os.environ.get("INTERRUPT_FACTOR_3"):
        raise KeyboardInterrupt
    COMPUTED_FACTORS.append(factor)
    return CoreCount(value=factor * chip.cube_cores)


def list_evaluators(factors, chip_name="Ascend910B3"):
    return [
        partial(run_analysis, "cores", partial(multiply_cores, factor), CoreCount, load_chip(chip_name))
        for factor in factors
    ]


class InProcessDriver(Driver):
    def create_stage_runner(self, compute):
        return run_stage


@pytest.fixture(autouse=True)
def clear_computed_factors(empty_home):
    COMPUTED_FACTORS.clear()


def test_parallel_pool_keeps_order_and_computes_equal_candidates_once():
    progress = []
    with start_parallel_pool(WorkerOptions(workers=2), InProcessDriver()) as pool:
        results = pool.evaluate_candidates(
            list_evaluators([2, 1, 2]), lambda *counts: progress.append(counts)
        )
    assert [result.value for result in results] == [40, 20, 40]
    assert sorted(COMPUTED_FACTORS) == [1, 2]
    assert progress == [(1, 3), (2, 3), (3, 3)]


def test_interrupted_search_resumes(monkeypatch):
    pool = SerialPool(run_stage, Store())
    monkeypatch.setenv("INTERRUPT_FACTOR_3", "1")
    with pytest.raises(KeyboardInterrupt):
        pool.evaluate_candidates(list_evaluators([1, 2, 3]))
    monkeypatch.delenv("INTERRUPT_FACTOR_3")
    assert [result.value for result in pool.evaluate_candidates(list_evaluators([1, 2, 3]))] == [20, 40, 60]
    assert COMPUTED_FACTORS == [1, 2, 3]


def test_chip_is_in_cache_key():
    evaluators = [*list_evaluators([1]), *list_evaluators([1], "Ascend910B2")]
    results = SerialPool(run_stage, Store()).evaluate_candidates(evaluators)
    assert [result.value for result in results] == [20, 24]
