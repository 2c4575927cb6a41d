"""The AI CPU fallbacks and the format conversions of a plan, each with its cause and its cost."""

from collections import defaultdict
from functools import cached_property

from pydantic import Field

from ...data.chips.profiles import Chip
from ...data.results import Record
from ...data.tables.base import Tables
from ...data.tables.graph import CPU_ENGINES, Node
from ...data.tables.plan_kind import PlanKind
from ...data.tables.results import Span
from ...simulator.host.graph import HostGraph
from ...simulator.ops.pseudo import get_pseudo_op
from ...simulator.ops.registry import find_op
from ..lower.passes.placement import find_placement_rule

_DEFAULT_EVIDENCE = "npuflow's operator library; ATC may have an AI Core kernel for it"
_DEFAULT_ADVICE = "Move it to the host with --out_nodes. If ATC runs it on the AI Core, set --placement."
_VENDOR_ADVICE = "Run `npuflow check` on the source model for the cause and a rewrite."


class Fallback(Record):
    node: str
    op: str
    sources: tuple[str, ...]
    cause: str
    evidence: str
    advice: str
    time_us: float | None
    share: float | None  # of the latency


class Conversion(Record):
    node: str
    tensor: str
    shape: tuple[int, ...]
    source_format: str = Field(serialization_alias="from")
    target_format: str = Field(serialization_alias="to")
    made_by: str
    forced_by: str
    cause: str
    time_us: float | None
    share: float | None


def _describe_node(node: Node) -> str:
    op = get_pseudo_op(node.op)
    if op.is_model_input:
        return "the model's input"
    return "the model's output" if op.is_model_output else node.op


def _is_inserted_cast(node: Node) -> bool:
    op = find_op(node.op)
    return op is not None and op.converts_dtype and node.name not in node.sources and bool(node.inputs)


class FallbackAnalyzer:
    def __init__(self, tables: Tables, chip: Chip, latency_us: float | None) -> None:
        self.graph, self.chip, self.latency_us = HostGraph(tables), chip, latency_us
        self.plan_kind = tables.plan_kind

    @cached_property
    def _times_us(self) -> dict[int, float]:
        times_us: dict[int, float] = defaultdict(float)
        for span in self.graph.tables.read_rows(Span):
            if span.op:
                times_us[span.node] += span.end_us - span.start_us
        return times_us

    def get_cost(self, node: Node) -> tuple[float | None, float | None]:
        """Return the node's time and its share of the latency. A node that did not run gets its estimate."""
        if (time_us := self._times_us.get(node.id)) is None:
            if self.plan_kind is not PlanKind.STATIC:  # its shapes were never inferred, or it has no estimate
                return None, None
            time_us = self.graph.tilings[node.id].estimate_us
        return time_us, time_us / self.latency_us if self.latency_us else None

    def _explain_fallback(self, node: Node) -> tuple[str, str, str]:
        """Return the cause, the evidence and the advice."""
        if self.plan_kind is PlanKind.VENDOR:
            return f"ATC assigned {node.op} to a CPU engine", "The vendor file", _VENDOR_ADVICE
        if node.scheduling_hints.engine:
            return "the graph file assigns it to this engine", "", "Remove its `engine` key."
        workload = self.graph.get_workload(node)
        rule = find_placement_rule(
            workload.kernel.head, workload.rule_args[1], workload.outputs, self.chip.placement
        )
        if not rule:
            return f"{node.op} has no AI Core kernel", _DEFAULT_EVIDENCE, _DEFAULT_ADVICE
        operands = workload.inputs[:1] if rule.inputs_only else (*workload.inputs, *workload.outputs)
        dtypes = dict.fromkeys(operand.dtype for operand in operands if operand.dtype in rule.dtypes)
        subject = f"{node.op} in {' and '.join(dtypes)}" if dtypes else node.op
        return f"{subject} does not run on the AI Core", rule.source, rule.advice or _DEFAULT_ADVICE

    def list_fallbacks(self) -> list[Fallback]:
        """Return the nodes that run on a CPU engine, slowest first."""
        rows = []
        for node in (node for node in self.graph.nodes if node.engine in CPU_ENGINES):
            cause, evidence, advice = self._explain_fallback(node)
            time_us, share = self.get_cost(node)
            rows.append(
                Fallback(
                    node=node.name,
                    op=node.op,
                    sources=node.sources,
                    cause=cause,
                    evidence=evidence,
                    advice=advice,
                    time_us=time_us,
                    share=share,
                )
            )
        return sorted(rows, key=lambda row: -(row.time_us or 0))

    def list_conversions(self) -> list[Conversion]:
        """Return the nodes that convert a storage format, slowest first."""
        nodes, tensors, rows = self.graph.nodes, self.graph.tensors, []
        ops = {name for name in {node.op for node in nodes} if (op := find_op(name)) and op.converts_format}
        if not ops:
            return []
        producers = {tensor: node for node in nodes for tensor in node.outputs}
        first_consumers = {tensor: node for node in reversed(nodes) for tensor in node.inputs}
        for node in (node for node in nodes if node.op in ops):
            if not (node.inputs and node.outputs):  # a vendor file may omit an operand
                continue
            source, target = tensors[node.inputs[0]], tensors[node.outputs[0]]
            producer, consumer = producers.get(source.id, node), first_consumers.get(target.id, node)
            if _is_inserted_cast(producer):  # it preserves the format
                producer = producers.get(producer.inputs[0], producer)
            if _is_inserted_cast(consumer):
                consumer = first_consumers.get(consumer.outputs[0], consumer)
            cause = (
                f"{_describe_node(consumer)} needs {target.format}, "
                f"and {_describe_node(producer)} gives {source.format}"
            )
            time_us, share = self.get_cost(node)
            rows.append(
                Conversion(
                    node=node.name,
                    tensor=source.name,
                    shape=source.shape,
                    source_format=source.format,
                    target_format=target.format,
                    made_by=producer.name,
                    forced_by=consumer.name,
                    cause=cause,
                    time_us=time_us,
                    share=share,
                )
            )
        return sorted(rows, key=lambda row: -(row.time_us or 0))
