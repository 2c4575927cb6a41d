"""`npuflow compare` on handwritten captures, whose groups are known, and on the real ones."""

import csv
import gzip

import onnx
import pytest

from npuflow.tasks.analysis.compare.names import NodeNameIndex
from support.commands import call_cli
from support.runs import get_reference_file, make_noise, parse_model

CHIP = "--soc_version=Ascend310B4"
IMAGE, BLOCKED = "1,16,8,8", "1,1,8,8,16"
HEADER = ("Model Name", "Op Name", "OP Type", "Task Duration(us)", "Input Shapes", "Output Shapes")
ROWS = [
    ("trans_Cast_0", "Cast", 1, IMAGE, IMAGE),
    ("trans_TransData_1", "TransData", 2, IMAGE, BLOCKED),
    ("Conv_1", "Conv2D", 40, BLOCKED, BLOCKED),  # its name omits the Relu
    ("Conv_12", "Conv2D", 20, BLOCKED, BLOCKED),
    ("Sigmoid_2Mul_3", "AutomaticBufferFusionOp", 10, BLOCKED, BLOCKED),
    ("PartitionedCall_Pool_4_MaxPoolV3_9", "MaxPoolV3", 22, BLOCKED, BLOCKED),
    ("atomic_memset-1_0", "MemSet", 5, "", "64"),
]


@pytest.fixture
def model(tmp_path):
    text = """g (float[1,16,8,8] x) => (float[1,16,8,8] y) {
        [Conv_1] a = Conv(x, w)  [Relu_1] b = Relu(a)  [Conv_12] c = Conv(b, w)  [Sigmoid_2] d = Sigmoid(c)
        [Mul_3] e = Mul(c, d)  [Pool_4] y = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(e) }"""
    onnx.save(parse_model(text, w=make_noise(16, 16, 1, 1)), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def write_capture(directory, rows=ROWS, scales=(1,), other_rows=()):
    """Write one iteration of `rows` for each of `scales`, which multiplies its durations."""
    table = [("net", name, op, time * scale, *shapes) for scale in scales for name, op, time, *shapes in rows]
    table += [("other", *row) for row in other_rows]
    with (directory / "op_summary_1.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [(*HEADER, "Output Data Types"), *((*row, row[-1] and "FLOAT16") for row in table)]
        )
    return directory / "op_summary_1.csv"


def list_groups(result):
    return [
        (
            group["status"],
            group["matched_by"],
            *([row["op"] for row in group[side]] for side in ("capture", "plan")),
        )
        for group in result["groups"]
    ]


def test_each_kernel_is_in_one_group(tmp_path, capsys, model):
    exit_code, result = call_cli(capsys, "compare", model, write_capture(tmp_path), CHIP)
    assert (exit_code, result["verdict"]) == (0, "passed")
    assert list_groups(result) == [
        ("same_nodes", "shapes", ["Cast"], ["Cast"]),
        ("same_nodes", "shapes", ["TransData"], ["TransData"]),
        ("same_nodes", "names", ["Conv2D"], ["Conv"]),
        ("fused_differently", "names", ["Conv2D", "AutomaticBufferFusionOp"], ["Conv"]),
        ("same_nodes", "names", ["MaxPoolV3"], ["MaxPool"]),
        ("capture_only", None, ["MemSet"], []),
        ("plan_only", None, [], ["TransData"]),
        ("plan_only", None, [], ["Cast"]),
    ]
    assert (result["same_nodes_share"], result["named_share"]) == pytest.approx((0.65, 0.62))
    assert result["totals"]["fused_differently"]["measured_us"] == 30


def test_iterations_give_medians_and_other_models_are_omitted(tmp_path, capsys, model):
    capture = write_capture(
        tmp_path, scales=(9, 1, 2), other_rows=[("Gemm_7", "MatMulV2", 900, "4,4", "4,4")]
    )
    _, result = call_cli(capsys, "compare", model, capture, CHIP)
    assert (result["model_name"], result["iterations"], result["measured_us"]) == ("net", 3, 200)
    assert [finding["code"] for finding in result["findings"]] == ["rows_unused"]


def test_fusion_file_supplies_nodes(tmp_path, capsys, model):
    capture = write_capture(tmp_path, [ROWS[2], ROWS[3], ROWS[5]])
    assert list_groups(call_cli(capsys, "compare", model, capture, CHIP)[1])[1][0] == "fused_differently"
    (tmp_path / "fusion_op_1.csv").write_text("Fusion Op,Original Ops\nConv_12,Conv_12;Sigmoid_2;Mul_3\n")
    assert call_cli(capsys, "compare", model, capture, CHIP)[1]["named_share"] == 1


def test_capture_without_operands_matches_conversions_by_type(tmp_path, capsys, model):
    capture = write_capture(tmp_path, [(*row[:3], "", "") for row in ROWS])
    _, result = call_cli(capsys, "compare", model, capture, CHIP)
    assert list_groups(result)[1] == ("same_nodes", "op_type", ["TransData"], ["TransData"])


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([("Gemm_7", "MatMulV2", 9, "4,4", "4,4")], "Only 0%"),
        ([(*row[:3], "8,1,8,8,16", "8,1,8,8,16") for row in ROWS[2:6]], "[8, 1, 8, 8, 16] in the capture"),
    ],
)
def test_capture_of_other_model_or_shape_is_incomplete(tmp_path, capsys, model, rows, expected):
    exit_code, result = call_cli(capsys, "compare", model, write_capture(tmp_path, rows), CHIP)
    assert exit_code == 4 and expected in result["skipped"][0]["reason"]


