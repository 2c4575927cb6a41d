"""How many threads a process may compute on."""

import os

THREAD_LIMIT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def count_usable_cores() -> int:
    return os.process_cpu_count() or 1


def count_compute_threads() -> int:
    """Return the smallest of the usable cores and of the thread limits in the environment."""
    limits = (os.environ.get(name, "").partition(",")[0].strip() for name in THREAD_LIMIT_VARIABLES)
    return min([count_usable_cores(), *(int(limit) for limit in limits if limit.isdecimal() and int(limit))])
