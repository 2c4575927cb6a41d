"""Each kind of report in a real browser, at a width of 800 px."""

from pathlib import Path

import numpy as np
import pytest

from npuflow.data.tables.findings import Finding
from npuflow.data.tables.graph import Buffer, Node
from npuflow.data.tables.program import Task
from npuflow.data.tables.results import Span
from npuflow.tasks.execution.stored_runs import StoredRun
from npuflow.tasks.report.page.components import Page, PlanView
from npuflow.tasks.report.page.document import format_page_time, render_page
from npuflow.tasks.report.page.plan_view import encode_plan_view
from npuflow.tasks.report.text import format_size
from support.commands import SPECIAL_CHARACTER_NAMES, build_branching_model
from support.edits import drop_tasks, unpack_contexts
from support.language_models import write_model
from support.pages import (
    assert_accessible,
    find_panel,
    open_report,
    read_figures,
    read_table,
    wait_until_drawn,
)
from support.runs import get_example_graph, get_reference_file, parse_model, run_model, save_model_file

_RELU = "g (float[N,1024] x) => (float[N,1024] y) { y = Relu(x) }"
_COUNT_CROSSINGS = """svg => {
    const boxes = [...svg.querySelectorAll(".vertex")].map(vertex => {
        const {e, f} = vertex.transform.baseVal[0].matrix;
        const {width, height} = vertex.querySelector("rect").getBBox();
        return {left: e, right: e + width, top: f + 1, bottom: f + height - 1};
    });
    return [...svg.querySelectorAll(".edge")].filter(edge => Array.from({length: 50}).some((_, step) => {
        const {x, y} = edge.getPointAtLength(edge.getTotalLength() * step / 49);
        return boxes.some(box => x > box.left && x < box.right && y > box.top && y < box.bottom);
    })).length;
}"""


@pytest.fixture(scope="module")
def tab(browser):
    tab = browser.new_page(viewport={"width": 800, "height": 900})
    tab.set_default_timeout(60_000)
    return tab


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return run_model(tmp_path_factory.mktemp("run"), build_branching_model(names=SPECIAL_CHARACTER_NAMES))


def read_boxes(page, mark, axis="x"):
    """Return the start and the length of each box along `axis`, in the units of the data."""
    script = """(boxes, [axis, size]) => boxes.map(box => {
        const {invert} = box.ownerSVGElement.scale(axis), start = box[axis].baseVal.value;
        const ends = [invert(start), invert(start + box[size].baseVal.value)];
        return [Math.min(...ends), Math.abs(ends[1] - ends[0])];
    })"""
    return sorted(
        page.locator(f".{mark} rect").evaluate_all(script, [axis, "width" if axis == "x" else "height"])
    )


def read_time_range(page, title="Timeline"):
    wait_until_drawn(page)
    return find_panel(page, title).locator("svg").evaluate("svg => svg.scale('x').domain")


def read_op_names(page):
    return find_panel(page, "Ops").locator(".name").all_text_contents()


def read_selection(page):
    """Return the selected name in the details, the op table and the graph."""
    wait_until_drawn(page)
    selectors = ("#selection h3", "tr[aria-current=true] .name", ".vertex[aria-pressed=true] text")
    return [page.locator(selector).first.text_content() for selector in selectors]


def test_run_page_matches_the_result_and_the_tables(tab, result):
    summary, spans = result.summary, result.read_rows(Span)
    assert (result.directory / "report.html").stat().st_size < 500_000
    with open_report(tab, result.directory) as page:
        assert page.locator("h1").inner_text() == "Passed model.onnx"
        figures = read_figures(page)
        assert figures["Latency"][0] == format_page_time(summary["latency_us"])
        assert figures["Throughput"][0] == f"{summary['throughput_per_s']:,.1f}/s"
        assert figures["Arena"][0] == format_size(summary["memory_bytes"])
        checks = [*summary["checks"], *(entry["check"] for entry in summary["skipped"])]
        assert page.locator(".check b").all_text_contents() == checks

        starts = [start for start, _ in read_boxes(page, "tasks")]
        assert starts == pytest.approx([span.start_us for span in spans], abs=0.1)
        wait_count = sum(task.kind == "wait" for task in result.read_rows(Task))
        assert page.locator(".arrows path").count() == wait_count > 0
        offsets = sorted(row.offset for row in result.read_rows(Buffer) if row.space != "weight")
        assert [1024 * start for start, _ in read_boxes(page, "buffers", "y")] == pytest.approx(
            offsets, abs=1
        )
        line_top = page.locator(".live path").evaluate(
            "path => path.ownerSVGElement.scale('y').invert(path.getBBox().y)"
        )
        assert format_size(1024 * line_top) == read_figures(page, "memory")["Peak in this run"][0]
        assert "CumSum in int32" in page.locator("#advice h3").first.inner_text()

        assert set(read_op_names(page)) >= set(SPECIAL_CHARACTER_NAMES)
        find_panel(page, "Roofline").locator("circle").hover()
        assert page.locator("#tooltip > div").first.text_content() == SPECIAL_CHARACTER_NAMES[0]
        assert page.locator("img").count() == 0
        assert_accessible(page)


