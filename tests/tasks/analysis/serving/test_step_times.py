"""Interpolated step times against the compiled plans of the same steps, and memory against logged values."""

import json

import pytest

from npuflow.data.options.llm import LlmJob
from npuflow.data.storage.store import Store
from npuflow.tasks.analysis.serving.inputs import LlmInputs
from npuflow.tasks.analysis.serving.point import DeploymentModel
from npuflow.tasks.analysis.serving.scheduler import Step
from npuflow.tasks.analysis.serving.step_plans import BlockShape
from npuflow.tasks.ingest.frontends.huggingface.step import RequestGroup
from support.llm_configs import QWEN25_14B


def build_model(directory, **flags):
    (directory / "config.json").write_text(json.dumps(QWEN25_14B))
    inputs = LlmInputs(LlmJob(model=directory, **flags))
    return DeploymentModel(inputs.config, inputs.job, inputs.workload, inputs.chip, Store())


def test_interpolation_is_close_to_compiled_steps(tmp_path):
    model = build_model(tmp_path, tensor_parallel_size=2, input_tokens=6000, output_tokens=4000)
    steps = {
        RequestGroup(24, 1, 7500): Step(24, 7500),
        RequestGroup(100, 1, 9000): Step(100, 9000),
        RequestGroup(1, 700, 0): Step(0, 0, ((700, 0),)),
        RequestGroup(1, 1500, 3000): Step(0, 0, ((1500, 3000),)),
        RequestGroup(6, 300, 0): Step(0, 0, ((300, 0),) * 6),
    }
    blocks = model.compiler.stage_blocks[0]
    kernels = iter(
        model.compiler.time_blocks([BlockShape(block, shape) for shape in steps for block, _ in blocks])
    )
    for step in steps.values():
        expected_us = sum(count * sum(kernel.time_us for kernel in next(kernels)) for _, count in blocks)
        assert model.stages[0].interpolate_us(step, step.token_count) == pytest.approx(expected_us, rel=0.05)


def test_memory_matches_server_log(tmp_path):
    """A 910B2 logged 27.535 GiB of weights, 0.23 GiB of activations and 41,984 tokens (vLLM-HUST)."""
    point = build_model(tmp_path, soc_version="Ascend910B2", gpu_memory_utilization=0.6).describe_memory()
    assert point.weight_bytes / 2**30 == pytest.approx(27.535, rel=0.005)
    assert point.memory.activation_bytes / 2**30 == pytest.approx(0.23, rel=0.15)
    assert point.kv_cache_tokens == pytest.approx(41_984, rel=0.03)
    assert point.kv_cache_tokens == point.memory.kv_cache_bytes // (128 * 196_608) * 128


@pytest.mark.parametrize("quantization", ["w8a8", "w4a16"])
def test_quantized_products_stay_on_the_cube_of_a_310p(tmp_path, quantization):
    model = build_model(tmp_path, soc_version="Ascend310P3", quantization=quantization)
    layer = next(block for block, _ in model.compiler.stage_blocks[0] if block.layer)
    (kernels,) = model.compiler.time_blocks([BlockShape(layer, RequestGroup(1, 1, 100))])
    assert "aicpu" not in {kernel.bound for kernel in kernels}
