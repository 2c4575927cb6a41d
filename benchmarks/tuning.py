"""Measures `tune`: python benchmarks/tuning.py [--exhaustive] [CORPUS]

For each model and chip, it prints the gain over ATC's defaults, and runs every candidate's flags from another
directory with another cache. `--exhaustive` also compares the search with the enumeration of its whole space.
With CORPUS, the directory that `export_corpus.py` creates, it first times `tune` on ResNet-50.
"""

import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import onnx
from int8 import unpack_graph
from predict import MEASUREMENTS
from processes import NPUFLOW, measure_process

from npuflow.data.process.environment import override_environment
from npuflow.data.storage.store import Store
from npuflow.flows import TuneJob
from npuflow.flows.cli import execute_command
from npuflow.tasks.analysis.tune.command import execute_tune_job
from npuflow.tasks.analysis.tune.results import Candidate, TuneResult
from npuflow.tasks.execution.request import run_stage

CHIPS = ("Ascend310P3", "Ascend910B4")
LIGHT_MODELS = {
    "bvlc_alexnet": {},
    "squeezenet": {"objective": "memory"},
    "vgg19": {},
    "inception_v1": {},
    "zfnet512": {"objective": "memory"},
}
REFERENCE_GRAPHS = {
    "repvgg_a0-3x224x224": {"objective": "throughput"},
    "vovnet39a-3x224x224": {},
    "mobilenet_v3_small-3x224x224": {},
    "yolo26n-3x640x640": {},
    "bertforsequenceclassification-huawei-noah-tinybert_general_4l_312d-64": {"objective": "throughput"},
}
REPRODUCED_KEYS = ("latency_us", "memory_bytes", "weight_bytes", "throughput_per_s")


def iterate_models(directory: Path) -> Iterator[tuple[Path, dict[str, str]]]:
    for name, options in LIGHT_MODELS.items():
        yield Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx", options
    if not MEASUREMENTS.is_dir():
        print(f"Skipped the reference graphs: {MEASUREMENTS} does not exist.")
        return
    for name, options in REFERENCE_GRAPHS.items():
        yield unpack_graph(name, directory)[0], options


def tune_model(model: Path, directory: Path, **options: object) -> TuneResult:
    job = TuneJob.model_validate({"model": model, "output": mkdtemp(dir=directory), **options})
    return execute_tune_job(job, run_stage, Store())[0]


def is_reproduced(model: Path, candidate: Candidate, directory: Path) -> bool:
    home = {"NPUFLOW_HOME": str(directory / "other-home")}
    with TemporaryDirectory() as other, chdir(other), override_environment(home):
        with redirect_stdout(io.StringIO()) as stdout:
            exit_code = execute_command(["run", str(model), *candidate.flags, "--direct", "--json"])
        run = json.loads(stdout.getvalue())
    return exit_code == 0 and all(run[key] == getattr(candidate, key) for key in REPRODUCED_KEYS)


def format_gain(candidate: Candidate | None) -> str:
    return "-" if candidate is None or candidate.gain is None else f"{candidate.gain:.1%}"


def measure_gains(directory: Path, is_exhaustive: bool) -> int:
    """Print one row per model and chip. Return the number of failures."""
    failure_count = 0
    print("model | chip | objective | plans | drop-in | best | alternative | reproduced | optimal | settings")
    for model, options in iterate_models(directory):
        for chip in CHIPS:
            result = tune_model(model, directory, soc_version=chip, **options)
            listed, best = (
                [*result.candidates, *result.alternatives, *result.npuflow_only],
                result.candidates[0],
            )
            reproduced_count = sum(is_reproduced(model, candidate, directory) for candidate in listed)
            failure_count += len(listed) - reproduced_count
            optimality = "-"
            if is_exhaustive:
                full = tune_model(model, directory, soc_version=chip, exhaustive=True, **options)
                is_optimal = full.candidates[0].gain == best.gain
                failure_count += not is_optimal
                optimality = (
                    f"{'yes' if is_optimal else format_gain(full.candidates[0])} of {len(full.evaluations)}"
                )
            gains = map(format_gain, (result.best_drop_in, best, next(iter(result.alternatives), None)))
            cells = (model.stem[:28], chip, result.objective, len(result.evaluations), *gains)
            reproduced = f"{reproduced_count}/{len(listed)}"
            print(*cells, reproduced, optimality, ", ".join(best.settings), sep=" | ", flush=True)
    return failure_count


def measure_times(model: Path) -> None:
    for label, flags in (("--direct", ["--direct"]), ("Prefect", [])):
        with TemporaryDirectory() as directory:
            try:
                measurement = measure_process(
                    NPUFLOW, "tune", model, *flags, "--json", directory=Path(directory)
                )
            finally:
                measure_process(NPUFLOW, "server", "stop", directory=Path(directory))
        print(f"{model.stem}, empty cache, {label}: {measurement}", flush=True)


if __name__ == "__main__":
    for corpus in (Path(argument) for argument in sys.argv[1:] if argument != "--exhaustive"):
        measure_times(corpus.absolute() / "resnet50.script.onnx")
    with TemporaryDirectory() as scratch_directory:
        os.environ["NPUFLOW_HOME"] = str(Path(scratch_directory, "home"))
        sys.exit(measure_gains(Path(scratch_directory), "--exhaustive" in sys.argv) > 0)
