"""Runs every sample in the requested precision and in float32, and compares outputs and layers."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ....data.errors import ErrorCode, InvalidInputError
from ....data.options.job import Job
from ....data.options.text_files import read_list_file
from ....data.process.progress import report_progress
from ....data.storage.run_directory import KEEP_DTYPE_FILE
from ....data.storage.store import Store
from ....data.tables.base import Tables
from ....data.tables.findings import Finding
from ...common.step_names import StepName
from ...simulate.inputs import Samples
from .layers import LayerGraph, LayerResult, TensorFiles, is_outside_float16_range
from .metrics import Metrics, compare_layer, compare_output
from .quantization import QuantizationMeter
from .trials import CompiledModel, Observer, TensorKey, TrialResult

FLOAT32_OPTIONS = {
    "precision_mode_v2": "fp32",
    "keep_dtype": None,
    "modify_mixlist": None,
    "customize_dtypes": None,
    "allow_hf32": False,
    "output_type": None,
}


class SampleResult(NamedTuple):
    sample_index: int
    outputs: list[Metrics]
    error: Finding | None = None  # why the run did not complete

    @property
    def passed(self) -> bool:
        return not any(output.failure for output in self.outputs)

    def get_severity(self) -> tuple[bool, float]:
        return max((output.get_severity() for output in self.outputs), default=(False, 0))


class Evaluation(NamedTuple):
    """The results of one --keep_dtype list."""

    samples: list[SampleResult]
    latency_us: float | None  # of the first batch, as `run` reports it; None if that did not complete
    aicpu_nodes: list[str]
    flagged_layers: set[str]  # have a range warning in any sample
    # The remaining fields describe the worst sample.
    layers: list[LayerResult]
    overflowed_layers: set[str]
    first_failed_layer: str | None

    @property
    def worst_sample(self) -> SampleResult:
        return max(self.samples, key=SampleResult.get_severity)

    @property
    def passed(self) -> bool:
        return all(sample.passed for sample in self.samples)


class AccuracyAnalyzer:
    def __init__(self, job: Job, tables: Tables, samples: Samples, scratch_directory: Path) -> None:
        """`job` has no gears, and `tables` belong to its plan."""
        # Wider dtypes need more memory, and --max_memory applies only to the user's own plan.
        self.job, self.samples = job.model_copy(update={"max_memory": None}), samples
        self.out_of_range_layers: set[str] = set()
        self.has_compared_values = False
        self.nan_outputs: list[tuple[int, int]] = []  # sample and output index; NaN throughout in float32
        self._directory, self._store = scratch_directory, Store(scratch_directory / "cache")
        self._reference_model = CompiledModel(
            self.job.model_copy(update=FLOAT32_OPTIONS), Store(scratch_directory / "reference-cache")
        )
        self._steps: dict[str, StepName] = {}  # by layer, in execution order
        self._expected_outputs = TensorFiles(scratch_directory / "outputs")
        self._expected_layers = TensorFiles(scratch_directory / "layers")
        self._recorded_sample_index: int | None = None
        meter = self._reference_model.quantization_meter = QuantizationMeter(tables)
        self._record_expected_outputs()
        self._reference_model.quantization_meter, self.quantization_rows = None, meter.list_rows()
        self.graph = LayerGraph(tables, self._steps)

    def _load_batch(self, sample_indices: range) -> list[np.ndarray]:
        """Return one batch of inputs that holds only these samples."""
        subset = self.samples._replace(
            names=[self.samples.names[index] for index in sample_indices],
            load_sample=lambda offset: self.samples.load_sample(sample_indices[offset]),
        )
        return next(subset.iterate_batches())[1]

    def _iterate_batches(self) -> Iterator[range]:
        indices, size = range(len(self.samples.names)), self.samples.samples_per_batch
        for start in indices[::size]:
            report_progress("samples", start, len(indices))
            yield indices[start : start + size]

    def _extract_sample(self, output: np.ndarray, offset: int) -> np.ndarray:
        count = self.samples.samples_per_batch
        return np.array_split(output, count, self.job.output_batchsize_axis)[offset] if count > 1 else output

    def _run_reference(self, batch: range, observer: Observer) -> list[np.ndarray]:
        result = self._reference_model.run_batch(self._load_batch(batch), observer)
        if result.error:
            subject = f"the batch with sample {self.samples.names[batch[0]]!r}"
            message = f"The float32 reference run of {subject} did not complete. {result.error.message}"
            raise InvalidInputError(ErrorCode(result.error.code), message)
        return result.outputs

    def _record_expected_outputs(self) -> None:
        """Also collect the layers of all samples, which can take different branches."""
        if len(self.samples.names) == 1:
            self._recorded_sample_index = 0

        def record_layer(key: TensorKey, step: StepName, tensor: np.ndarray) -> None:
            self._steps.setdefault(key.node, step)
            if is_outside_float16_range(tensor):
                self.out_of_range_layers.add(key.node)
            if self._recorded_sample_index is not None:
                self._expected_layers.save_tensor(key, tensor)

        for batch in self._iterate_batches():
            for output_index, output in enumerate(self._run_reference(batch, record_layer)):
                for offset, sample_index in enumerate(batch):
                    tensor = self._extract_sample(output, offset)
                    self._expected_outputs.save_tensor((sample_index, output_index), tensor)
                    self.has_compared_values |= tensor.size > 0
                    if tensor.size and np.isnan(tensor).all():
                        self.nan_outputs.append((sample_index, output_index))

    def _record_expected_layers(self, sample_index: int) -> None:
        if sample_index != self._recorded_sample_index:
            files = self._expected_layers = TensorFiles(self._directory / "layers")
            self._run_reference(
                range(sample_index, sample_index + 1), lambda key, _, tensor: files.save_tensor(key, tensor)
            )
            self._recorded_sample_index = sample_index

    def _compare_batch(
        self, model: CompiledModel, batch: range, inputs: list[np.ndarray], result: TrialResult
    ) -> Iterator[SampleResult]:
        if result.error and len(batch) > 1:
            # Run the samples separately to find those that cause the error.
            for offset in range(len(batch)):
                inputs = self._load_batch(single := batch[offset : offset + 1])
                yield from self._compare_batch(model, single, inputs, model.run_batch(inputs))
        elif result.error:
            failure = Metrics(f"the run did not complete ({result.error.message.rstrip('.')})")
            yield SampleResult(batch[0], [failure] * len(self.graph.output_producers), result.error)
        else:
            for offset, sample_index in enumerate(batch):
                outputs = [
                    compare_output(
                        self._extract_sample(output, offset),
                        self._expected_outputs.load_tensor((sample_index, output_index)),
                        _has_batch_axis(output, inputs),
                    )
                    for output_index, output in enumerate(result.outputs)
                ]
                yield SampleResult(sample_index, outputs)

    def _create_layer_observer(
        self, layers: list[LayerResult], inputs: list[np.ndarray], check_regions: bool
    ) -> Observer:
        def append_layer(key: TensorKey, step: StepName, tensor: np.ndarray) -> None:
            # Some steps exist in only one of the two precision modes.
            if key in self._expected_layers:
                expected = self._expected_layers.load_tensor(key)
                metrics = compare_layer(tensor, expected, check_regions, _has_batch_axis(tensor, inputs))
                layers.append(LayerResult(key, step, tensor.dtype.name, tensor.shape, metrics))

        return append_layer

    def _find_first_failed_layer(self, sample: SampleResult, layers: list[LayerResult]) -> str | None:
        """Prefer a layer from which a failed output is reachable."""
        graph, pairs = self.graph, zip(sample.outputs, self.graph.output_producers, strict=True)
        producers = {layer for output, output_layers in pairs if output.failure for layer in output_layers}
        ancestors = graph.find_reachable(producers, len(graph.steps), graph.predecessors)
        failed = [layer.key.node for layer in layers if layer.metrics.failure]
        failed += graph.get_layers(sample.error.nodes[-1:] if sample.error else ())
        return next((layer for layer in failed if layer in ancestors), next(iter(failed), None))

    def evaluate_keep_dtype(self, keep_dtype: Path | None, compare_layers: bool) -> Evaluation:
        """Compare all samples' outputs. Without `compare_layers`, stop after the first batch that fails."""
        samples: list[SampleResult] = []
        layers: list[LayerResult] = []
        warnings: list[Finding] = []
        latency_us, is_single_pass = None, compare_layers and len(self.samples.names) == 1
        job = self.job.model_copy(update={"keep_dtype": keep_dtype})
        with closing(CompiledModel(job, self._store)) as model:
            for batch in self._iterate_batches():
                inputs = self._load_batch(batch)
                observer = self._create_layer_observer(layers, inputs, False) if is_single_pass else None
                result = model.run_batch(inputs, observer, measure_latency=batch.start == 0)
                latency_us = result.latency_us if batch.start == 0 else latency_us
                samples += self._compare_batch(model, batch, inputs, result)
                warnings += result.warnings
                if not compare_layers and not all(sample.passed for sample in samples[batch.start :]):
                    break
            worst, layer_warnings = max(samples, key=SampleResult.get_severity), warnings
            check_regions = any(output.fails_in_region for output in worst.outputs)
            if compare_layers and (check_regions or not is_single_pass):
                self._record_expected_layers(worst.sample_index)
                layers, inputs = [], self._load_batch(range(worst.sample_index, worst.sample_index + 1))
                observer = self._create_layer_observer(layers, inputs, check_regions)
                layer_warnings = model.run_batch(inputs, observer).warnings
            overflows = (finding for finding in layer_warnings if finding.code == ErrorCode.OVERFLOW)
            return Evaluation(
                samples,
                latency_us,
                model.list_aicpu_nodes(),
                self.graph.get_layers(name for finding in warnings for name in finding.nodes),
                layers,
                self.graph.get_layers(name for finding in overflows for name in finding.nodes),
                self._find_first_failed_layer(worst, layers),
            )

    def write_keep_dtype_file(self, layers: set[str]) -> tuple[Path, list[str]]:
        """Write the user's own entries and the nodes of `layers`. Return the path and the lines."""
        user_lines = read_list_file(self.job.keep_dtype, "--keep_dtype") if self.job.keep_dtype else []
        lines = list(dict.fromkeys([*(line for _, line in user_lines), *self.graph.list_nodes(layers)]))
        path = self._directory / KEEP_DTYPE_FILE
        path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
        return path, lines


def _has_batch_axis(tensor: np.ndarray, inputs: list[np.ndarray]) -> bool:
    """Return whether axis 0 of `tensor` has the size of axis 0 of an input."""
    return tensor.ndim > 0 and any(array.shape[:1] == tensor.shape[:1] for array in inputs)
