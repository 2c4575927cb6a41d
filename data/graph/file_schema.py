"""The JSON graph file: a graph of ONNX ops, plus what ONNX cannot express."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, NonNegativeInt, field_validator, model_validator

from ..tensors.dtypes import ONNX_NUMBERS
from .hints import Hints

Number = bool | int | float


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class TensorSpec(_StrictModel):
    name: str = Field(min_length=1)
    dtype: str = "float32"
    shape: tuple[NonNegativeInt | str, ...]

    @field_validator("dtype")
    @classmethod
    def _check_dtype(cls, dtype: str) -> str:
        if dtype not in ONNX_NUMBERS:
            raise ValueError(f"use one of {', '.join(ONNX_NUMBERS)}")
        return dtype


class ConstantSpec(TensorSpec):
    """`values` lists the elements in row-major order, or is one fill value. `seed` gives normal noise."""

    values: list[Number] | Number | None = None
    seed: NonNegativeInt | None = None
    scale: float = 1.0
    shape_only: bool = False  # a weight without values, for timing and memory

    @model_validator(mode="after")
    def _check_value_source(self) -> ConstantSpec:
        source_count = (self.values is not None) + (self.seed is not None) + self.shape_only
        if source_count != 1 or any(isinstance(dim, str) for dim in self.shape):
            raise ValueError("specify a static shape, and either values or seed, or shape_only")
        return self


class NodeSpec(Hints):
    name: str = Field(min_length=1)
    op: str
    inputs: tuple[str, ...] = ()  # "" omits an optional input
    outputs: tuple[str, ...] = ()  # default: one output, with the node's name
    attributes: dict[str, int | float | str | list[int] | list[float]] = Field(default_factory=dict)
    subgraphs: tuple[SubgraphSpec, ...] = ()


class SubgraphSpec(_StrictModel):
    inputs: tuple[str, ...] = ()
    nodes: tuple[NodeSpec, ...] = ()
    outputs: tuple[str, ...]


class ThreadScopeSpec(_StrictModel):
    mode: Literal["auto", "manual"] = "auto"
    slices: int = Field(ge=2, le=255)
    window: int = Field(4, ge=1, le=26)


class GraphFile(_StrictModel):
    npuflow_graph: Literal[1]
    description: str = ""
    opset: int = 21
    inputs: tuple[TensorSpec, ...] = ()
    constants: tuple[ConstantSpec, ...] = ()
    nodes: tuple[NodeSpec, ...]
    outputs: tuple[str, ...]
    stream_count: int | None = Field(default=None, ge=1, le=1 << 16)
    event_count: int | None = Field(default=None, ge=-(1 << 31), lt=1 << 31)  # a GE int32
    thread_scopes: dict[str, ThreadScopeSpec] = {}
    catalogues: dict[str, dict[str, JsonValue]] = {}