def test_keyboard_sorts_filters_selects_and_explains(tab, result):
    with open_report(tab, result.directory, "dark") as page:
        ops = find_panel(page, "Ops")
        heading = ops.get_by_role("button", name="MACs")
        heading.press("Enter")
        assert read_op_names(page)[0] == SPECIAL_CHARACTER_NAMES[0]
        assert heading.evaluate("button => button === document.activeElement")
        assert "Multiply-accumulate" in page.locator("#tooltip").inner_text()

        # Visible text that is not a name: the formatted time of the slowest op.
        ops.get_by_role("searchbox").fill(format_page_time(result.summary["slowest_ops"][0]["time_us"]))
        assert read_op_names(page) == ["=1+1"]
        ops.get_by_role("searchbox").fill("softmax")
        ops.get_by_role("button", name="../x").press("Enter")
        assert read_selection(page) == ["../x"] * 3
        (span,) = (span for span in result.read_rows(Span) if span.op == "Softmax")
        assert read_boxes(page, "selected")[0][0] == pytest.approx(span.start_us, abs=0.2)

        page.locator(".vertex[aria-pressed=true]").press("ArrowDown")
        assert read_selection(page)[0] != "../x"
        page.keyboard.press("ArrowUp")
        assert len(set(read_selection(page))) == 1

        find_panel(page, "Timeline").get_by_role("group").press("0")
        start, end = read_time_range(page)
        page.keyboard.press("+")
        assert read_time_range(page) == pytest.approx([end / 4, 3 * end / 4]) and start == 0
        assert read_time_range(page, "Buffers over time") == read_time_range(page)
        assert_accessible(page)


def test_graph_lists_fused_parts_and_its_edges_cross_no_context(tab, tmp_path):
    result = run_model(tmp_path, schedule="ffts")
    fused = next(node for node in result.read_rows(Node) if node.op == "Conv" and len(node.sources) > 1)
    with open_report(tab, result.directory) as page:
        page.locator(".vertex", has_text=fused.name).first.click()
        assert read_selection(page) == [fused.name] * 3
        assert page.locator("#selection code").all_text_contents() == list(fused.sources)
        page.get_by_label("Graph to show").select_option(index=1)
        assert page.locator(".edge").count() == sum(len(row.successors) for row in unpack_contexts(result))
        assert page.locator(".graph svg").evaluate(_COUNT_CROSSINGS) == 0
        assert read_selection(page) == [fused.name] * 3


def test_hang_links_to_the_blocked_task(tab, tmp_path):
    broken = run_model(tmp_path, build_branching_model())
    drop_tasks(broken, lambda task: task.kind == "record" and task.phase == "model")
    task = StoredRun(broken.directory, output=tmp_path / "hung").simulate_plan().findings[0].tasks[0]
    with open_report(tab, tmp_path / "hung") as page:
        assert page.locator("h1").inner_text().startswith("Failed")
        assert read_figures(page)["Latency"][0] == "unknown"
        page.get_by_role("button", name=f"task {task}", exact=True).first.click()
        wait_until_drawn(page)
        assert page.locator("#selection h3").inner_text() == f"Task {task} never ran."


