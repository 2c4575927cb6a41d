"""Runs all benchmarks: python benchmarks/run_all.py [CORPUS]

CORPUS is the directory that `export_corpus.py` creates. Without it, the benchmarks on its models are skipped.
"""

import os
import subprocess
import sys
from pathlib import Path

# These variables restrict BLAS to older instructions, or make every process compile its imports again.
_EXCLUDED_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")


def list_commands(corpus: Path | None) -> list[list[object]]:
    def find_models(*patterns: str) -> list[Path]:
        return [path for pattern in patterns for path in sorted(corpus.glob(pattern))] if corpus else []

    commands: list[list[object]] = [
        ["command_latency", *find_models("resnet50.script.onnx")],
        ["aipp", *find_models("resnet50.script.onnx")],
        ["large_weights"],
        ["commands"],
        *([name] for name in ("large_graphs", "report", "timing_engine", "allocation", "schedules")),
        *(
            [name]
            for name in ("vendor_files", "kernel_lists", "predict", "accuracy", "batches", "node_suite")
        ),
        *([name] for name in ("kernel_accuracy", "collectives", "cluster_oracle")),
        *([name] for name in ("llm_kernels", "llm_accuracy", "llm_speed")),
        ["int8", *filter(None, [corpus])],
        ["numerics", *(["--corpus", corpus] if corpus else [])],
        ["tuning", *filter(None, [corpus])],
    ]
    if corpus:
        static_shape_models = find_models("*.script.onnx", "*.dynamo.onnx")
        commands += [["schedules", *static_shape_models], ["numerics_commands", corpus], ["corpus", corpus]]
    return commands


if __name__ == "__main__":
    environment = {name: value for name, value in os.environ.items() if name not in _EXCLUDED_VARIABLES}
    failed_names = []
    for name, *arguments in list_commands(Path(sys.argv[1]) if sys.argv[1:] else None):
        print(f"\n== {name}", flush=True)
        script = Path(__file__).with_name(f"{name}.py")
        if subprocess.run([sys.executable, script, *map(str, arguments)], env=environment).returncode:
            failed_names.append(name)
    sys.exit(f"Failed benchmarks: {', '.join(map(str, failed_names))}" if failed_names else 0)
