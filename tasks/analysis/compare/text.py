"""The text of a comparison, for the terminal and the page. This module imports no NumPy."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .command import ComparedKernel

STATUS_LABELS = {
    "same_nodes": "Same nodes",
    "fused_differently": "Fused differently",
    "capture_only": "Only in the capture",
    "plan_only": "Only in the plan",
}


def format_kernels(kernels: tuple[ComparedKernel, ...], separator: str = "\n") -> str:
    return separator.join(f"{kernel.op} {' + '.join(kernel.nodes) or kernel.name}" for kernel in kernels)