def test_large_timeline_merges_tasks_until_zoomed(tab, tmp_path):
    large = run_model(tmp_path, build_branching_model())
    work = next(span for span in large.read_rows(Span) if span.macs)
    spans = [
        work._replace(task=index, stream=index % 4, start_us=index * 0.5, end_us=index * 0.5 + 1.5)
        for index in range(10_000)
    ]
    large.write_rows(Span, spans)
    run = StoredRun(large.directory)
    result = run.read_result().replace(findings=[Finding("slow", "warning", "Look.", (), (7_000,))])
    view = PlanView("", encode_plan_view(run.tables, run.chip, result).decode())
    title = f'"</title>{SPECIAL_CHARACTER_NAMES[0]}'
    (tmp_path / "report.html").write_bytes(render_page(Page(title, "", plans=[view]), result))
    with open_report(tab, tmp_path) as page:
        assert (page.locator("h1 span").text_content(), page.title()) == (title, f"Passed: {title}")
        assert page.locator(".tasks rect").count() < 2000
        page.get_by_role("button", name="task 7000").click()
        start, end = read_time_range(page)
        assert 3_450 < start < 3_500 < end < 3_550
        box = find_panel(page, "Timeline").locator("svg").bounding_box()
        page.mouse.move(box["x"] + 300, box["y"] + 20)
        page.mouse.down()
        page.mouse.move(box["x"] + 500, box["y"] + 20, steps=2)
        page.mouse.up()
        zoomed_start, zoomed_end = read_time_range(page)
        assert start < zoomed_start < zoomed_end < end
        visible_count = sum(span.end_us >= zoomed_start and span.start_us <= zoomed_end for span in spans)
        assert page.locator(".tasks rect").count() == visible_count


def test_each_gear_has_its_verdict_and_its_plan(tab, tmp_path):
    options = {"input_shape": "x:-1,1024", "dynamic_batch_size": "1,512", "gear": "1", "max_memory": 100_000}
    result = run_model(tmp_path, parse_model(_RELU), **options)
    gears = result.summary["gears"]
    with open_report(tab, result.directory, "dark") as page:
        assert page.locator("h1").inner_text().startswith("Failed")
        assert [row[:3] for row in read_table(page, "Gears")] == [
            [gear["gear"], verdict, format_page_time(gear["latency_us"])]
            for gear, verdict in zip(gears, ("Passed", "Failed"), strict=True)
        ]
        for gear in reversed(gears):
            find_panel(page, "Gears").get_by_role("button", name=gear["gear"], exact=True).click()
            assert read_time_range(page)[1] == pytest.approx(gear["latency_us"], abs=0.01)
            assert read_figures(page, "memory")["Arena"] == [format_size(gear["memory_bytes"])]
        assert_accessible(page)


def test_unknown_figures_have_a_reason(tab, tmp_path):
    result = run_model(tmp_path, parse_model(_RELU), input_shape="x:-1,1024", max_memory=10**9)
    with open_report(tab, result.directory) as page:
        assert page.locator("h1").inner_text().startswith("Incomplete")
        for label in ("Latency", "Arena"):
            value, reason = read_figures(page)[label]
            assert value == "unknown" and "no upper bound" in reason
        assert "--max_memory was not evaluated" in page.locator("#checks").inner_text()


def test_vendor_file_lists_its_checks_and_unknown_figures(tab, tmp_path):
    result = run_model(tmp_path, get_reference_file("ge-files", "a910_dynamic_ge_proto_Build.txt"))
    with open_report(tab, result.directory) as page:
        text = page.locator("main").inner_text()
        assert read_figures(page)["Arena"] == ["unknown", result.summary["vendor"]["obstacle"]]
        assert all(entry["reason"] in text for entry in result.summary["skipped"])
        assert not any(word in text for word in ("null", "undefined", "NaN", " 0 B"))
        assert_accessible(page)


def test_accuracy_page_has_the_layers_and_the_remedy(tab, shell):
    shell.save_model("g (float[4,8] x) => (float[4,8] y) { e = Exp(x) y = Log(e) }")
    np.save("x.npy", np.linspace(1, 13, 32, dtype=np.float32).reshape(4, 8))
    summary = shell.run_json("accuracy", "m.onnx", "--input", "x.npy", exit_code=1)
    with open_report(tab, summary["run_folder"], "dark") as page:
        assert read_figures(page)["Outputs that fail"][0] == "1"
        assert read_table(page, "Layers")[0][1] == summary["accuracy"]["first_bad_node"]
        assert read_table(page, "Outputs with the list")[0][:2] == ["y", "Passed"]
        assert page.locator(".code code").inner_text() == f"--keep_dtype={Path(summary['keep_dtype']).name}"
        assert_accessible(page)


