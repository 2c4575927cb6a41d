"""Compares the verifier with the brute-force oracle on mutated plans of clusters."""

import os
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

CLUSTER_COUNT, PLANS_PER_CLUSTER = 24, 100


def main() -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.cluster_mutations import compare_mutated_plans

    totals, disagreements = Counter(), []
    with TemporaryDirectory() as directory:
        os.environ["NPUFLOW_HOME"] = directory
        for seed in range(CLUSTER_COUNT):
            counts, cases = compare_mutated_plans(Path(directory), seed, PLANS_PER_CLUSTER)
            totals += counts
            disagreements += cases
    print(f"{CLUSTER_COUNT * PLANS_PER_CLUSTER:,} distinct mutated plans, {len(disagreements)} disagreements")
    print(", ".join(f"{code} {count}" for code, count in totals.most_common()))
    if disagreements:
        sys.exit(f"Seed, plan and codes: {disagreements}")


if __name__ == "__main__":
    main()
