"""`npuflow compare`: matches a plan's kernels with a capture's, and sums the times of each outcome."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

from ....data.errors import ErrorCode, InvalidInputError
from ....data.options.job import Job
from ....data.results import COMPARISON_CHECK, Record, Result, RunResult
from ....data.storage.run_directory import MANIFEST
from ....data.storage.store import Store
from ....data.tables.base import Tables
from ....data.tables.findings import Finding, Skipped
from ....data.tables.plan_kind import PlanKind
from ....data.vendor.reader import is_vendor_file
from ...execution.jobs import compute_run, resolve_job
from ...execution.stored_runs import StoredRun
from .capture import Capture, CapturedKernel, CapturedModel, read_capture
from .matching import Evidence, KernelGroup, Status, classify_kernel, match_kernels
from .plan import PlannedKernel, read_planned_kernels

_MIN_MATCHED_SHARE = 0.5  # of the measured time; below it, the capture is probably of another model
_MAX_UNNAMED_CUBE_SHARE = 0.1  # of the captured cube kernels


class ComparedKernel(Record):
    name: str
    op: str
    nodes: tuple[str, ...]  # from the plan or the fusion_op file
    output_shapes: tuple[tuple[int, ...], ...]  # storage shapes
    time_us: float


class ComparedGroup(Record):
    status: Status
    matched_by: Evidence | None
    measured_us: float
    predicted_us: float
    capture: tuple[ComparedKernel, ...]
    plan: tuple[ComparedKernel, ...]


class StatusTotal(Record):
    capture_kernels: int
    plan_kernels: int
    measured_us: float
    predicted_us: float


class KernelComparison(Result):
    """Times are sums of kernel durations in one iteration, without the gaps between kernels."""

    chip: str
    capture: str
    fusion_file: str | None
    model_name: str
    iterations: int
    measured_us: float
    predicted_us: float
    same_nodes_share: float  # of `measured_us`
    named_share: float  # the part of that share for which node names are the evidence
    totals: dict[Status, StatusTotal]
    groups: tuple[ComparedGroup, ...]


def _sum_measured_us(groups: Sequence[KernelGroup]) -> float:
    return sum(kernel.measured_us for group in groups for kernel in group.captured_kernels)


def _sum_groups(groups: Sequence[KernelGroup]) -> StatusTotal:
    return StatusTotal(
        capture_kernels=sum(len(group.captured_kernels) for group in groups),
        plan_kernels=sum(len(group.planned_kernels) for group in groups),
        measured_us=_sum_measured_us(groups),
        predicted_us=sum(kernel.predicted_us for group in groups for kernel in group.planned_kernels),
    )


def _describe_kernel(
    kernel: CapturedKernel | PlannedKernel, nodes: tuple[str, ...], time_us: float
) -> ComparedKernel:
    shapes = tuple(tensor.shape for tensor in kernel.outputs)
    return ComparedKernel(name=kernel.name, op=kernel.op, nodes=nodes, output_shapes=shapes, time_us=time_us)


def _describe_group(group: KernelGroup) -> ComparedGroup:
    total = _sum_groups([group])
    return ComparedGroup(
        status=group.status,
        matched_by=group.evidence,
        measured_us=total.measured_us,
        predicted_us=total.predicted_us,
        capture=tuple(
            _describe_kernel(kernel, kernel.original_ops, kernel.measured_us)
            for kernel in group.captured_kernels
        ),
        plan=tuple(
            _describe_kernel(kernel, kernel.nodes, kernel.predicted_us) for kernel in group.planned_kernels
        ),
    )


def _has_different_outputs(group: KernelGroup) -> bool:
    """Return whether the first kernels of `group` write one format with different element counts."""
    output_pairs = zip(group.captured_kernels[0].outputs, group.planned_kernels[0].outputs, strict=False)
    return any(
        len(captured.shape) == len(planned.shape) and captured.size != planned.size
        for captured, planned in output_pairs
    )


def _explain_mismatch(groups: list[KernelGroup]) -> str:
    """Return why the capture is not of the plan's model and shapes, or "" if it can be."""
    matched_groups = [group for group in groups if group.evidence]
    total_us, matched_us = _sum_measured_us(groups), _sum_measured_us(matched_groups)
    if matched_us < _MIN_MATCHED_SHARE * total_us:
        return (
            f"Only {matched_us / total_us:.0%} of the measured time is in kernels whose nodes or shapes are "
            "in the plan. Use the model, the --input_shape and the other flags of the profiled .om file."
        )
    resized_groups = list(filter(_has_different_outputs, matched_groups))
    if _sum_measured_us(resized_groups) > _MIN_MATCHED_SHARE * total_us:
        captured, planned = resized_groups[0].captured_kernels[0], resized_groups[0].planned_kernels[0]
        return (
            f"Most kernels have other shapes: {planned.name!r} writes {list(planned.outputs[0].shape)} in "
            f"the plan and {list(captured.outputs[0].shape)} in the capture. Use the capture's --input_shape."
        )
    return ""


