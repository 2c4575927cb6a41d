"""The stage graph: what each stage reads and writes. `execution.runner.run_pipeline` runs it."""

from typing import Literal, NamedTuple

from ..data.options.job import Job
from ..data.options.model_directory import is_model_config
from ..data.options.parallelism import Parallelism
from ..data.vendor.reader import is_vendor_file

StageName = Literal[
    "ingest", "unplan", "lower", "weights", "tiling", "streams", "events", "taskdef", "memory", "args",
    "link", "verify", "simulate", "report", "cluster", "analysis",
]  # fmt: skip
SourceKind = Literal[
    "model", "checkpoint", "weights", "small_weights", "inputs", "keep_dtype", "modify_mixlist",
    "customize_dtypes", "fusion_switch_file", "insert_op_conf", "aipp_config",
]  # fmt: skip
OPTION_FILES: tuple[SourceKind, ...] = (
    "keep_dtype",
    "modify_mixlist",
    "customize_dtypes",
    "fusion_switch_file",
    "insert_op_conf",
    "aipp_config",
)
"""The fields of `Job` that name a file which `lower` or a later stage reads."""

ALL_FIELDS = ("*",)
BUDGET_FLAGS = ("max_streams", "max_events", "max_memory", "reserved_streams", "reserved_events")
DUMP_IR_VARIABLE = "NPUFLOW_DUMP_IR"
WEIGHT_FILE_LIST = "weight_files.json"
"""`ingest` describes each external weight file here, as a `WeightFile`. It stays in the cache."""
MAX_SMALL_WEIGHT_BYTES = 1 << 18
"""The source `small_weights` covers the external tensors up to this size. `weights` covers whole files."""
NEEDS_ALL_WEIGHTS = "needs_all_weights"
"""The only file in the artifact of a stage that declares `small_weights` but needs a larger tensor."""


class WeightFile(NamedTuple):
    minimum_size: int
    small_ranges: list[tuple[int, int]]  # the offset and size of each small tensor


class Stage(NamedTuple):
    """A stage's cache key covers its `inputs`, `job_fields`, `chip_fields` and `sources`."""

    name: StageName
    module: str  # relative to this package; has `run(context)`, and is imported only on a cache miss
    inputs: tuple[StageName, ...]  # where two of them write the same table, the later one is read
    outputs: tuple[str, ...]  # the tables that it may write
    job_fields: tuple[str, ...] = ()
    chip_fields: tuple[str, ...] = ()
    sources: tuple[SourceKind, ...] = ()  # the user's files that it reads
    debug_variable: str = ""  # while this environment variable is set, the stage bypasses the cache

    def with_all_weights(self) -> Stage:
        sources = ("weights" if kind == "small_weights" else kind for kind in self.sources)
        return self._replace(sources=tuple(sources))


