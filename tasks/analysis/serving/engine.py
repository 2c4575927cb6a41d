"""The host side of the inference engine: what it adds to the device time of a step, and its memory."""

from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from ....data.options.llm import LlmJob
from ....data.results import Record
from .results import Interval
from .scheduler import Step
from .step_times import StageTimes

FIT_PATH = Path(__file__).with_name("engine_fit.json")
_MAX_CAPTURED_TOKENS = 512
_CONTEXT_RESOLUTION = 16  # tokens; steps whose mean contexts are closer share one time
_CACHED_STEP_COUNT = 1 << 15
_LAUNCH_US = 70  # the host time of an eager kernel, as published for PyTorch
# A layer of a piecewise graph takes the host as long as this many eager kernels: 0.85 ms against 70 us.
_PIECEWISE_LAYER_LAUNCHES = 12


class EngineOverheads(Record):
    """They depend on the host and on the version of the engine, not on the chip."""

    step_us: float  # the device is idle for this long between two steps
    step_request_us: float  # and for this long per request of the step: sampling and outputs
    kernel_gap_us: float  # the device spends this on each kernel, besides its time in the plan
    collective_launch_us: float  # the host time of an eager collective
    expert_launch_us: float  # the further host time of an eager layer that has experts
    linear_attention_launch_us: float  # the host time of the chain of kernels that prefills such a layer
    request_us: float  # from the client to the scheduler: HTTP and tokenization


class ErrorIntervals(Record):
    """The 10th and 90th percentiles of measured time divided by predicted time."""

    ttft: Interval
    token_time: Interval


class EngineFit(Record):
    """`benchmarks/llm_accuracy.py --fit` writes it."""

    overheads: EngineOverheads
    runtime_bytes: int
    graph_bytes_per_unit: float  # per layer and per element of the hidden state
    one_device: ErrorIntervals
    several_devices: ErrorIntervals


@cache
def load_engine_fit() -> EngineFit:
    return EngineFit.model_validate_json(FIT_PATH.read_bytes())


def pad_token_count(token_count: int) -> int:
    """Return the next captured size: 1, 2, 4, 8, and then multiples of 8."""
    return 1 << (token_count - 1).bit_length() if token_count < 8 else -(-token_count // 8) * 8


class StepTime(NamedTuple):
    latency_us: float  # through all pipeline stages, with the overhead between steps
    stage_us: Sequence[float]


class StepTimer:
    """A stage takes the larger of its device time and the time that the host needs to launch it."""

    def __init__(self, stages: Sequence[StageTimes], job: LlmJob, overheads: EngineOverheads) -> None:
        if job.step_overhead_ms is not None:
            overheads = overheads.replace(step_us=1000 * job.step_overhead_ms, step_request_us=0)
        self.stages, self.overheads, self._mode = stages, overheads, job.graph_mode
        # --launch_overhead_us describes the host, so it scales every kind of launch.
        self._launch_scale = 1 if job.launch_overhead_us is None else job.launch_overhead_us / _LAUNCH_US
        self._captured_tokens = min(2 * job.max_num_seqs, job.max_num_batched_tokens, _MAX_CAPTURED_TOKENS)
        self._look_up_time = lru_cache(_CACHED_STEP_COUNT)(self._compute_time)

    def plan_launch(self, step: Step) -> tuple[int, str]:
        """Return the token count with padding, and "full", "piecewise" or "eager"."""
        token_count, mode = step.token_count, self._mode
        if token_count <= self._captured_tokens:
            if not step.chunks and mode.startswith("full"):
                return pad_token_count(token_count), "full"
            if mode.endswith("piecewise"):
                return pad_token_count(token_count), "piecewise"
        return token_count, "eager"

    def estimate_launch_us(self, stage: StageTimes, step: Step, launch_mode: str) -> float:
        if launch_mode == "full":
            return 0.0
        launch_us = stage.layer_count * _PIECEWISE_LAYER_LAUNCHES * _LAUNCH_US
        if launch_mode == "eager":
            kernel_count, collective_count = stage.prefill_launches if step.chunks else stage.decode_launches
            launch_us = kernel_count * _LAUNCH_US + collective_count * self.overheads.collective_launch_us
            launch_us += stage.expert_layer_count * self.overheads.expert_launch_us
        if step.chunks:
            launch_us += stage.linear_attention_count * self.overheads.linear_attention_launch_us
        # The published launch times are those of whole steps, so they contain the overhead between steps.
        return max(0.0, launch_us * self._launch_scale - self.overheads.step_us / len(self.stages))

    def estimate_gap_us(self, stage: StageTimes, step: Step) -> float:
        return (
            sum(stage.prefill_launches if step.chunks else stage.decode_launches)
            * self.overheads.kernel_gap_us
        )

    def time_step(self, step: Step) -> StepTime:
        context = _CONTEXT_RESOLUTION * round(step.decode_context / _CONTEXT_RESOLUTION)
        return self._look_up_time(Step(step.decode_count, context, step.chunks))

    def _compute_time(self, step: Step) -> StepTime:
        token_count, launch_mode = self.plan_launch(step)
        stage_us = [
            max(
                stage.interpolate_us(step, token_count) + self.estimate_gap_us(stage, step),
                self.estimate_launch_us(stage, step, launch_mode),
            )
            for stage in self.stages
        ]
        overhead_us = self.overheads.step_us + self.overheads.step_request_us * step.request_count
        return StepTime(sum(stage_us, overhead_us), stage_us)
