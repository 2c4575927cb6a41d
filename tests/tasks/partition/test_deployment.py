"""Valid splits, and the graphs and memory of ranks for timing."""

import os
from collections import Counter
from math import prod
from pathlib import Path

import pytest

from npuflow.data.errors import InvalidInputError
from npuflow.data.options.job import Job
from npuflow.data.options.parallelism import Parallelism
from npuflow.data.storage.store import Store
from npuflow.data.tables.results import Outcome
from npuflow.tasks.execution.jobs import run_job
from npuflow.tasks.execution.runner import run_pipeline
from npuflow.tasks.ingest.frontends.huggingface.config import read_model_config
from npuflow.tasks.ingest.frontends.huggingface.graph import format_graph_file, merge_graphs
from npuflow.tasks.ingest.frontends.huggingface.step import RequestGroup
from npuflow.tasks.partition.deployment import ShardedModel
from npuflow.tasks.partition.splits import check_split, list_splits
from support.language_models import CONFIGS, read_tensor_shapes, write_config

MIXED_STEP = (RequestGroup(1, 6, 4), RequestGroup(3, 1, 9))
EVEN_SIZES = {"v_head_dim": 8, "moe_intermediate_size": 16, "intermediate_size": 32}
SPARSE = EVEN_SIZES | {
    "model_type": "deepseek_v32",
    "index_n_heads": 2,
    "index_head_dim": 16,
    "index_topk": 4,
}
HYBRID = {
    "model_type": "qwen3_next", "full_attention_interval": 2, "linear_num_key_heads": 2, "head_dim": 16,
    "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 6,
}  # fmt: skip


def read_config(directory, name, **changes):
    return read_model_config(write_config(directory, CONFIGS[name] | changes))


def build_step_graph(model, step=MIXED_STEP, stage=0):
    blocks = enumerate(model.list_blocks(stage))
    return merge_graphs(
        model.build_block_graph(block, step, stage, f"{index}/") for index, (block, _) in blocks
    )


@pytest.mark.parametrize("name", CONFIGS)
def test_weight_bytes_equal_those_of_the_checkpoint(tmp_path, name):
    shapes = read_tensor_shapes(name)
    expected = sum(prod(shape) * (4 if "e_score" in tensor else 2) for tensor, shape in shapes.items())
    model = ShardedModel(read_config(tmp_path, name), Parallelism(), None, "A2")
    assert model.compute_footprint().weight_bytes == expected


@pytest.mark.parametrize(
    ("name", "changes", "shard_count", "expected_kv_bytes", "expected_state_bytes"),
    [
        ("llama", {}, 1, 2 * 2 * 2 * 8 * 2, 0),
        ("llama", {}, 2, 2 * 2 * 1 * 8 * 2, 0),
        ("llama", {}, 4, 2 * 2 * 1 * 8 * 2, 0),  # replicated KV heads
        ("deepseek_v3", {}, 4, 2 * (10 + 8) * 2, 0),
        ("deepseek_v3", SPARSE, 2, 2 * (10 + 8 + 16) * 2, 0),
        ("qwen3_moe", HYBRID, 2, 2 * 1 * 16 * 2, (3 * (2 * 8 + 2 * 6) + 2 * 8 * 6) * 2),
    ],
)
def test_cache_sizes(tmp_path, name, changes, shard_count, expected_kv_bytes, expected_state_bytes):
    model = ShardedModel(read_config(tmp_path, name, **changes), Parallelism(shard_count), None, "A2")
    assert model.compute_footprint()[1:] == (expected_kv_bytes, expected_state_bytes)


@pytest.mark.parametrize(
    ("layer_count", "stage_count", "expected_counts"),
    [(61, 4, [15, 15, 16, 15]), (5, 3, [2, 2, 1]), (4, 4, [1] * 4)],
)
def test_stages_divide_layers_as_in_vllm(layer_count, stage_count, expected_counts):
    stages = [
        Parallelism(1, stage_count).list_stage_layers(layer_count, stage) for stage in range(stage_count)
    ]
    assert list(map(len, stages)) == expected_counts
    assert [index for layers in stages for index in layers] == list(range(layer_count))


@pytest.mark.parametrize(
    ("name", "changes", "parallelism", "expected_text"),
    [
        ("llama", {}, Parallelism(3), "3 does not divide num_attention_heads (4). Valid values: 1, 2, 4."),
        (
            "llama",
            {"num_attention_heads": 6, "num_key_value_heads": 3},
            Parallelism(2),
            "num_key_value_heads (3)",
        ),
        ("llama", {"intermediate_size": 22}, Parallelism(4), "intermediate_size (22). Valid values: 1, 2."),
        ("llama", {}, Parallelism(1, 3), "num_hidden_layers (2). Valid values: 1 to 2."),
        ("llama", {}, Parallelism(0), "--tensor_parallel_size is 0"),
        ("llama", {}, Parallelism(2, 1, 1, True), "needs a mixture of experts"),
        ("qwen3_moe", {}, Parallelism(1, 1, 3, True), "num_experts (8). Valid products: 1, 2, 4, 8."),
        ("qwen3_moe", {}, Parallelism(4, 1, 2), "moe_intermediate_size (12)"),
    ],
)
def test_impossible_split_names_the_field(tmp_path, name, changes, parallelism, expected_text):
    with pytest.raises(InvalidInputError) as error:
        check_split(read_config(tmp_path, name, **changes), parallelism)
    assert expected_text in error.value.message