# fmt: off
_INGEST = Stage(
    "ingest", "ingest.stage",
    inputs=(),
    outputs=(
        "source_graphs", "source_nodes", "source_tensors", "source_edges", "thread_scopes", "catalogues",
        "declared_counts", "source_opsets", "atc_issues", "findings",
    ),
    job_fields=("out_nodes", "rank_size"),
    sources=("model",),
)
_LANGUAGE_MODEL_INGEST = _INGEST._replace(
    module="partition.stage",
    job_fields=(
        *_INGEST.job_fields, *Parallelism._fields, "partition_rank", "quantization", "input_shape",
        "precision_mode_v2", "pure_data_type",
    ),
    chip_fields=("family",),
    sources=("model", "checkpoint", "inputs"),
)
_LOWER = Stage(
    "lower", "lower.stage",
    inputs=("ingest",),
    outputs=(
        "nodes", "edges", "tensors", "buffers", "bindings", "kernels", "recipes", "weight_recipes",
        "control_flow", "open_shapes", "aipp_inputs", "atc_issues", "findings",
    ),
    job_fields=(
        "input_shape", "executor", "precision_mode_v2", "input_fp16_nodes", "output_type", "allow_hf32",
        "quantization", "input_format", "enable_small_channel", "dim", "input_value",
        "rank_size", "topology", "hccl_op_expansion_mode", "hccl_buffsize",
    ),
    chip_fields=(
        "placement", "cube_reads_nd", "split_cores", "family", "cube_output_stages", "has_fixpipe",
        "folds_quantizer_scales", "aipp", "buffers", "saturates", "supports_shape_ranges",
    ),
    sources=("model", "small_weights", *OPTION_FILES),
    debug_variable=DUMP_IR_VARIABLE,
)
_WEIGHTS = Stage(
    "weights", "weights.stage",
    inputs=("ingest", "lower"),
    outputs=("weights", "weight_checksums", "findings"),
    job_fields=("is_weight_clip",),
    sources=("model", "weights"),
)
_TILING = Stage(
    "tiling", "tiling.stage",
    inputs=("lower",),
    outputs=("tilings", "buffers", "tiling_resources"),
    job_fields=("deterministic", "deterministic_level"),
    chip_fields=ALL_FIELDS,
)
_STREAMS = Stage(
    "streams", "streams.stage",
    inputs=("ingest", "lower", "tiling"),
    outputs=("streams", "node_streams", "findings"),
    job_fields=(
        "schedule", "executor", "enable_single_stream", "stream_max_parallel", "hcom_parallel",
        "ac_parallel_enable", "memory_priority", "multi_stream_mode", "max_streams", "reserved_streams",
    ),
    chip_fields=ALL_FIELDS,
)
_EVENTS = Stage(
    "events", "events.stage",
    inputs=("lower", "tiling", "streams"),
    outputs=("events", "issue_order", "cross_stream_accesses", "findings"),
    job_fields=("schedule", "executor", "event", "max_events", "reserved_events"),
    chip_fields=("limits",),
)
_TASKDEF = Stage(
    "taskdef", "taskdef.stage",
    inputs=("ingest", "lower", "tiling", "streams", "events"),
    outputs=("task_drafts", "args_requests", "context_drafts", "context_edges", "findings"),
    job_fields=("schedule", "executor", "event"),
    chip_fields=("ffts_plus",),
)
_MEMORY = Stage(
    "memory", "memory.stage",
    inputs=("lower", "tiling", "taskdef"),
    outputs=("buffers", "arena"),
    job_fields=("executor", "disable_reuse_memory"),
)
_ARGS = Stage(
    "args", "args.stage",
    inputs=("ingest", "lower", "tiling", "taskdef"),
    outputs=("args", "relocations"),
    chip_fields=("name",),
)
_LINK = Stage(
    "link", "link.stage",
    inputs=("lower", "tiling", "taskdef", "memory", "args"),
    outputs=("tasks", "contexts", "relocations"),
    chip_fields=("cube_cores", "vector_cores"),
)
_VERIFY = Stage(
    "verify", "verify.stage",
    inputs=("ingest", "lower", "tiling", "streams", "events", "memory", "args", "link"),
    outputs=("findings", "skipped"),
    job_fields=("deterministic", "deterministic_level", *BUDGET_FLAGS),
    chip_fields=ALL_FIELDS,
)
_SIMULATE = Stage(
    "simulate", "simulate.stage",
    inputs=(*_VERIFY.inputs, "weights"),
    outputs=(
        "outcome", "timeline", "outputs", "launches", "host_copies", "allocations", "findings", "skipped",
    ),
    job_fields=(
        *_VERIFY.job_fields, "pure_data_type", "shuffle", "outfmt", "output_batchsize_axis", "quantization",
    ),
    chip_fields=ALL_FIELDS,
    sources=("inputs", "aipp_config"),
)
_REPORT = Stage(
    "report", "report.stage",
    inputs=(
        "ingest", "lower", "tiling", "streams", "events", "taskdef", "memory", "args", "link", "weights",
        "verify", "simulate",
    ),
    outputs=("findings", "skipped"),
    job_fields=("schedule", "executor", "precision_mode_v2", "unmodelled", "rank_size"),
    chip_fields=ALL_FIELDS,
)
CLUSTER_STAGE = Stage(
    "cluster", "cluster.stage",
    inputs=_REPORT.inputs[:-1],  # of every rank in turn
    outputs=(*_SIMULATE.outputs, "collective_tasks", "rank_models", "rank_timeline", "transfers"),
    job_fields=(*_SIMULATE.job_fields, *_REPORT.job_fields, "topology", "hccl_op_expansion_mode"),
    chip_fields=ALL_FIELDS,
    sources=_SIMULATE.sources,
)

