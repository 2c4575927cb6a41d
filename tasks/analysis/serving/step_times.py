"""Interpolates the device time of any step between the few step shapes that were compiled.

The time of a step is the sum of three parts:

1. The kernels that see only a number of tokens, such as the matrix products. All requests share them.
2. The kernels that read the lengths of the sequences, such as attention. Each request adds its own work.
3. The head, which runs on one token of each request.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from operator import add
from typing import NamedTuple

from ...ingest.frontends.huggingface.step import Block, RequestGroup
from .scheduler import Step


class KernelTime(NamedTuple):
    time_us: float
    bound: str
    reads_lengths: bool
    is_collective: bool


BlockTimes = Mapping[Block, Mapping[RequestGroup, Sequence[KernelTime]]]
"""The kernels of each block, for each compiled shape. A shape with one new token per request decodes."""

KernelFilter = Callable[[Block, KernelTime], bool]


def _locate_segment(positions: Sequence[float], position: float) -> tuple[int, float]:
    """Return the index of a segment's end, and its weight. The weight exceeds 1 after the last position."""
    index = min(bisect_left(positions, position), len(positions) - 1)
    if index == 0:
        return 0, 1.0
    return index, (position - positions[index - 1]) / (positions[index] - positions[index - 1])


def _blend_times(start_us: float, end_us: float, weight: float) -> float:
    time_us = start_us + weight * (end_us - start_us)
    return time_us if weight <= 1 else max(time_us, end_us)


class _Curve:
    """Piecewise linear. It is constant before its first point, and continues its last segment."""

    def __init__(self, times_us: Mapping[int, float]) -> None:
        self._positions = sorted(times_us)
        self._times_us = [times_us[position] for position in self._positions]
        self.interpolate_us = cache(self._interpolate_us)

    def _interpolate_us(self, position: int) -> float:
        index, weight = _locate_segment(self._positions, position)
        return _blend_times(self._times_us[index - 1], self._times_us[index], weight)


class _Surface:
    """A curve over the tokens of a step, for each of a few numbers of cached tokens."""

    def __init__(self, times_us: Mapping[int, Mapping[int, float]]) -> None:
        self._contexts = sorted(times_us)
        self._curves = [_Curve(times_us[context]) for context in self._contexts]

    def interpolate_us(self, token_count: int, context: float) -> float:
        index, weight = _locate_segment(self._contexts, context)
        lower, upper = self._curves[index - 1], self._curves[index]
        return _blend_times(lower.interpolate_us(token_count), upper.interpolate_us(token_count), weight)


class _PhaseTimes(NamedTuple):
    shared: _Curve
    sequences: _Surface


def _build_phase_times(times_us: Mapping[RequestGroup, Sequence[float]]) -> _PhaseTimes:
    """`times_us` has the times of parts 1 and 2. Whatever grows with the cached tokens is moved to part 2."""
    shortest_context = min(shape.cached_tokens for shape in times_us)
    shared = _Curve(
        {
            shape.token_count: parts[0]
            for shape, parts in times_us.items()
            if shape.cached_tokens == shortest_context
        }
    )
    sequences: dict[int, dict[int, float]] = defaultdict(dict)
    for shape, parts in times_us.items():
        sequences[shape.cached_tokens][shape.token_count] = sum(parts) - shared.interpolate_us(
            shape.token_count
        )
    return _PhaseTimes(shared, _Surface(sequences))


class StageTimes:
    """The device time of one pipeline stage, or of those of its kernels that `select_kernel` accepts."""

    def __init__(
        self,
        blocks: Sequence[tuple[Block, int]],
        block_times: BlockTimes,
        select_kernel: KernelFilter = lambda block, kernel: True,
    ) -> None:
        self.blocks, self.block_times = blocks, block_times
        self.layer_count = sum(count for block, count in blocks if block.layer)
        self.expert_layer_count = sum(
            count for block, count in blocks if block.layer and block.layer.has_experts
        )
        self.linear_attention_count = sum(
            count
            for block, count in blocks
            if block.layer and block.layer.attention_kind == "linear_attention"
        )
        decode_us, prefill_us = (defaultdict(lambda: [0.0, 0.0]) for _ in range(2))
        head_us, transfer_us = (defaultdict[int, float](float) for _ in range(2))
        for block, count in blocks:
            for shape, kernels in block_times[block].items():
                parts_us = [0.0, 0.0]
                for kernel in kernels:
                    parts_us[kernel.reads_lengths] += count * kernel.time_us * select_kernel(block, kernel)
                if block.layer:
                    totals_us = (decode_us if shape.new_tokens == 1 else prefill_us)[shape]
                    totals_us[:] = map(add, totals_us, parts_us, strict=True)
                else:  # the embedding, or the transfer to the next stage
                    (head_us if block.kind == "head" else transfer_us)[shape.token_count] += sum(parts_us)
        self._decode, self._prefill = _build_phase_times(decode_us), _build_phase_times(prefill_us)
        self._head, self._transfer = _Curve(head_us or {1: 0.0}), _Curve(transfer_us or {1: 0.0})
        # Several chunks share one launch of each kernel.
        self._launch_us = self._prefill.sequences.interpolate_us(1, 0)
        self.decode_launches = self._count_launches(min(decode_us))
        self.prefill_launches = self._count_launches(min(prefill_us))

    def split_kernels(self, classify_kernel: Callable[[Block, KernelTime], str]) -> dict[str, StageTimes]:
        """Return the times of each class of kernels."""
        names = {
            classify_kernel(block, kernel)
            for block, _ in self.blocks
            for kernels in self.block_times[block].values()
            for kernel in kernels
        }
        return {
            name: StageTimes(
                self.blocks,
                self.block_times,
                lambda block, kernel, name=name: classify_kernel(block, kernel) == name,
            )
            for name in sorted(names)
        }

    def _count_launches(self, shape: RequestGroup) -> tuple[int, int]:
        """Return the kernels and the collectives of the layers."""
        counts = [0, 0]
        for block, count in self.blocks:
            for kernel in self.block_times[block][shape] if block.layer else ():
                counts[kernel.is_collective] += count
        return counts[0], counts[1]

    def interpolate_us(self, step: Step, token_count: int) -> float:
        """`token_count` includes the padding to a captured size."""
        time_us = self._head.interpolate_us(step.request_count) + self._transfer.interpolate_us(token_count)
        if step.decode_count:
            time_us += self._decode.sequences.interpolate_us(step.decode_count, step.decode_context)
        if not step.chunks:
            return time_us + self._decode.shared.interpolate_us(token_count)
        for new_tokens, cached_tokens in step.chunks:
            time_us += max(
                0.0, self._prefill.sequences.interpolate_us(new_tokens, cached_tokens) - self._launch_us
            )
        return time_us + self._launch_us + self._prefill.shared.interpolate_us(token_count)
