"""Binds the weights of a step graph to a safetensors checkpoint, as constant nodes that `lower` folds."""

import re
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from pathlib import Path

import onnx

from .....data.errors import ErrorCode, InvalidInputError
from .....data.graph.file_schema import GraphFile
from .....data.storage.safetensors import (
    FLOAT_DTYPES,
    INDEX_FILE,
    SINGLE_FILE,
    StoredTensor,
    list_checkpoint_files,
    read_stored_tensors,
)
from .....data.tensors.dtypes import ONNX_NUMBERS
from ..graph_file import convert_graph_file
from ..onnx_file import ParsedModel
from .config import ModelConfig
from .feed_forward import get_expert_module, get_expert_projections
from .graph import (
    EXPERT_PLACEHOLDER,
    Dim,
    Interval,
    Parameter,
    StepGraph,
    Weight,
    convert_to_graph_file,
    get_size,
)

_TIED_NAMES = ("model.embed_tokens.weight", "lm_head.weight")
_BASE_MODEL_PREFIXES = ("embed_tokens.", "layers.", "norm.")  # in a checkpoint that is saved without its head
_STACKED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")
_LAYER_INDEX = re.compile(r"model\.layers\.(\d{1,9})\.")


def _to_interval(dim: Dim) -> Interval:
    return dim if isinstance(dim, Interval) else Interval(0, get_size(dim), get_size(dim))


def _iterate_parts(weight: Weight) -> Iterator[Parameter]:
    """Yield the checkpoint's tensors in the order in which axis 0 concatenates them."""
    if EXPERT_PLACEHOLDER not in weight.parameters[0].name:
        yield from weight.parameters
        return
    start, stop, _ = _to_interval(weight.parameters[0].shape[0])
    for expert in range(start, stop):
        for name, shape in weight.parameters:
            yield Parameter(name.replace(EXPERT_PLACEHOLDER, str(expert)), shape[1:])


