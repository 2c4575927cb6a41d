"""Compares models that differ only in the size of their weights: python benchmarks/large_weights.py

The weights are sparse files. No command computes outputs.
"""

import json
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from processes import NPUFLOW, Command, measure_interleaved

REPEATS = 3
# With a width of 4,096 this is Llama 2 7B with nine more layers, and has 17 GB of weights. With 32, 1 MB.
LAYER_COUNT, TOKEN_COUNT, SMALL_WIDTH, LARGE_WIDTH = 41, 128, 32, 4096
_NORM = """
    @sq = Pow(#, two)  @ms = ReduceMean(@sq, last)  @me = Add(@ms, epsilon)  @rms = Sqrt(@me)
    @unit = Div(#, @rms)  @out = Mul(@unit, @gain)
"""
_HEADS = "@lin = MatMul(#, @w)  @split = Reshape(@lin, heads)  @t = Transpose<perm=[0,2,1,3]>(@split)"
_ROTARY = """
    @lo, @hi = Split<axis=-1, num_outputs=2>(@t)  @neg = Neg(@hi)  @turned = Concat<axis=-1>(@neg, @lo)
    @c = Mul(@t, cos)  @s = Mul(@turned, sin)  @out = Add(@c, @s)
"""
_ATTENTION = """
    @kt = Transpose<perm=[0,1,3,2]>(@k_out)  @scores = MatMul(@q_out, @kt)  @scaled = Mul(@scores, scale)
    @masked = Add(@scaled, causal)  @p = Softmax(@masked)  @mixed = MatMul(@p, @v_t)
    @back = Transpose<perm=[0,2,1,3]>(@mixed)  @joined = Reshape(@back, rows)  @o = MatMul(@joined, @o_w)
    @mid = Add(#, @o)
"""
_FEED_FORWARD = """
    @gate = MatMul(#, @gate_w)  @sigmoid = Sigmoid(@gate)  @silu = Mul(@gate, @sigmoid)
    @up = MatMul(#, @up_w)  @both = Mul(@silu, @up)  @down = MatMul(@both, @down_w)  @out = Add(@mid, @down)
"""


def _expand_template(text: str, prefix: str, source: str) -> str:
    return text.replace("@", prefix).replace("#", source)


def _build_layer(prefix: str, input_name: str, width: int) -> tuple[list[str], dict[str, tuple[int, ...]]]:
    lines = [_expand_template(_NORM, f"{prefix}a_", input_name)]
    lines += (
        _expand_template(_HEADS if name == "v" else _HEADS + _ROTARY, f"{prefix}{name}_", f"{prefix}a_out")
        for name in "qkv"
    )
    lines += [
        _expand_template(_ATTENTION, prefix, input_name),
        _expand_template(_NORM, f"{prefix}b_", f"{prefix}mid"),
        _expand_template(_FEED_FORWARD, prefix, f"{prefix}b_out"),
    ]
    hidden_size = width * 43 // 16
    shapes = {f"{name}_w": (width, width) for name in "qkvo"} | {"a_gain": (width,), "b_gain": (width,)}
    shapes |= {"gate_w": (width, hidden_size), "up_w": (width, hidden_size), "down_w": (hidden_size, width)}
    return lines, {prefix + name: shape for name, shape in shapes.items()}


