"""Runs a command with injected faults, and prints the exit codes as JSON.

Usage: python -m support.fault_injection SCENARIO ARGUMENT...

Each command runs in a fork of this process, so it can receive SIGKILL and needs no time for imports.
"""

import asyncio
import json
import os
import shutil
import signal
import sys
import time
from contextlib import redirect_stdout, suppress
from importlib import import_module
from itertools import count
from pathlib import Path
from unittest.mock import patch

from npuflow.data.storage.home import get_home_directory
from npuflow.flows.cli import execute_command
from npuflow.flows.server.state import get_host_directory
from npuflow.tasks.pipeline import STAGES

STAGE_MODULES = {stage.name: import_module(f"npuflow.tasks.{stage.module}") for stage in STAGES}


def fork_command(arguments, prepare=lambda: None):
    if pid := os.fork():
        return pid
    try:
        os.dup2(2, 1)
        prepare()
        exit_code = execute_command(arguments)
        sys.stdout.flush()
        os._exit(exit_code)
    finally:
        os._exit(99)


def wait_for_exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def inject_after(owner, name, fault, call_count=1):
    """Return a function that patches `owner.name` to call `fault` after call number `call_count`."""
    original_function, call_counter = getattr(owner, name), count(1)

    def call_with_fault(*arguments):
        result = original_function(*arguments)
        if next(call_counter) == call_count:
            fault()
        return result

    return lambda: setattr(owner, name, call_with_fault)


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_at_every_step(arguments):
    """Kill the command after each stage has written its files, then at each step of replacing a run."""
    # A run in this process, with its own cache, performs the imports that each fork would repeat.
    with patch.dict(os.environ, NPUFLOW_HOME="warm-up"), redirect_stdout(sys.stderr):
        execute_command([*arguments, "--output", "warm-up/run"])
    exit_codes = {
        name: wait_for_exit_code(fork_command(arguments, inject_after(module, "run", kill_process)))
        for name, module in STAGE_MODULES.items()
    }
    exit_codes["copying"] = wait_for_exit_code(
        fork_command(arguments, inject_after(shutil, "copyfile", kill_process, 5))
    )
    exit_codes["finished"], replacement_results = wait_for_exit_code(fork_command(arguments)), []
    other_arguments = [*arguments, "--schedule", "ffts", "--precision_mode_v2", "origin", "--overwrite"]
    assert wait_for_exit_code(fork_command(other_arguments)) == 0
    shutil.copytree(run_directory := arguments[-1], "other-run")
    while 0 not in replacement_results:
        shutil.rmtree(run_directory)
        shutil.copytree("other-run", run_directory, copy_function=os.link)
        inject_kill = inject_after(shutil, "move", kill_process, len(replacement_results) // 2 + 1)
        killed_exit_code = wait_for_exit_code(fork_command([*arguments, "--overwrite"], inject_kill))
        replacement_results += [killed_exit_code, wait_for_exit_code(fork_command(arguments)) or "repaired"]
    return exit_codes | {"replacing": replacement_results}


def fill_disk(arguments):
    """Fill the disk, then double the free space until the command succeeds."""
    filler_path, exit_codes, free_bytes = get_home_directory().parent / "ballast", [], 0
    while 0 not in exit_codes:
        filler_path.unlink(missing_ok=True)
        filler_path.write_bytes(bytes(max(0, shutil.disk_usage(filler_path.parent).free - free_bytes)))
        exit_codes.append(wait_for_exit_code(fork_command(arguments)))
        free_bytes = 2 * free_bytes or 8192
    shutil.copytree(arguments[-1], "rescued")
    return exit_codes


def import_flow_modules():
    """Import what each fork would import again: the flow, and what Prefect imports during a flow run."""
    for name in ("npuflow.flows.run", "prefect.flow_engine", "prefect.task_engine", "fastapi", "httpcore"):
        import_module(name)


def run_concurrently(arguments):
    import_flow_modules()
    return list(
        map(wait_for_exit_code, [fork_command([*arguments, "--output", f"run{index}"]) for index in range(8)])
    )


def kill_and_stop_server(arguments):
    """Kill the private server during one run, and stop it during the next run."""
    import_flow_modules()
    runner_class = import_module("npuflow.flows.run").PrefectRunner
    state_directory = get_host_directory().select_state_directory()

    def stop_server():
        state_directory.delete_info()
        time.sleep(100)

    inject_kill = inject_after(
        runner_class, "__call__", lambda: os.kill(state_directory.read_info().pid, signal.SIGKILL), 4
    )
    exit_codes = {"killed": wait_for_exit_code(fork_command([*arguments, "--output", "killed"], inject_kill))}
    other_arguments = [*arguments, "--shuffle", "1", "--output", "stopped"]
    exit_codes["stopped"] = wait_for_exit_code(
        fork_command(other_arguments, inject_after(runner_class, "__call__", stop_server, len(STAGES) - 1))
    )
    return exit_codes | {"has_output": Path("stopped").exists()}


def run_dask_worker(arguments):
    """Run a Dask worker that cannot open files in `private`. The first worker to finish tiling is killed."""
    from distributed import Worker

    def deny_private_files(event, event_arguments):
        if event == "open" and str(event_arguments[0]).startswith(
            str(get_home_directory().parent / "private")
        ):
            raise PermissionError(f"{event_arguments[0]} is on another machine")

    def kill_first_worker():
        with suppress(FileExistsError):
            (get_home_directory().parent / "killed").touch(exist_ok=False)
            kill_process()

    async def run_worker():
        async with Worker(
            arguments[0], nthreads=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as worker:
            await worker.finished()

    sys.addaudithook(deny_private_files)
    inject_after(STAGE_MODULES["tiling"], "run", kill_first_worker)()
    asyncio.run(run_worker())


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2:])))
