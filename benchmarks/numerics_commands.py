"""Measures the memory of numerics, and the time of `accuracy` and of `run` on 100 samples.

Each value is that of a whole process with an empty cache.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from processes import NPUFLOW, measure_process

MEMORY_MODELS = ("resnet50.script", "bert.script", "smollm2_prefill.script", "smollm2_decode.script")
TIMED_MODELS = ("resnet50.script", "yolo_astronaut", "minilm")
SAMPLE_COUNT, TOKEN_COUNT = 100, 512
OVERHEAD_LIMIT_MB = 400


def save_inputs(path, directory, sample_count=1):
    """Return the flags for the inputs of the model at `path`."""
    inputs, rng = dict(np.load(path.with_suffix(".npz"))), np.random.default_rng(0)
    for index, array in enumerate(inputs.values()):
        (directory / str(index)).mkdir()
        for sample in range(sample_count):
            gain = rng.uniform(0.5, 1) if sample and array.dtype.kind == "f" else 1
            np.save(directory / str(index) / f"{sample}.npy", (array * gain).astype(array.dtype))
    shapes = ";".join(f"{name}:{','.join(map(str, array.shape))}" for name, array in inputs.items())
    return [
        "--input",
        ",".join(str(directory / str(index)) for index in range(len(inputs))),
        "--input_shape",
        shapes,
    ]


def run_command(executable, *arguments):
    with TemporaryDirectory() as directory:
        return measure_process(
            executable, *arguments, "--direct", "--json", directory=Path(directory), exit_codes=(0, 1)
        )


def print_memory(label, path, flags):
    for precision in ("fp16", "origin"):
        process = run_command(NPUFLOW, "run", path, *flags, "--precision_mode_v2", precision)
        limit = 2 * (process.json["weight_bytes"] + process.json["memory_bytes"]) / 2**20 + OVERHEAD_LIMIT_MB
        print(f"{label:24} {precision:6} {process}; at most {limit:,.0f} MB", flush=True)


def save_overflowing_model(path, target):
    """Scale two intermediate tensors beyond fp16 and back, so that `accuracy` must search for a list."""
    import onnx

    model = onnx.load(path)
    nodes = model.graph.node
    indices = [index for index, node in enumerate(nodes) if node.op_type in ("Conv", "MatMul")]
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(3e4, np.float32), "gain"))
    for index in (indices[2 * len(indices) // 3], indices[len(indices) // 3]):
        names = [*(f"{nodes[index].output[0]}_{step}" for step in range(4)), nodes[index].output[0]]
        nodes[index].output[0] = names[0]
        for step, op in enumerate(("Mul", "Mul", "Div", "Div")):
            node = onnx.helper.make_node(op, [names[step], "gain"], [names[step + 1]], names[step])
            nodes.insert(index + 1 + step, node)
    onnx.save(model, target)
    return target


def print_time(label, baseline, *arguments):
    process = run_command(NPUFLOW, *arguments)
    print(f"{label:36} {process}", flush=True)
    if baseline:
        other = run_command(baseline, *arguments)
        print(f"{'  baseline':36} {other}: {other.seconds / process.seconds:.2f} times as long (at least 2)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="the directory of export_corpus.py")
    parser.add_argument("--baseline", type=Path, help="the npuflow executable of release 0.1.0")
    parser.add_argument("--llm", type=Path, help="a Hugging Face directory, whose memory is also measured")
    parser.add_argument("--only", choices=("memory", "time"))
    arguments = parser.parse_args()
    corpus, baseline = arguments.corpus.resolve(), arguments.baseline and arguments.baseline.absolute()
    # Child processes inherit the peak memory of this one, so measure memory before loading models.
    for name in MEMORY_MODELS if arguments.only != "time" else ():
        with TemporaryDirectory() as directory:
            print_memory(name, path := corpus / f"{name}.onnx", save_inputs(path, Path(directory)))
    if arguments.llm and arguments.only != "time":
        with TemporaryDirectory() as directory:
            np.save(
                ids := Path(directory, "ids.npy"),
                np.random.default_rng(0).integers(1000, size=(1, TOKEN_COUNT)),
            )
            print_memory(f"--llm, {TOKEN_COUNT} tokens", arguments.llm.absolute(), ["--input", ids])
    for name in TIMED_MODELS if arguments.only != "memory" else ():
        path = corpus / f"{name}.onnx"
        with TemporaryDirectory() as directory:
            flags = save_inputs(path, Path(directory), SAMPLE_COUNT)
            print_time(f"run {name}, {SAMPLE_COUNT} samples", baseline, "run", path, *flags)
        with TemporaryDirectory() as directory:
            model = save_overflowing_model(path, Path(directory, "model.onnx"))
            print_time(f"accuracy {name}", baseline, "accuracy", model, *save_inputs(path, Path(directory)))


if __name__ == "__main__":
    main()