_VENDOR_GRAPH_TABLES = (
    "nodes", "edges", "tilings", "descriptions", "vendor_file", "vendor_tasks", "vendor_aicpu",
    "vendor_findings", "vendor_skipped",
)
_VENDOR_INGEST = Stage(
    "ingest", "vendor.ingest",
    inputs=(),
    outputs=(
        *_VENDOR_GRAPH_TABLES, "tensors", "buffers", "bindings", "kernels", "tiling_resources", "streams",
        "node_streams", "events", "arena", "args", "relocations", "tasks", "contexts",
    ),
    sources=("model",),
)
_UNPLAN = Stage(
    "unplan", "vendor.strip_schedule",
    inputs=("ingest",),
    outputs=_VENDOR_GRAPH_TABLES,
    chip_fields=ALL_FIELDS,
)
# fmt: on

COMPILER_STAGES = (_INGEST, _LOWER, _WEIGHTS, _TILING, _STREAMS, _EVENTS, _TASKDEF, _MEMORY, _ARGS, _LINK)
STAGES = (*COMPILER_STAGES, _VERIFY, _SIMULATE, _REPORT)

VENDOR_PLANNING_STAGES = (
    _UNPLAN,
    _STREAMS._replace(inputs=("ingest", "unplan")),
    _EVENTS._replace(inputs=("ingest", "unplan", "streams")),
    _TASKDEF._replace(inputs=("ingest", "unplan", "streams", "events")),
    _MEMORY._replace(
        module="vendor.assign_offsets",
        inputs=("ingest", "unplan", "streams", "events", "taskdef"),
        outputs=("buffers", "arena", "tasks"),
    ),
)
"""These run only for `replan`, and for a vendor file that has a static graph but no plan."""

_VENDOR_PLAN = tuple(stage.name for stage in (_VENDOR_INGEST, *VENDOR_PLANNING_STAGES))
VENDOR_STAGES = (
    _VENDOR_INGEST,
    *VENDOR_PLANNING_STAGES,
    _VERIFY._replace(module="vendor.verify", inputs=_VENDOR_PLAN),
    _SIMULATE._replace(module="vendor.simulate", inputs=_VENDOR_PLAN, sources=()),
    _REPORT._replace(inputs=(*_VENDOR_PLAN, "verify", "simulate")),
)


def is_cluster_job(job: Job) -> bool:
    """Return whether a run of `job` simulates all ranks. `run_pipeline` always compiles a single one."""
    return job.rank_size is not None and job.partition_rank is None


def list_stage_names(job: Job) -> list[StageName]:
    """Return the stages of a whole run of `job`. For a cluster, all but the last run once per rank."""
    stages = [*select_stages(job, "verify"), CLUSTER_STAGE] if is_cluster_job(job) else select_stages(job)
    return [stage.name for stage in stages]


def select_stages(job: Job, until: StageName = "report") -> list[Stage]:
    """Return the stages that `job` may need, in execution order, up to and including `until`."""
    if is_vendor_file(job.model_path):
        stages = list(VENDOR_STAGES)
    else:
        has_inputs = job.input_paths or job.pure_data_type
        stages = [stage for stage in STAGES if has_inputs or stage is not _WEIGHTS]
        if is_model_config(job.model_path):
            stages[0] = _LANGUAGE_MODEL_INGEST
    return stages[: [stage.name for stage in stages].index(until) + 1]
