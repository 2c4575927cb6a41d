"""Runs launches on the calling thread and on the worker threads of this process."""

import atexit
import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache

import numpy as np

from ...data.process.jit import find_function_address
from ...data.process.threads import count_compute_threads
from .records import CONTROL_BYTES, REGISTER_BYTES, REGISTER_COUNT, STOP_FLAG, VECTOR_BYTES

_MAX_THREADS = 16  # more would mostly wait, because the tasks of a pass share one counter


def allocate_bytes(size: int) -> np.ndarray:
    """Return zeros that are aligned to a vector. A vector can be loaded from any of their addresses."""
    data = np.zeros(size + 2 * VECTOR_BYTES, np.uint8)
    start = -data.ctypes.data % VECTOR_BYTES
    return data[start : start + size]


def _build_assembly() -> str:
    from .scheduler_routine import build_assembly

    return build_assembly()


@cache
def _load_function(name: str, parameter_count: int) -> Callable[..., int]:
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * parameter_count)
    return signature(find_function_address(_build_assembly, name) or 0)


def is_supported() -> bool:
    """Return whether the routines can run on this machine. The first call compiles them."""
    return bool(_load_function("run_launch", 4))


class _WorkerPool:
    """A worker exits when it is idle, so no thread remains between runs. `lock` admits one caller."""

    def __init__(self) -> None:
        self.lock, self._control = threading.Lock(), allocate_bytes(CONTROL_BYTES)
        self.control_address = self._control.ctypes.data
        worker_count = min(count_compute_threads(), _MAX_THREADS) - 1
        self.idle_registers = [allocate_bytes(REGISTER_COUNT * REGISTER_BYTES) for _ in range(worker_count)]
        self._threads: list[threading.Thread] = []
        atexit.register(self.stop_workers)

    def start_workers(self) -> None:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        for _ in range(len(self.idle_registers)):
            thread = threading.Thread(target=self._run_worker, args=(self.idle_registers.pop(),), daemon=True)
            thread.start()
            self._threads.append(thread)

    def stop_workers(self) -> None:
        """No worker may run while the interpreter frees the routines."""
        self.lock.acquire(blocking=False)  # later launches run without workers
        self._control[STOP_FLAG] = 1
        for thread in self._threads:
            thread.join()

    def _run_worker(self, registers: np.ndarray) -> None:
        _load_function("run_worker", 2)(self.control_address, registers.ctypes.data)
        self.idle_registers.append(registers)


@cache
def _get_worker_pool() -> _WorkerPool:
    return _WorkerPool()


if os.name == "posix":
    os.register_at_fork(after_in_child=_get_worker_pool.cache_clear)


class Executor:
    """Owns the scratch memory of a sequence of launches. One thread may use it at a time."""

    def __init__(self) -> None:
        self._private = allocate_bytes(CONTROL_BYTES + REGISTER_COUNT * REGISTER_BYTES)
        self._control_address = self._private.ctypes.data
        self._scratch, self._scratch_address = allocate_bytes(0), 0

    def reserve_scratch(self, size: int) -> None:
        if size > len(self._scratch):
            self._scratch = allocate_bytes(size)
            self._scratch_address = self._scratch.ctypes.data

    def read_scratch(self, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Return a copy of the dense array that starts at element `offset`."""
        return np.ndarray(shape, dtype, self._scratch, offset * dtype.itemsize).copy()

    def run_launch(self, address: int) -> bool:
        """Run the `Launch` at `address`. Return whether all of its fp16 results are in the normal range."""
        pool, run = _get_worker_pool(), _load_function("run_launch", 4)
        registers = self._control_address + CONTROL_BYTES
        if not pool.lock.acquire(blocking=False):
            return not run(address, self._control_address, registers, self._scratch_address)
        try:
            if pool.idle_registers:
                pool.start_workers()
            return not run(address, pool.control_address, registers, self._scratch_address)
        finally:
            pool.lock.release()
