"""Gated delta-net linear attention. Each sequence has a state of fixed size, and no KV cache."""

from typing import Any

import numpy as np

from ..base import Attrs, Invalid, Operand, Operands
from ..cost.describe import describe_streaming
from ..registry import register
from ..work import KernelCall, Work, count_vector_cycles
from .llm_base import LlmOp, check_sequences, get_float_dtype, iterate_sequences
from .llm_norm import apply_silu

_L2_NORM_EPSILON = 1e-6
_STATE_PASSES = 6  # per update: the decay, two products with their sums, and the outer product


class _StatefulOp(LlmOp):
    """No vendor kernel of these ops was measured, so they have no work class."""

    cache_inputs, updated_inputs = ("state",), ("", "state")
    has_sequences = True

    def bytes_read(self, inputs: Operands, output: Operand) -> list[int]:
        return [operand.nbytes for operand in inputs]

    def check_states(self, attrs: Attrs, dims: dict[str, int]) -> None:
        check_sequences(attrs, dims["T"])
        if (count := sum(attrs["sequence_counts"])) != dims["B"]:
            raise Invalid(f"it has {count} sequences, but its state has {dims['B']}")


class CausalConv1d(_StatefulOp):
    """SiLU of a depthwise convolution over the tokens. The state holds the preceding inputs."""

    inputs = ("x", "weight", "state")
    passes = 12

    def infer(self, attrs: Attrs, x: Operand, weight: Operand, state: Operand) -> list[Operand]:
        dims = self.bind_dims((x, weight, state), "TC", "CW", "BPC")
        self.check_states(attrs, dims)
        if dims["P"] != dims["W"] - 1:
            raise Invalid(f"its state holds {dims['P']} tokens, expected {dims['W'] - 1}")
        return [Operand(operand.shape, get_float_dtype(operand)) for operand in (x, state)]

    def describe_work(self, call: KernelCall) -> Work:
        return describe_streaming(call.with_variant(passes=self.passes), call.inputs[0], call.inputs[0].size)

    def compute(self, attrs: Attrs, x: np.ndarray, weight: np.ndarray, state: np.ndarray) -> Any:
        result, state = np.empty_like(x), state.copy()
        for index, (tokens, *_) in enumerate(iterate_sequences(attrs)):
            history = np.concat([state[index], x[tokens]])
            windows = np.lib.stride_tricks.sliding_window_view(history, weight.shape[1], 0)
            result[tokens], state[index] = (windows * weight).sum(-1), history[-state.shape[1] :]
        return [apply_silu(result), state]


class GatedDeltaRule(_StatefulOp):
    """For each token: S *= exp(log_decay); S += beta * outer(k, v - k S); the result is q S.

    Queries and keys are L2-normalized first, and queries are scaled by 1 / sqrt(key size).
    """

    inputs = ("query", "key", "value", "log_decay", "beta", "state")
    wide_inputs = ("log_decay",)

    def infer(self, attrs: Attrs, *inputs: Operand) -> list[Operand]:
        dims = self.bind_dims(inputs, "TGK", "TGK", "THV", "TH", "TH", "BHKV")
        self.check_states(attrs, dims)
        if dims["H"] % dims["G"]:
            raise Invalid(f"its {dims['H']} value heads are not a multiple of its {dims['G']} key heads")
        return [Operand(operand.shape, get_float_dtype(operand)) for operand in (inputs[2], inputs[5])]

    def granule(self, attrs: Attrs, inputs: Operands, output: Operand) -> int:
        return output.shape[-1]

    def describe_work(self, call: KernelCall) -> Work:
        """A prefill is priced as one update per token: served prefills are no faster than that."""
        state = call.inputs[5]
        _, heads, key_size, value_size = state.shape
        element_passes = call.inputs[0].shape[0] * _STATE_PASSES * key_size * value_size
        return describe_streaming(call, state, 0, vector=count_vector_cycles(1, heads * element_passes, 4))

    def compute(self, attrs: Attrs, query: Any, key: Any, value: Any, *others: np.ndarray) -> Any:
        log_decay, beta, state = others
        query, key = (
            (rows / np.sqrt(np.square(rows).sum(-1, keepdims=True) + _L2_NORM_EPSILON)).repeat(
                value.shape[1] // rows.shape[1], 1
            )
            for rows in (query, key)
        )
        result, state = np.empty_like(value), state.copy()
        for matrix, (tokens, *_) in zip(state, iterate_sequences(attrs), strict=True):
            for token in range(tokens.start, tokens.stop):
                matrix *= np.exp(log_decay[token])[:, None, None]
                delta = beta[token, :, None] * (value[token] - np.vecmat(key[token], matrix))
                matrix += key[token, :, :, None] * delta[:, None]
                result[token] = np.vecmat(query[token], matrix)
        return [result * query.shape[-1] ** -0.5, state]


register(CausalConv1d(), GatedDeltaRule())
