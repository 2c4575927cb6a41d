"""The `simulate` stage: the timeline, and the outputs when there are inputs."""

from random import Random
from statistics import fmean

from ...data.errors import DeviceFaultError, ErrorCode, InvalidInputError
from ...data.process.progress import report_progress
from ...data.tables.findings import Finding, Skipped
from ...data.tables.graph import Binding, Edge, Node
from ...data.tables.plan_kind import PlanKind
from ...data.tables.program import Arena
from ...data.tables.results import Allocation, HostCopy, HostLaunch, InputSource, Outcome, Output, Span
from ...simulator.host.diagnosis import Diagnosis
from ...simulator.host.runtime import Runtime
from ...simulator.ops.pseudo import get_pseudo_op
from ...simulator.timing.timeline import Timeline
from ..stage import StageContext
from ..verify.stage import check_runtime
from .allocations import list_allocations
from .drivers import NumericDriver
from .dynamic_aipp import read_plan_inputs
from .host_copies import list_host_copies
from .inputs import Samples
from .outputs import OutputFiles, save_inputs
from .sample_independence import check_sample_independence
from .timing_only import TimedRun, time_without_inputs

_BAD_DATA_REMEDY = (
    "Correct the input. If it is correct, `npuflow accuracy` shows whether rounding is the cause."
)


def _run_batches(context: StageContext, rng: Random | None, samples: Samples, files: OutputFiles) -> TimedRun:
    """Run all batches. Return the slowest run, or the first incomplete one."""
    has_dynamic_shapes, driver, timed_run, findings = (
        context.tables.plan_kind == PlanKind.DYNAMIC_SHAPES,
        None,
        None,
        [],
    )
    ops = set(context.tables.read_column(Node, "op"))
    depends_on_data = has_dynamic_shapes or any(get_pseudo_op(op).is_control_flow for op in ops)
    latencies, finished_count = [], 0
    for names, arrays in samples.iterate_batches():
        if has_dynamic_shapes or driver is None:
            runtime = Runtime(context.tables, context.job, context.chip, arrays)
            findings += driver.iterate_findings() if driver else ()
            driver = NumericDriver(runtime, Diagnosis(runtime), rng)
        trace = driver.run_batch(arrays)
        if timed_run is None or depends_on_data or not trace.is_complete:
            timeline = Timeline(driver.runtime, trace, driver.diagnosis)
            latencies.append(timeline.latency_us)
            if (
                timed_run is None
                or not trace.is_complete
                or timeline.latency_us > timed_run.timeline.latency_us
            ):
                timed_run = TimedRun(driver.runtime, timeline, findings, [])
        if not trace.is_complete:
            break
        if has_dynamic_shapes:
            # The shapes and addresses depend on these inputs, so the `verify` stage has not checked them.
            findings += check_runtime(driver.runtime, context.job, context.chip)[0]
        files.save_batch(names, driver.get_output_views())
        finished_count += len(names)
        report_progress("samples", finished_count, len(samples.names))
    assert driver and timed_run
    findings += [*driver.iterate_findings(), *files.iterate_findings()]
    if timed_run.timeline.trace.is_complete and min(latencies) < max(latencies):
        message = (
            f"The latency is that of the slowest of {len(latencies):,} batches. "
            f"The fastest takes {min(latencies):,.1f} us, and the mean is {fmean(latencies):,.1f} us."
        )
        findings.append(Finding(ErrorCode.LATENCY_VARIES, "note", message))
    return timed_run


def simulate_plan(context: StageContext, inputs: Samples | None, source: InputSource) -> list[Finding]:
    out, job = context.out, context.job
    findings, skipped, spans, outputs, launches, host_copies = [], [], [], [], [], []
    outcome = Outcome(ended=False, latency_us=0.0, memory_bytes=0, inputs=source)
    rng = None if job.shuffle is None else Random(job.shuffle)
    if inputs is not None:
        save_inputs(out.directory, inputs)
    try:
        if inputs is None:
            runtime, timeline, findings, skipped = time_without_inputs(context, rng)
        else:
            bindings = [row for row in context.tables.read_rows(Binding) if row.direction == "output"]
            check_sample_independence(context.tables, inputs.samples_per_batch, job.output_batchsize_axis)
            files = OutputFiles(out.directory, bindings, inputs, job.outfmt, job.output_batchsize_axis)
            runtime, timeline, findings, skipped = _run_batches(context, rng, inputs, files)
            outputs = files.rows
        program, trace, diagnosis = runtime.program, timeline.trace, timeline.diagnosis
        findings = [
            *program.findings,
            *diagnosis.diagnose_failure(trace),
            *findings,
            *timeline.check_timeouts(),
        ]
        outcome = outcome._replace(memory_bytes=program.arena_size, peak_live_bytes=program.peak_live_bytes)
        if trace.is_complete and not skipped:
            outcome = outcome._replace(ended=True, latency_us=timeline.latency_us)
            host_copies = list_host_copies(program.bindings)
        if not skipped:
            spans = timeline.list_spans()
            if any(context.tables.read_column(Arena, "pooled")):
                out.write_rows(Allocation, list_allocations(program, timeline))
            edges = zip(*(context.tables.read_column(Edge, end) for end in ("src", "dst")), strict=True)
            critical_path_us, resource_us = timeline.compute_lower_bounds_us(edges)
            outcome = outcome._replace(critical_path_us=critical_path_us, resource_us=resource_us)
        read_bytes = runtime.memory.read_bytes  # a kernel can write to its own args
        launches = [row._replace(data=read_bytes(row.address, len(row.data))) for row in program.launches]
    except DeviceFaultError as fault:
        findings.append(Finding(fault.code, "error", fault.message))
    except InvalidInputError as error:
        if error.code != ErrorCode.NEEDS_INPUT:
            raise
        skipped.append(Skipped("timing and memory", error.message))
    if inputs is None:
        reason = "No input was given. Pass --input, or --pure_data_type random."
        if job.quantization:
            reason = (
                f"--quantization {job.quantization} has no calibrated scales. "
                "For outputs, pass a quantized ONNX model."
            )
        skipped.append(Skipped("numerics", reason))
    out.write_rows(Outcome, [outcome])
    out.write_rows(Span, spans, share=True)
    out.write_rows(Output, outputs)
    out.write_rows(HostLaunch, launches)
    out.write_rows(HostCopy, host_copies)
    out.write_rows(Finding, findings)
    out.write_rows(Skipped, skipped)
    return findings


def run(context: StageContext) -> None:
    for finding in simulate_plan(context, *read_plan_inputs(context.tables, context.job)):
        # The plan has not been edited, so the input values are the cause.
        if finding.code == ErrorCode.BAD_DATA:
            cause, separator, launch_args = finding.message.partition("\n")
            raise InvalidInputError(ErrorCode.BAD_DATA, f"{cause} {_BAD_DATA_REMEDY}{separator}{launch_args}")