def test_run_directory_equals_model_and_rejects_flags(tmp_path, capsys, model):
    capture, run = write_capture(tmp_path), tmp_path / "run"
    call_cli(capsys, "run", model, CHIP, "--direct", "--output", run)
    assert call_cli(capsys, "compare", run, capture) == call_cli(capsys, "compare", model, capture, CHIP)
    exit_code, result = call_cli(capsys, "compare", run, capture, CHIP)
    assert exit_code == 2 and "--soc_version" in result["findings"][0]["message"]


def test_renamed_nodes_are_matched_by_shapes_and_reported(tmp_path, capsys, model):
    rows = [(f"/renamed/{index}", *row[1:]) for index, row in enumerate(ROWS)]
    _, result = call_cli(capsys, "compare", model, write_capture(tmp_path, rows), CHIP)
    assert (result["named_share"], result["same_nodes_share"]) == (0, pytest.approx(0.85))
    assert [finding["code"] for finding in result["findings"]] == ["node_names_differ"]


def test_plan_has_kernels_of_compiled_file(tmp_path, capsys):
    stem, chip = "ss928_nanotrack_backbone127", "--soc_version=Ascend310P3"
    compiled, source = (get_reference_file("ge-files", stem + suffix) for suffix in (".om", ".source.onnx"))
    call_cli(capsys, "run", compiled, chip, "--direct", "--output", tmp_path / "run")
    _, result = call_cli(capsys, "compare", source, tmp_path / "run", chip)
    different_ops = {op for status, _, ops, _ in list_groups(result) if status != "same_nodes" for op in ops}
    assert result["totals"]["same_nodes"]["capture_kernels"] == 88
    # The fitted costs select tilings without atomic accumulation, so the plan has no memset.
    assert different_ops == {"AtomicAddrClean", "CacheUpdate"}


def test_default_chip_is_reported(tmp_path, capsys, model):
    _, result = call_cli(capsys, "compare", model, write_capture(tmp_path))
    assert [finding["code"] for finding in result["findings"]] == ["chip_assumed"]


def test_capture_without_durations_is_rejected(tmp_path, capsys, model):
    exit_code, result = call_cli(capsys, "compare", model, write_capture(tmp_path, scales=(0,)))
    assert (exit_code, result["findings"][0]["code"]) == (2, "bad_kernel_table")


def test_vendor_file_matches_by_kernel_names(tmp_path, capsys):
    path, run = get_reference_file("ge-files", "a310b_nanotrack_head.om"), tmp_path / "run"
    call_cli(capsys, "run", path, "--direct", "--output", run)
    _, result = call_cli(capsys, "compare", path, run / "op_summary.csv")
    assert result["named_share"] > 0.95 and result["totals"]["fused_differently"]["capture_kernels"] == 0


@pytest.mark.parametrize(
    ("kernel_name", "expected"),
    [
        ("/a/Conv/a/Mul_1", ("/a/Conv", "/a/Mul_1")),
        ("/a/Mul_2", ()),
        ("images_0_aipp/a/Conv", ("/a/Conv",)),
        ("trans_Cast_0Transpose_1", ("Transpose_1",)),
        ("PartitionedCall_Transpose_0_Transpose_1", ("Transpose_0",)),
        ("/a/Convfunction_graph_1//a/Conv/a/Convfunction_graph_1//a/Conv_pass.1", ("/a/Conv",)),
        ("/a/Mul/Muls/a/Mul_1", ("/a/Mul", "/a/Mul_1")),
    ],
)
def test_node_names_are_found_in_kernel_name(kernel_name, expected):
    index = NodeNameIndex(["/a/Conv", "/a/Mul", "/a/Mul_1", "Cast_0", "Transpose_0", "Transpose_1"])
    assert index.find_nodes(kernel_name) == expected


def test_yolo_plan_has_kernels_of_real_capture(tmp_path, capsys):
    archive = get_reference_file("measurements", "networks", "yolo11n-pose-3x640x640.onnx.gz")
    (model := tmp_path / archive.stem).write_bytes(gzip.decompress(archive.read_bytes()))
    with model.with_suffix(".weights").open("wb") as weights_file:
        weights_file.truncate(1 << 24)
    (config := tmp_path / "aipp.cfg").write_text("aipp_op { aipp_mode: static input_format: RGB888_U8 }")
    capture = get_reference_file("measurements", "raw", "310b4-yolo11n-pose-aipp")
    _, result = call_cli(capsys, "compare", model, capture, CHIP, "--insert_op_conf", config)
    assert result["named_share"] > 0.9