def test_diff_page_names_the_cause(tab, shell, tmp_path):
    old, new = (run_model(tmp_path, build_branching_model(width)).directory for width in (32, 1024))
    summary = shell.run_json("diff", old, new, "--output", "changes", exit_code=1)
    change = next(change for change in summary["changes"] if change["figure"] == "weight_bytes")
    with open_report(tab, "changes") as page:
        sizes = [format_size(change[side]) for side in ("before", "after")]
        (row,) = (row for row in read_table(page, "Changed figures") if row[0] == "Weights")
        assert (row[1:3], row[4]) == (sizes, "Exceeded")
        assert read_table(page, "Weights: largest contributions")[0][0] == "product"
        assert_accessible(page)
    assert "--overwrite" in shell.run_text("diff", new, old, "--output", "changes", "--json", exit_code=2)


def test_batch_page_links_to_each_job(tab, shell, tmp_path):
    save_model_file(tmp_path, build_branching_model())
    name = "</script> #1 50%"
    Path("jobs.toml").write_text(
        f'[[job]]\nname = "{name}"\nmodel = "model.onnx"\n[[job]]\nname = "absent"\nmodel = "absent.onnx"\n'
    )
    shell.run_json("batch", "jobs.toml", "--direct", "--workers", 1, "--output", "batch", exit_code=1)
    with open_report(tab, "batch", "dark") as page:
        assert [row[:2] for row in read_table(page, "Jobs")] == [["absent", "Failed"], [name, "Passed"]]
        assert_accessible(page)
        page.get_by_role("link", name=name).click()
        page.get_by_role("heading", name="Passed model.onnx").wait_for()


def test_ranks_share_a_timeline_and_each_has_its_plan(tab, tmp_path):
    result = run_model(tmp_path, get_example_graph("collective"), rank_size=2)
    with open_report(tab, result.directory) as page:
        assert [row[5] for row in read_table(page, "Ranks")] == [
            format_page_time(rank["communication_us"]) for rank in result.summary["ranks"]
        ]
        boxes = find_panel(page, "All ranks").locator(".tasks rect")
        boxes.last.wait_for()
        assert boxes.count() == 2 * sum(bool(span.op) for span in result.read_rows(Span))
        boxes.last.click()
        last_name = [span.name for span in result.read_rows(Span) if span.op][-1]
        assert (read_selection(page)[0], page.locator("#time .tag").inner_text()) == (last_name, "Rank 1")
        assert_accessible(page)


def test_llm_search_plots_every_point(tab, shell, tmp_path):
    write_model(tmp_path / "model", "llama")
    workload = ("--input_tokens", 16, "--output_tokens", 4, "--quantization", "none", "--workers", 1)
    summary = shell.run_json("llm", "model", *workload, "--search", "--device_count", 1, "--direct")
    best = summary["candidates"][0]
    with open_report(tab, summary["output_directory"], "dark") as page:
        assert float(read_figures(page)["TPOT"][0].split()[0]) == pytest.approx(best["tpot_ms"], abs=0.05)
        assert find_panel(page, "Throughput against TPOT").locator("circle").count() == len(summary["points"])
        assert page.locator(".code code").first.text_content().endswith(best["vllm_command"])
        assert page.locator("section h2").all_text_contents()[2:4] == [
            "Where does the time go?",
            "What holds the memory?",
        ]
        assert_accessible(page)


def test_measured_times_are_plotted_by_compare_and_predict(tab, shell, result):
    capture = result.directory / "op_summary.csv"
    comparison = shell.run_json("compare", result.directory, capture, "--output", "comparison")
    with open_report(tab, "comparison") as page:
        assert read_figures(page)["Measured"][0] == format_page_time(comparison["measured_us"])
        assert len(read_table(page, "Groups of kernels")) == len(comparison["groups"])
        assert_accessible(page)
    prediction = shell.run_json("predict", capture, "--output", "predicted.parquet")
    with open_report(tab, prediction["plot"]) as page:
        assert page.locator("circle").count() == prediction["error"]["rows"]
