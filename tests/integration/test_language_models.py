"""`run` on Hugging Face directories, against the logits that transformers computes."""

import json
from pathlib import Path

import numpy as np
import pytest

from npuflow.flows import Job, run_job
from npuflow.tasks.execution.jobs_file import read_jobs
from support.commands import call_cli
from support.language_models import (
    CONFIGS,
    TOKEN_IDS,
    generate_tensor,
    read_expected_logits,
    read_tensor_shapes,
    write_config,
    write_model,
    write_safetensors,
)

A3 = "Ascend910_9391"
pytestmark = pytest.mark.usefixtures("empty_home")


def run_model(directory, token_ids=TOKEN_IDS, **flags):
    np.save("ids.npy", token_ids)
    result = run_job(Job(**{"model": directory, "input": "ids.npy", "precision_mode_v2": "fp32"} | flags))
    assert result["verdict"] == "passed", result["findings"]
    return np.load(Path(result["run_folder"], result["outputs"][0]["path"])), result


def assert_logits_match(logits, expected):
    np.testing.assert_allclose(logits, expected, rtol=0, atol=3e-5, strict=True)


def generate_tensors(name):
    return {tensor: generate_tensor(tensor, shape) for tensor, shape in read_tensor_shapes(name).items()}


@pytest.mark.parametrize("name", ["llama_dynamic", "llama_longrope", "mistral", "qwen2_moe", "deepseek_v3"])
def test_logits_on_one_device(tmp_path, name):
    """The other models run on several devices."""
    logits, result = run_model(write_model(tmp_path / name, name))
    assert_logits_match(logits, read_expected_logits(name))
    assert not result["findings"]


@pytest.mark.parametrize("name", ["deepseek_v2", "deepseek_v3"])
def test_absorbed_latent_attention(tmp_path, name):
    logits, _ = run_model(write_model(tmp_path / name, name), TOKEN_IDS[:, :1])
    assert_logits_match(logits, read_expected_logits(name)[:, :1])


@pytest.mark.parametrize(
    ("name", "sizes", "flags"),
    [
        ("llama", (4, 1, 1), {}),  # biases, replicated KV heads and a padded vocabulary
        ("qwen2", (1, 3, 1), {}),  # tied embeddings
        ("qwen3", (2, 2, 1), {}),
        ("mixtral", (2, 1, 2), {}),  # each expert is divided over four ranks
        ("qwen2_moe", (2, 1, 1), {"enable_expert_parallel": True}),
        ("qwen3_moe", (1, 1, 2), {"enable_expert_parallel": True}),
        ("deepseek_v3", (2, 1, 2), {"enable_expert_parallel": True, "soc_version": A3}),  # all-to-all
        ("deepseek_v2", (2, 1, 1), {"enable_expert_parallel": True, "soc_version": A3}),  # padded tokens
    ],
)
def test_logits_on_several_devices(tmp_path, name, sizes, flags):
    names = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
    logits, result = run_model(
        write_model(tmp_path / name, name), **dict(zip(names, sizes, strict=True)), **flags
    )
    assert_logits_match(logits, read_expected_logits(name))
    assert len(result["ranks"]) == np.prod(sizes)


def test_default_precision_is_the_models_dtype(tmp_path, capsys):
    np.save("ids.npy", TOKEN_IDS[0].astype(np.int32))
    directory = write_model(tmp_path / "Qwen2.5", "qwen2")
    (directory / "modeling_qwen2.py").write_text("raise SystemExit")
    exit_code, result = call_cli(capsys, "run", directory, "--input", "ids.npy", "--direct")
    logits = np.load(Path(result["run_folder"], result["outputs"][0]["path"]))
    assert (exit_code, result["precision"], logits.dtype) == (0, "origin", np.float32)
    assert Path(result["run_folder"]).name.startswith("Qwen2_5-")
    assert 1e-3 < abs(logits - read_expected_logits("qwen2")[0]).max() < 0.15


