"""The scheduler of one batch, after vLLM's V1 scheduler.

1. A step has a budget of tokens. Running requests come first: one token each, or the next chunk of a prompt.
2. Waiting requests enter in arrival order while the budget and the request limit last, and while the free
   blocks hold their whole prompt.
3. If a running request needs a block and none is free, the newest running request is preempted. It is
   recomputed later, and no request enters in that step.

Steps that only decode are advanced in bulk, so the cost grows with the requests and not with their tokens.
"""

from bisect import bisect_right
from collections import deque
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from typing import NamedTuple

BLOCK_TOKENS = 128


def count_blocks(token_count: int) -> int:
    return -(-token_count // BLOCK_TOKENS)


@dataclass(slots=True)
class Request:
    input_tokens: int
    output_tokens: int
    arrival_us: float = 0.0
    first_token_us: float = 0.0
    finish_us: float = 0.0
    # The next two fields are not updated while the request decodes.
    generated_tokens: int = 0
    cached_tokens: int = 0
    decode_start: int = 0  # the index of its first decode step since it was last admitted

    @property
    def uncached_tokens(self) -> int:
        return self.input_tokens + self.generated_tokens - self.cached_tokens


class SchedulerLimits(NamedTuple):
    token_budget: int
    request_limit: int
    block_count: int
    state_blocks: int = 0  # that each running request holds for the state of its linear attention layers


class Step(NamedTuple):
    """The work of one step."""

    decode_count: int
    decode_context: float  # the mean number of cached tokens of the decoding requests
    chunks: tuple[tuple[int, int], ...] = ()  # (new tokens, cached tokens) of each prompt

    @property
    def token_count(self) -> int:
        return self.decode_count + sum(new_tokens for new_tokens, _ in self.chunks)

    @property
    def request_count(self) -> int:
        return self.decode_count + len(self.chunks)


class Scheduler:
    def __init__(self, limits: SchedulerLimits) -> None:
        self.limits, self.waiting = limits, deque[Request]()
        self.request_count = self.preemption_count = self.peak_blocks = 0
        self._free_blocks = limits.block_count
        self._prefilling: list[Request] = []  # newer than every decoding request
        self._chunks: list[int] = []  # the tokens of each of `_prefilling` in the scheduled step
        self._has_preempted = False
        # A heap of (the step index at which it is finished, admission number, request).
        self._decoding: list[tuple[int, int, Request]] = []
        self._step_index = self._admission_count = self._decode_tokens = 0
        # By step index modulo BLOCK_TOKENS: the number of decoding requests that then start a block.
        self._block_starts = [0] * BLOCK_TOKENS

    def add_request(self, request: Request) -> None:
        self.waiting.append(request)
        self.request_count += 1

    def schedule_step(self) -> Step:
        """Select the work of the next step, and allocate the blocks of its prompt chunks."""
        preemption_count, phase = self.preemption_count, self._step_index % BLOCK_TOKENS
        while self._block_starts[phase] > self._free_blocks:
            self._preempt_newest()
        decode_count = len(self._decoding)
        budget, self._chunks = self.limits.token_budget - decode_count, []
        # Only the last chunk of a step is cut, so at most one prompt is unfinished.
        if self._prefilling:
            if self._allocate_chunk(self._prefilling[0], budget, self._block_starts[phase]):
                budget -= self._chunks[-1]
            else:
                self._preempt_newest()
        while (
            self.waiting
            and budget
            and preemption_count == self.preemption_count
            and decode_count + len(self._prefilling) < self.limits.request_limit
            and self._count_held_blocks(self.waiting[0].uncached_tokens)
            <= self._free_blocks - self._block_starts[phase]
        ):
            self._allocate_chunk(self.waiting[0], budget, 0)
            self._prefilling.append(self.waiting.popleft())
            budget -= self._chunks[-1]
        chunks = [
            (tokens, request.cached_tokens)
            for tokens, request in zip(self._chunks, self._prefilling, strict=True)
        ]
        self._has_preempted = preemption_count != self.preemption_count
        return Step(decode_count, self._decode_tokens / (decode_count or 1), tuple(chunks))

    def count_repeats(self) -> int:
        """Return how many consecutive steps have the same requests as the scheduled one, if none arrives."""
        if self._chunks or self._has_preempted:
            return 1
        step_count = self._decoding[0][0] - self._step_index
        if self._count_new_blocks(step_count) <= self._free_blocks:
            return step_count
        return bisect_right(range(1, step_count), self._free_blocks, key=self._count_new_blocks)

    def complete_steps(self, step_count: int, end_us: float) -> int:
        """Apply `step_count` repeats of the scheduled step. Return the number of requests that finished."""
        self._free_blocks -= self._count_new_blocks(step_count)
        self.peak_blocks = max(self.peak_blocks, self.limits.block_count - self._free_blocks)
        self._decode_tokens += step_count * len(self._decoding)
        self._step_index += step_count
        if self._chunks:
            for tokens, request in zip(self._chunks, self._prefilling, strict=True):
                request.cached_tokens += tokens
                if not request.uncached_tokens:
                    self._start_decoding(request, end_us)
            self._prefilling = [request] if (request := self._prefilling[-1]).decode_start < 0 else []
        finished_count = 0
        while self._decoding and self._decoding[0][0] == self._step_index:
            request = heappop(self._decoding)[2]
            self._stop_decoding(request)
            self._release_blocks(request)
            request.finish_us = end_us
            finished_count += 1
        self.request_count -= finished_count
        return finished_count

    def _count_new_blocks(self, step_count: int) -> int:
        """Return the blocks that the decoding requests start in the next `step_count` steps."""
        cycles, remainder = divmod(step_count, BLOCK_TOKENS)
        start = self._step_index % BLOCK_TOKENS
        wrapped = self._block_starts[: max(0, start + remainder - BLOCK_TOKENS)]
        return cycles * len(self._decoding) + sum(self._block_starts[start : start + remainder], sum(wrapped))

    def _count_held_blocks(self, cached_tokens: int) -> int:
        return count_blocks(cached_tokens) + self.limits.state_blocks if cached_tokens else 0

    def _allocate_chunk(self, request: Request, budget: int, reserved_blocks: int) -> bool:
        tokens, cached_tokens = min(budget, request.uncached_tokens), request.cached_tokens
        block_count = self._count_held_blocks(cached_tokens + tokens) - self._count_held_blocks(cached_tokens)
        if block_count > self._free_blocks - reserved_blocks:
            return False
        self._free_blocks -= block_count
        self._chunks.append(tokens)
        request.decode_start = -1
        return True

    def _start_decoding(self, request: Request, time_us: float) -> None:
        if not request.generated_tokens:
            request.first_token_us = time_us
        request.generated_tokens += 1
        request.decode_start = self._step_index
        self._admission_count += 1
        finish_step = self._step_index + request.output_tokens - request.generated_tokens
        heappush(self._decoding, (finish_step, self._admission_count, request))
        self._decode_tokens += request.cached_tokens
        self._block_starts[(self._step_index - request.cached_tokens) % BLOCK_TOKENS] += 1

    def _stop_decoding(self, request: Request) -> None:
        self._block_starts[(request.decode_start - request.cached_tokens) % BLOCK_TOKENS] -= 1
        request.generated_tokens += self._step_index - request.decode_start
        request.cached_tokens += self._step_index - request.decode_start
        self._decode_tokens -= request.cached_tokens

    def _release_blocks(self, request: Request) -> None:
        self._free_blocks += self._count_held_blocks(request.cached_tokens)
        request.cached_tokens = 0

    def _preempt_newest(self) -> None:
        if self._prefilling:
            request = self._prefilling.pop()
        else:
            index = max(range(len(self._decoding)), key=lambda index: self._decoding[index][1])
            request = self._decoding.pop(index)[2]
            heapify(self._decoding)
            self._stop_decoding(request)
        self._release_blocks(request)
        self.waiting.appendleft(request)
        self.preemption_count += 1
