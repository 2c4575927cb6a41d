"""The scheduler and the simulation, against a step-by-step reference and against queueing theory."""

from random import Random
from statistics import fmean

import pytest

from npuflow.data.options.llm import LlmJob
from npuflow.tasks.analysis.serving.engine import EngineOverheads, StepTime, pad_token_count
from npuflow.tasks.analysis.serving.scheduler import Request, SchedulerLimits
from npuflow.tasks.analysis.serving.simulation import Layout, simulate_requests
from npuflow.tasks.analysis.serving.workload import Workload

LARGE_LIMITS = SchedulerLimits(token_budget=2048, request_limit=256, block_count=10**6)


class LinearTimer:
    def __init__(self, fixed_us=1000.0, token_us=0.0, context_us=0.0, stage_count=1):
        self.costs, self.stages = (fixed_us, token_us, context_us), [None] * stage_count
        self.overheads = EngineOverheads(**dict.fromkeys(EngineOverheads.model_fields, 0))

    def compute_us(self, token_count, context_tokens):
        return self.costs[0] + self.costs[1] * token_count + self.costs[2] * context_tokens

    def time_step(self, step):
        context_tokens = step.decode_count * step.decode_context + sum(cached for _, cached in step.chunks)
        stage_us = [self.compute_us(step.token_count, context_tokens)] * len(self.stages)
        return StepTime(sum(stage_us), stage_us)


def simulate_reference(requests, limits, timer):
    """Run one step at a time, and count every block again. Return the token times and the preemptions."""

    def count_blocks(tokens):
        return tokens and -(-tokens // 128) + limits.state_blocks

    pending, waiting, running = list(range(len(requests))), [], []
    cached, generated, token_times = ([0] * len(requests) for _ in range(3))
    first_times, time_us, selection_us, preemption_count = {}, 0, 0, 0
    while pending or waiting or running:
        if not waiting and not running:
            time_us = selection_us = max(time_us, requests[pending[0]].arrival_us)
        while pending and requests[pending[0]].arrival_us <= selection_us:
            waiting.append(pending.pop(0))
        scheduled, previous_count = {}, preemption_count

        def count_free_blocks(scheduled=scheduled):
            return limits.block_count - sum(count_blocks(cached[i] + scheduled.get(i, 0)) for i in running)

        def count_uncached(index):
            return requests[index].input_tokens + generated[index] - cached[index]

        for index in list(running):
            if index in running:
                scheduled[index] = min(count_uncached(index), limits.token_budget - sum(scheduled.values()))
            while count_free_blocks() < 0:
                waiting.insert(0, running.pop())
                cached[waiting[0]] = 0
                scheduled.pop(waiting[0], None)
                preemption_count += 1
        while (
            waiting
            and previous_count == preemption_count
            and len(running) < limits.request_limit
            and (budget := limits.token_budget - sum(scheduled.values()))
            and count_blocks(count_uncached(waiting[0])) <= count_free_blocks()
        ):
            scheduled[waiting[0]] = min(budget, count_uncached(waiting[0]))
            running.append(waiting.pop(0))
        selection_us = time_us
        time_us += timer.compute_us(sum(scheduled.values()), sum(cached[index] for index in scheduled))
        for index, tokens in scheduled.items():
            cached[index] += tokens
            if not count_uncached(index):
                generated[index], token_times[index] = generated[index] + 1, time_us
                first_times.setdefault(index, time_us)
            if generated[index] == requests[index].output_tokens:
                running.remove(index)
    return [first_times[index] for index in range(len(requests))], token_times, preemption_count


def test_bulk_simulation_equals_step_by_step_reference():
    total_preemptions = 0
    for seed in range(60):
        rng = Random(seed)
        arrivals = sorted(rng.uniform(0, rng.choice([0, 1e5, 1e6])) for _ in range(12))
        requests = [
            Request(rng.randint(1, 500), rng.choice([1, 2, rng.randint(1, 300)]), arrival_us)
            for arrival_us in arrivals
        ]
        limits = SchedulerLimits(
            rng.choice([16, 200, 2048]), rng.randint(1, 12), rng.randint(8, 16), seed % 2
        )
        timer = LinearTimer(1000, 3, 0.5)
        first_times, finish_times, preemption_count = simulate_reference(requests, limits, timer)
        statistics = simulate_requests(requests, None, Layout(1, 1, False, limits), timer)
        assert [request.first_token_us for request in requests] == pytest.approx(first_times), seed
        assert [request.finish_us for request in requests] == pytest.approx(finish_times), seed
        assert statistics.preemption_count == preemption_count, seed
        total_preemptions += preemption_count
    assert total_preemptions > 20


def test_poisson_wait_matches_md1_queue():
    """One request at a time, 100 steps of 1 ms, at half load: the mean wait is half of the service time."""
    job = LlmJob(request_rate=5, request_count=10_000)
    requests = Workload(((1, 100),)).create_requests(job, token_limit=1000)
    simulate_requests(
        requests, None, Layout(1, 1, False, LARGE_LIMITS._replace(request_limit=1)), LinearTimer()
    )
    assert fmean(entry.finish_us - entry.arrival_us for entry in requests) == pytest.approx(150_000, rel=0.03)


@pytest.mark.parametrize(("concurrency", "expected_round_us"), [(1, 4 * 1010), (4, 4 * 1010), (8, 4 * 1020)])
def test_pipeline_overlaps_micro_batches(concurrency, expected_round_us):
    requests = [Request(1, 10) for _ in range(concurrency)]
    simulate_requests(requests, concurrency, Layout(1, 4, False, LARGE_LIMITS), LinearTimer(1000, 10, 0, 4))
    assert {request.finish_us for request in requests} == {10 * expected_round_us}


@pytest.mark.parametrize(("are_coupled", "expected_us"), [(False, 1010), (True, 2000)])
def test_only_coupled_replicas_wait_for_each_other(are_coupled, expected_us):
    requests = [Request(100, 1), Request(1, 1)]
    simulate_requests(requests, 2, Layout(2, 1, are_coupled, LARGE_LIMITS), LinearTimer(1000, 10))
    assert [request.finish_us for request in requests] == [2000, expected_us]


@pytest.mark.parametrize("are_coupled", [False, True])
def test_closed_loop_keeps_concurrency_requests_in_flight(are_coupled):
    requests = Workload(((50, 40),)).create_requests(
        LlmJob(concurrency=7, request_count=70), token_limit=1000
    )
    simulate_requests(requests, 7, Layout(3, 1, are_coupled, LARGE_LIMITS), LinearTimer(1000, 10))
    counts = [
        sum(other.arrival_us <= request.arrival_us < other.finish_us for other in requests)
        for request in requests
    ]
    assert max(counts) == 7
    assert sum(count == 7 for count in counts) > 60


def test_token_count_is_padded_to_captured_size():
    assert [pad_token_count(count) for count in (1, 2, 3, 5, 8, 9, 17, 256)] == [1, 2, 4, 8, 8, 16, 24, 256]