def test_sharded_checkpoint_with_stacked_experts(tmp_path):
    directory, tensors = write_config(tmp_path / "model", CONFIGS["mixtral"]), generate_tensors("mixtral")

    def stack_experts(*projections):
        name = "model.layers.0.block_sparse_moe.experts.{}.{}.weight"
        return np.stack(
            [
                np.concatenate([tensors.pop(name.format(index, part)) for part in projections])
                for index in range(4)
            ]
        )

    experts = {
        "model.layers.0.mlp.experts.gate_up_proj": stack_experts("w1", "w3"),
        "model.layers.0.mlp.experts.down_proj": stack_experts("w2"),
    }
    write_safetensors(directory / "a.safetensors", tensors)
    write_safetensors(directory / "b.safetensors", experts, "F32")
    weight_map = dict.fromkeys(tensors, "a.safetensors") | dict.fromkeys(experts, "b.safetensors")
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_logits_match(run_model(directory)[0], read_expected_logits("mixtral"))


def test_checkpoint_of_base_model_with_tied_embeddings(tmp_path):
    directory = write_config(tmp_path / "model", CONFIGS["qwen2"])
    tensors = {name.removeprefix("model."): values for name, values in generate_tensors("qwen2").items()}
    write_safetensors(directory / "model.safetensors", tensors)
    assert_logits_match(run_model(directory)[0], read_expected_logits("qwen2"))


def test_tied_embedding_is_held_once(tmp_path):
    config = CONFIGS["mistral"] | {"vocab_size": 4096}
    untied, tied = (
        run_job(Job(model=write_config(tmp_path / "model", config | {"tie_word_embeddings": is_tied})))
        for is_tied in (False, True)
    )
    assert untied["weight_bytes"] - tied["weight_bytes"] == 4096 * config["hidden_size"] * 2


def test_changed_weights_change_the_result(tmp_path):
    directory, tensors = write_model(tmp_path / "model", "mistral"), generate_tensors("mistral")
    first_logits, _ = run_model(directory)
    assert all(stage["cached"] for stage in run_model(directory)[1]["stages"])
    tensors["lm_head.weight"] *= 2
    write_safetensors(directory / "model.safetensors", tensors)  # the same header
    assert_logits_match(run_model(directory)[0], 2 * first_logits)
    write_safetensors(directory / "model.safetensors", {"extra.bias": np.ones(9, np.float32)} | tensors)
    logits, result = run_model(directory)
    assert_logits_match(logits, 2 * first_logits)
    assert "'extra.bias'" in result["findings"][0]["message"]


def test_timing_needs_no_weights(tmp_path):
    directory = write_config(
        tmp_path / "model", CONFIGS["mistral"] | {"hidden_size": 512, "intermediate_size": 2048}
    )
    full, quantized = (run_job(Job(model=directory, quantization=name)) for name in (None, "w4a16"))
    assert (full["verdict"], quantized["verdict"]) == ("passed", "passed")
    assert quantized["weight_bytes"] / full["weight_bytes"] == pytest.approx(0.27, abs=0.01)


def test_one_rank_has_the_memory_that_it_has_in_the_cluster(tmp_path):
    job = Job(model=write_config(tmp_path / "model", CONFIGS["mistral"]), tensor_parallel_size=2)
    cluster, rank = run_job(job), run_job(job.model_copy(update={"partition_rank": 1}))
    assert rank["memory_bytes"] == cluster["ranks"][1]["memory_bytes"] > 400 << 20
    assert rank["communication_bytes"] == 400 << 20
    rank_summary = json.loads(Path(cluster["run_folder"], "ranks/1/summary.json").read_text())
    assert rank_summary["memory_bytes"] == rank["memory_bytes"]


def test_stored_tensor_parallel_run_faults_on_id_beyond_vocabulary(tmp_path, capsys):
    _, result = run_model(write_model(tmp_path / "model", "mistral"), tensor_parallel_size=2)
    np.save("ids.npy", TOKEN_IDS + 100)
    exit_code, result = call_cli(capsys, "simulate", result["run_folder"], "--input=ids.npy")
    assert (exit_code, result["findings"][0]["code"]) == (1, "bad_data")


