"""Measures the size of large reports, and their time to open in Chromium: python benchmarks/report.py"""

import json
import shutil
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
from graph_models import build_deep_model, build_wide_model
from large_graphs import build_stream_graph
from playwright.sync_api import Browser, sync_playwright
from processes import NPUFLOW, measure_process

TASK_COUNT, REPEAT_COUNT = 50_000, 3


def measure_opening(browser: Browser, path: Path) -> tuple[float, float]:
    """Return the seconds until every chart is drawn, and the CPU seconds of the page's main thread."""
    with browser.new_page(viewport={"width": 1400, "height": 900}) as page:
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})
        start_time = time.perf_counter()
        page.goto(path.as_uri())
        page.wait_for_function("() => document.querySelector('main')?.ariaBusy === 'false'")
        seconds = time.perf_counter() - start_time
        metrics = {row["name"]: row["value"] for row in session.send("Performance.getMetrics")["metrics"]}
        return seconds, metrics["TaskDuration"]


def measure_report(browser: Browser, directory: Path, model: str, *flags: str) -> None:
    summary = measure_process(NPUFLOW, "run", model, "--direct", "--json", *flags, directory=directory).json
    path = Path(summary["run_folder"], "report.html")
    seconds, cpu_seconds = statistics.median_low(measure_opening(browser, path) for _ in range(REPEAT_COUNT))
    print(
        f"{model:12} {summary['tasks']:7,} tasks, {summary['contexts']:7,} contexts: "
        f"{path.stat().st_size / 1e6:.1f} MB, opens in {seconds:.2f} s ({cpu_seconds:.2f} s of CPU)",
        flush=True,
    )


if __name__ == "__main__":
    with TemporaryDirectory() as name, sync_playwright() as playwright:
        directory, browser = Path(name), playwright.chromium.launch(executable_path=shutil.which("chromium"))
        onnx.save(build_deep_model(TASK_COUNT), directory / "deep.onnx")
        measure_report(browser, directory, "deep.onnx")
        (directory / "streams.json").write_text(json.dumps(build_stream_graph(TASK_COUNT * 92 // 100)))
        measure_report(browser, directory, "streams.json", "--precision_mode_v2=origin")
        onnx.save(build_wide_model(TASK_COUNT), directory / "wide.onnx")
        measure_report(browser, directory, "wide.onnx", "--schedule=ffts")
