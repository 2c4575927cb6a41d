"""Fits the link model on every second message size of the A2 measurements, and tests it on the other sizes.

It prints the fitted values, which data/chips/topologies.toml holds rounded, and the errors of that file.
"""

import csv
import json
import os
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow.parquet as pq
from scipy.optimize import least_squares

from npuflow.data.chips.profiles import load_chip
from npuflow.data.chips.topologies import ExpansionCosts, Link, load_topologies
from npuflow.data.layouts.collectives import WORLD_GROUP, Collective, Communicator
from npuflow.simulator.ops.hccl.cost import CollectiveTiming, estimate_collective_cost

REFERENCE_DIRECTORY = Path(os.environ.get("NPUFLOW_REFERENCE_DATA", Path(__file__).parents[2] / "shared"))
KINDS = ("AllGather", "AllReduce", "AllToAll", "ReduceScatter")
BUFFER_BYTES = 400 << 20


def create_collective(kind: str, rank_count: int, size: int, topology: str) -> Collective:
    """`size` is the bytes of the whole buffer."""
    expansion_mode = load_topologies()[topology].expansion_modes[0]
    communicator = Communicator(WORLD_GROUP, tuple(range(rank_count)), topology, expansion_mode, BUFFER_BYTES)
    return Collective(kind, communicator, "float16", size // 2 // (rank_count if kind == "AllGather" else 1))


def read_a2_samples(directory: Path) -> tuple[list, list]:
    """Return the pairs of collective and time to fit on, and those that are left out."""
    rows = list(csv.DictReader((directory / "llm" / "collectives.csv").read_text("utf-8").splitlines()))
    fitted_sizes = sorted({int(row["bytes"]) for row in rows})[::2]
    samples = [], []
    for row in rows:
        if row["time_us"]:
            kind, size = row["op"].title().replace("_", ""), int(row["bytes"])
            collective = create_collective(kind, int(row["rank_count"]), size, "a2_mesh")
            samples[size not in fitted_sizes].append((collective, float(row["time_us"])))
    return samples


def read_a3_samples(directory: Path) -> list:
    table = pq.read_table(directory / "measurements" / "kernels.parquet").to_pylist()
    samples = []
    for row in (row for row in table if row["source"] == "a3-hccl-bench"):
        attrs, name = json.loads(row["attributes"]), row["op_type"].removeprefix("hcom_")
        kind, rank_count = name[0].upper() + name[1:], attrs["ranks"]
        size = attrs["message_bytes"] * (1 if kind == "AllReduce" else rank_count)
        samples.append((create_collective(kind, rank_count, size, "a3_supernode"), row["median_us"]))
    return samples


def compute_errors(samples: list, chip_name: str) -> list[float]:
    chip = load_chip(chip_name)
    return [abs(estimate_collective_cost(sample, chip).total_us / time_us - 1) for sample, time_us in samples]


def fit_host_mode(samples: list) -> tuple[Link, ExpansionCosts]:
    chip, topologies = load_chip("Ascend910B3"), load_topologies()
    shipped = topologies["a2_mesh"]

    def create_link(values: np.ndarray) -> Link:
        return shipped.links[0]._replace(
            gbps=values[0], efficiency=dict(zip(KINDS[2:], values[1:3], strict=True))
        )

    def create_costs(values: np.ndarray) -> ExpansionCosts:
        return ExpansionCosts(*values[3:6], dict(zip(KINDS, values[6:], strict=True)))

    def compute_residuals(values: np.ndarray) -> list[float]:
        topologies["a2_mesh"] = shipped._replace(links=(create_link(values),))
        costs = create_costs(values)
        timings = (CollectiveTiming(sample, chip.family, chip.memory_gbps, costs) for sample, _ in samples)
        return [
            np.log((chip.overheads.kernel + timing.total_us) / time_us)
            for timing, (_, time_us) in zip(timings, samples, strict=True)
        ]

    values = least_squares(
        compute_residuals, [20, 1, 1, 10, 3, 40, 12, 12, 12, 12], loss="soft_l1", f_scale=0.02
    ).x
    topologies["a2_mesh"] = shipped
    return create_link(values.round(2).tolist()), create_costs(values.round(2).tolist())


def print_errors(label: str, errors: list[float]) -> None:
    print(
        f"{label}: {len(errors)} rows, median {median(errors):.1%}, 90% below {np.quantile(errors, 0.9):.1%}"
    )


def main() -> None:
    if not (REFERENCE_DIRECTORY / "llm").is_dir():
        print("Skipped: NPUFLOW_REFERENCE_DATA has no llm directory.")
        return
    fitted_samples, left_out_samples = read_a2_samples(REFERENCE_DIRECTORY)
    print("Fitted:", fit_host_mode(fitted_samples))
    print_errors("A2, fitted sizes", compute_errors(fitted_samples, "Ascend910B3"))
    print_errors("A2, left-out sizes", compute_errors(left_out_samples, "Ascend910B3"))
    for kind in KINDS:
        samples = [pair for pair in left_out_samples if pair[0].kind == kind]
        print_errors(f"  {kind}", compute_errors(samples, "Ascend910B3"))
    print_errors("A3, in sample", compute_errors(read_a3_samples(REFERENCE_DIRECTORY), "Ascend910_9391"))


if __name__ == "__main__":
    main()
