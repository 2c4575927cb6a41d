"""Reads the profiler's pipe counters. Only the fit uses them: no prediction depends on a counter."""

from math import isnan

import pyarrow as pa

from ....simulator.ops.cost.formula import PipeTimes
from ..predict.dialects import parse_durations, read_text_column

# The profiler's names for each field of `PipeTimes`.
_COUNTER_NAMES = PipeTimes(
    products=("mac",), feed=("mte1",), vector=("vec",), load=("mte2",), store=("mte3", "fixpipe")
)
_COLUMN_TEMPLATES = ("{}_ratio", "{}_exe_ratio", "aic_{}_ratio", "aiv_{}_ratio")


def read_pipe_ratios(table: pa.Table) -> list[PipeTimes]:
    """Return each row's busy share of the core time by pipe. It is 0 if the pipe is idle or not recorded."""
    pipe_columns = []
    for names in _COUNTER_NAMES:
        ratios = [0.0] * len(table)
        for column in (template.format(name) for name in names for template in _COLUMN_TEMPLATES):
            for index, ratio in enumerate(parse_durations(read_text_column(table, (column,)) or [])):
                if not isnan(ratio) and ratios[index] < ratio <= 1:
                    ratios[index] = ratio
        pipe_columns.append(ratios)
    return [PipeTimes(*ratios) for ratios in zip(*pipe_columns, strict=True)]
