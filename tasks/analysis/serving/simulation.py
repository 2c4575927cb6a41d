"""Simulates the requests of a workload on the replicas and pipeline stages of a deployment.

1. A pipeline of n stages keeps up to n micro-batches in flight, each with its own scheduler. A round, in
   which each takes one step, lasts as long as the slowest step or the busiest stage.
2. The replicas of a mixture of experts exchange tokens in every layer, so they wait for the slowest one.
   Those of a dense model are independent, and receive the requests in turn.
3. Scheduling is asynchronous: a step is selected while the previous one runs.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import ceil
from typing import NamedTuple

from .engine import StepTimer
from .scheduler import Request, Scheduler, SchedulerLimits, Step


class Layout(NamedTuple):
    replica_count: int
    micro_batch_count: int
    are_replicas_coupled: bool
    limits: SchedulerLimits  # of one micro-batch


@dataclass
class StepTotals:
    """The sums over the steps of one kind."""

    count: int = 0
    decode_count: int = 0
    decode_context: float = 0.0
    chunk_count: int = 0
    new_tokens: int = 0
    cached_tokens: int = 0

    def add_steps(self, step: Step, step_count: int) -> None:
        self.count += step_count
        self.decode_count += step_count * step.decode_count
        self.decode_context += step_count * step.decode_count * (step.decode_context + (step_count - 1) / 2)
        self.chunk_count += len(step.chunks)
        for new_tokens, cached_tokens in step.chunks:
            self.new_tokens += new_tokens
            self.cached_tokens += cached_tokens

    def compute_mean_step(self) -> Step:
        chunks = ()
        if chunk_count := round(self.chunk_count / self.count):
            chunk = round(self.new_tokens / self.count / chunk_count), self.cached_tokens // self.chunk_count
            chunks = (chunk,) * chunk_count
        return Step(
            round(self.decode_count / self.count), self.decode_context / (self.decode_count or 1), chunks
        )


@dataclass
class Statistics:
    """`prefill` and `decode` describe the first replica."""

    prefill: StepTotals = field(default_factory=StepTotals)
    decode: StepTotals = field(default_factory=StepTotals)
    preemption_count: int = 0
    peak_usage: float = 0.0


def _time_round(steps: dict[int, Step], timer: StepTimer, replica_count: int) -> float:
    """`steps` has the step of each busy scheduler. Scheduler i belongs to replica i % replica_count."""
    times = {step: timer.time_step(step) for step in set(steps.values())}
    round_us = max(time.latency_us for time in times.values())
    if len(timer.stages) > 1:
        stage_times: dict[int, list[Sequence[float]]] = {}
        for index, step in steps.items():
            stage_times.setdefault(index % replica_count, []).append(times[step].stage_us)
        for micro_batches in stage_times.values():
            round_us = max(round_us, *map(sum, zip(*micro_batches, strict=True)))
    return round_us


def _time_repeats(
    steps: dict[int, Step],
    round_count: int,
    arrival_delay_us: float | None,
    time_round: Callable[[dict[int, Step]], float],
) -> tuple[int, float, float]:
    """Return the rounds that are selected before the next arrival, their time, and that of the last."""

    def limit_rounds(round_us: float) -> int:
        if arrival_delay_us is None:
            return round_count
        return min(round_count, 1 + max(0, ceil(arrival_delay_us / round_us)))

    first_us = time_round(steps)
    if (first_count := limit_rounds(first_us)) == 1:
        return 1, first_us, first_us
    # The contexts grow by a token per round, and the time is linear in them.
    last_steps = {
        index: Step(count, context + first_count - 1) for index, (count, context, _) in steps.items()
    }
    slope_us = (time_round(last_steps) - first_us) / (first_count - 1)
    count = min(first_count, limit_rounds(first_us + slope_us * (first_count - 1) / 2))
    last_us = first_us + slope_us * (count - 1)
    return count, count * (first_us + last_us) / 2, last_us


def _simulate_coupled_replicas(
    requests: Sequence[Request], concurrency: int | None, layout: Layout, timer: StepTimer
) -> Statistics:
    replica_count, request_us, statistics = layout.replica_count, timer.overheads.request_us, Statistics()
    schedulers = [Scheduler(layout.limits) for _ in range(replica_count * layout.micro_batch_count)]
    arrivals, unsent = deque(requests[:concurrency]), deque(requests[concurrency:] if concurrency else ())
    time_us = selection_us = 0.0  # the start of the next round, and the time at which its work is selected
    active_count, time_round = 0, partial(_time_round, timer=timer, replica_count=replica_count)
    while active_count or arrivals:
        if not active_count:
            time_us = selection_us = max(time_us, arrivals[0].arrival_us + request_us)
        while arrivals and arrivals[0].arrival_us + request_us <= selection_us:
            min(schedulers, key=lambda scheduler: scheduler.request_count).add_request(arrivals.popleft())
            active_count += 1
        steps = {
            index: scheduler.schedule_step()
            for index, scheduler in enumerate(schedulers)
            if scheduler.request_count
        }
        round_count, duration_us, last_round_us = _time_repeats(
            steps,
            min(schedulers[index].count_repeats() for index in steps),
            arrivals[0].arrival_us + request_us - time_us if arrivals else None,
            time_round,
        )
        time_us += duration_us
        selection_us = time_us - last_round_us
        for index, step in steps.items():
            if index % replica_count == 0:
                (statistics.prefill if step.chunks else statistics.decode).add_steps(step, round_count)
            finished_count = schedulers[index].complete_steps(round_count, time_us)
            active_count -= finished_count
            for _ in range(min(finished_count, len(unsent))):
                unsent[0].arrival_us = time_us
                arrivals.append(unsent.popleft())
    statistics.preemption_count = sum(scheduler.preemption_count for scheduler in schedulers)
    statistics.peak_usage = max(scheduler.peak_blocks for scheduler in schedulers) / layout.limits.block_count
    return statistics


def simulate_requests(
    requests: Sequence[Request], concurrency: int | None, layout: Layout, timer: StepTimer
) -> Statistics:
    """Set the times of `requests`. Without `concurrency`, they arrive at their `arrival_us`."""
    if layout.are_replicas_coupled:
        return _simulate_coupled_replicas(requests, concurrency, layout, timer)
    busy_count = min(layout.replica_count, concurrency or layout.replica_count, len(requests))
    replica_requests: list[list[Request]] = [[] for _ in range(busy_count)]
    for index, request in enumerate(requests):
        replica_requests[(index % concurrency if concurrency else index) % busy_count].append(request)
    simulated: dict[object, tuple[list[Request], Statistics]] = {}
    replica_statistics = []
    for index, share in enumerate(replica_requests):
        client_count = concurrency and len(range(index, concurrency, busy_count))
        key = (
            client_count,
            tuple((entry.input_tokens, entry.output_tokens, entry.arrival_us) for entry in share),
        )
        if key not in simulated:
            replica_layout = layout._replace(replica_count=1)
            simulated[key] = share, _simulate_coupled_replicas(share, client_count, replica_layout, timer)
        for request, source in zip(share, simulated[key][0], strict=True):
            request.arrival_us, request.first_token_us = source.arrival_us, source.first_token_us
            request.finish_us = source.finish_us
        replica_statistics.append(simulated[key][1])
    return Statistics(
        replica_statistics[0].prefill,
        replica_statistics[0].decode,
        sum(statistics.preemption_count for statistics in replica_statistics),
        max(statistics.peak_usage for statistics in replica_statistics),
    )
