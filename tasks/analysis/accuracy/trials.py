"""Compiles a job, runs it on batches, and passes each layer's result to an observer."""

import shutil
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ....data.errors import DeviceFaultError, ErrorCode, InvalidInputError
from ....data.options.job import Job
from ....data.storage.store import Store
from ....data.tables.base import Tables
from ....data.tables.findings import Finding
from ....data.tables.graph import CPU_ENGINES, Node
from ....data.tables.plan_kind import PlanKind
from ....simulator.host.diagnosis import Diagnosis
from ....simulator.host.runtime import Runtime
from ....simulator.timing.timeline import Timeline
from ...common.step_names import StepName
from ...execution.runner import run_pipeline
from ...simulate.drivers import NumericDriver
from .quantization import QuantizationMeter

VALUE_DEPENDENT_ERROR_CODES = frozenset(
    {
        ErrorCode.BAD_DATA,
        ErrorCode.BAD_INPUT_SHAPE,
        ErrorCode.TOO_LARGE,
        ErrorCode.OUT_OF_MEMORY,
        ErrorCode.HANG,
    }
)
"""The errors that a wrong value can cause when it is used as an index, a size or a loop condition."""


class TensorKey(NamedTuple):
    """Identifies a layer's result in any precision mode."""

    node: str
    op: str
    occurrence: int  # counts the node's outputs and the iterations of a loop


Observer = Callable[[TensorKey, StepName, np.ndarray], None]


class TrialResult(NamedTuple):
    outputs: list[np.ndarray]
    warnings: list[Finding]  # about values outside the range of their dtype
    error: Finding | None = None  # why there are no outputs
    latency_us: float | None = None


class CompiledModel:
    def __init__(self, job: Job, store: Store) -> None:
        self.quantization_meter: QuantizationMeter | None = None  # receives the steps that an observer does
        pipeline = run_pipeline(job, store, until="link")
        self._job, self._chip, self._tables = job, pipeline.chip, pipeline.tables
        self._weights_directory = pipeline.stages["weights"].directory
        self._weight_findings = Tables([self._weights_directory]).read_rows(Finding)
        self._driver: NumericDriver | None = None

    def close(self) -> None:
        """Delete the converted weights from the store, because each trial has its own copy."""
        self._driver = None
        shutil.rmtree(self._weights_directory, ignore_errors=True)

    def list_aicpu_nodes(self) -> list[str]:
        """Return the model's nodes that run on a CPU engine, in execution order."""
        nodes = (node for node in self._tables.read_rows(Node) if node.engine in CPU_ENGINES)
        return list(dict.fromkeys(name for node in nodes for name in node.sources))

    def run_batch(
        self, inputs: list[np.ndarray], observer: Observer | None = None, measure_latency: bool = False
    ) -> TrialResult:
        try:
            result = self._execute_batch(inputs, observer, measure_latency)
        except (DeviceFaultError, InvalidInputError) as error:
            if error.code not in VALUE_DEPENDENT_ERROR_CODES:
                raise
            result = TrialResult([], [], Finding(error.code, "error", error.message))
        findings = (*self._weight_findings, *result.warnings)
        return result._replace(warnings=[finding for finding in findings if finding.severity == "warning"])

    def _execute_batch(
        self, inputs: list[np.ndarray], observer: Observer | None, measure_latency: bool
    ) -> TrialResult:
        if not self._driver or self._tables.plan_kind is PlanKind.DYNAMIC_SHAPES:
            runtime = Runtime(self._tables, self._job, self._chip, inputs)
            self._driver = NumericDriver(runtime, Diagnosis(runtime))
        driver, occurrences = self._driver, Counter()
        runtime, diagnosis = driver.runtime, driver.diagnosis
        driver.reset_findings()

        def on_step_result(step_index: int, values: np.ndarray) -> None:
            if observer and (step := driver.monitor.get_step_name(step_index)) and not step.inserted:
                key = (step.sources[-1], step.op)
                observer(TensorKey(*key, occurrences[key]), step, values)
                occurrences[key] += 1
                if self.quantization_meter:
                    self.quantization_meter.record_step(driver.monitor, step_index, step, values)

        driver.numerics.on_result = on_step_result if observer else None
        run = driver.run_batch(inputs)
        warnings = list(driver.iterate_findings())
        if errors := diagnosis.diagnose_failure(run):
            return TrialResult([], warnings, errors[0])
        latency_us = Timeline(runtime, run, diagnosis).latency_us if measure_latency else None
        return TrialResult(driver.read_outputs(), warnings, None, latency_us)
