"""The discrete-event timing engine. Concurrent work shares cores and memory bandwidth."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ...data.chips.profiles import Chip
from ..ops.cost import Cost
from .event_loop import POOLS, VECTOR, CostColumns, RunningSteps, StepState, run_event_loop

COPY_ENGINES = 16  # assumed; work that holds no core takes one
MIN_COMPILED_STEP_COUNT = 150_000  # below this, loading numba costs more than it saves


class StepTimes(NamedTuple):
    starts: list[float]
    ends: list[float]
    causes: list[int]  # for each step, the predecessor that ended last, or -1


class StepResources(NamedTuple):
    """Where the steps of several devices run."""

    devices: list[int]  # by step
    ports: dict[int, list[int]]  # by step, the one or two link ports that it occupies instead of cores


class SyncCosts(NamedTuple):
    signal: Cost  # a record, a reset or a jump
    wait: Cost
    context: Cost  # a context that does no work


def get_sync_costs(chip: Chip) -> SyncCosts:
    overheads = chip.overheads
    return SyncCosts(Cost(launch_us=overheads.gap), Cost(launch_us=overheads.event), Cost(overheads.context))


@cache
def get_host_cost(time_us: float) -> Cost:
    return Cost(launch_us=time_us, bound="host")


def _get_pool_capacities(chip: Chip) -> tuple[int, int, int, int]:
    return chip.cube_cores, chip.vector_cores, chip.aicpu_cores, COPY_ENGINES


def _build_cost_columns(costs: Sequence[Cost], chip: Chip) -> tuple[np.ndarray, CostColumns]:
    """Return each step's cost index, and the distinct costs. Steps share `Cost` objects, so ids are keys."""
    identities = np.fromiter(map(id, costs), np.intp, len(costs))
    _, first_indices, cost_index = np.unique(identities, return_index=True, return_inverse=True)
    fields = ("gap_us", "launch_us", "core_us", "memory_us", "cube_cores", "vector_cores", "aicpu_cores")
    distinct = [costs[first] for first in first_indices.tolist()]
    gap, launch, core, memory, *cores = (
        np.array([getattr(cost, name) for cost in distinct], float) for name in fields
    )
    requested = np.column_stack([*cores, ~np.any(cores, axis=0)])
    core_counts = np.minimum(requested, _get_pool_capacities(chip)).astype(np.int64)
    share = np.minimum(1, memory / np.where(core > 0, core, 1))
    pool = (core_counts > 0).argmax(axis=1)
    extra_vector_cores = np.where(pool == VECTOR, 0, core_counts[:, VECTOR])
    pool_cores, devices = core_counts[np.arange(len(pool)), pool], np.zeros_like(pool)
    return cost_index, CostColumns(
        gap, launch, core, share, devices, pool, pool_cores, devices + VECTOR, extra_vector_cores
    )


def _assign_resources(columns: CostColumns, resources: StepResources, device_count: int) -> int:
    """Move each step's row of `columns` to the pools of its device or link. Return the number of ports."""
    columns.device[:] = resources.devices
    for pools in (columns.pool, columns.second_pool):
        pools += len(POOLS) * columns.device
    if not resources.ports:
        return 0
    steps = list(resources.ports)
    first, last = np.array([(ports[0], ports[-1]) for ports in resources.ports.values()]).T
    columns.pool[steps], columns.second_pool[steps] = (
        ids + len(POOLS) * device_count for ids in (first, last)
    )
    columns.second_cores[steps] = first != last
    return int(max(first.max(), last.max())) + 1


def _build_step_state(predecessors: Sequence[Sequence[int]], cost_index: np.ndarray) -> StepState:
    count = len(predecessors)
    pending_count = np.fromiter(map(len, predecessors), np.int64, count)
    sources = np.fromiter(chain.from_iterable(predecessors), np.int64, int(pending_count.sum()))
    successors = np.repeat(np.arange(count), pending_count)[np.argsort(sources, kind="stable")]
    first_successor = np.concatenate([[0], np.bincount(sources, minlength=count).cumsum()])
    next_in_queue, causes = np.full((2, count), -1)
    starts, ends = np.zeros((2, count))
    return StepState(
        cost_index, first_successor, successors, pending_count, next_in_queue, starts, ends, causes
    )


@cache
def _compile_event_loop() -> Callable[..., None]:
    from numba import njit

    return njit(cache=True, error_model="numpy")(run_event_loop)


def _convert_to_lists(columns: Any) -> Any:
    return columns._make(column.tolist() for column in columns)


def simulate_timing(
    predecessors: Sequence[Sequence[int]],
    costs: Sequence[Cost],
    chip: Chip,
    resources: StepResources | None = None,
) -> StepTimes:
    """Return the times of steps. Each waits for its gap, starts, launches, and then competes for cores."""
    cost_index, columns = _build_cost_columns(costs, chip)
    capacity, device_count = list(_get_pool_capacities(chip)), 1
    if resources:
        columns, cost_index = columns._make(column[cost_index] for column in columns), np.arange(len(costs))
        device_count = max(resources.devices) + 1
        capacity = capacity * device_count + [1] * _assign_resources(columns, resources, device_count)
    state = _build_step_state(predecessors, cost_index)
    # A step that has lost all its cores to older ones stays among the running, so there can be many.
    max_running = len(predecessors) + 1
    running = RunningSteps(*np.zeros((2, max_running), np.int64), *np.zeros((3, max_running)))
    if len(predecessors) >= MIN_COMPILED_STEP_COUNT:
        _compile_event_loop()(state, columns, running, np.array(capacity), device_count)
        return StepTimes(state.starts.tolist(), state.ends.tolist(), state.causes.tolist())
    state, columns, running = _convert_to_lists(state), _convert_to_lists(columns), _convert_to_lists(running)
    run_event_loop(state, columns, running, capacity, device_count)
    return StepTimes(state.starts, state.ends, state.causes)


def compute_resource_bound_us(costs: Sequence[Cost], chip: Chip) -> float:
    """Return the time that the busiest pool of cores, or the memory, needs for `costs` in any order."""
    cost_index, columns = _build_cost_columns(costs, chip)
    # The order of distinct costs depends on their addresses, so sum by step to make rounding reproducible.
    steps = columns._make(column[cost_index] for column in columns)
    busy_core_us = np.bincount(steps.pool, steps.core * steps.cores, minlength=len(POOLS))
    busy_core_us[VECTOR] += (steps.core * steps.second_cores).sum()
    return float(max(*(busy_core_us / _get_pool_capacities(chip)), (steps.core * steps.memory_share).sum()))