def test_splits_of_four_devices(tmp_path):
    splits = [split[:3] for split in list_splits(read_config(tmp_path, "llama"), 4)]
    assert splits == [(1, 1, 4), (1, 2, 2), (2, 1, 2), (2, 2, 1), (4, 1, 1)]


@pytest.mark.parametrize(
    ("family", "parallelism", "token_count", "expected_collectives"),
    [
        ("A3", Parallelism(2), 4, {"AllReduce": 2}),
        ("A3", Parallelism(1, 1, 2), 4, {"AllGather": 2, "ReduceScatter": 1}),
        ("310P", Parallelism(2, 1, 1, True), 4, {"AllReduce": 2}),
        ("A2", Parallelism(1, 1, 8, True), 4, {"AllGather": 2, "ReduceScatter": 1}),
        ("A2", Parallelism(1, 1, 16, True), 4, {"AllToAll": 2}),
        ("A2", Parallelism(1, 1, 16, True), 2048, {"AllGather": 2, "ReduceScatter": 1}),
        ("A3", Parallelism(2, 1, 1, True), 2048, {"AllReduce": 1, "AllToAll": 2, "AllGather": 1}),
    ],
)
def test_exchange_for_experts(tmp_path, family, parallelism, token_count, expected_collectives):
    model = ShardedModel(read_config(tmp_path, "qwen3_moe", num_experts=32), parallelism, None, family)
    graph = model.build_block_graph(model.layer_blocks[0], (RequestGroup(token_count, 1, 5),))
    ops = Counter(node.op.removeprefix("Hcom") for node in graph.nodes if node.op.startswith("Hcom"))
    assert ops == expected_collectives


def test_kernels_of_a_dense_layer(tmp_path):
    model = ShardedModel(read_config(tmp_path, "qwen3"), Parallelism(2), None, "A2")
    graph = model.build_block_graph(model.layer_blocks[0], MIXED_STEP)
    assert [node.op.removeprefix("npuflow.") for node in graph.nodes if node.op != "Reshape"] == [
        "AddRmsNorm", "Gemm", "SplitQkvRmsNormRope", "ScatterPaKvCache", "FusedInferAttentionScore", "Gemm",
        "HcomAllReduce", "AddRmsNorm", "Gemm", "SwiGlu", "Gemm", "HcomAllReduce",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("name", "changes", "parallelism", "quantization"),
    [
        ("llama", {}, Parallelism(2, 2), "w8a8"),
        ("qwen2", {}, Parallelism(2), "w4a16"),
        ("deepseek_v3", EVEN_SIZES, Parallelism(2, 1, 2, True), "w4a8"),
        ("deepseek_v3", SPARSE, Parallelism(2), "w4a16"),
        ("qwen3_moe", HYBRID, Parallelism(2), "w8a8"),
    ],
)
def test_mixed_step_compiles_and_is_timed(tmp_path, name, changes, parallelism, quantization):
    graph = build_step_graph(
        ShardedModel(read_config(tmp_path, name, **changes), parallelism, quantization, "A3")
    )
    (tmp_path / "step.json").write_text(format_graph_file(graph))
    job = Job(
        model=tmp_path / "step.json",
        soc_version="Ascend910_9391",
        precision_mode_v2="origin",
        rank_size=parallelism.rank_count,
    )
    (outcome,) = run_pipeline(job, Store(), until="simulate").tables.read_rows(Outcome)
    assert outcome.ended
    assert outcome.latency_us > 0


def test_weights_without_values_give_no_outputs(tmp_path):
    graph = build_step_graph(ShardedModel(read_config(tmp_path, "mistral"), Parallelism(), None, "A2"))
    (tmp_path / "step.json").write_text(format_graph_file(graph))
    with pytest.raises(InvalidInputError, match="shape_only"):
        run_job(Job(model=tmp_path / "step.json", pure_data_type="zero", output=tmp_path / "run"))


@pytest.mark.parametrize(
    ("name", "shard_count", "logged_gib"),
    [
        ("Qwen2.5-14B-Instruct", 1, 27.535),
        ("Qwen2.5-7B-Instruct", 1, 14.2088),
        ("Qwen3-Next-80B-A3B", 8, 18.7767),
    ],
)
def test_weight_bytes_match_engine_logs(name, shard_count, logged_gib):
    path = Path(os.environ.get("NPUFLOW_REFERENCE_DATA", ""), "llm", "configs", f"{name}.json")
    if not path.is_file():
        pytest.skip("NPUFLOW_REFERENCE_DATA has no llm/configs directory")
    footprint = ShardedModel(
        read_model_config(path), Parallelism(shard_count), None, "A2"
    ).compute_footprint()
    assert footprint.weight_bytes / 2**30 == pytest.approx(logged_gib, rel=0.01)  # logs include buffers


def test_padding_tokens_select_no_experts(tmp_path):
    model = ShardedModel(read_config(tmp_path, "qwen3_moe"), Parallelism(4, 1, 2, True), None, "A3")
    graph = model.build_block_graph(model.layer_blocks[0], (RequestGroup(1, 1, 5),))
    assert [node.attributes["token_count"] for node in graph.nodes if node.role == "expert_product"] == [2, 2]
