"""The advice for a model, compared with the timeline and with the plan of the changed model."""

import pytest

from npuflow.data.tables.results import Span
from npuflow.tasks.execution.stored_runs import StoredRun
from npuflow.tasks.report.advice import list_model_advice
from support.commands import build_branching_model
from support.runs import make_noise, parse_model, run_model


def list_advice(result, kind):
    run = StoredRun(result.directory)
    return [entry for entry in list_model_advice(run.tables, run.chip) if entry.kind == kind]


def sum_op_time(result, op):
    return sum(span.end_us - span.start_us for span in result.read_rows(Span) if span.op == op)


def build_convolutions(input_count, hidden_count, between="Identity(h)"):
    model = parse_model(
        f"""g (float[8,{input_count},64,64] x) => (float[8,32,64,64] y)
        {{ h = Conv<pads=[1,1,1,1]>(x, a) t = {between} y = Conv<pads=[1,1,1,1]>(t, b) }}""",
        a=make_noise(hidden_count, input_count, 3, 3),
        b=make_noise(32, hidden_count, 3, 3),
    )
    for node, name in zip(model.graph.node, ("first", "between", "second"), strict=True):
        node.name = name
    return model


def test_fallback_has_its_time_and_rewrite(tmp_path):
    result = run_model(tmp_path, build_branching_model())
    (entry,) = list_advice(result, "aicpu_fallback")
    assert (entry.nodes, entry.cause) == (("scan",), "CumSum in int32 does not run on the AI Core")
    assert "float32" in entry.action
    assert entry.time_us == pytest.approx(sum_op_time(result, "CumSum"))
    assert entry.share == pytest.approx(entry.time_us / result.summary["latency_us"])


def test_conversions_are_assigned_to_the_node_that_forces_them(tmp_path):
    result = run_model(tmp_path, build_convolutions(32, 32, "Trilu(h)"))
    advice = list_advice(result, "format_conversion")
    assert sum(entry.time_us for entry in advice) == pytest.approx(sum_op_time(result, "TransData"))
    assert (advice[0].nodes, advice[0].cause.split()[0]) == (("between",), "Trilu")
    assert {entry.cause.split()[2] for entry in advice[1:]} == {"input", "output"}


def test_unaligned_channels_are_reported_and_the_advice_saves_time(tmp_path):
    unaligned, aligned = (run_model(tmp_path, build_convolutions(32, count)) for count in (17, 16))
    (entry,) = list_advice(unaligned, "unaligned_channels")
    assert (entry.cause, set(entry.nodes)) == ("A channel count of 17 is padded to 32", {"first", "second"})
    assert entry.action.startswith("Use 16 channels")
    assert 0 < entry.time_us < 15 / 32 * sum_op_time(unaligned, "Conv")
    assert list_advice(aligned, "unaligned_channels") == []
    assert aligned.summary["latency_us"] < unaligned.summary["latency_us"]


def test_image_input_gets_small_channel_advice(tmp_path):
    (entry,) = list_advice(run_model(tmp_path, build_convolutions(3, 32)), "unaligned_channels")
    assert entry.nodes == ("first",)
    assert "--enable_small_channel" in entry.action


@pytest.mark.parametrize("product", ["MatMul(x, w)", "Gemm<transB=1>(x, v)"])
def test_matrix_product_reports_both_feature_counts(tmp_path, product):
    text = f"g (float[64,40] x) => (float[64,10] y) {{ y = {product} }}"
    result = run_model(tmp_path, parse_model(text, w=make_noise(40, 10), v=make_noise(10, 40)))
    assert {entry.cause for entry in list_advice(result, "unaligned_channels")} == {
        "A channel count of 40 is padded to 48",
        "A channel count of 10 is padded to 16",
    }
