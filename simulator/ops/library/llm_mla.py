"""Multi-head latent attention (MLA): the kernels that write its cache of latent vectors and rotary keys."""

from typing import Any, ClassVar

import numpy as np

from ..base import Attrs, Invalid, Operand, Operands
from ..registry import register
from ..work import KernelCall, Product, Work, sum_bytes
from .experts import describe_experts
from .llm_attention import write_cache
from .llm_base import LlmOp, check_sequences, get_float_dtype, pad_inputs
from .llm_matmul import check_weight, dequantize_weight, multiply_by_head
from .llm_norm import normalize_rms, rotate_pairs

_CACHE_PORT = 9  # of MlaProlog


def _check_cache(attrs: Attrs, dims: dict[str, int]) -> None:
    check_sequences(attrs, dims["T"], dims["S"])
    if (dims["G"], dims["W"]) != (1, width := dims["C"] + 2 * dims["P"]):
        raise Invalid(f"its cache has {dims['G']} heads of size {dims['W']}, expected 1 of size {width}")


def _write_latent_cache(attrs: Attrs, kv: np.ndarray, gamma: Any, cos: Any, sin: Any, cache: Any) -> Any:
    rows = rotate_pairs(kv, cos, sin, attrs["interleaved"], len(gamma))
    rows[:, : len(gamma)] = normalize_rms(kv[:, : len(gamma)], gamma, attrs["epsilon"])
    return write_cache(attrs, rows[:, None], cache)


class KvRmsNormRopeCache(LlmOp):
    """Normalizes the latent part of each row, rotates the remainder, and writes both to the cache."""

    inputs = ("kv", "gamma", "cos", "sin", "cache")
    cache_inputs = updated_inputs = ("cache",)
    attributes: ClassVar = {"epsilon": 1e-6, "interleaved": 0}
    timed_as = "KvRmsNormRopeCache"
    has_sequences = True

    def infer(self, attrs: Attrs, *inputs: Operand) -> list[Operand]:
        _check_cache(attrs, self.bind_dims(inputs, "TW", "C", "TP", "TP", "SGW"))
        return [Operand(inputs[-1].shape, get_float_dtype(inputs[-1]))]

    def describe_work(self, call: KernelCall) -> Work:
        return call.op.describe(call._replace(inputs=call.inputs[:-1], outputs=call.inputs[:1]))

    def compute(self, attrs: Attrs, *inputs: np.ndarray) -> np.ndarray:
        return _write_latent_cache(attrs, *inputs)


class MlaProlog(LlmOp):
    """Everything before attention in a decode step. `key_up` is absorbed into the query that it returns."""

    inputs = (
        "x", "query_down", "query_up", "key_up", "kv_down", "query_gamma", "kv_gamma", "cos", "sin", "cache",
        "query_down_scale?", "query_up_scale?", "kv_down_scale?",
    )  # fmt: skip
    wide_inputs = ("query_down_scale", "query_up_scale", "kv_down_scale")
    cache_inputs, updated_inputs = ("cache",), ("", "cache")
    attributes: ClassVar = {"epsilon": 1e-6, "interleaved": 0}
    unit = "cube"
    timed_as = "MlaProlog"
    has_sequences = uses_vector_unit = True

    def infer(self, attrs: Attrs, *inputs: Any) -> list[Operand]:
        dims = self.bind_dims(inputs, "TX", "QX", "UQ", "HCD", "WX", "Q", "C", "TP", "TP", "SGW")
        _check_cache(attrs, dims)
        if dims["U"] != (expected := dims["H"] * (dims["D"] + 2 * dims["P"])):
            raise Invalid(f"its input 'query_up' has {dims['U']} rows, expected {expected}")
        scales = pad_inputs(inputs[_CACHE_PORT + 1 :], 3)
        for port, scale in zip((1, 2, 4), scales, strict=True):
            check_weight(inputs[port], scale, inputs[port].shape[1])
        query, cache = (
            Operand((dims["T"], dims["H"], dims["W"]), get_float_dtype(inputs[0])),
            inputs[_CACHE_PORT],
        )
        return [query, Operand(cache.shape, get_float_dtype(cache))]

    def product(self, attrs: Attrs, inputs: Operands, output: Operand) -> Product:
        """One product with as many multiplications as the four projections."""
        token_count, depth = inputs[0].shape
        return Product(1, token_count, max(1, sum(weight.size for weight in inputs[1:5]) // depth), depth)

    def describe_work(self, call: KernelCall) -> Work:
        work = describe_experts(call._replace(inputs=call.inputs[:_CACHE_PORT], outputs=call.outputs[:1]))
        return work._replace(read=sum_bytes(call.inputs) - call.inputs[_CACHE_PORT].nbytes)

    def compute(self, attrs: Attrs, x: np.ndarray, *inputs: Any) -> Any:
        query_down, query_up, key_up, kv_down, query_gamma, kv_gamma, cos, sin, cache, *scales = inputs
        query_down, query_up, kv_down = map(
            dequantize_weight, (query_down, query_up, kv_down), pad_inputs(scales, 3), strict=True
        )
        heads, _, plain_size = key_up.shape
        query = normalize_rms(x @ query_down.T, query_gamma, attrs["epsilon"]) @ query_up.T
        plain, rotary = np.split(query.reshape(len(x), heads, -1), [plain_size], -1)
        rotary = rotate_pairs(rotary, cos[:, None], sin[:, None], attrs["interleaved"])
        return [
            np.concat([multiply_by_head(plain, key_up), rotary], -1),
            _write_latent_cache(attrs, x @ kv_down.T, kv_gamma, cos, sin, cache),
        ]


register(KvRmsNormRopeCache(), MlaProlog())
