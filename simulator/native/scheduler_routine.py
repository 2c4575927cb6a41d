"""Emits the functions that share the tasks of each pass between the calling thread and the workers.

The caller takes tasks from the front and the workers from the back, so that consecutive passes tend to find
their data in the same core's cache. The caller needs no worker to finish a pass.
"""

import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llvmlite import ir

from .elementwise_routine import emit_elementwise_routine
from .emitter import INT32, INT64, Emitter, Value, Variable
from .product_routine import emit_product_routine
from .records import (
    BACK_INDEX,
    CURRENT_PASS,
    CURRENT_SLOTS,
    FINISHED_COUNT,
    PRODUCT_VARIANTS,
    RANGES_SLOT,
    SCRATCH_SLOT,
    STOP_FLAG,
    UNCLAIMED_COUNT,
    Launch,
    Routine,
    SlotPass,
)

_CALLER_SPINS_PER_YIELD = 1 << 20  # about as long as the largest task
_WORKER_SPINS_PER_YIELD = 1 << 10
_WORKER_IDLE_SPINS = 1 << 22  # a few milliseconds
_FP16_NORMAL_BITS, _FP16_OVERFLOW_BITS = struct.unpack("<2i", struct.pack("<2f", 2.0**-14, 65520.0))


@contextmanager
def _emit_wait(emitter: Emitter, is_waiting: Callable[[], Value], spins_per_yield: int) -> Iterator[Value]:
    """Spin, and regularly offer the core to other threads. The block runs after each such yield."""
    spins = Variable(emitter.make_constant(0))
    with emitter.emit_while(is_waiting):
        spins.value += 1
        with emitter.emit_if((spins.value % spins_per_yield).equals(0)):
            emitter.call("SwitchToThread" if os.name == "nt" else "sched_yield", INT32)
            yield spins.value


def _emit_slot_routine(module: ir.Module, name: str) -> None:
    emitter = Emitter(module, name, 4)
    record, slots, *_ = emitter.parameters
    job = emitter.load_record(SlotPass, record)
    emitter.store(slots + job.slot * 8, emitter.load(slots + job.base_slot * 8) + job.offset)
    emitter.emit_return()


def _emit_task_dispatcher(module: ir.Module) -> None:
    routines = {"elementwise": int(Routine.ELEMENTWISE), "set_slot": int(Routine.SLOT)}
    _emit_slot_routine(module, "set_slot")
    emit_elementwise_routine(module, "elementwise")
    for index, variant in enumerate(PRODUCT_VARIANTS):
        emit_product_routine(module, f"product_{index}", variant)
        routines[f"product_{index}"] = Routine.PRODUCT + index
    emitter = Emitter(module, "run_task", 4)
    for name in emitter.emit_switch(emitter.load(emitter.parameters[0]), routines):
        emitter.call(name, INT64, *emitter.parameters)
    emitter.emit_return()


def _emit_worker(module: ir.Module) -> None:
    """`run_worker(control, registers)` runs tasks, and returns when it has been idle for some time."""
    emitter = Emitter(module, "run_worker", 2)
    control, registers = emitter.parameters
    with emitter.emit_while(lambda: control > 0):
        with (
            _emit_wait(
                emitter, lambda: emitter.load_atomic(control + UNCLAIMED_COUNT) <= 0, _WORKER_SPINS_PER_YIELD
            ) as spins,
            emitter.emit_if((spins > _WORKER_IDLE_SPINS) | (emitter.load_atomic(control + STOP_FLAG) > 0)),
        ):
            emitter.emit_return()
        with emitter.emit_if(emitter.update_atomic("sub", control + UNCLAIMED_COUNT, 1) > 0):
            task = emitter.update_atomic("sub", control + BACK_INDEX, 1) - 1
            record, slots = emitter.load(control + CURRENT_PASS), emitter.load(control + CURRENT_SLOTS)
            emitter.call("run_task", INT64, record, slots, registers, task)
            emitter.update_atomic("add", control + FINISHED_COUNT, 1)
    emitter.emit_return()


def _emit_launcher(module: ir.Module) -> None:
    """`run_launch(launch, control, registers, scratch)` returns 1 if a result leaves fp16's normal range."""
    emitter = Emitter(module, "run_launch", 4)
    address, control, registers, scratch = emitter.parameters
    launch, zero = emitter.load_record(Launch, address), emitter.make_constant(0)
    emitter.store(launch.slots + SCRATCH_SLOT * 8, scratch)
    ranges = emitter.load(launch.slots + RANGES_SLOT * 8)
    with emitter.emit_loop(0, launch.range_count) as index:
        emitter.store(ranges + index * 8, zero)
    with emitter.emit_loop(0, launch.pass_count) as index:
        record = emitter.load(launch.passes + index * 8)
        task_count, front = emitter.load(record + 8), Variable(zero)
        with emitter.emit_if(task_count.equals(1)):
            emitter.call("run_task", INT64, record, launch.slots, registers, zero)
        with emitter.emit_if(task_count > 1):
            for offset, value in (
                (BACK_INDEX, task_count),
                (CURRENT_PASS, record),
                (CURRENT_SLOTS, launch.slots),
                (FINISHED_COUNT, zero),
            ):
                emitter.store(control + offset, value)
            emitter.update_atomic("xchg", control + UNCLAIMED_COUNT, task_count)
            with emitter.emit_while(lambda: emitter.update_atomic("sub", control + UNCLAIMED_COUNT, 1) > 0):
                emitter.call("run_task", INT64, record, launch.slots, registers, front.value)
                front.value += 1
            delegated = task_count - front.value
            with _emit_wait(
                emitter,
                lambda: emitter.load_atomic(control + FINISHED_COUNT) < delegated,
                _CALLER_SPINS_PER_YIELD,
            ):
                pass
    with emitter.emit_loop(0, launch.range_count) as index:
        bits = emitter.load(ranges + index * 8)
        with emitter.emit_if((bits >= _FP16_OVERFLOW_BITS) | ((bits > 0) & (bits < _FP16_NORMAL_BITS))):
            emitter.emit_return(1)
    emitter.emit_return()


def build_assembly() -> str:
    """Return the LLVM assembly of all routines. It does not depend on the model."""
    module = ir.Module()
    _emit_task_dispatcher(module)
    _emit_worker(module)
    _emit_launcher(module)
    return str(module)
