"""Executes a program once per combination of branches. A loop runs at most two iterations."""

from collections import Counter
from collections.abc import Iterator, Sequence
from random import Random

from ...data.errors import DeviceFaultError, ErrorCode
from ...data.tables.findings import Skipped
from ...simulator.device.operations import Switch
from ...simulator.device.trace import Driver, ExecutionTrace, TaskLocation
from ...simulator.host.runtime import Runtime

MAX_LOOP_ITERATIONS = 2
MAX_PATHS = 1024
MAX_TOTAL_STEPS = 400_000  # over all paths
_MIN_PATHS = 16
_MAX_SWITCH_VISITS = 64  # exceeded only by a switch in a loop with no exit


class _BranchDriver(Driver):
    """Takes the branches in `prefix` and then branch 0, or with `rng`, a random least-taken branch."""

    def __init__(
        self, prefix: list[int], rng: Random | None, taken_counts: dict[TaskLocation, list[int]]
    ) -> None:
        self.prefix, self.rng, self.taken_counts = prefix, rng, taken_counts
        self.decisions: list[tuple[int, int]] = []  # each chosen branch, with the branch count
        self._visit_counts: Counter[TaskLocation] = Counter()
        self._iteration_counts: Counter[TaskLocation] = Counter()

    def choose_branch(self, location: TaskLocation, switch: Switch, addresses: Sequence[int]) -> int:
        self._visit_counts[location] += 1
        if self._visit_counts[location] > _MAX_SWITCH_VISITS:
            raise DeviceFaultError(ErrorCode.HANG, "none of its branches exits its loop")
        counts = self.taken_counts.setdefault(location, [0] * switch.branch_count)
        if switch.may_loop and self._iteration_counts[location] == MAX_LOOP_ITERATIONS:
            counts[1] += 1
            return 1
        if self.rng:
            lowest_count = min(counts)
            choice = self.rng.choice([index for index, count in enumerate(counts) if count == lowest_count])
        else:
            choice = self.prefix[len(self.decisions)] if len(self.decisions) < len(self.prefix) else 0
        counts[choice] += 1
        self.decisions.append((choice, switch.branch_count))
        if choice == 0:
            self._iteration_counts[location] += 1
        return choice

    def compute_next_prefix(self) -> list[int] | None:
        """Return the prefix of the next path in depth-first order, or None after the last path."""
        for index, (choice, branch_count) in reversed(list(enumerate(self.decisions))):
            if choice + 1 < branch_count:
                return [*(earlier_choice for earlier_choice, _ in self.decisions[:index]), choice + 1]
        return None


class PathExplorer:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.skipped: list[Skipped] = []
        self._taken_counts: dict[TaskLocation, list[int]] = {}  # by switch, how often each branch was taken

    def _count_untaken_branches(self) -> int:
        return sum(counts.count(0) for counts in self._taken_counts.values())

    def __iter__(self) -> Iterator[ExecutionTrace]:
        prefix: list[int] | None = []
        path_count, budget = 0, MAX_PATHS
        while prefix is not None and path_count < budget:
            driver = _BranchDriver(prefix, None, self._taken_counts)
            trace = self.runtime.trace_program(driver)
            yield trace
            if not trace.is_complete:
                self.skipped.append(
                    Skipped("ordering and memory", "Tasks after the hang or fault were not checked.")
                )
                return
            path_count, prefix = path_count + 1, driver.compute_next_prefix()
            budget = min(budget, max(_MIN_PATHS, MAX_TOTAL_STEPS // len(trace.steps)))
        if prefix is not None:
            rng, sample_count, min_sample_count = Random(0), 0, max(_MIN_PATHS, budget // 4)
            while sample_count < min_sample_count or (
                sample_count < MAX_PATHS and self._count_untaken_branches()
            ):
                yield self.runtime.run_program(_BranchDriver([], rng, self._taken_counts))
                sample_count += 1
            if untaken_count := self._count_untaken_branches():
                reason = f"{untaken_count:,} branches were not taken in {path_count + sample_count:,} paths."
                self.skipped.append(Skipped("ordering and memory", reason))
            reason = f"Too many paths: {path_count:,} were checked in order and {sample_count:,} at random."
            self.skipped.append(Skipped("combinations of branches", reason))
