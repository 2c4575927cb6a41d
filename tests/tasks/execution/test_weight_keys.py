"""A stage's key covers the external weights that it reads, and no others."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from npuflow.flows import Job, run_job
from npuflow.tasks.execution import sources
from support.runs import CompletedRun, make_noise, parse_model

pytestmark = pytest.mark.usefixtures("empty_home")


def save_with_external_weights(text, **weights):
    model = parse_model(text, **weights)
    onnx.save(
        model, "model.onnx", save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0
    )


def list_computed_stages(summary):
    return [stage["name"] for stage in summary["stages"] if not stage["cached"]]


def test_large_weights_affect_only_runs_with_outputs():
    old, new, input_array = make_noise(512, 256), make_noise(512, 256, seed=1), make_noise(4, 512)
    save_with_external_weights("g (float[4,512] x) => (float[4,256] y) { y = MatMul(x, w) }", w=old)
    np.save("x.npy", input_array)
    timing_job = Job(model="model.onnx", precision_mode_v2="origin")
    numerics_job = timing_job.model_copy(update={"input": "x.npy"})
    run_job(timing_job)
    run_job(numerics_job)
    new.tofile("w")
    assert not list_computed_stages(run_job(timing_job))
    np.testing.assert_allclose(CompletedRun(run_job(numerics_job)).outputs[0], input_array @ new, atol=1e-3)


@pytest.mark.parametrize("table_length", [4, 100_000])
def test_changed_weights_that_determine_a_shape_are_detected(table_length):
    table = np.full(table_length, 2, np.int64)
    save_with_external_weights(
        "g (float[12] x) => (float[?,?] y) { rows = Gather(table, index)  "
        "shape = Concat<axis=0>(rows, rest)  z = Reshape(x, shape)  y = Softmax(z) }",
        table=table,
        index=np.array([table_length - 1]),
        rest=np.array([-1]),
    )
    job = Job(model="model.onnx", pure_data_type="zero")
    assert CompletedRun(run_job(job)).outputs[0].shape == (2, 6)
    assert not list_computed_stages(run_job(job))
    table[-1] = 3
    table.tofile("table")
    assert CompletedRun(run_job(job)).outputs[0].shape == (3, 4)


def test_gears_share_one_hash_of_the_model(monkeypatch):
    hashed_paths, hash_file = [], sources.hash_file
    monkeypatch.setattr(sources, "hash_file", lambda path: hashed_paths.append(path.name) or hash_file(path))
    onnx.save(parse_model("g (float[N,8] x) => (float[N,8] y) { y = Relu(x) }"), "model.onnx")
    job = Job(model="model.onnx", input_shape="x:-1,8", dynamic_batch_size="1,2,4")
    run_job(job)
    assert hashed_paths == ["model.onnx"]
    run_job(job)
    assert hashed_paths == ["model.onnx"] * 2


def test_shared_digest_follows_a_replaced_file():
    path = Path("weights")
    with sources.share_digests():
        path.write_bytes(b"old")
        old_digest = sources.digest_source_file(path, "The weight file").digest
        Path("staged").write_bytes(b"new")
        Path("staged").replace(path)
        assert sources.digest_source_file(path, "The weight file").digest != old_digest
