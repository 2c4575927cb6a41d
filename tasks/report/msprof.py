"""The timeline as msprof's `op_summary` and `op_statistic` files, which `npuflow predict` also reads."""

import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from ...data.storage.names import escape_spreadsheet_text
from ...data.storage.run_directory import PROFILE_DIRECTORY
from ...data.tables.base import NONE, Tables
from ...data.tables.graph import Node, Tensor
from ...data.tables.results import Span

SUMMARY_FILE, STATISTIC_FILE = "op_summary.csv", "op_statistic.csv"
_TIMESTAMP = "19700101000000"  # constant, so that a repeated run writes the same files
_NO_DATA = "N/A"
_DEVICE_ID = _MODEL_ID = 0
_OPERAND_COLUMNS = [
    f"{side} {field}" for side in ("Input", "Output") for field in ("Shapes", "Data Types", "Formats")
]
_SUMMARY_COLUMNS = (
    "Device_id", "Model ID", "Task ID", "Stream ID", "Op Name", "OP Type", "OP State", "Task Type",
    "Task Start Time(us)", "Task Duration(us)", "Task Wait Time(us)", "Block Num", *_OPERAND_COLUMNS,
    "Context ID", "Bound By", "Critical Path", "Basis", "MACs", "Bytes",
)  # fmt: skip
_STATISTIC_COLUMNS = (
    "Device_id", "OP Type", "Core Type", "Count", "Total Time(us)", "Min Time(us)", "Avg Time(us)",
    "Max Time(us)", "Ratio(%)",
)  # fmt: skip
_TYPE_LABELS = {"float32": "FLOAT", "float64": "DOUBLE", "bfloat16": "DT_BF16"}
_SPECIAL_CHARACTERS = re.compile(r'[,"\r\n]')


def _quote_cell(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if _SPECIAL_CHARACTERS.search(text) else text


def _format_text(text: str) -> str:
    return _quote_cell(escape_spreadsheet_text(text))


_format_label = lru_cache(maxsize=1024)(_format_text)


def _write_csv(path: Path, columns: Sequence[str], lines: Iterable[str]) -> None:
    """Callers format `lines`, since most cells repeat, and `csv.writer` would scan each of them again."""
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        file.write(",".join(columns) + "\r\n")
        file.writelines(lines)


@lru_cache(maxsize=4096)
def _format_operands(*operands: tuple[tuple[int, ...], str, str]) -> str:
    """Shapes get extra quotes, as in msprof, so that a spreadsheet does not read 1,000 as a number."""
    if not operands:
        return ",".join([_NO_DATA] * 3)
    shapes, dtypes, formats = zip(*operands, strict=True)
    shape_text = ";".join(",".join(map(str, shape)) for shape in shapes)
    dtype_text = ";".join(_TYPE_LABELS.get(dtype) or dtype.upper() for dtype in dtypes)
    return ",".join(
        (_quote_cell(f'"{shape_text}"'), _format_text(dtype_text), _format_text(";".join(formats)))
    )


def _iterate_summary_lines(tables: Tables, spans: list[Span], state: str) -> Iterator[str]:
    nodes, stream_end_times = tables.read_rows(Node), defaultdict[int, float](float)
    tensors = [(tensor.storage_shape, tensor.dtype, tensor.format) for tensor in tables.read_rows(Tensor)]
    prefix = f"{_DEVICE_ID},{_MODEL_ID}"
    for span in spans:
        (
            task,
            context,
            stream,
            node_id,
            name,
            op,
            unit,
            start_us,
            end_us,
            block_dim,
            bound,
            macs,
            size,
            critical,
            basis,
        ) = span
        node = nodes[node_id] if node_id != NONE else None
        # A memset or copy task that belongs to a node does not have the node's operands.
        input_ids, output_ids = (node.inputs, node.outputs) if node and node.op == op else ((), ())
        inputs = _format_operands(*[tensors[tensor] for tensor in input_ids])
        outputs = _format_operands(*[tensors[tensor] for tensor in output_ids])
        idle_since_us = stream_end_times[stream]
        stream_end_times[stream] = max(idle_since_us, end_us)
        yield (
            f"{prefix},{task},{stream},{_format_text(name)},{_format_label(op)},{state},{unit},"
            f"{start_us:.3f},{end_us - start_us:.3f},{max(0.0, start_us - idle_since_us):.3f},{block_dim},"
            f"{inputs},{outputs},{_NO_DATA if context == NONE else context},{bound},"
            f"{'YES' if critical else 'NO'},{basis},{macs},{size}\r\n"
        )


def _iterate_statistic_lines(spans: list[Span]) -> Iterator[str]:
    durations = defaultdict(list)
    for span in spans:
        durations[span.op, span.unit].append(span.end_us - span.start_us)
    grand_total = sum(map(sum, durations.values())) or 1.0
    for (op, unit), times in sorted(durations.items(), key=lambda item: -sum(item[1])):
        total = sum(times)
        figures = (total, min(times), total / len(times), max(times), 100 * total / grand_total)
        cells = ",".join(f"{figure:.3f}" for figure in figures)
        yield f"{_DEVICE_ID},{_format_text(op)},{unit},{len(times)},{cells}\r\n"


def write_profiler_files(tables: Tables, executor: str, events_json: bytes, directory: Path) -> None:
    """Write both tables to `directory`, and with the trace events to a subdirectory in msprof's layout."""
    spans = [span for span in tables.read_rows(Span) if span.op]
    _write_csv(directory / SUMMARY_FILE, _SUMMARY_COLUMNS, _iterate_summary_lines(tables, spans, executor))
    _write_csv(directory / STATISTIC_FILE, _STATISTIC_COLUMNS, _iterate_statistic_lines(spans))
    (profile_directory := directory / PROFILE_DIRECTORY).mkdir(parents=True)
    for name in (SUMMARY_FILE, STATISTIC_FILE):
        shutil.copyfile(directory / name, profile_directory / f"{Path(name).stem}_{_TIMESTAMP}.csv")
    (profile_directory / f"msprof_{_TIMESTAMP}.json").write_bytes(events_json)