class Checkpoint:
    def __init__(self, config_path: Path, config: ModelConfig) -> None:
        self.directory, self.config = config_path.parent, config
        self.tensors: dict[str, StoredTensor] = {}
        if not (file_names := list_checkpoint_files(config_path)):
            raise InvalidInputError(
                ErrorCode.MISSING_WEIGHTS,
                f"Computing outputs needs {SINGLE_FILE} or {INDEX_FILE} in {self.directory}. Download the "
                "weights in that format, or remove --input and --pure_data_type for time and memory only.",
            )
        for file_name in file_names:
            for name, tensor in read_stored_tensors(config_path, file_name).items():
                if name in self.tensors:
                    message = f"Tensor {name!r} is in both {self.tensors[name].file} and {file_name}."
                    raise InvalidInputError(ErrorCode.BAD_MODEL, f"{message} Download the model again.")
                self.tensors.update(self._normalize_tensor(name, tensor))
        if config.has_tied_embeddings and (tied_tensor := self.tensors.pop(_TIED_NAMES[1], None)):
            self.tensors.setdefault(_TIED_NAMES[0], tied_tensor)

    def _normalize_tensor(self, name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
        """transformers 5 can stack the experts of a layer. Yield one tensor per expert and projection."""
        if name.startswith(_BASE_MODEL_PREFIXES):
            name = f"model.{name}"
        if experts := self.config.experts:
            name = name.replace(".mlp.", f".{get_expert_module(experts)}.")
        match = _STACKED_EXPERTS.fullmatch(name)
        is_stacked = len(tensor.shape) == 3 and tensor.dtype_code in FLOAT_DTYPES
        if not (experts and match and is_stacked and tensor.shape[0] == experts.expert_count):
            yield name, tensor
            return
        gate, up, down = get_expert_projections(experts)
        projections = (down,) if match[2] == "down_proj" else (gate, up)
        shape = (tensor.shape[1] // len(projections), tensor.shape[2])
        stride = prod(tensor.shape[1:]) * FLOAT_DTYPES[tensor.dtype_code][1] // len(projections)
        for index in range(experts.expert_count * len(projections)):
            expert, projection_index = divmod(index, len(projections))
            part = tensor._replace(offset=tensor.offset + index * stride, shape=shape)
            yield f"{match[1]}.{expert}.{projections[projection_index]}.weight", part

    def list_unused_tensors(self, graph: StepGraph) -> list[str]:
        """`graph` is the whole model. Omits stored frequencies and the layer for speculative decoding."""
        used_names = {part.name for weight in graph.weights.values() for part in _iterate_parts(weight)}
        return [
            name
            for name in sorted(self.tensors.keys() - used_names)
            if not name.endswith("rotary_emb.inv_freq")
            and not (
                self.config.experts
                and (match := _LAYER_INDEX.match(name))
                and int(match[1]) == self.config.layer_count
            )
        ]

    def _find_tensor(self, parameter: Parameter) -> StoredTensor:
        name, expected_shape = parameter.name, [_to_interval(dim).full_size for dim in parameter.shape]
        if not (tensor := self.tensors.get(name)):
            raise InvalidInputError(
                ErrorCode.MISSING_WEIGHTS,
                f"The checkpoint in {self.directory} has no tensor {name!r}, which the model requires. "
                "Use a config.json and weights of the same model.",
            )
        path = self.directory / tensor.file
        if tensor.dtype_code not in FLOAT_DTYPES:
            raise InvalidInputError(
                ErrorCode.UNSUPPORTED_TYPE,
                f"{path}: tensor {name!r} has dtype {tensor.dtype_code}. Outputs need one of "
                f"{', '.join(FLOAT_DTYPES)}. Use the unquantized checkpoint.",
            )
        if list(tensor.shape) != expected_shape:
            raise InvalidInputError(
                ErrorCode.BAD_MODEL,
                f"{path}: tensor {name!r} has shape {list(tensor.shape)}, but the configuration gives "
                f"{expected_shape}. Use a config.json and weights of the same model.",
            )
        return tensor

    def _load_part(
        self, loader: StepGraph, part: Parameter, dtype: str, sources: dict[str, StoredTensor]
    ) -> str:
        tensor = f"{part.name}/stored"
        sources[tensor] = stored = self._find_tensor(part)
        for axis, (start, stop, size) in enumerate(map(_to_interval, part.shape)):
            if stop - start != size:
                tensor = loader.slice_tensor(
                    f"{part.name}/slice_{axis}", tensor, axis, start, min(stop, size)
                )
            if stop > size:
                pads = loader.add_constant(f"{part.name}/pads", [0, stop - size])
                axes = loader.add_constant(f"{part.name}/axes", [axis])
                tensor = loader.apply_op(f"{part.name}/padded", "Pad", tensor, pads, "", axes)
        if FLOAT_DTYPES[stored.dtype_code][0] != dtype:
            tensor = loader.apply_op(f"{part.name}/{dtype}", "Cast", tensor, to=ONNX_NUMBERS[dtype])
        return tensor

    def bind_weights(self, graph: StepGraph) -> ParsedModel:
        """Return `graph`, with its weights computed from references into the checkpoint's files."""
        loader, sources = replace(graph, weights={}, nodes=[], constants=dict(graph.constants)), {}
        for name, weight in graph.weights.items():
            tensor, *others = (
                self._load_part(loader, part, weight.dtype, sources) for part in _iterate_parts(weight)
            )
            if others:
                tensor = loader.apply_op(f"{name}/fused", "Concat", tensor, *others, axis=0)
            loader.reshape_tensor(name, tensor, *weight.shape)
        loader.nodes += graph.nodes
        model = convert_graph(loader)
        for name, (file_name, offset, dtype_code, shape) in sources.items():
            initializer = model.proto.graph.initializer.add(
                name=name,
                data_type=ONNX_NUMBERS[FLOAT_DTYPES[dtype_code][0]],
                dims=shape,
                data_location=onnx.TensorProto.EXTERNAL,
            )
            initializer.external_data.add(key="location", value=file_name)
            initializer.external_data.add(key="offset", value=str(offset))
        return model


def convert_graph(graph: StepGraph) -> ParsedModel:
    return convert_graph_file(GraphFile.model_validate(convert_to_graph_file(graph)))
