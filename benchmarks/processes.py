"""Measures the time and peak memory of whole processes."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import psutil

IDLE_CPU_PERCENT, IDLE_TIMEOUT_SECONDS = 15, 3
NPUFLOW = str(Path(sys.executable).with_name("npuflow"))


class ProcessMeasurement(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    stdout: str

    @property
    def json(self) -> dict[str, Any]:
        return json.loads(self.stdout)

    def __str__(self) -> str:
        return f"{self.seconds:6.2f} s ({self.cpu_seconds:.2f} s of CPU, {self.megabytes:,.0f} MB)"


def measure_process(
    *command: object, directory: Path, exit_codes: tuple[int, ...] = (0,)
) -> ProcessMeasurement:
    """Run `command` in `directory`, with NPUFLOW_HOME inside it. Exit unless its code is in `exit_codes`."""
    environment = os.environ | {"NPUFLOW_HOME": str(directory / "home")}
    with TemporaryFile("w+") as stdout_file:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), cwd=directory, env=environment, stdout=stdout_file
        )
        _, wait_status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start_time, os.waitstatus_to_exitcode(wait_status)
        stdout_file.seek(0)
        if process.returncode not in exit_codes:
            raise SystemExit(
                f"{command} exited with code {process.returncode}:\n{stdout_file.read()[-2000:]}"
            )
        return ProcessMeasurement(
            seconds=seconds,
            cpu_seconds=usage.ru_utime + usage.ru_stime,
            megabytes=usage.ru_maxrss / 1024,
            stdout=stdout_file.read(),
        )


def select_median(runs: list[ProcessMeasurement]) -> ProcessMeasurement:
    return statistics.median_low(runs)


class Command(NamedTuple):
    arguments: tuple[object, ...]
    directory: Path
    is_cached: bool = False
    uses_server: bool = False
    exit_codes: tuple[int, ...] = (0,)


def _wait_until_idle() -> None:
    """A Prefect server saves the events of a run after that run has ended."""
    deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS
    while psutil.cpu_percent(0.2) > IDLE_CPU_PERCENT and time.monotonic() < deadline:
        pass


def measure_command(command: Command) -> ProcessMeasurement:
    if not command.is_cached:
        shutil.rmtree(command.directory / "home" / "cache", ignore_errors=True)
    measurement = measure_process(
        *command.arguments, directory=command.directory, exit_codes=command.exit_codes
    )
    shutil.rmtree(command.directory / "npuflow-runs", ignore_errors=True)
    if command.uses_server:
        _wait_until_idle()
    return measurement


def measure_interleaved(commands: dict[str, Command], repeats: int) -> dict[str, ProcessMeasurement]:
    """Run all commands in turn, `repeats` times. Print and return the fastest run of each."""
    rounds = [{name: measure_command(command) for name, command in commands.items()} for _ in range(repeats)]
    fastest_runs = {name: min(runs[name] for runs in rounds) for name in commands}
    for name, measurement in fastest_runs.items():
        print(f"{name:48}{measurement}", flush=True)
    return fastest_runs
