"""Kernels of compiled graphs in profiler exports: fused nodes, AIPP stems and pipe counters."""

import json

import pyarrow as pa
import pytest

from npuflow.data.chips.profiles import load_chip
from npuflow.simulator.ops.cost.calibration import load_calibration
from npuflow.simulator.ops.cost.catalogue import classify_kernel, classify_op_type
from npuflow.simulator.ops.cost.formula import Coefficients, PipeTimes, compute_resource_times
from npuflow.tasks.analysis.calibrate.coefficients import FitProblem, fit_factors
from npuflow.tasks.analysis.calibrate.counters import read_pipe_ratios
from npuflow.tasks.analysis.calibrate.samples import build_kernel_samples
from npuflow.tasks.analysis.predict.dialects import read_kernel_table
from npuflow.tasks.analysis.predict.prediction import predict_records
from npuflow.tasks.analysis.predict.rows import RecordParser
from support.commands import call_cli
from support.runs import get_reference_file


def get_capture(name):
    return get_reference_file("measurements", "raw", name, "op_summary.csv.gz")


@pytest.mark.parametrize(
    ("op_type", "kernel_name", "fused_types"),
    [
        ("Conv2D", "/model.0/conv/Conv/model.0/act/Sigmoid/model.0/act/Mul", ["Sigmoid", "Mul"]),
        ("Conv2D", "Conv_0Sigmoid_1Mul_2", ["Sigmoid", "Mul"]),
        ("Conv2D", "/layer1/conv1/Conv/layer1/relu/Relu", []),
        ("Conv2D", "/conv1/Conv/conv1/AscendDequant/conv2/AscendQuant", []),
        ("Conv2D", "/features/Conv2dNormActivation/Conv", []),
        ("Add", "/head/Add_1/head/Add_2/head/Sub", ["Add", "Sub"]),
        ("Mul", "/block/Mul", []),
        ("Cast", "trans_Cast_0", []),
        ("TransData", "/block/Sigmoid", []),
        ("Conv2D", "", []),
    ],
)
def test_kernel_name_gives_fused_passes(op_type, kernel_name, fused_types):
    work_class = classify_kernel(op_type, kernel_name)
    assert work_class.name == classify_op_type(op_type).name
    assert work_class.fused_passes == sum(classify_op_type(name).passes for name in fused_types)


def test_buffer_fusion_has_the_passes_of_its_nodes():
    work_class = classify_kernel("AutomaticBufferFusionOp", "/act/Tanh/act/Mul")
    assert work_class.passes == classify_op_type("Tanh").passes + classify_op_type("Mul").passes


@pytest.mark.parametrize(
    ("column", "value", "timing"),
    [("OP State", "static", "graph"), ("OP State", "dynamic", "task"), ("Model Name", "yolo", "graph"),
     ("Model Name", "N/A", "task")],
)  # fmt: skip
def test_only_a_compiled_graph_has_node_names(tmp_path, column, value, timing):
    path = tmp_path / "op_summary.csv"
    path.write_text(f"Op Name,OP Type,Input Shapes,{column}\nAdd_1Mul_2,Add,8;8,{value}\n")
    (record,) = read_kernel_table(path).records
    assert (record.timing, record.name) == (timing, "Add_1Mul_2" if timing == "graph" else "")


@pytest.mark.parametrize(
    ("capture", "channel_count"),
    [("310b4-yolo11n-pose-aipp-dfl", 16), ("310b4-yolo11n-pose-aipp-dfl-c04", 4)],
)
def test_aipp_stem_reads_the_raw_image(capture, channel_count):
    table = read_kernel_table(get_capture(capture))
    work = RecordParser("Ascend310B4").parse_record(table.records[0]).work
    assert work.read - work.weights == pytest.approx(640 * 640 * 3, abs=32)
    assert work.converted == 640 * 640 * channel_count * 2
    (prediction,) = predict_records(table.records[:1], "Ascend310B4")
    assert prediction.predicted_us == pytest.approx(table.measured_us[0], rel=0.3)


@pytest.mark.parametrize(
    ("capture", "chip"),
    [
        ("310b4-yolo11n-pose-aipp", "Ascend310B4"),
        ("310b3-yolov8n", "Ascend310B3"),
        ("310b4-mobilenetv3-small-112", "Ascend310B4"),
    ],
)
def test_every_kernel_of_a_310b_capture_is_predicted(capsys, capture, chip):
    """The shipped fit includes these captures. benchmarks/kernel_accuracy.py holds each publisher out."""
    path = get_capture(capture)
    exit_code, summary = call_cli(capsys, "predict", path, "--soc_version", chip)
    assert (exit_code, summary["bases"]) == (0, {"calibrated": summary["rows"]})
    assert summary["error"]["median_error"] < 0.15
    assert summary["predicted_us"] == pytest.approx(sum(read_kernel_table(path).measured_us), rel=0.15)


def test_pipe_ratios_are_read_from_every_dialect():
    columns = {
        "aic_mac_ratio": ["0.5", "N/A"],
        "vec_exe_ratio": ["0", "0.25"],
        "mte3_ratio": ["0.1", "7"],
        "aic_fixpipe_ratio": ["0.3", ""],
    }
    assert read_pipe_ratios(pa.table(columns)) == [PipeTimes(0.5, 0, 0, 0, 0.3), PipeTimes(0, 0, 0.25, 0, 0)]


def test_vector_counter_is_fitted_when_memory_bounds_the_duration(tmp_path):
    def fit_vector_time(ratio):
        rows = [
            f'Add,"{n},4096;{n},4096",FLOAT16;FLOAT16,{n * 0.15},{ratio}' for n in (2000, 4000, 8000, 9000)
        ]
        path = tmp_path / "op_summary.csv"
        path.write_text(
            "\n".join(["OP Type,Input Shapes,Input Data Types,Task Duration(us),vec_ratio", *rows])
        )
        samples = list(build_kernel_samples(read_kernel_table(path), "Ascend310P3"))
        problem = FitProblem(samples)
        coefficients = problem.compute_coefficients(problem.compute_log_factors(fit_factors(samples, {})))
        return compute_resource_times(problem.load, Coefficients(*coefficients)).pipes.vector[0]

    assert fit_vector_time(0.2) > 1.5 * fit_vector_time(0.03)


def test_profile_of_the_first_release_ignores_added_terms_and_node_names(tmp_path):
    """Its factors already include that time, and are relative to convolutions on all cores."""

    def predict_times(factors):
        profile = tmp_path / "card.json"
        profile.write_text(
            json.dumps({"format_version": 1, "chip": "Ascend910B2", "fit": {"factors": factors}})
        )
        record = read_kernel_table(get_capture("310b3-yolov8n")).records[3]
        predictions = predict_records([record, record._replace(name="")], str(profile))
        return [prediction.predicted_us for prediction in predictions], load_chip(str(profile))

    (fused_us, plain_us), chip = predict_times({"all": {"cube": 1.1}})
    assert (fused_us, chip.convolution_cores) == (plain_us, 0)
    assert load_calibration(chip.fit).get_coefficients(classify_op_type("Conv2D"), "graph").unfold == 0
    (fused_us, plain_us), chip = predict_times({"all": {"cube": 1.1, "unfold": 1.1}})
    assert fused_us > plain_us
    assert chip.convolution_cores == 16
