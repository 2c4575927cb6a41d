"""The shape of one step, and the blocks that a model consists of."""

from typing import Literal, NamedTuple

from .config import Layer
from .quantization import Scheme


class RequestGroup(NamedTuple):
    """Requests of one step that have the same lengths. A decoding request has one new token."""

    request_count: int
    new_tokens: int
    cached_tokens: int = 0

    @property
    def token_count(self) -> int:
        return self.request_count * self.new_tokens

    @property
    def context_length(self) -> int:
        return self.cached_tokens + self.new_tokens


StepShape = tuple[RequestGroup, ...]


class LayerSchemes(NamedTuple):
    """The quantization of the linear layers in each part of a decoder layer."""

    attention: Scheme | None = None
    mlp: Scheme | None = None  # the dense MLP, or the shared experts
    experts: Scheme | None = None


class Block(NamedTuple):
    """A part of a model. Equal blocks have equal graphs, apart from the names of their weights."""

    kind: Literal["embedding", "layer", "head", "send"]
    layer: Layer | None = None
    schemes: LayerSchemes = LayerSchemes()

    @property
    def name(self) -> str:
        if not self.layer:
            return self.kind
        return f"{self.layer.attention_kind} and {'experts' if self.layer.has_experts else 'mlp'}"
