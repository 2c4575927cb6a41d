"""Compiles LLVM assembly for this CPU, with llvmlite. Numba has no fp16, and compiles far more slowly."""

import os
import threading
from collections.abc import Callable
from typing import Any

_lock = threading.Lock()  # LLVM's context is not thread-safe
_engines: dict[Callable[[], str], Any] = {}
if os.name == "posix":
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _create_engine(build_assembly: Callable[[], str]) -> Any:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if not ((features.get("f16c") and features.get("fma")) or triple.startswith(("aarch64", "arm64"))):
        return None
    llvm.check_jit_execution()
    machine = llvm.Target.from_triple(triple).create_target_machine(features=features.flatten(), jit=True)
    module, passes = llvm.parse_assembly(build_assembly()), llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


def find_function_address(build_assembly: Callable[[], str], name: str) -> int | None:
    """Return the address of function `name`. Each assembly is compiled once in a process.

    Return None if the CPU has no fp16 and FMA instructions, or if the system forbids JIT execution.
    """
    with _lock:
        if build_assembly not in _engines:
            try:
                _engines[build_assembly] = _create_engine(build_assembly)
            except OSError, RuntimeError:
                _engines[build_assembly] = None
        return _engines[build_assembly] and _engines[build_assembly].get_function_address(name)
