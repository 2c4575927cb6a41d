"""Times a plan that has no input data: the slowest path through its branches, or no latency at all."""

from random import Random
from typing import NamedTuple

from ...data.errors import ErrorCode, InvalidInputError
from ...data.tables.findings import Finding, Skipped
from ...data.tables.plan_kind import PlanKind
from ...simulator.host.control_flow import AssumedPath
from ...simulator.host.diagnosis import Diagnosis
from ...simulator.host.runtime import Runtime
from ...simulator.timing.timeline import Timeline
from ..stage import StageContext
from .drivers import TimingOnlyDriver

MAX_PATHS = 256
MAX_STEPS = 400_000  # over all paths
# How many node executions in loops are simulated one by one. With dynamic shapes each costs more.
STATIC_NODE_BUDGET, DYNAMIC_NODE_BUDGET = 10_000, 1_000
_REMEDY = "Give `npuflow run` an --input."


class TimedRun(NamedTuple):
    runtime: Runtime
    timeline: Timeline
    findings: list[Finding]
    skipped: list[Skipped]  # a row means that the timeline does not give the latency


def _time_path(context: StageContext, rng: Random | None, path: AssumedPath) -> TimedRun:
    runtime = context.shared_objects.pop(Runtime, None)
    runtime = runtime or Runtime(context.tables, context.job, context.chip, path=path)
    diagnosis = Diagnosis(runtime)
    trace = runtime.trace_program(TimingOnlyDriver(runtime, path), rng)
    timeline = Timeline(runtime, trace, diagnosis, path.extrapolated if trace.is_complete else ())
    findings, skipped = [], []
    if trace.is_complete:
        by_loop = {iteration.node.sources: (iteration, reason) for iteration, reason in path.unresolved}
        for iteration, reason in by_loop.values():
            cause = f"Loop {iteration.node.name!r} cannot be timed without input data: {reason}."
            iteration_us = timeline.measure_iteration(iteration).launch_us
            message = f"{cause} One iteration takes {iteration_us:,.1f} us, and the total is unknown."
            findings.append(Finding(ErrorCode.PATH_ASSUMED, "warning", message, iteration.node.sources))
            skipped.append(Skipped("timing", f"{cause} {_REMEDY}"))
    return TimedRun(runtime, timeline, findings, skipped)


def time_without_inputs(context: StageContext, rng: Random | None) -> TimedRun:
    has_dynamic_shapes = context.tables.plan_kind == PlanKind.DYNAMIC_SHAPES
    node_budget = DYNAMIC_NODE_BUDGET if has_dynamic_shapes else STATIC_NODE_BUDGET
    script: list[int] | None = []
    slowest, errors, latencies, branch_names, step_count = None, [], [], {}, 0
    while script is not None and len(latencies) + len(errors) < MAX_PATHS and step_count < MAX_STEPS:
        path = AssumedPath(script, node_budget)
        try:
            timed_run = _time_path(context, rng, path)
        except InvalidInputError as error:
            if error.code != ErrorCode.BAD_INPUT_SHAPE:
                raise
            if path.unresolved:  # the shapes after the loop come from too few iterations
                iteration, reason = path.unresolved[0]
                message = f"The shapes after loop {iteration.node.name!r} are unknown: {reason}. {_REMEDY}"
                raise InvalidInputError(ErrorCode.NEEDS_INPUT, message) from error
            errors.append(error)  # no input that runs takes this path
        else:
            if timed_run.skipped or not timed_run.timeline.trace.is_complete:
                return timed_run
            latencies.append(timed_run.timeline.latency_us)
            step_count += len(timed_run.timeline.trace.steps)
            if slowest is None or timed_run.timeline.latency_us > slowest.timeline.latency_us:
                slowest = timed_run
        branch_names |= dict.fromkeys(name for node in path.branch_nodes for name in node.sources)
        script = path.get_next_script()
    if slowest is None:
        raise errors[0]
    if script is not None:
        reason = f"The branches have too many combinations to find the slowest without input data. {_REMEDY}"
        slowest.skipped.append(Skipped("timing", reason))
    elif len(latencies) > 1:
        message = (
            f"With no input, the latency is an upper bound: the slowest of {len(latencies):,} combinations "
            f"of branches. The fastest takes {min(latencies):,.1f} us."
        )
        slowest.findings.append(Finding(ErrorCode.PATH_ASSUMED, "warning", message, tuple(branch_names)))
    if errors:
        message = f"An input that selects some of the branches fails at these shapes. {errors[0].message}"
        slowest.findings.append(Finding(ErrorCode.INVALID_SUBGRAPH, "warning", message, tuple(branch_names)))
    return slowest
