"""Runs passes in order. For developers, it can verify and print the IR between them."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ...data.chips.profiles import Chip
from ...data.errors import CodedError, ErrorCode, InvalidInputError
from ...data.options.job import Job
from ...data.tables.aipp import AippInput
from ...data.tables.base import Tables
from ...data.tables.findings import Finding
from ...data.tables.graph import DynamicShapeReason
from ..pipeline import DUMP_IR_VARIABLE
from ..stage import UncoveredWeightError
from .fusion_switches import Fusion
from .ir import ConstantFolder, Graph

VERIFY_IR_VARIABLE = "NPUFLOW_VERIFY_IR"


@dataclass(frozen=True)
class PassContext:
    """What a pass may read besides the graph, and the rows that it may add to the stage's tables."""

    job: Job
    chip: Chip
    tables: Tables
    constants: ConstantFolder
    findings: list[Finding] = field(default_factory=list)
    dynamic_shapes: list[DynamicShapeReason] = field(default_factory=list)
    disabled_fusions: frozenset[Fusion] = frozenset()
    aipp_inputs: list[AippInput] = field(default_factory=list)


Pass = Callable[[Graph, PassContext], None]
"""Rewrites the root graph and its subgraphs in place. The function's name is the name of the pass."""


class PassError(RuntimeError):
    """A pass raised an unexpected exception or left invalid IR. `__cause__` is the original exception."""


def import_model(graph: Graph, context: PassContext) -> None:
    """Change nothing. It runs first, so that the importer's IR is verified and dumped under this name."""


def _parse_dump_names(pass_names: list[str]) -> list[str]:
    names = [name for part in os.environ.get(DUMP_IR_VARIABLE, "").split(",") if (name := part.strip())]
    if unknown_names := [name for name in names if name not in ("all", *pass_names)]:
        raise InvalidInputError(
            ErrorCode.BAD_FLAG,
            f"{DUMP_IR_VARIABLE} names {unknown_names[0]!r}, which is not a pass. "
            f"Use all, or some of: {', '.join(pass_names)}.",
        )
    return pass_names if "all" in names else names


def run_passes(passes: Sequence[Pass], graph: Graph, context: PassContext) -> None:
    """Run `passes` on `graph`. Errors in the user's input or the environment keep their types."""
    passes = (import_model, *passes)
    pass_names = [run_pass.__name__ for run_pass in passes]
    dump_names = _parse_dump_names(pass_names)
    should_verify = bool(dump_names or os.environ.get(VERIFY_IR_VARIABLE))
    for index, (name, run_pass) in enumerate(zip(pass_names, passes, strict=True)):
        try:
            run_pass(graph, context)
            if name in dump_names:
                from .printer import format_graph

                print(f"// IR after {name}\n{format_graph(graph)}", file=sys.stderr)
            if should_verify:
                from .verifier import verify_graph

                verify_graph(graph, context.constants)
        except CodedError, UncoveredWeightError, OSError, MemoryError:
            raise
        except Exception as error:
            raise PassError(
                f"Pass {name} failed: {type(error).__name__}: {error}. "
                f"Passes before it: {', '.join(pass_names[:index]) or 'none'}."
            ) from error
