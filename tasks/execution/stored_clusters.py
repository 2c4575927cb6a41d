"""Inspects, verifies and simulates the run directory of a cluster, which may be edited."""

from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from ...data.errors import ErrorCode, InvalidInputError
from ...data.options.rank_inputs import assign_input_paths
from ...data.process.gc_control import disable_gc
from ...data.results import ORDERING_CHECK, PlanResult, ReportedFinding, RunResult
from ...data.storage.run_directory import (
    RANKS,
    Manifest,
    check_output_directory,
    get_rank_prefix,
    group_rank_files,
    write_run,
)
from ...data.storage.store import hash_directory
from ...data.tables.base import Tables, TableWriter, get_table_name
from ...data.tables.cluster import CollectiveTask, RankModel
from ...data.tables.findings import Skipped
from ...data.tables.graph import Binding
from ..report.checks import assess_plan
from ..report.page.run_page import render_run_page
from ..report.summary import compute_plan_figures
from ..stage import StageContext
from .clusters import label_models
from .stored_runs import RunOverview, StoredRun

if TYPE_CHECKING:
    from ..cluster.plans import RankPlan


def is_cluster_run(manifest: Manifest) -> bool:
    return f"tables/{get_table_name(CollectiveTask)}.parquet" in manifest.files


def _select_rank_digests(digests: dict[str, str], rank: int) -> dict[str, str]:
    if not rank:
        return {name: digest for name, digest in digests.items() if not name.startswith(f"{RANKS}/")}
    prefix = get_rank_prefix(rank)
    return {name.removeprefix(prefix): digest for name, digest in digests.items() if name.startswith(prefix)}


class StoredCluster(StoredRun):
    """Its `tables` are those of rank 0, and those of the whole cluster."""

    def __init__(self, directory: Path, manifest: Manifest | None = None, **options: Any) -> None:
        super().__init__(directory, manifest, **options)
        self._options = options

    @cached_property
    def ranks(self) -> list[StoredRun]:
        runs = []
        for rank in range(self.job.rank_size or 1):
            digests = {
                name: _select_rank_digests(getattr(self.manifest, name), rank)
                for name in ("files", "compiled_digests")
            }
            manifest = self.manifest.model_copy(update=digests)
            if not is_cluster_run(manifest):
                message = f"The manifest of {self.directory} lists no plan for rank {rank}. Run again."
                raise InvalidInputError(ErrorCode.NOT_A_RUN, message)
            runs.append(StoredRun(self.directory / get_rank_prefix(rank), manifest, **self._options))
        return runs

    def get_overview(self) -> RunOverview:
        """The plan's figures are the largest of any rank."""
        from ..cluster.summary import merge_plan_figures

        figures = merge_plan_figures(self._list_plan_figures())
        return super().get_overview().replace(**figures.get_fields())

    def _list_plan_figures(self) -> list[PlanResult]:
        return [compute_plan_figures(run.plan.tables, self.job, self.chip) for run in self.ranks]

    @property
    def _is_loadable(self) -> bool:
        return not any(run.plan.load_errors or run.plan.kernel_errors for run in self.ranks)

    def _verify_ranks(self) -> tuple[list[RankPlan], tuple[list[ReportedFinding], list[Skipped]]]:
        from ..cluster.plans import RankPlan
        from ..cluster.stage import verify_cluster

        plans = [
            RankPlan(run.plan.tables, run.plan.tables.read_rows(CollectiveTask), *run.run_verifier(None))
            for run in self.ranks
        ]
        if not self._is_loadable:
            return plans, ([], [Skipped(ORDERING_CHECK, "The program of a rank cannot be loaded.")])
        has_one_model = not any(plans[0].tables.read_column(RankModel, "first_rank"))
        return plans, verify_cluster(plans, self.job, self.chip, has_one_model)

    @disable_gc()
    def verify_plan(self) -> PlanResult:
        from ..cluster.summary import merge_findings, merge_plan_figures

        plans, (findings, skipped) = self._verify_ranks()
        result = merge_plan_figures(self._list_plan_figures()).extend(
            [*merge_findings([plan.findings for plan in plans]), *findings],
            [*(entry for plan in plans for entry in plan.skipped), *skipped],
        )
        return assess_plan(result, self.job)

    def _distribute_inputs(self) -> None:
        """Give each rank's job its own files of --input."""
        bindings = [run.plan.tables.read_rows(Binding) for run in self.ranks]
        names = [[row.name for row in rows if row.direction == "input"] for rows in bindings]
        for run, paths in zip(self.ranks, assign_input_paths(self.job.input_paths, names), strict=True):
            run.job = run.job.model_copy(update={"input": ",".join(map(str, paths)) or None})

    @disable_gc()
    def simulate_plan(self) -> RunResult:
        from ..cluster import stage
        from ..cluster.simulation import check_single_sample
        from ..simulate.inputs import Samples

        if self.job.output:
            check_output_directory(self.job.output, self.job.overwrite)
        self._distribute_inputs()
        loaded = [run.load_inputs() for run in self.ranks]
        are_stored = not (self.job.input or self.job.pure_data_type)
        source = loaded[0].source if are_stored else self.job.pure_data_type or "given"
        inputs = [
            check_single_sample(row.samples or Samples.from_arrays([], []))
            for row in loaded
            if source != "none"
        ]
        plans, verification = self._verify_ranks()
        with TemporaryDirectory() as temporary_directory:
            out = TableWriter(Path(temporary_directory))
            context, writers = (
                StageContext(self.job, self.chip, self.tables, out),
                stage.create_rank_writers(out, len(plans), source),
            )
            if self._is_loadable:
                simulation = stage.simulate_cluster(context, plans, inputs, source, writers)
            else:
                simulation = stage.skip_simulation(len(plans))
            for run, writer, findings in zip(self.ranks, writers, simulation.rank_findings, strict=True):
                findings += run.compare_outputs(Tables([writer.directory])) if are_stored else []
            result = stage.write_cluster_report(context, plans, writers, verification, simulation)
            return self._write_run(out.directory, label_models(assess_plan(result, self.job), self.job))

    def _write_run(self, result_directory: Path, result: RunResult) -> RunResult:
        files, digests = {}, {}
        groups = group_rank_files(result_directory, hash_directory(result_directory), len(self.ranks))
        for rank, (run, result_files) in enumerate(zip(self.ranks, groups, strict=True)):
            prefix = get_rank_prefix(rank)
            files |= {prefix + name: path for name, path in run.plan.list_files(result_files).items()}
            digests |= {
                prefix + name: digest
                for name, digest in run.plan.compiled_digests.items()
                if name not in result_files
            }
        page = render_run_page(result, self.job.model_path.name, files)
        return write_run(
            self.job, self.chip, files, result, page, f"{self.directory.resolve().name}-simulated", digests
        )
