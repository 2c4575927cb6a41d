"""Compares the kernels of plans with the 310B captures: python benchmarks/kernel_lists.py [NPUFLOW]

NPUFLOW is the executable that compiles, such as that of an earlier release. The default is this checkout.

The publishers' ONNX files are not available. Each capture is compared with a re-export of its network, and
with a copy of that in which the known differences between the two exports are undone.
"""

import gzip
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import onnx
from onnx.helper import make_node
from predict import MEASUREMENTS
from processes import NPUFLOW, measure_process

from npuflow.tasks.analysis.compare.command import compare_with_capture

AIPP_CONFIG = "aipp_op { aipp_mode: static input_format: RGB888_U8 var_reci_chn_0: 0.004 }"
Nodes = list[onnx.NodeProto]


def decompose_hard_swish(nodes: Nodes) -> Nodes:
    """Before opset 14, PyTorch exports HardSwish as HardSigmoid and Mul."""
    result = []
    for node in nodes:
        if node.op_type == "HardSwish":
            scope, gate = node.name.removesuffix("HardSwish"), f"{node.name}_gate"
            result.append(make_node("HardSigmoid", node.input, [gate], f"{scope}HardSigmoid", alpha=1 / 6))
            node = make_node("Mul", [node.input[0], gate], node.output, f"{scope}Mul")
        result.append(node)
    return result


def merge_slices(nodes: Nodes) -> Nodes:
    """Ultralytics' exporter halves the channels with one Split, where `torch.chunk` gives two Slices."""
    slices = defaultdict(list)
    for node in nodes:
        if node.op_type == "Slice" and node.input[0].endswith("act/Mul_output_0"):
            slices[node.input[0]].append(node)
    replacements = {}
    for source, (first, second) in slices.items():
        name = first.name.replace("Slice", "Split")
        replacements[first.name] = [
            make_node("Split", [source], [*first.output, *second.output], name, axis=1)
        ]
        replacements[second.name] = []
    return [result for node in nodes for result in replacements.get(node.name, [node])]


def move_softmax_axis(nodes: Nodes) -> Nodes:
    """Before opset 13, PyTorch transposes the axis of a Softmax to the end."""
    result = []
    for node in nodes:
        if node.name.endswith("dfl/Transpose"):
            node = make_node("Transpose", node.input, node.output, node.name, perm=[0, 3, 1, 2])
        elif node.name.endswith("dfl/Softmax"):
            result.append(make_node("Softmax", node.input, ["bins"], node.name, axis=3))
            name = node.name.replace("Softmax", "Transpose_1")
            node = make_node("Transpose", ["bins"], node.output, name, perm=[0, 3, 2, 1])
        result.append(node)
    return result


class Case(NamedTuple):
    graph: str
    chip: str
    flags: tuple[str, ...]
    rewrites: tuple[Callable[[Nodes], Nodes], ...]


_YOLO11 = Case("yolo11n-pose-3x640x640", "Ascend310B4", ("--insert_op_conf=aipp.cfg",), (merge_slices,))
CASES = {
    "310b4-yolo11n-pose-aipp": _YOLO11,
    "310b4-yolo11n-pose-aipp-dfl": _YOLO11,
    "310b4-yolo11n-pose-aipp-dfl-rerun": _YOLO11,
    "310b4-yolo11n-pose-aipp-dfl-c04": _YOLO11._replace(flags=(*_YOLO11.flags, "--enable_small_channel=1")),
    "310b3-yolov8n": Case("yolov8n-3x640x640", "Ascend310B3", (), (merge_slices, move_softmax_axis)),
    "310b4-mobilenetv3-small-112": Case(
        "mobilenet_v3_small-num_classes6-3x112x112",
        "Ascend310B4",
        ("--input_shape=x:1,3,112,112",),
        (decompose_hard_swish,),
    ),
}


def write_model(case: Case, directory: Path, is_rewritten: bool) -> Path:
    """Write the graph of `case`, with a sparse file of zeros as its weights."""
    model = onnx.load_from_string(
        gzip.decompress((MEASUREMENTS / "networks" / f"{case.graph}.onnx.gz").read_bytes())
    )
    nodes = list(model.graph.node)
    for rewrite in case.rewrites if is_rewritten else ():
        nodes = rewrite(nodes)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    path = directory / f"{case.graph}.onnx"
    path.write_bytes(model.SerializeToString())
    with path.with_suffix(".weights").open("wb") as weights_file:
        weights_file.truncate(1 << 26)
    return path


def main() -> None:
    if not (MEASUREMENTS / "networks").exists():
        print("Skipped: measurements/networks is not in NPUFLOW_REFERENCE_DATA.")
        return
    executable = Path(sys.argv[1]).absolute() if sys.argv[1:] else NPUFLOW
    print("Share of the measured time in kernels with the same nodes, and the part that names confirm:")
    with TemporaryDirectory() as name:
        directory, runs = Path(name), {}
        (directory / "aipp.cfg").write_text(AIPP_CONFIG, "utf-8")
        for capture, case in CASES.items():
            cells = []
            for is_rewritten, label in ((False, "re-export"), (True, "as published")):
                if (case, is_rewritten) not in runs:
                    runs[case, is_rewritten] = output = directory / f"run{len(runs)}"
                    model = write_model(case, directory, is_rewritten)
                    flags = (f"--soc_version={case.chip}", *case.flags, f"--output={output}", "--direct")
                    measure_process(executable, "run", model, *flags, "--json", directory=directory)
                result = compare_with_capture(runs[case, is_rewritten], MEASUREMENTS / "raw" / capture)
                cells.append(f"{label} {result.same_nodes_share:6.1%} ({result.named_share:5.1%})")
            times = f"{result.predicted_us:,.0f} us predicted, {result.measured_us:,.0f} measured"
            print(f"{capture:34} {'  '.join(cells)}  {times}", flush=True)


if __name__ == "__main__":
    main()
