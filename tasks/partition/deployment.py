"""A model with its parallelism and quantization: the graphs and the memory of its ranks, for timing only."""

from collections import Counter
from typing import NamedTuple

from ...data.chips.profiles import BFLOAT16_FAMILIES
from ...data.errors import ErrorCode, InvalidInputError
from ...data.options.parallelism import Parallelism
from ..ingest.frontends.huggingface.config import ModelConfig
from ..ingest.frontends.huggingface.decoder import build_block_graph, list_layer_blocks
from ..ingest.frontends.huggingface.graph import StepGraph
from ..ingest.frontends.huggingface.quantization import QuantizationPlan, create_flag_plan
from ..ingest.frontends.huggingface.step import Block, RequestGroup, StepShape
from .placement import RankPlacement
from .splits import check_split
from .stages import send_tensors
from .tensor import shard_graph


class Footprint(NamedTuple):
    """The memory of one rank."""

    weight_bytes: int
    kv_bytes_per_token: int
    state_bytes_per_request: int


def resolve_quantization(config: ModelConfig, name: str | None) -> QuantizationPlan | None:
    """`name` is the value of --quantization. Without it, or if they agree, the checkpoint's plan applies."""
    if name and name != config.quantization:
        return create_flag_plan(name, config.experts is not None)
    if config.quantization_error:
        raise InvalidInputError(ErrorCode.BAD_MODEL, config.quantization_error)
    return config.quantization_plan


def select_half_dtype(config: ModelConfig, family: str) -> str:
    """Return the 16-bit dtype in which an engine serves the model on a chip of `family`."""
    return "bfloat16" if config.dtype != "float16" and family in BFLOAT16_FAMILIES else "float16"


class ShardedModel:
    def __init__(
        self, config: ModelConfig, parallelism: Parallelism, quantization: str | None, family: str
    ) -> None:
        check_split(config, parallelism)
        self.config, self.parallelism, self.family = config, parallelism, family
        self.dtype = select_half_dtype(config, family)
        self.layer_blocks = list_layer_blocks(config, resolve_quantization(config, quantization))
        self.notes = config.notes
        if self.dtype != config.dtype:
            self.notes += (f"The model's dtype is {config.dtype}. It is modelled as served in {self.dtype}.",)

    def list_blocks(self, stage: int = 0) -> list[tuple[Block, int]]:
        """Return the distinct blocks of a pipeline stage, each with its repeat count."""
        layers = self.parallelism.list_stage_layers(self.config.layer_count, stage)
        first_blocks = [Block("embedding")] if stage == 0 else []
        last_block = Block("head" if layers.stop == self.config.layer_count else "send")
        return list(
            Counter([*first_blocks, *self.layer_blocks[layers.start : layers.stop], last_block]).items()
        )

    def build_block_graph(self, block: Block, step: StepShape, stage: int = 0, prefix: str = "") -> StepGraph:
        """Return the graph of `block` on the first rank of `stage`. `step` is that of one replica."""
        placement = RankPlacement(self.parallelism, self.parallelism.get_rank(stage=stage))
        graph = build_block_graph(self.config, block, step, self.dtype, prefix)
        if block.kind == "send":
            graph.outputs = send_tensors(graph, placement, graph.inputs)
            return graph
        return shard_graph(graph, placement, self.family, assumes_uniform_routing=True)

    def compute_footprint(self, stage: int = 0) -> Footprint:
        weight_bytes, input_bytes = {}, Counter[str]()
        for index, (block, repeat_count) in enumerate(self.list_blocks(stage)):
            # The embedding and the head have no prefix, so that a tied weight has one name.
            prefix = f"{index}/" if block.layer else ""
            graph = self.build_block_graph(block, (RequestGroup(1, 1),), stage, prefix)
            weight_bytes |= {name: weight.byte_count * repeat_count for name, weight in graph.weights.items()}
            for tensor in graph.inputs.values():
                if tensor.kind != "activation":
                    input_bytes[tensor.kind] += tensor.byte_count * repeat_count
        return Footprint(sum(weight_bytes.values()), input_bytes["cache"], input_bytes["state"])
