"""Reports values that fp16 cannot represent, as findings at the model's nodes."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...data.errors import ErrorCode
from ...data.tables.base import NONE
from ...data.tables.findings import Finding
from ...data.tables.graph import Buffer, Node
from ...simulator.device.operands import (
    FP16_OVERFLOW,
    find_largest_bits,
    load_operand,
    narrow_values,
)
from ...simulator.device.operations import BoundOperation, FloatException, NumericState
from ...simulator.device.trace import TaskLocation
from ...simulator.host.diagnosis import Diagnosis
from ...simulator.ops.kernel.definition import ABSENT, Kernel, to_array_list, widen_array
from ..common.step_names import StepName, StepNameResolver
from .float_exceptions import UnderflowTracer, describe_pole
from .masks import MaskTracer, has_unmasked_score_in_every_row

_MAX_LISTED_FINDINGS = 20
_SAFE_DEVIATION_BITS = int(np.float16(127).view(np.uint16))  # the square of twice this value fits fp16
_ADVICE = "`npuflow accuracy` shows the effect on the outputs, and finds a --keep_dtype list that removes it."
_UNFUSED = (
    "if ATC does not fuse the LayerNorm that it is part of. npuflow fused it, so no output here shows that"
)
_CODES = {
    FloatException.OVERFLOW: ErrorCode.OVERFLOW,
    FloatException.INFINITY: ErrorCode.OVERFLOW,
    FloatException.NOT_A_NUMBER: ErrorCode.NOT_A_NUMBER,
    FloatException.UNDERFLOW: ErrorCode.UNDERFLOW,
    FloatException.ROUNDED_INTEGER: ErrorCode.ROUNDED_INTEGER,
}


class _RecordedFinding(NamedTuple):
    finding: Finding
    softmaxes: set[int]  # if not empty, the finding is harmless when each has an unmasked score per row


class OverflowMonitor:
    """Call `begin_kernel` before each kernel, and `record_exception` for each float exception in it."""

    def __init__(self, numerics: NumericState, diagnosis: Diagnosis) -> None:
        self.numerics, self.diagnosis, self.names = numerics, diagnosis, StepNameResolver(diagnosis.graph)
        self.masks = MaskTracer(diagnosis.graph)
        self.node: Node | None = None
        self._findings: dict[tuple[str, str, bool], _RecordedFinding] = {}
        self._masked_softmaxes: set[int] = set()
        self._fully_masked_softmaxes: set[int] = set()
        self._underflowed_epsilons: dict[str, float] = {}

    def begin_kernel(self, location: TaskLocation, work: BoundOperation) -> None:
        node = self.diagnosis.get_node(location)
        self._location, self._work, self._has_non_finite_step = location, work, False
        self._workload: Any = getattr(work.operation, "workload", None)
        self.node = node if node and node.kernel != NONE and self._workload else None
        if self.node and self.node.id in self._masked_softmaxes:
            port = self._workload.kernel.head.mask_port
            if not has_unmasked_score_in_every_row(
                self._load_input(port), (-1,) if port else self._get_row_axes()
            ):
                self._fully_masked_softmaxes.add(self.node.id)
        elif (
            self.node
            and self._workload.kernel.head.fuses_layer_norm
            and self._workload.inputs[0].dtype == "float16"
        ):
            self._check_decomposed_layer_norm(self.names.resolve_step_names(self.node)[0])

    @property
    def kernel(self) -> Kernel:
        """The running kernel."""
        return self._workload.kernel

    @cached_property
    def _buffer_spaces(self) -> list[str]:
        return self.diagnosis.graph.tables.read_column(Buffer, "space")

    def is_constant_input(self, index: int) -> bool:
        assert self.node
        return self._buffer_spaces[self.diagnosis.graph.tensors[self.node.inputs[index]].buffer] == "weight"

    def _load_input(self, index: int) -> np.ndarray:
        return load_operand(self.numerics, self._work.addresses[index], self._workload.inputs[index])

    def _get_row_axes(self) -> tuple[int, ...]:
        kernel = self._workload.kernel
        return kernel.head.get_normalized_axes(kernel.attrs, self._workload.inputs[0].rank)

    def _record_finding(
        self, code: ErrorCode, name: str, message: str, softmaxes: set[int] | None = None
    ) -> None:
        finding = self.diagnosis.create_finding(code, message, [self._location], "warning")._replace(
            nodes=(name,)
        )
        recorded = self._findings.setdefault((name, code, bool(softmaxes)), _RecordedFinding(finding, set()))
        recorded.softmaxes.update(softmaxes or ())
        self._masked_softmaxes.update(softmaxes or ())

    def _check_decomposed_layer_norm(self, step: StepName) -> None:
        """The fused kernel computes in float32, which hides an overflow in the model's own nodes."""
        ops = [self.names.get_source_op(name) for name in step.sources]
        if "Sqrt" not in ops:
            return
        square = next(name for name, op in zip(step.sources, ops, strict=True) if op in ("Pow", "Mul"))
        stored = self.numerics.memory.get_storage_view(
            self._work.addresses[0], self._workload.inputs[0], False
        )
        largest, epsilon = 0.0, self._workload.kernel.attrs["epsilon"]
        if stored.size and find_largest_bits(stored) > _SAFE_DEVIATION_BITS:
            values = self._load_input(0)
            largest = float(np.square(values - values.mean(self._get_row_axes(), keepdims=True)).max())
        if FP16_OVERFLOW <= largest < np.inf:
            advice = (
                "List the LayerNorm's nodes in a --keep_dtype file, or export it at opset 17 as one node."
            )
            self._record_finding(
                ErrorCode.OVERFLOW,
                square,
                f"Node {square!r} reaches {largest:.3g} and overflows fp16 {_UNFUSED}. {advice}",
            )
        if epsilon and not np.float16(epsilon):
            self._underflowed_epsilons[step.sources[ops.index("Add")]] = epsilon

    def find_node_name(self, op: str) -> str:
        """Return the name of the model's node behind the running kernel's first step of this op."""
        steps = self.names.resolve_step_names(self.node) if self.node else []
        return next((step.name for step in steps if step.op == op), self.node.name if self.node else op)

    def compute_step_operands(self, step: int) -> list[Any]:
        """Return the operands of a step of the running kernel. Fused steps leave none in memory."""
        kernel, unmonitored = self._workload.kernel, NumericState(self.numerics.memory, self.numerics.chip)
        values = [self._load_input(index) for index in range(len(self._workload.inputs))]

        def select_operands(index: int) -> list[Any]:
            return [None if argument == ABSENT else values[argument] for argument in kernel.steps[index].args]

        for index, earlier in enumerate(kernel.steps[:step]):
            result = to_array_list(kernel.ops[index].compute(earlier.attrs, *select_operands(index)))[0]
            values.append(widen_array(narrow_values(unmonitored, result, earlier.dtype, index)))
        return select_operands(step)

    @cached_property
    def _tracer(self) -> UnderflowTracer:
        return UnderflowTracer(self.names.source_nodes.values())

    def _describe_operand_remedy(self, name: str) -> str:
        """Return the remedy for an operand that is zero or outside the op's domain."""
        tables, node = self.diagnosis.graph.tables, self.names.source_nodes.get(name)
        findings = [
            *(tables.read_rows(Finding) if tables.has_table(Finding) else ()),
            *(row.finding for row in self._findings.values()),
        ]
        underflowed = {source for row in findings if row.code == ErrorCode.UNDERFLOW for source in row.nodes}
        if node and (origin := self._tracer.find_origin(node, underflowed)):
            return (
                f" An epsilon or other small value underflows fp16 at node {origin!r}. Raise it to at least "
                f"6.1e-05, or list the nodes from {origin!r} to {name!r} in a --keep_dtype file."
            )
        return " Check the input data, or keep the operand in the op's domain with an epsilon or a Clip."

    def _is_propagating_non_finite(self) -> bool:
        """Return whether an Inf or NaN comes from the kernel's inputs or from one of its earlier steps."""
        floats = (
            index
            for index, operand in enumerate(self._workload.inputs)
            if operand.dtype in ("float16", "float32")
        )
        return self._has_non_finite_step or not all(
            np.isfinite(self._load_input(index)).all() for index in floats
        )

    def _format_overflow_result(self, is_negative: bool) -> str:
        magnitude = "65504" if self.numerics.chip.saturates else "Inf"
        return f"-{magnitude}" if is_negative else magnitude

    def _describe_exception(self, exception: FloatException, values: np.ndarray) -> str:
        chip = self.numerics.chip
        if exception == FloatException.UNDERFLOW:
            return f"underflows fp16: its values are at most {np.abs(values).max():.3g}, and lose precision"
        if exception == FloatException.ROUNDED_INTEGER:
            first = values[values.astype(np.float16) != values][0]
            return f"rounds integers to fit fp16: {first} becomes {float(np.float16(first)):.0f}"
        if exception == FloatException.NOT_A_NUMBER:
            return f"gives NaN, which {chip.name} stores as 0" if chip.saturates else "gives NaN"
        overflowing = values[np.abs(values.astype(np.float64)) >= FP16_OVERFLOW].astype(np.float64)
        largest = overflowing[np.nan_to_num(np.abs(overflowing), posinf=0).argmax()]
        result = self._format_overflow_result(is_negative=largest < 0)
        share = f"{overflowing.size:,} of {values.size:,} values"
        if np.isinf(largest):
            return f"gives {share} that are infinite even in float32, and {chip.name} stores {result}"
        return f"overflows fp16 in {share}: {largest:.6g} becomes {result} on {chip.name}"

    def get_step_name(self, index: int) -> StepName | None:
        """Return the name of step `index` of the running kernel. In an edited plan it can have none."""
        steps = self.names.resolve_step_names(self.node) if self.node else []
        return steps[index] if index < len(steps) else None

    def record_exception(self, exception: FloatException, step: int, values: np.ndarray) -> None:
        step_name = self.get_step_name(step)
        is_non_finite = exception in (FloatException.INFINITY, FloatException.NOT_A_NUMBER)
        may_propagate = is_non_finite and not self.numerics.chip.saturates
        if not step_name or (may_propagate and self._is_propagating_non_finite()):
            return
        self._has_non_finite_step |= may_propagate or exception == FloatException.OVERFLOW
        code = _CODES[exception]
        is_negative = code == ErrorCode.OVERFLOW and values.max() < FP16_OVERFLOW
        subject = (
            f"The Cast to fp16 at node {step_name.name!r}"
            if step_name.inserted
            else f"Node {step_name.name!r}"
        )
        softmaxes = self.masks.find_softmax_consumers(self.node, step) if self.node and is_negative else None
        # Only the first message is kept, and describing the values takes longer than computing them.
        is_repeated = not is_non_finite and (step_name.name, code, bool(softmaxes)) in self._findings
        description, advice = "" if is_repeated else self._describe_exception(exception, values), ""
        if is_non_finite:
            op = self._workload.kernel.ops[step]
            domain_error, pole = op.domain_error if exception == FloatException.NOT_A_NUMBER else "", None
            if exception == FloatException.INFINITY and op.pole:
                pole = describe_pole(op.pole, self.compute_step_operands(step), values)
            if domain_error:
                description += f": {domain_error}"
            elif pole:
                code, stored = ErrorCode.DIVISION_BY_ZERO, self._format_overflow_result(is_negative)
                description = f"{pole}, which gives {stored} on {self.numerics.chip.name}"
            if (pole or domain_error) and (step_name.name, code, bool(softmaxes)) not in self._findings:
                advice = self._describe_operand_remedy(step_name.name)
        self._record_finding(code, step_name.name, f"{subject} {description}.{advice}", softmaxes)

    def iterate_findings(self) -> Iterator[Finding]:
        harmful, masked = [], []
        for finding, softmaxes in self._findings.values():
            harmless = softmaxes and softmaxes.isdisjoint(self._fully_masked_softmaxes)
            (masked if harmless else harmful).append(finding)
        for index, finding in enumerate(harmful[:_MAX_LISTED_FINDINGS]):
            needs_advice = not index and _UNFUSED not in finding.message
            yield finding._replace(message=f"{finding.message} {_ADVICE}") if needs_advice else finding
        if unlisted := [finding.nodes[0] for finding in harmful[_MAX_LISTED_FINDINGS:]]:
            message = f"{len(unlisted):,} later nodes do not fit fp16 either."
            yield Finding(ErrorCode.OVERFLOW, "warning", message, tuple(unlisted))
        if names := tuple(finding.nodes[0] for finding in masked):
            message = (
                f"Masked attention scores fall below fp16's range at {_format_node_names(names)}. That is "
                "harmless for these inputs: they only reach a Softmax, which gives them no weight in any row."
            )
            yield Finding(ErrorCode.MASK_OVERFLOW, "note", message, names)
        if names := tuple(self._underflowed_epsilons):
            message = (
                f"The epsilon {self._underflowed_epsilons[names[0]]:.3g} at {_format_node_names(names)} "
                f"underflows fp16 to 0 {_UNFUSED}. A row of equal values would then divide by zero."
            )
            yield Finding(ErrorCode.UNDERFLOW, "note", message, names)


def _format_node_names(names: tuple[str, ...]) -> str:
    first, *others = names
    return f"node {first!r} and {len(others):,} more" if others else f"node {first!r}"
