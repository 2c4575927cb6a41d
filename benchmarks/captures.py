"""The profiler captures of the reference measurements that `kernels.parquet` does not contain."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from predict import MEASUREMENTS

from npuflow.tasks.analysis.predict.dialects import parse_durations, read_kernel_table, read_text_column

# The directory under raw/: its chip and its source. The captures of one publisher share a source.
CAPTURES = {
    "310b4-yolo11n-pose-aipp": ("Ascend310B4", "310b4-yolo11n-pose"),
    "310b4-yolo11n-pose-aipp-dfl": ("Ascend310B4", "310b4-yolo11n-pose"),
    "310b4-yolo11n-pose-aipp-dfl-rerun": ("Ascend310B4", "310b4-yolo11n-pose"),
    "310b4-yolo11n-pose-aipp-dfl-c04": ("Ascend310B4", "310b4-yolo11n-pose"),
    "310b3-yolov8n": ("Ascend310B3", "310b3-yolov8n"),
    "310b4-mobilenetv3-small-112": ("Ascend310B4", "310b4-mobilenetv3-small"),
}
COUNTER_MHZ = 1224  # the profiler converted the cycles of each pipe to a time at this clock


def _append_pipe_ratios(table: pa.Table) -> pa.Table:
    """The transcribed captures have some pipe times, and no ratios."""
    cycles = np.array(parse_durations(table["total_cycles"].to_pylist()))
    for pipe in ("vec", "mac", "mte2"):
        times_us = np.array(parse_durations(read_text_column(table, (f"{pipe}_exe_time(us)",)) or []))
        table = table.append_column(f"{pipe}_ratio", pa.array(times_us * COUNTER_MHZ / cycles))
    return table


def write_capture_tables(directory: Path) -> list[Path]:
    """Write each capture to `directory` with the columns `chip` and `source`, and return the paths."""
    paths = []
    for name, (chip, source) in CAPTURES.items():
        table = read_kernel_table(MEASUREMENTS / "raw" / name).table
        for column, value in (("chip", chip), ("source", source)):
            table = table.append_column(column, pa.array([value] * len(table)))
        if "vec_exe_ratio" not in table.column_names:
            table = _append_pipe_ratios(table)
        paths.append(directory / f"{name}.parquet")
        pq.write_table(table, paths[-1])
    return paths
