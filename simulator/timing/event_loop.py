"""The timing engine's inner loop: steps compete for pools of cores and for memory bandwidth.

It uses only what numba can compile, so it runs on lists for a small run and on arrays for a large one.
Its helpers are closures, because numba counts references on every array that is passed to a function.
"""

from heapq import heappop, heappush
from math import inf
from typing import Any, NamedTuple

CUBE, VECTOR, AI_CPU, COPY = POOLS = 0, 1, 2, 3
_COMPLETION_TOLERANCE = 1e-9


class CostColumns(NamedTuple):
    """One row for each distinct cost. Times are in microseconds."""

    gap: Any
    launch: Any
    core: Any
    memory_share: Any  # of the bandwidth, at full speed
    device: Any
    pool: Any  # each device has `POOLS` of its own, and each direction of a link is a pool of one
    cores: Any  # from that pool
    second_pool: Any  # the vector cores of a mixed kernel, or the receiving port of a transfer
    second_cores: Any  # from that pool


class StepState(NamedTuple):
    """One row for each step, except in `successors`."""

    cost_index: Any
    first_successor: Any  # an index into `successors`
    successors: Any
    pending_count: Any  # of predecessors that have not ended
    next_in_queue: Any  # a step, or -1
    starts: Any
    ends: Any
    causes: Any


class RunningSteps(NamedTuple):
    """One row for each step that holds cores, oldest first."""

    step: Any
    cost_index: Any
    remaining_us: Any
    core_rate: Any  # the speed that its cores allow
    rate: Any  # the speed that both its cores and the memory bandwidth allow


def run_event_loop(
    state: StepState, columns: CostColumns, running: RunningSteps, capacity: Any, device_count: int
) -> None:
    """Fill the `starts`, `ends` and `causes` of `state`. `capacity` is the core count of each pool."""
    cost_index, first_successor, successors, pending_count, next_in_queue, starts, ends, causes = state
    gap, launch, core, memory_share, device, cost_pool, cores, second_pool, second_cores = columns
    steps, running_cost, remaining, core_rate, rate = running
    launched = [(0.0, 0)][:0]  # tells numba what the list will hold
    capacities, free = list(capacity), list(capacity)
    heads, tails = [-1] * len(free), [-1] * len(free)
    # The state of `split_bandwidth` for each device. Allocating it on each call would double the time.
    ceilings, available = [0.0] * device_count, [0.0] * device_count
    limited_counts, previous_counts = [0] * device_count, [0] * device_count

    def release_step(step: int, now: float) -> None:
        starts[step] = now + gap[cost_index[step]]
        heappush(launched, (starts[step] + launch[cost_index[step]], step))

    def finish_step(step: int, now: float) -> None:
        ends[step] = now
        for edge in range(first_successor[step], first_successor[step + 1]):
            successor = successors[edge]
            pending_count[successor] -= 1
            if not pending_count[successor]:
                causes[successor] = step
                release_step(successor, now)

    def grant_cores(cost: int) -> float:
        """Take cores for a step and return its speed. With too few cores, it runs in several waves."""
        pool, requested, extra = cost_pool[cost], cores[cost], second_cores[cost]
        if requested <= free[pool] and not extra:
            free[pool] -= requested
            return 1.0
        second = second_pool[cost]
        if not free[pool] or (extra and not free[second]):
            return 0.0
        waves = max(-(-requested // free[pool]), -(-extra // max(1, free[second])))
        free[pool] -= -(-requested // waves)
        free[second] -= -(-extra // waves)
        return 1 / waves

    def split_bandwidth(count: int) -> None:
        """Max-min fairness: raise a common limit on each step's demand until the bandwidth is exhausted."""
        total_demand = 0.0
        for index in range(count):
            rate[index] = core_rate[index]
            total_demand += core_rate[index] * memory_share[running_cost[index]]
        if total_demand <= 1:
            return
        for owner in range(device_count):
            ceilings[owner], previous_counts[owner] = 0.0, count + 1
        is_rising = True
        while is_rising:
            is_rising = False
            for owner in range(device_count):
                available[owner], limited_counts[owner] = 1.0, 0
            for index in range(count):
                owner, demand = (
                    device[running_cost[index]],
                    core_rate[index] * memory_share[running_cost[index]],
                )
                if demand > ceilings[owner]:
                    limited_counts[owner] += 1
                else:
                    available[owner] -= demand
            for owner in range(device_count):
                if 0 < limited_counts[owner] < previous_counts[owner]:
                    ceilings[owner], is_rising = available[owner] / limited_counts[owner], True
                    previous_counts[owner] = limited_counts[owner]
        for index in range(count):
            share, ceiling = memory_share[running_cost[index]], ceilings[device[running_cost[index]]]
            rate[index] = ceiling / share if core_rate[index] * share > ceiling else core_rate[index]

    for step in range(len(pending_count)):
        if not pending_count[step]:
            release_step(step, 0.0)
    now, count = 0.0, 0
    while launched or count:
        next_launch = launched[0][0] if launched else inf
        elapsed = next_launch - now
        for index in range(count):
            if remaining[index] < elapsed * rate[index]:
                elapsed = remaining[index] / rate[index]
        now = next_launch if elapsed == next_launch - now else now + elapsed

        kept_count = 0
        for index in range(count):
            remaining_us = remaining[index] - elapsed * rate[index]
            if remaining_us > _COMPLETION_TOLERANCE * (1 + core[running_cost[index]]):
                steps[kept_count], running_cost[kept_count], remaining[kept_count] = (
                    steps[index],
                    running_cost[index],
                    remaining_us,
                )
                kept_count += 1
            else:
                finish_step(steps[index], now)
        changed, count = kept_count < count, kept_count
        if changed:
            for pool in range(len(free)):
                free[pool] = capacities[pool]
            for index in range(count):
                core_rate[index] = grant_cores(running_cost[index])

        while launched and launched[0][0] <= now:
            step = heappop(launched)[1]
            queue = cost_pool[cost_index[step]]
            if not core[cost_index[step]]:
                finish_step(step, now)
            elif heads[queue] < 0:
                heads[queue] = tails[queue] = step
            else:
                next_in_queue[tails[queue]] = step
                tails[queue] = step
        for queue in range(len(heads)):
            while heads[queue] >= 0:
                speed = grant_cores(cost_index[heads[queue]])
                if not speed:
                    break
                step, heads[queue] = heads[queue], next_in_queue[heads[queue]]
                steps[count], running_cost[count] = step, cost_index[step]
                remaining[count], core_rate[count] = core[running_cost[count]], speed
                count, changed = count + 1, True
        if changed and count > 1:
            split_bandwidth(count)
        elif changed:
            rate[0] = core_rate[0]
