"""`npuflow compare`: the kernels of a plan against those of a profiler capture."""
