"""Compares an execution trace with a sequential execution of the graph that takes the same branches."""

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import count

from ...data.errors import ErrorCode
from ...data.tables.base import NONE
from ...data.tables.findings import Finding, Severity
from ...data.tables.graph import ROOT
from ...simulator.device.operations import CacheOperation, DeviceOperation
from ...simulator.device.trace import ExecutionTrace
from ...simulator.host.diagnosis import Diagnosis
from ...simulator.ops.pseudo import get_pseudo_op
from .operands import OperandCheck

type _WorkKey = tuple[int, bool]
"""A node id, and whether the work is the memset before the node's kernel."""


def _is_node_work(operation: DeviceOperation) -> bool:
    """Cache operations, completion flags and empty memsets have no counterpart in the graph."""
    return (
        bool(operation.sizes) and not isinstance(operation, CacheOperation) and operation.op != "WriteValue"
    )


class ExecutionCheck:
    """`sequence_numbers` gives each step's index in the sequential execution, or NONE."""

    def __init__(self, trace: ExecutionTrace, diagnosis: Diagnosis, operand_check: OperandCheck) -> None:
        self.trace, self.diagnosis, self.graph = trace, diagnosis, diagnosis.graph
        self._steps: defaultdict[_WorkKey, list[int]] = defaultdict(list)
        self._choices: defaultdict[int, deque[int]] = defaultdict(deque)
        for index, step in enumerate(trace.steps):
            if step.work and step.entry >= 0:
                node, operation = diagnosis.get_node(step), step.work.operation
                operand_check.visit_work(step, node, step.work)
                if node and _is_node_work(operation):
                    self._steps[node.id, operation.op == "MemSet"].append(index)
                    if index in trace.choices:
                        self._choices[node.id].append(trace.choices[index])
        self.sequence_numbers = [NONE] * len(trace.steps)
        self._expected_counts: dict[_WorkKey, int] = {}
        self._sequence = count()
        self._execute_graph(ROOT)

    def _execute_work(self, key: _WorkKey) -> None:
        iteration, steps = self._expected_counts.get(key, 0), self._steps.get(key, ())
        self._expected_counts[key] = iteration + 1
        if iteration < len(steps):
            self.sequence_numbers[steps[iteration]] = next(self._sequence)

    def _execute_switch(self, node: int, last_choice: int) -> int:
        self._execute_work((node, False))
        choices = self._choices[node]
        return min(choices.popleft(), last_choice) if choices else last_choice

    def _execute_graph(self, graph: int) -> None:
        tilings = self.graph.tilings
        for node in self.graph.members[graph]:
            if node.engine == "local":
                continue
            if not node.subgraphs:
                if tilings[node.id].clear_atomic:
                    self._execute_work((node.id, True))
                self._execute_work((node.id, False))
            elif get_pseudo_op(node.op).is_loop:
                initializer, condition, body, update = node.subgraphs
                self._execute_graph(initializer)
                self._execute_graph(condition)
                while not self._execute_switch(node.id, 1):
                    for subgraph in (body, update, condition):
                        self._execute_graph(subgraph)
            elif get_pseudo_op(node.op).is_branch:
                self._execute_graph(node.subgraphs[self._execute_switch(node.id, len(node.subgraphs) - 1)])
            else:
                self._execute_graph(node.subgraphs[0])

    def report_counts(self, severity: Severity) -> Iterator[Finding]:
        """Yield a finding for each node whose work ran more or less often than the graph specifies."""
        for key in self._expected_counts | self._steps:
            steps, expected = self._steps.get(key, ()), self._expected_counts.get(key, 0)
            if len(steps) != expected:
                node, is_memset = self.graph.nodes[key[0]], key[1]
                path = ", on one path through the branches," if self.trace.choices else ""
                message = (
                    f"The {'memset' if is_memset else 'work'} of {node.op} {node.name!r} runs{path} "
                    f"{len(steps)} times instead of {expected}. Restore its task, context or jump."
                )
                entries = (self.diagnosis.program.entries[self.trace.steps[step].entry] for step in steps)
                tasks = tuple(dict.fromkeys(entry.task for entry in entries))
                code = ErrorCode.MISSING_WORK if len(steps) < expected else ErrorCode.EXTRA_WORK
                yield Finding(code, severity, message, node.sources, tasks)
