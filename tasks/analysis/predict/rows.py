"""Converts a table's record to a description of its work on a chip."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ....data.chips.fit import parse_fit
from ....data.chips.profiles import Chip, load_chip, load_shipped_chip
from ....data.errors import ErrorCode, InvalidInputError
from ....data.tables.findings import Finding
from ....simulator.ops.cost.calibration import Timing
from ....simulator.ops.cost.catalogue import classify_kernel
from ....simulator.ops.cost.describe import describe_call
from ....simulator.ops.cost.kernels import is_placed_on_aicpu
from ....simulator.ops.work import KernelCall, Work
from .dialects import KernelRecord
from .operands import parse_operands

DEFAULT_CHIP = "Ascend910B3"
_TIMINGS: dict[str, Timing] = {
    "": "task", "task": "task", "task_mean": "task", "collective": "task", "graph": "graph",
    "event_mean": "event", "operator_sum": "operator", "core_time": "core",
}  # fmt: skip
# Some published tables name only the chip series.
_CHIP_BY_SERIES = {
    "Ascend910Bx": "Ascend910B3",
    "Ascend910_93": "Ascend910_9382",
    "Ascend310P": "Ascend310P3",
}


class ParsedKernel(NamedTuple):
    work: Work
    chip: Chip
    timing: Timing
    on_aicpu: bool


@lru_cache(maxsize=64)
def load_named_chip(name: str) -> Chip:
    if name in _CHIP_BY_SERIES:
        return load_shipped_chip(_CHIP_BY_SERIES[name]).model_copy(update={"name": name})
    return load_shipped_chip(name)


def report_assumed_chip(records: Sequence[KernelRecord], soc_version: str | None) -> Iterator[Finding]:
    if not soc_version and not all(record.chip for record in records):
        message = f"The table does not name its chip, so {DEFAULT_CHIP} is assumed. Pass --soc_version."
        yield Finding(ErrorCode.CHIP_ASSUMED, "warning", message)


class RecordParser:
    """`soc_version` overrides the chip that rows name."""

    def __init__(self, soc_version: str | None) -> None:
        self._chip_override = load_chip(soc_version) if soc_version else None

    def _resolve_chip(self, name: str) -> Chip:
        if self._chip_override:
            return self._chip_override
        try:
            return load_named_chip(name or DEFAULT_CHIP)
        except InvalidInputError:
            raise InvalidInputError(ErrorCode.UNPRICED_OP, f"the chip {name!r} is not known") from None

    def parse_record(self, record: KernelRecord) -> ParsedKernel:
        """Raises `InvalidInputError` with the code `unpriced_op` if `record` is incomplete or invalid."""
        if record.timing not in _TIMINGS:
            raise InvalidInputError(
                ErrorCode.UNPRICED_OP, f"its timing is none of {', '.join(filter(None, _TIMINGS))}"
            )
        chip = self._resolve_chip(record.chip)
        # Release 0.1.0 did not read names, so the factors of its profiles include the fused nodes.
        kernel_name = "" if parse_fit(chip.fit).predates_added_terms else record.name
        call = KernelCall(
            classify_kernel(record.op_type, kernel_name),
            parse_operands(record.input_shapes, record.input_dtypes, record.input_formats),
            parse_operands(record.output_shapes, record.output_dtypes, record.output_formats),
            _parse_attributes(record.attributes),
        )
        return ParsedKernel(
            describe_call(call), chip, _TIMINGS[record.timing], is_placed_on_aicpu(call, record.op_type, chip)
        )


@lru_cache(maxsize=4096)
def _parse_attributes(text: str) -> dict[str, Any]:
    try:
        attributes = json.loads(text or "{}")
    except ValueError, RecursionError:
        attributes = None
    if not isinstance(attributes, dict):
        raise InvalidInputError(ErrorCode.UNPRICED_OP, "its attributes are not a JSON object")
    return attributes