def save_decoder(path: Path, width: int) -> None:
    """Write the model and its sparse weight file."""
    lines, hidden_state, head_size = ["embedded = Gather(table, ids)"], "embedded", min(width, 128)
    vocabulary_size = 8 * width
    weights = {
        "table": (vocabulary_size, width),
        "head": (width, vocabulary_size),
        "causal": (TOKEN_COUNT, TOKEN_COUNT),
    }
    weights |= dict.fromkeys(("cos", "sin"), (TOKEN_COUNT, head_size))
    for index in range(LAYER_COUNT):
        layer_lines, shapes = _build_layer(f"l{index}_", hidden_state, width)
        lines, weights, hidden_state = lines + layer_lines, weights | shapes, f"l{index}_out"
    header = f"g (int64[1,{TOKEN_COUNT}] ids) => (float16[1,{TOKEN_COUNT},{vocabulary_size}] logits)"
    body = f"{' '.join(lines)} logits = MatMul({hidden_state}, head)"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {header} {{ {body} }}')
    constants = {
        "two": np.float16(2),
        "epsilon": np.float16(1e-5),
        "scale": np.float16(head_size**-0.5),
        "last": [-1],
    }
    constants |= {"heads": [1, TOKEN_COUNT, width // head_size, head_size], "rows": [1, TOKEN_COUNT, width]}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array(value), name) for name, value in constants.items()
    )
    offset = 0
    for name, shape in weights.items():
        data_type, location = onnx.TensorProto.FLOAT16, onnx.TensorProto.EXTERNAL
        tensor = model.graph.initializer.add(
            name=name, dims=shape, data_type=data_type, data_location=location
        )
        tensor.external_data.add(key="location", value="weights")
        tensor.external_data.add(key="offset", value=str(offset))
        offset += 2 * prod(shape)
    path.write_bytes(model.SerializeToString())
    with path.with_name("weights").open("wb") as file:
        file.truncate(offset)


def _encode_field_header(field_number: int, length: int) -> bytes:
    """Return the protobuf tag of a length-prefixed field, and the length as a varint of five bytes."""
    varint = [length >> shift & 0x7F | (0x80 if shift < 28 else 0) for shift in range(0, 35, 7)]
    return bytes([field_number << 3 | 2, *varint])


def save_inline_embedding(path: Path, width: int) -> None:
    """Write a model whose only weight, of 2 GB at the large width, is the sparse end of the model file."""
    row_count = max(60 * width, 16_384)
    graph = f"g (int64[{TOKEN_COUNT}] ids) => (float16[{TOKEN_COUNT},{width}] y) {{ y = Gather(table, ids) }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {graph}')
    table = onnx.TensorProto(name="table", dims=(row_count, width), data_type=onnx.TensorProto.FLOAT16)
    data_size = 2 * row_count * width
    content = table.SerializeToString() + _encode_field_header(table.RAW_DATA_FIELD_NUMBER, data_size)
    for field_number in (model.graph.INITIALIZER_FIELD_NUMBER, model.GRAPH_FIELD_NUMBER):
        content = _encode_field_header(field_number, len(content) + data_size) + content
    with path.open("wb") as file:
        # Protobuf merges this second graph field into the first.
        file.truncate(file.write(model.SerializeToString() + content) + data_size)


def save_hugging_face_directory(path: Path, width: int) -> None:
    """Write the decoder's config.json, and a checkpoint of its size."""
    config = {
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "float16",
        "num_hidden_layers": LAYER_COUNT, "hidden_size": width, "intermediate_size": width * 43 // 16,
        "num_attention_heads": max(1, width // 128), "vocab_size": 8 * width, "max_position_embeddings": 4096,
    }  # fmt: skip
    path.mkdir()
    (path / "config.json").write_text(json.dumps(config))
    with (path / "model.safetensors").open("wb") as file:
        file.truncate(path.with_name("weights").stat().st_size)


def compare_weight_sizes(directory: Path) -> None:
    directories = [directory / "small", directory / "large"]
    for model_directory, width in zip(directories, (SMALL_WIDTH, LARGE_WIDTH), strict=True):
        model_directory.mkdir()
        save_decoder(model_directory / "decoder.onnx", width)
        save_inline_embedding(model_directory / "inline.onnx", width)
        save_hugging_face_directory(model_directory / "hugging_face", width)
    for model, weight_file in (
        ("decoder.onnx", "weights"),
        ("hugging_face", "hugging_face/model.safetensors"),
        ("inline.onnx", "inline.onnx"),
    ):
        sizes = [f"{(parent / weight_file).stat().st_size / 1e6:,.0f} MB" for parent in directories]
        for command in ("check", "run"):
            arguments = (NPUFLOW, command, model, "--direct", "--json")
            commands = {
                f"{command} {model}, {size}": Command(arguments, parent)
                for size, parent in zip(sizes, directories, strict=True)
            }
            small, large = measure_interleaved(commands, REPEATS).values()
            print(f"  ratio {large.seconds / small.seconds:.2f}; target at most 2", flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch_directory:
        compare_weight_sizes(Path(scratch_directory))
