"""Measures every command on a small and a large input: python benchmarks/commands.py [WORKLOAD ...]

Prints the seconds through each interface, with an empty cache. The inputs are in NPUFLOW_REFERENCE_DATA.
"""

import gzip
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import onnx
from predict import MEASUREMENTS
from processes import NPUFLOW, Command, ProcessMeasurement, measure_command, measure_process

REPEATS = 2
MAX_REPEATED_SECONDS = 2.5  # a longer command is measured once
INTERFACES = ("Without Prefect", "Python", "Prefect")
COLLECTIVE = Path(__file__).parents[1] / "docs" / "examples" / "collective.json"
API_SCRIPT = "import pathlib; from npuflow import flows; {}"


class Inputs(NamedTuple):
    network: str
    captured_network: str
    capture: str
    kernel_table: str
    vendor_file: str
    language_model: str
    rank_count: int


INPUTS = {
    "small": Inputs(
        "regnetx_016-3x224x224", "mobilenet_v3_small-num_classes6-3x112x112", "310b4-mobilenetv3-small-112",
        "310b3-yolov8n/op_summary.csv.gz", "a310b_nanotrack_head.om", "Qwen3-0.6B", 2,
    ),
    "large": Inputs(
        "swin_large_patch4_window12_384-3x384x384", "yolo11n-pose-3x640x640", "310b4-yolo11n-pose-aipp",
        "910b4-llm-train-step/kernel_details.csv.gz", "a310b_nanotrack_backbone255.om", "Qwen2-72B", 8,
    ),
}  # fmt: skip


class Workload(NamedTuple):
    arguments: tuple[object, ...]
    python_call: str = ""
    is_flow: bool = False


def list_workloads(inputs: Inputs) -> dict[str, Workload]:
    """The paths are relative to the directory that `create_inputs` fills."""

    def describe_flow(command: str, function: str, job_type: str, **options: object) -> Workload:
        flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
        return Workload((command, *flags), f"flows.{function}(flows.{job_type}(**{options}))", is_flow=True)

    def describe_run(**options: object) -> Workload:
        return describe_flow("run", "run_job", "Job", **options)

    def describe_llm(**options: object) -> Workload:
        return describe_flow(
            "llm", "run_llm", "LlmJob", model="llm", input_tokens=1024, output_tokens=256, **options
        )

    rank_count, kernel_table = inputs.rank_count, MEASUREMENTS / "raw" / inputs.kernel_table
    capture = MEASUREMENTS / "raw" / inputs.capture
    return {
        "run": describe_run(model="network.onnx"),
        "run --pure_data_type": describe_run(model="network.onnx", pure_data_type="random"),
        "run --rank_size": describe_run(model=str(COLLECTIVE), rank_size=rank_count**2),
        "run DIRECTORY": describe_run(model="llm", tensor_parallel_size=rank_count),
        "llm": describe_llm(tensor_parallel_size=rank_count, concurrency=32),
        "llm --search": describe_llm(search=True, device_count=rank_count),
        "tune": describe_flow("tune", "run_tune", "TuneJob", model="network.onnx"),
        "batch": Workload(("batch", "jobs.toml"), "flows.run_batch(pathlib.Path('jobs.toml'))", is_flow=True),
        "calibrate": Workload(
            ("calibrate", kernel_table, "--soc_version=Ascend910B4", "--output=fit.json", "--overwrite"),
            is_flow=True,
        ),
        "check": Workload(("check", "network.onnx")),
        "accuracy": Workload(("accuracy", "captured.onnx", "--pure_data_type=random")),
        "compare": Workload(("compare", "captured.onnx", capture, "--soc_version=Ascend310B4")),
        "predict": Workload(("predict", kernel_table, "--soc_version=Ascend910B4")),
        "inspect": Workload(("inspect", "atc_run", "timeline")),
        "verify": Workload(("verify", "atc_run")),
        "simulate": Workload(("simulate", "atc_run")),
        "diff": Workload(("diff", "atc_run", "parallel_run")),
        "replan": Workload(("replan", MEASUREMENTS.parent / "ge-files" / inputs.vendor_file)),
    }


