"""Measures whole commands on large graphs, optionally side by side with another checkout."""

import argparse
import json
import random
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
from graph_models import MODEL_BUILDERS
from processes import NPUFLOW, ProcessMeasurement, measure_process, select_median

STREAM_COUNT = 32
SCHEDULES = ("atc", "parallel", "ffts")


def build_stream_graph(kernel_count: int) -> dict[str, object]:
    """Return a chain on each stream. One op in twenty also reads the latest result of another stream."""
    rng, tails, nodes = random.Random(0), ["x"] * STREAM_COUNT, []
    for index in range(kernel_count):
        stream = index % STREAM_COUNT
        other_input = rng.choice(tails)
        inputs = [tails[stream], other_input] if rng.random() < 0.05 else [tails[stream]]
        nodes.append({"name": f"n{index}", "op": "Sum", "inputs": inputs, "stream_label": f"s{stream}"})
        tails[stream] = f"n{index}"
    return {"npuflow_graph": 1, "inputs": [{"name": "x", "shape": [8, 64]}], "nodes": nodes, "outputs": tails}


def time_verify(directory: Path, node_count: int) -> None:
    (directory / "streams.json").write_text(json.dumps(build_stream_graph(node_count * 88 // 100)))
    summary = measure_process(
        NPUFLOW,
        "run",
        "streams.json",
        "--direct",
        "--json",
        "--precision_mode_v2=origin",
        directory=directory,
    ).json
    runs = [
        measure_process(NPUFLOW, "verify", summary["run_folder"], "--json", directory=directory)
        for _ in range(3)
    ]
    print(
        f"verify {summary['tasks']:,} tasks on {STREAM_COUNT} logical streams: {select_median(runs)}",
        flush=True,
    )


def save_model(kind: str, node_count: int, path: Path) -> None:
    onnx.save(MODEL_BUILDERS[kind](node_count), path)


def measure_run(program: object, model: Path, schedule: str) -> ProcessMeasurement:
    """Measure `run` with an empty cache. Exit code 1 means a finding, such as a plan that exceeds a limit."""
    with TemporaryDirectory(dir=model.parent) as directory:
        command = (program, "run", model, "--direct", "--json", "--schedule", schedule)
        return measure_process(*command, directory=Path(directory), exit_codes=(0, 1))


def time_run(directory: Path, kind: str, node_count: int, schedules: list[str], other: Path | None) -> None:
    model = directory / "model.onnx"
    # A child inherits the peak memory of this process, so another process builds the model.
    with ProcessPoolExecutor(1) as executor:
        executor.submit(save_model, kind, node_count, model).result()
    for schedule in schedules:
        run = measure_run(NPUFLOW, model, schedule)
        node_us = 1e6 * run.cpu_seconds / node_count
        line = f"{kind:13} {node_count:9,} nodes, {schedule:8} {run}, {node_us:.0f} us per node"
        if other:
            other_run = measure_run(other.resolve() / ".venv/bin/npuflow", model, schedule)
            line += f"; other: {other_run}, {other_run.cpu_seconds / run.cpu_seconds:.2f} times the CPU time"
        slowest_stages = sorted(run.json["stages"], key=lambda stage: -stage["seconds"])[:4]
        stages = ", ".join(f"{stage['name']} {stage['seconds']:.1f}" for stage in slowest_stages)
        print(f"{line}; {run.json['verdict']}; {stages}", flush=True)


def main() -> None:
    cases = ["verify", *MODEL_BUILDERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=cases, help="default: all")
    parser.add_argument("--nodes", nargs="+", type=int, default=[40_000, 100_000])
    parser.add_argument("--schedules", nargs="+", choices=SCHEDULES, default=SCHEDULES)
    parser.add_argument(
        "--compare", type=Path, metavar="CHECKOUT", help="a checkout with npuflow in its .venv"
    )
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory:
        for case in arguments.cases or cases:
            if case == "verify":
                time_verify(Path(directory), max(arguments.nodes))
                continue
            for node_count in arguments.nodes:
                time_run(Path(directory), case, node_count, arguments.schedules, arguments.compare)


if __name__ == "__main__":
    main()
