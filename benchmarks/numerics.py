"""Compares the time of numerics with ONNX Runtime, both on all cores.

The graphs are those in NPUFLOW_REFERENCE_DATA, sorted by name. Those at even indices were used to develop the
numerics, and those at odd indices are the default here. Each time is the minimum wall time of several
alternating runs of a prepared model.
"""

import argparse
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import onnx
import onnxruntime
from random_networks import RECURRENT_NETWORKS, build_network, list_network_names

from npuflow.data.process.threads import count_compute_threads
from npuflow.flows import backend

CONFIGURATIONS = {
    "fp16": {"precision_mode_v2": "fp16"},
    "origin": {"precision_mode_v2": "origin"},
    "310P3 fp16": {"precision_mode_v2": "fp16", "soc_version": "Ascend310P3"},
}
CORPUS_MODELS = ("gpt2_decode.script",)
MAX_ROUND_COUNT, MAX_SECONDS = 3, 2.0  # no round starts after this time
MIN_ROUND_SECONDS = 0.1
PAUSE_SECONDS = 0.05  # in this time, the threads of the previous call stop spinning


def measure_round(call):
    time.sleep(PAUSE_SECONDS)
    durations = []
    while sum(durations) < MIN_ROUND_SECONDS:
        start_time = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def compute_distance(actual, expected):
    """Return the relative Euclidean distance of the sorted values, because detectors can reorder ties."""
    actual, expected = (np.sort(array, None).astype(np.float64) for array in (actual, expected))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def measure_ratios(name, model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = count_compute_threads(), 3
    calls = [partial(onnxruntime.InferenceSession(model.SerializeToString(), options).run, None, inputs)]
    calls += [partial(backend.prepare(model, **job).run, inputs) for job in CONFIGURATIONS.values()]
    expected, *outputs = (call()[0] for call in calls)
    rounds, deadline = [], time.perf_counter() + MAX_SECONDS
    while len(rounds) < MAX_ROUND_COUNT and time.perf_counter() < deadline:
        rounds.append(list(map(measure_round, calls)))
    reference, *seconds = np.min(rounds, 0)
    ratios = {label: value / reference for label, value in zip(CONFIGURATIONS, seconds, strict=True)}
    cells = (
        f"{label} {ratio:.2f} (distance {compute_distance(output, expected):.0e})"
        for (label, ratio), output in zip(ratios.items(), outputs, strict=True)
    )
    print(f"{name[-44:]:44} {reference * 1e3:7.1f} ms; {'; '.join(cells)}", flush=True)
    return ratios


def iterate_models(names, corpus):
    for name in names:
        yield name, *build_network(name)
    for name in CORPUS_MODELS if corpus else ():
        yield name, onnx.load(corpus / f"{name}.onnx"), dict(np.load(corpus / f"{name}.npz"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="default: the graphs at odd indices, an LSTM and a GRU")
    parser.add_argument("--corpus", type=Path, help="the directory of export_corpus.py; adds an LLM step")
    arguments, ratios = parser.parse_args(), defaultdict(list)
    names = arguments.names or [*list_network_names()[1::2], *RECURRENT_NETWORKS]
    print(f"ONNX Runtime's time on {count_compute_threads()} threads, and npuflow's ratios to it")
    for model in iterate_models(names, arguments.corpus):
        for label, ratio in measure_ratios(*model).items():
            ratios[label].append(ratio)
    for label, values in ratios.items():
        mean, worst = geometric_mean(values), max(values)
        print(f"{label}: geometric mean {mean:.2f} (at most 2), worst {worst:.2f} (at most 4)")


if __name__ == "__main__":
    main()