def unpack_network(name: str, path: Path) -> None:
    """Write the graph with batch size 1, and a sparse file of zeros as its weights."""
    model = onnx.load_from_string(
        gzip.decompress((MEASUREMENTS / "networks" / f"{name}.onnx.gz").read_bytes())
    )
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_value = 1
    path.write_bytes(model.SerializeToString())
    constants = [attribute.t for node in model.graph.node for attribute in node.attribute]
    extents = [
        onnx.external_data_helper.ExternalDataInfo(tensor)
        for tensor in (*model.graph.initializer, *constants)
        if tensor.external_data
    ]
    with path.with_name(extents[0].location).open("wb") as file:
        file.truncate(max(extent.offset + extent.length for extent in extents))


def create_inputs(inputs: Inputs, directory: Path) -> None:
    unpack_network(inputs.network, directory / "network.onnx")
    unpack_network(inputs.captured_network, directory / "captured.onnx")
    (directory / "llm").mkdir()
    shutil.copy(
        MEASUREMENTS.parent / "llm" / "configs" / f"{inputs.language_model}.json",
        directory / "llm" / "config.json",
    )
    chips, schedules = ["Ascend310P3", "Ascend910B3"], ["atc", "parallel"]
    (directory / "jobs.toml").write_text(
        f"[[job]]\nmodel = 'network.onnx'\nsoc_version = {chips}\nschedule = {schedules}"
    )
    for schedule in schedules:
        # These runs also start the server.
        flags = "--schedule", schedule, "--output", f"{schedule}_run"
        measure_process(NPUFLOW, "run", "network.onnx", *flags, directory=directory)


def measure_fastest_run(command: Command) -> ProcessMeasurement:
    runs = [measure_command(command)]
    while len(runs) < REPEATS and runs[0].seconds < MAX_REPEATED_SECONDS:
        runs.append(measure_command(command))
    print(*command.arguments[1:], min(runs), file=sys.stderr, flush=True)
    return min(runs)


def measure_workload(workload: Workload, directory: Path) -> list[ProcessMeasurement | None]:
    """Return a measurement for each of `INTERFACES`, or None where the workload does not have it."""
    cli_arguments = (NPUFLOW, *workload.arguments, "--json")
    python_arguments = (sys.executable, "-c", API_SCRIPT.format(workload.python_call))
    # A failed verdict, with exit code 1, is also a complete result.
    base = Command(cli_arguments, directory, exit_codes=(0, 1))
    commands = (
        base._replace(arguments=(*cli_arguments, "--direct")) if workload.is_flow else base,
        workload.python_call and Command(python_arguments, directory),
        workload.is_flow and base._replace(uses_server=True),
    )
    return [measure_fastest_run(command) if command else None for command in commands]


def main() -> None:
    if not MEASUREMENTS.is_dir():
        print("Skipped: measurements is not in NPUFLOW_REFERENCE_DATA.")
        return
    rows: dict[str, list[list[ProcessMeasurement | None]]] = {}
    for inputs in INPUTS.values():
        with TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            try:
                create_inputs(inputs, directory)
                for name, workload in list_workloads(inputs).items():
                    if name in sys.argv[1:] or not sys.argv[1:]:
                        rows.setdefault(name, []).append(measure_workload(workload, directory))
            finally:
                measure_process(NPUFLOW, "server", "stop", directory=directory)
    for field in ("seconds", "cpu_seconds"):
        print(f"\n{field}:\n| Command | {' | '.join(INTERFACES)} |\n|---|---|---|---|")
        for name, sizes in rows.items():
            cells = (
                "; ".join(f"{getattr(run, field):.1f}" for run in runs if run)
                for runs in zip(*sizes, strict=True)
            )
            print(f"| `{name}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
