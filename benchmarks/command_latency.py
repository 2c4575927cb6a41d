"""Measures the fixed cost of each interface: python benchmarks/command_latency.py [RESNET50.onnx]

No command computes outputs. For a comparison, set BASELINE_NPUFLOW to the executable of another release, or
STREAM_PYTHON to a Python with stream-dse. onnx-tool is measured if it is installed.
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from processes import NPUFLOW, Command, measure_command, measure_interleaved, measure_process

REPEATS, GEAR_REPEATS, GEAR_COUNT = 5, 3, 16
STREAM_SCRIPT = """
import pathlib, sys, stream.api
hardware = pathlib.Path(stream.api.__file__).parent / "inputs/examples/hardware/tpu_like_quad_core.yaml"
print(stream.api.evaluate_mapping(str(hardware), sys.argv[1], "stream").cycles)
"""
API_SCRIPT = "import sys; from npuflow.flows import Job, run_job; run_job(Job(model=sys.argv[1]))"
# It has the client settings of npuflow's own flows, which are faster than Prefect's defaults.
EMPTY_FLOW_SCRIPT = """
import sys
from npuflow.flows.orchestration.connection import connect_api

with connect_api(print):
    from prefect import flow, task

    @task
    def empty_task():
        pass

    @flow
    def empty_flow():
        for _ in range(int(sys.argv[1])):
            empty_task()

    empty_flow()
"""


def create_resnet50_file(directory: Path) -> Path:
    # Built in another process, because child processes inherit the peak memory of this one.
    with ProcessPoolExecutor(1) as executor:
        return executor.submit(_save_resnet50, directory).result()


def _save_resnet50(directory: Path) -> Path:
    import onnx
    from huggingface_hub import hf_hub_download

    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.resnet50 import build_resnet50

    onnx.save(
        build_resnet50(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")),
        directory / "resnet50.onnx",
    )
    return directory / "resnet50.onnx"


def _save_with_dynamic_batch(model: Path, path: Path) -> str:
    """Return the --input_shape of the copy."""
    import onnx

    network = onnx.load(model)
    del network.graph.value_info[:]
    for value in (*network.graph.input, *network.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(network, path)
    return f"{network.graph.input[0].name}:-1,3,224,224"


def compare_interfaces(model: Path, executables: dict[str, tuple[str, Path]]) -> None:
    """`executables` has the path and the working directory of each npuflow, by the suffix of its labels."""
    commands, directory = {}, executables[""][1]
    for suffix, (executable, parent) in executables.items():
        run = (executable, "run", model)
        commands |= {
            f"--help{suffix}": Command((executable, "--help"), parent),
            f"run --direct{suffix}": Command((*run, "--direct"), parent),
            f"run --direct, cached{suffix}": Command((*run, "--direct"), parent, is_cached=True),
            f"run with Prefect{suffix}": Command(run, parent, uses_server=True),
        }
        # The first run compiles Python's bytecode, which an installation does.
        measure_command(commands[f"run --direct{suffix}"])
        first_run = measure_command(commands[f"run with Prefect{suffix}"])
        print(f"{f'run, with the first server start{suffix}':48}{first_run}")
    task_count = len(
        measure_process(NPUFLOW, "run", model, "--direct", "--json", directory=directory).json["stages"]
    )
    empty_flow = (sys.executable, "-c", EMPTY_FLOW_SCRIPT, task_count)
    commands["an empty flow with as many tasks"] = Command(empty_flow, directory, uses_server=True)
    commands["run_job in Python"] = Command((sys.executable, "-c", API_SCRIPT, model), directory)
    if find_spec("onnx_tool"):
        commands["onnx-tool"] = Command((sys.executable, "-m", "onnx_tool", "-i", model), directory)
    runs = measure_interleaved(commands, REPEATS)
    overhead_seconds = runs["run with Prefect"].seconds - runs["an empty flow with as many tasks"].seconds
    print(f"  {overhead_seconds:.2f} s more than the empty flow; target at most 0.5")
    if python := os.environ.get("STREAM_PYTHON"):
        (stream,) = measure_interleaved(
            {"Stream": Command((python, "-c", STREAM_SCRIPT, model), directory)}, 1
        ).values()
        for suffix in executables:
            ratio = stream.seconds / runs[f"run --direct{suffix}"].seconds
            print(f"  {ratio:.0f} times as long as run --direct{suffix}; target 200")


def compare_gears(model: Path, executables: dict[str, tuple[str, Path]]) -> None:
    commands, dynamic_model = {}, executables[""][1] / "dynamic.onnx"
    with ProcessPoolExecutor(1) as executor:
        input_shape = executor.submit(_save_with_dynamic_batch, model, dynamic_model).result()
    batch_sizes = ",".join(map(str, range(1, GEAR_COUNT + 1)))
    for suffix, (executable, parent) in executables.items():
        run = (
            executable,
            "run",
            dynamic_model,
            "--input_shape",
            input_shape,
            "--dynamic_batch_size",
            batch_sizes,
        )
        commands[f"{GEAR_COUNT} gears, --direct{suffix}"] = Command((*run, "--direct"), parent)
        commands[f"{GEAR_COUNT} gears with Prefect{suffix}"] = Command(run, parent, uses_server=True)
    _, current, *baseline_runs = measure_interleaved(commands, GEAR_REPEATS).values()
    if baseline_runs:
        print(
            f"  {baseline_runs[-1].seconds / current.seconds:.2f} times as fast as the baseline with Prefect"
        )


def main(directory: Path) -> None:
    model = Path(sys.argv[1]).resolve() if sys.argv[1:] else create_resnet50_file(directory)
    executables = {"": (NPUFLOW, directory / "current")}
    if baseline := os.environ.get("BASELINE_NPUFLOW"):
        executables[", baseline"] = baseline, directory / "baseline"
    with ExitStack() as servers:
        for executable, parent in executables.values():
            parent.mkdir()
            servers.callback(measure_process, executable, "server", "stop", directory=parent)
        compare_interfaces(model, executables)
        compare_gears(model, executables)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch_directory:
        main(Path(scratch_directory))
