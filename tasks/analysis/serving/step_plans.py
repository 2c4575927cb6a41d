"""Compiles step shapes through the pipeline, and reads their kernel times and their memory.

Each distinct block is compiled once per shape, for one rank. All of them are joined in one graph that runs on
one stream, so that the fixed cost of the pipeline is paid once.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ....data.chips.profiles import Chip
from ....data.errors import ErrorCode
from ....data.options.job import Job
from ....data.options.llm import LlmJob, select_expansion_mode
from ....data.storage.store import Store, compute_digest
from ....data.tables.base import Tables
from ....data.tables.findings import Finding
from ....data.tables.graph import Buffer
from ....data.tables.program import Arena
from ....data.tables.results import Span
from ...execution.runner import run_pipeline
from ...ingest.frontends.huggingface.graph import StepGraph, format_graph_file, merge_graphs
from ...ingest.frontends.huggingface.step import Block, RequestGroup
from ...partition.deployment import ShardedModel
from ...pipeline import StageName
from .step_times import KernelTime, StageTimes
from .workload import Workload

_GRAPH_FILE = "steps.json"
_SMALLEST_CHUNK = 16
_LINEAR_TOKENS = 2048  # from here, the matrix products take a time that is linear in the tokens
_CONTEXT_RATIO = 8  # between two compiled context lengths
_MAX_CACHED_TOKENS = 1 << 24  # in one compiled step; no device holds more
_LIVE_HIDDEN_STATES = 4  # outside a layer: the embeddings, its two inputs, and the output of the attention
_HIDDEN_ELEMENT_BYTES = 2
# The joined graph has the weights and the caches of every shape.
_UNLIMITED_MEMORY_GIB = 1 << 20


class BlockShape(NamedTuple):
    block: Block
    shape: RequestGroup
    stage: int = 0


def _list_sizes(first: int, last: int, ratio: int) -> list[int]:
    """Return `first`, its multiples by powers of `ratio` below `last`, and `last`."""
    sizes = []
    while first < last:
        sizes.append(first)
        first *= ratio
    return [*sizes, last]


def _iterate_layer_shapes(job: LlmJob, workload: Workload) -> Iterator[RequestGroup]:
    budget = max(job.max_num_batched_tokens, 2)
    contexts = _list_sizes(workload.shortest_prompt, workload.longest_request, _CONTEXT_RATIO)
    for context in contexts:
        request_limit = min(job.max_num_seqs, budget, _MAX_CACHED_TOKENS // context)
        for request_count in _list_sizes(1, request_limit, 2 if context == contexts[0] else 4):
            yield RequestGroup(request_count, 1, context)
    longest_chunk = min(budget, max(workload.longest_prompt, _LINEAR_TOKENS))
    for token_count in {*_list_sizes(_SMALLEST_CHUNK, longest_chunk, 2), budget}:
        yield RequestGroup(1, token_count, 0)
    longest_prompt = max(workload.longest_prompt, _SMALLEST_CHUNK)
    for context in _list_sizes(min(2 * _LINEAR_TOKENS, longest_prompt), longest_prompt, _CONTEXT_RATIO):
        for token_count in _list_sizes(_SMALLEST_CHUNK, max(2, min(budget, longest_prompt)), 16):
            yield RequestGroup(1, token_count, context)


def _list_block_shapes(block: Block, job: LlmJob, workload: Workload) -> list[RequestGroup]:
    if block.layer:
        return sorted(_iterate_layer_shapes(job, workload))
    if block.kind == "head":
        return [RequestGroup(request_count, 1) for request_count in _list_sizes(1, job.max_num_seqs, 4)]
    return [RequestGroup(1, token_count) for token_count in _list_sizes(1, job.max_num_batched_tokens, 64)]


class StepCompiler:
    """`errors` collects what the verifier and the simulator find in the plans."""

    def __init__(self, model: ShardedModel, job: LlmJob, chip: Chip, store: Store) -> None:
        self.model, self._job, self._store, self.errors = model, job, store, list[Finding]()
        # An engine launches the operator library's kernels, as in a profiler's export, and not ATC's.
        self._chip = chip.model_copy(update={"memory_gib": _UNLIMITED_MEMORY_GIB, "kernel_timing": "task"})
        self.stage_blocks = list(map(model.list_blocks, range(model.parallelism.pipeline_parallel_size)))

    def _compile_graph(self, graph: StepGraph, until: StageName) -> Tables:
        text, store = format_graph_file(graph), self._store
        key = compute_digest(text)

        def write_graph(directory: Path) -> None:
            (directory / _GRAPH_FILE).write_text(text, "utf-8")

        if not store.find_artifact("steps", key):
            store.publish_artifact("steps", key, write_graph)
        job = Job(
            model=store.get_directory("steps", key) / _GRAPH_FILE,
            precision_mode_v2="origin",
            enable_single_stream=True,
            rank_size=_count_ranks(graph),
            topology=self._job.topology,
            hccl_op_expansion_mode=select_expansion_mode(self._job, self._chip.family),
        )
        return run_pipeline(job, store, until=until, chip=self._chip).tables

    def _build_graphs(self, entries: Iterable[BlockShape]) -> list[StepGraph]:
        return [
            self.model.build_block_graph(block, (shape,), stage, prefix=f"{index}/")
            for index, (block, shape, stage) in enumerate(entries)
        ]

    def time_blocks(self, entries: Sequence[BlockShape]) -> list[list[KernelTime]]:
        """Return the kernels of each entry. A kernel's time includes the gap before it."""
        graph = merge_graphs(self._build_graphs(entries))
        tables = self._compile_graph(graph, "simulate")
        self.errors += [
            finding
            for finding in tables.collect_rows(Finding)
            if finding.severity == "error" and finding.code != ErrorCode.TOO_MANY_TASKS
        ]
        sequence_nodes = {node.name for node in graph.nodes if "context_lengths" in node.attributes}
        spans = sorted((span for span in tables.read_rows(Span) if span.op), key=lambda span: span.start_us)
        kernels, end_us = [list[KernelTime]() for _ in entries], spans[0].start_us if spans else 0.0
        for span in spans:
            is_collective = span.unit == "HCCL"
            bound = "link" if is_collective else span.bound
            kernel = KernelTime(span.end_us - end_us, bound, span.name in sequence_nodes, is_collective)
            kernels[int(span.name.partition("/")[0])].append(kernel)
            end_us = span.end_us
        return kernels

    def _time_shapes(self, entries: Sequence[BlockShape]) -> Mapping[int, dict[Block, dict]]:
        stage_times = defaultdict(lambda: defaultdict(dict))
        for (block, shape, stage), kernels in zip(
            entries, self.time_blocks(entries) if entries else (), strict=True
        ):
            stage_times[stage][block][shape] = kernels
        return stage_times

    def time_stages(self, workload: Workload) -> list[StageTimes]:
        """Only the transfers are compiled per stage. They are a plan of their own, so that deployments
        which differ only in their stages share the other plan."""
        blocks = dict.fromkeys(block for blocks in self.stage_blocks for block, _ in blocks)
        shapes = {block: _list_block_shapes(block, self._job, workload) for block in blocks}
        shared_times = self._time_shapes(
            [BlockShape(block, shape) for block in blocks if block.kind != "send" for shape in shapes[block]]
        )[0]
        transfer_times = self._time_shapes(
            [
                BlockShape(block, shape, stage)
                for stage, blocks in enumerate(self.stage_blocks)
                for block, _ in blocks
                if block.kind == "send"
                for shape in shapes[block]
            ]
        )
        return [
            StageTimes(blocks, shared_times | transfer_times[stage])
            for stage, blocks in enumerate(self.stage_blocks)
        ]

    def measure_activation_bytes(self) -> int:
        """Return the peak of a step that has the whole token budget, as vLLM's profiling run measures it."""
        token_count = self._job.max_num_batched_tokens
        blocks = dict.fromkeys(block for blocks in self.stage_blocks for block, _ in blocks if block.layer)
        graph = merge_graphs(
            self._build_graphs(BlockShape(block, RequestGroup(1, token_count)) for block in blocks)
        )
        tables = self._compile_graph(graph, "memory")
        # The inputs and outputs of the blocks are caches and hidden states, which are counted separately.
        boundary_bytes = sum(row.size for row in tables.read_rows(Buffer) if row.space in ("input", "output"))
        state_bytes = (
            _LIVE_HIDDEN_STATES * token_count * self.model.config.hidden_size * _HIDDEN_ELEMENT_BYTES
        )
        return max(0, tables.read_rows(Arena)[0].size - boundary_bytes) + state_bytes


def _count_ranks(graph: StepGraph) -> int:
    """Return the ranks that the collectives name. The plan does not depend on any other rank."""
    return 1 + max(max(node.attributes.get("group_ranks", [0])) for node in graph.nodes)
