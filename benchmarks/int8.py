"""int8 against fp16: python benchmarks/int8.py [CORPUS]

Prints the estimates of --quantization int8 next to the published measurements. Then quantizes MobileNet,
and the ResNet-50 and MiniLM of CORPUS, with ONNX Runtime, and prints their errors and the CPU times.
"""

import csv
import gzip
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from predict import MEASUREMENTS
from processes import NPUFLOW, measure_process

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from npuflow.flows import backend
from support.quantized_models import build_random_network, measure_layer_errors, quantize_model
from support.runs import make_noise, run_onnx_runtime

ROUNDS = 5
CHIP = "Ascend310P3"


def unpack_graph(name, directory):
    """Return the path and the first input of a reference graph, whose weights become a sparse file."""
    path = directory / f"{name}.onnx"
    path.write_bytes(gzip.decompress((MEASUREMENTS / "networks" / f"{name}.onnx.gz").read_bytes()))
    with path.with_suffix(".weights").open("wb") as weights_file:
        weights_file.truncate(1 << 30)
    return path, onnx.load(path, load_external_data=False).graph.input[0].name


def read_table(name):
    with (MEASUREMENTS / name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def print_published_ratios(directory):
    def get_key(row):
        return row["model"].split(" int8")[0], row["chip"], row["batch"], row["metric"]

    rows = read_table("networks.csv")
    fp16_rows = {
        get_key(row): row for row in read_table("models.csv") + rows if row["precision"] == "float16"
    }
    print("| Network | Chip | Batch | Published int8 | Estimate | Published ratio | Estimated ratio |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for row in rows:
        if row["precision"] == "int8" and row["graph"]:
            path, input_name = unpack_graph(row["graph"], directory)
            shape = f"{input_name}:{row['input_shape'].replace('batch', row['batch'])}"
            command = NPUFLOW, "run", path, "--soc_version", row["chip"], "--input_shape", shape, "--direct"
            fp16_ms, int8_ms = (
                measure_process(*command, "--json", *flags, directory=directory).json["latency_us"] / 1e3
                for flags in ((), ("--quantization", "int8"))
            )
            published_ms, fp16_row = float(row["latency_ms"]), fp16_rows.get(get_key(row))
            ratio = f"{published_ms / float(fp16_row['latency_ms']):.2f}" if fp16_row else "-"
            print(
                f"| {row['model']} | {row['chip']} | {row['batch']} | {published_ms:.2f} ms "
                f"| {int8_ms:.2f} ms | {ratio} | {int8_ms / fp16_ms:.2f} |",
                flush=True,
            )


def measure_cpu_seconds(call):
    start_time = time.process_time()
    call()
    return time.process_time() - start_time


def measure_planning_seconds(variants, inputs):
    """Return the least CPU time of a run without numerics and with an empty cache, for each argument list."""
    shapes = ";".join(f"{name}:{','.join(map(str, array.shape))}" for name, array in inputs.items())

    def measure_run(arguments):
        with TemporaryDirectory() as directory:
            flags = "--input_shape", shapes, "--soc_version", CHIP, "--direct", "--json"
            return measure_process(NPUFLOW, "run", *arguments, *flags, directory=Path(directory)).cpu_seconds

    return np.min([list(map(measure_run, variants)) for _ in range(ROUNDS)], 0)


def compare_model(name, model, inputs, directory, **options):
    float_path, int8_path = directory / f"{name}.onnx", directory / f"{name}.int8.onnx"
    onnx.save(model, float_path)
    quantized = quantize_model(model, inputs, int8_path, **{"per_channel": True} | options)
    errors = measure_layer_errors(quantized, inputs, soc_version=CHIP)
    calls = [
        partial(backend.prepare(variant, soc_version=CHIP, precision_mode_v2="fp16").run, inputs)
        for variant in (model, quantized)
    ]
    expected, unquantized = (run_onnx_runtime(variant, inputs.values())[0] for variant in (quantized, model))
    distance, quantization_distance = (
        np.linalg.norm(output - expected) / np.linalg.norm(expected)
        for output in (calls[1]()[0], unquantized)
    )
    fp16, int8 = np.min([list(map(measure_cpu_seconds, calls)) for _ in range(ROUNDS)], 0)
    variants = [float_path], [int8_path], [float_path, "--quantization", "int8"]
    planning, *others = measure_planning_seconds(variants, inputs)
    print(
        f"{name}: {len(errors)} quantized tensors differ from ONNX Runtime by {max(errors.values())} steps "
        f"(target: 1); the output's distance is {distance:.3f}, "
        f"and the float model's {quantization_distance:.3f}\n"
        f"  numerics: fp16 {fp16 * 1e3:.0f} ms; int8 {int8 / fp16:.2f} times that (at most 2)\n"
        f"  without numerics: fp16 {planning:.2f} s of CPU; int8 {others[0] / planning:.2f} and "
        f"--quantization int8 {others[1] / planning:.2f} times that (at most 1.2)",
        flush=True,
    )


def main(directory, corpus=None):
    if (MEASUREMENTS / "networks.csv").exists():
        print_published_ratios(directory)
    compare_model(
        "mobilenet", build_random_network("MobileNetV1"), {"image": make_noise(1, 3, 224, 224)}, directory
    )
    # The attention mask of MiniLM has no useful 8-bit form, so only its matrix products are quantized.
    # Its opset has no per-channel scales.
    minilm_options = {"op_types_to_quantize": ["MatMul"], "per_channel": False}
    corpus_options = {"resnet50.script": {}, "minilm": minilm_options}
    for name, options in corpus_options.items() if corpus else ():
        path = Path(corpus, f"{name}.onnx")
        compare_model(name, onnx.load(path), dict(np.load(path.with_suffix(".npz"))), directory, **options)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch_directory:
        main(Path(scratch_directory), *sys.argv[1:])