def truncate_checkpoint(directory):
    path = directory / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])


def write_index(directory, file_name):
    (directory / "model.safetensors").rename(directory.parent / "outside.safetensors")
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": file_name}}))


def change_config(directory, **changes):
    write_config(directory, CONFIGS["mistral"] | changes)


@pytest.mark.parametrize(
    ("change_files", "flags", "expected_text"),
    [
        (lambda path: (path / "model.safetensors").unlink(), [], "needs model.safetensors"),
        (lambda path: (path / "model.safetensors").write_text("version https://git-lfs"), [], "git lfs pull"),
        (truncate_checkpoint, [], "extends past the end"),
        (lambda path: write_index(path, "../outside.safetensors"), [], "outside the model's directory"),
        (lambda path: write_index(path, "absent.safetensors"), [], "which is missing"),
        (lambda path: change_config(path, intermediate_size=32), [], "has shape [24, 16], but"),
        (lambda path: change_config(path, num_hidden_layers=2), [], "no tensor 'model.layers.1."),
        (
            lambda path: change_config(path, quantization_config={"quant_method": "fp8"}),
            [],
            "quantized checkpoint",
        ),
        (lambda _: np.save("ids.npy", [[1, 37]]), [], "token id 37"),
        (lambda _: np.save("ids.npy", [[-1]]), [], "token id -1"),
        (lambda _: np.save("ids.npy", [[1.0]]), [], "not token ids"),
        (lambda _: np.save("ids.npy", np.zeros((1, 0), int)), [], "input_ids"),
        (lambda _: np.save("ids.npy", np.zeros((1, 2, 3), int)), [], "[batch, sequence]"),
        (lambda _: Path("ids.npy").unlink(), [], "ids.npy"),
        (None, ["--tensor_parallel_size=3"], "Valid values: 1, 2, 4."),
        (None, ["--quantization=w8a8"], "cannot compute outputs"),
        (None, ["--partition_rank=0"], "outputs need all"),
        (None, ["--rank_size=2"], "--rank_size is 2"),
        (None, ["--input_value=input_ids=1"], "--input_value does not apply"),
    ],
)
def test_invalid_input_is_rejected(tmp_path, capsys, change_files, flags, expected_text):
    directory = write_model(tmp_path / "model", "mistral")
    np.save("ids.npy", TOKEN_IDS)
    if change_files:
        change_files(directory)
    exit_code, result = call_cli(capsys, "run", directory, "--input=ids.npy", "--direct", *flags)
    assert exit_code == 2
    assert expected_text in result["findings"][0]["message"]


@pytest.mark.parametrize(
    "flag", ["--tensor_parallel_size=2", "--enable_expert_parallel", "--quantization=w8a8"]
)
def test_flag_needs_a_hugging_face_model(capsys, flag):
    exit_code, result = call_cli(capsys, "run", "--direct", flag)
    assert exit_code == 2
    assert "needs a Hugging Face directory" in result["findings"][0]["message"]


def test_jobs_are_named_after_model_directories(tmp_path):
    for name in ("Qwen2.5-7B", "Qwen2.5-14B"):
        write_config(tmp_path / name, CONFIGS["qwen2"])
    (tmp_path / "jobs.toml").write_text('[[job]]\nmodel = ["Qwen2.5-7B", "Qwen2.5-14B/config.json"]')
    assert [entry.name for entry in read_jobs(tmp_path / "jobs.toml")] == ["Qwen2.5-7B", "Qwen2.5-14B"]


def test_rounding_large_results_in_place_changes_no_value(tmp_path, monkeypatch):
    directory = write_model(tmp_path / "model", "mistral")
    expected, _ = run_model(directory, precision_mode_v2="origin")
    monkeypatch.setattr("npuflow.simulator.device.aicore.MIN_IN_PLACE_BYTES", 0)
    monkeypatch.setenv("NPUFLOW_HOME", str(tmp_path / "second_home"))
    np.testing.assert_array_equal(run_model(directory, precision_mode_v2="origin")[0], expected)