def _report_unknown_names(groups: list[KernelGroup]) -> Iterator[Finding]:
    """The compiler inserts no cube kernel, so each one names a node of the model that it came from."""
    cube_kernels = [
        (kernel, group.evidence)
        for group in groups
        for kernel in group.captured_kernels
        if classify_kernel(kernel) == "cube"
    ]
    names = [kernel.name for kernel, evidence in cube_kernels if evidence != "names"]
    if len(names) > _MAX_UNNAMED_CUBE_SHARE * len(cube_kernels):
        message = (
            f"{len(names):,} of the capture's {len(cube_kernels):,} convolutions and matrix products name no "
            f"node of the plan, such as {names[0]!r}. A match by shapes does not confirm the fusions. Pass "
            "the ONNX file that the profiled model was compiled from."
        )
        yield Finding(ErrorCode.NODE_NAMES_DIFFER, "warning", message)


def _report_unused_rows(capture: Capture, model: CapturedModel) -> Iterator[Finding]:
    if other_names := [repr(other.name) for other in capture.models if other is not model]:
        message = (
            f"The model {model.name!r} has the most kernels in common with the plan. The capture's other "
            f"models are not compared: {', '.join(other_names)}."
        )
        yield Finding(ErrorCode.ROWS_UNUSED, "note", message)
    if capture.untimed_row_count:
        message = f"{capture.untimed_row_count:,} rows have no positive duration and are not compared."
        yield Finding(ErrorCode.TIME_MISSING, "note", message)


def _compare_kernels(capture: Capture, planned_kernels: list[PlannedKernel], chip: str) -> KernelComparison:
    model, groups = max(
        ((model, match_kernels(model.kernels, planned_kernels)) for model in capture.models),
        key=lambda entry: sum((group.evidence == "names") + bool(group.evidence) for group in entry[1]),
    )
    total, mismatch = _sum_groups(groups), _explain_mismatch(groups)
    same_groups = [group for group in groups if group.status == "same_nodes"]
    named_groups = [group for group in same_groups if group.evidence == "names"]
    fields = {
        "chip": chip,
        "capture": str(capture.path),
        "fusion_file": capture.fusion_path and str(capture.fusion_path),
        "model_name": model.name,
        "iterations": model.iteration_count,
        "measured_us": total.measured_us,
        "predicted_us": total.predicted_us,
        "same_nodes_share": _sum_measured_us(same_groups) / total.measured_us,
        "named_share": _sum_measured_us(named_groups) / total.measured_us,
        "totals": {
            status: _sum_groups([group for group in groups if group.status == status])
            for status in get_args(Status)
        },
        "groups": list(map(_describe_group, groups)),
        "findings": [*_report_unknown_names(groups), *_report_unused_rows(capture, model)],
        "checks": [] if mismatch else [COMPARISON_CHECK],
        "skipped": [Skipped(COMPARISON_CHECK, mismatch)] if mismatch else [],
    }
    return KernelComparison.model_validate(fields)


def _compare_run(capture: Capture, tables: Tables, run: RunResult, is_vendor_plan: bool) -> KernelComparison:
    if run.latency_us is None:
        reasons = [entry.reason for entry in run.skipped if entry.check == "timing"]
        reason = reasons[0] if reasons else run.explain_verdict()
        raise InvalidInputError(ErrorCode.BAD_FLAG, f"The plan has no kernel times to compare. {reason}")
    return _compare_kernels(capture, read_planned_kernels(tables, is_vendor_plan), run.chip or "")


def compare_with_capture(plan_path: Path, capture_path: Path, job: Job | None = None) -> KernelComparison:
    """`plan_path` is a run directory, or a model or a vendor file to run with the options of `job`."""
    job, capture = job or Job(), read_capture(capture_path)
    if (plan_path / MANIFEST).is_file():
        if flags := [name for name, value in job if value != getattr(Job(), name)]:
            raise InvalidInputError(
                ErrorCode.BAD_FLAG,
                f"--{flags[0]} cannot change the run directory {plan_path}. Remove it, or pass the model.",
            )
        stored_run = StoredRun(plan_path)
        is_vendor_plan = stored_run.plan_kind is PlanKind.VENDOR
        return _compare_run(capture, stored_run.tables, stored_run.read_unedited_result(), is_vendor_plan)
    with (store := Store()).acquire_lease():
        run = compute_run(
            resolve_job(job.model_copy(update={"model": plan_path, "output": None}), store), store
        )
        is_vendor_plan = is_vendor_file(plan_path)
        result = _compare_run(capture, run.tables, run.result, is_vendor_plan)
    if is_vendor_plan or "soc_version" in job.model_fields_set:
        return result
    message = f"A capture does not name its chip, so {result.chip} is assumed. Pass --soc_version."
    return result.extend([Finding(ErrorCode.CHIP_ASSUMED, "warning", message)])
