"""--real_shapes: the fraction of the gears' input that would be padding."""

import operator
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from ...data.errors import ErrorCode, InvalidInputError
from ...data.options.shapes import Gear, Gears
from ...data.options.text_files import read_text
from ...data.results import GearPadding, PaddingFigures, ReportedFinding


class Padding(NamedTuple):
    matched: list[tuple[Gear, Gear]]  # a real shape, and the smallest gear that contains it
    too_large: list[Gear]

    @staticmethod
    def _compute_waste(pairs: list[tuple[Gear, Gear]]) -> float:
        padded_count = sum(gear.element_count for _, gear in pairs)
        return (
            1 - sum(real_shape.element_count for real_shape, _ in pairs) / padded_count
            if padded_count
            else 0.0
        )

    def summarize_waste(self, latencies: dict[str, float | None]) -> PaddingFigures:
        """`latencies` is keyed by gear label. `waste` is the fraction of padded elements that is padding."""
        counts = Counter(gear.label for _, gear in self.matched)
        total_us = sum(count * (latencies[label] or 0) for label, count in counts.items())
        has_latency = counts and all(latencies[label] is not None for label in counts)
        return PaddingFigures(
            shapes=len(self.matched) + len(self.too_large),
            too_large=len(self.too_large),
            waste=self._compute_waste(self.matched),
            mean_latency_us=total_us / len(self.matched) if has_latency else None,
            gears=tuple(
                GearPadding(
                    gear=label,
                    shapes=counts[label],
                    waste=self._compute_waste([pair for pair in self.matched if pair[1].label == label]),
                )
                for label in latencies
            ),
        )

    def list_findings(self) -> list[ReportedFinding]:
        if not self.too_large:
            return []
        largest = max(self.too_large, key=lambda shape: shape.element_count)
        message = f"No gear contains {len(self.too_large):,} of the real shapes, such as {largest.label}."
        message += " Add a larger gear."
        return [
            ReportedFinding(
                code=ErrorCode.SHAPE_WITHOUT_GEAR, severity="warning", message=message, nodes=(), tasks=()
            )
        ]


def read_real_shapes(gears: Gears, path: Path) -> list[Gear]:
    shapes = []
    for line_number, line in enumerate(read_text(path, "--real_shapes").splitlines(), 1):
        # A spreadsheet may have quoted the sizes, or put tabs or semicolons between them.
        if text := line if ":" in line else ",".join(re.findall(r'[^\s,;"]+', line)):
            sizes = gears.parse_sizes(text, f"Line {line_number} of --real_shapes {path}")
            shapes.append(gears.build_gear(sizes))
    if not shapes:
        raise InvalidInputError(
            ErrorCode.BAD_GEARS,
            f"--real_shapes {path} is empty. Give one shape per line, in the syntax of a gear.",
        )
    return shapes


def match_real_shapes(gears: Gears, path: Path) -> Padding:
    padding, sorted_gears = Padding([], []), sorted(gears.all, key=lambda gear: gear.element_count)
    for real_shape in read_real_shapes(gears, path):
        candidates = (
            gear for gear in sorted_gears if all(map(operator.le, real_shape.sizes, gear.sizes, strict=True))
        )
        if gear := next(candidates, None):
            padding.matched.append((real_shape, gear))
        else:
            padding.too_large.append(real_shape)
    return padding
