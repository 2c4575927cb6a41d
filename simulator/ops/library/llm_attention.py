"""Causal attention over the packed tokens of an LLM step, and the KV cache that it reads."""

from collections.abc import Sequence
from math import ceil, prod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ....data.tensors.formats import FRACTAL, round_up
from ..base import Attrs, Invalid, InvalidDataError, Operand, Operands
from ..cost.describe import describe_movement
from ..registry import register
from ..work import KernelCall, Product, StoredTensor, Work, make_stored_tensor, sum_bytes
from .attention import CAUSAL_TILE_SIZE, describe_attention
from .llm_base import (
    LlmOp,
    SequenceGroup,
    check_integer_dtype,
    check_sequences,
    get_float_dtype,
    iterate_sequences,
    list_sequence_groups,
)


class AttentionShape(NamedTuple):
    """The sizes that determine the work of a fused attention kernel."""

    groups: Sequence[SequenceGroup]
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    is_causal: bool = True
    window: int = 0  # the keys that one query sees at most; 0 means no limit
    shares_cache: bool = False  # the values are a part of the keys, so they are not read separately

    def count_computed_keys(self, group: SequenceGroup) -> int:
        """Return the mean number of scores of a query. Only tiles that are entirely masked are skipped."""
        queries, keys = group.query_length, group.context_length
        if self.is_causal:
            keys = min(keys, max(0, keys - queries) + (queries + CAUSAL_TILE_SIZE) // 2)
        return max(1, min(keys, self.window + min(queries, CAUSAL_TILE_SIZE) - 1) if self.window else keys)

    def count_read_keys(self, group: SequenceGroup) -> int:
        keys = group.context_length
        return min(keys, self.window + group.query_length - 1) if self.window else keys

    def _get_group_product(self, group: SequenceGroup) -> Product:
        """The heads that share keys are stacked into one matrix."""
        rows, depth = group.query_length * self.heads // self.kv_heads, self.key_size + self.value_size
        return Product(group.sequence_count * self.kv_heads, rows, self.count_computed_keys(group), depth)

    def _count_padded_scores(self, group: SequenceGroup) -> int:
        product = self._get_group_product(group)
        return product.batch * round_up(product.m, FRACTAL) * product.n

    @property
    def product(self) -> Product:
        """The product of the group with the most cube work, widened to cover the work of all groups."""
        sizes = list(map(self._count_padded_scores, self.groups))
        largest = self._get_group_product(self.groups[sizes.index(max(sizes))])
        return largest._replace(n=ceil(largest.n * sum(sizes) / max(sizes)))

    def describe_work(self, call: KernelCall, query: StoredTensor, key: StoredTensor) -> Work:
        """Return the sum over the groups. The one with the most cube work selects the work class."""
        works, cache_size = [], 0
        for group in sorted(self.groups, key=self._count_padded_scores, reverse=True):
            dims = {
                "batch": group.sequence_count,
                "num_heads": self.heads,
                "num_kv_heads": self.kv_heads,
                "head_size": self.key_size,
                "seq_len": self.count_computed_keys(group),
                "is_causal": False,
            }
            shape = (group.sequence_count * group.query_length, self.heads, self.key_size)
            inputs = (make_stored_tensor(shape, query.dtype), key)
            works.append(describe_attention(call._replace(inputs=inputs, attrs=dims)))
            cache_size += group.sequence_count * self.count_read_keys(group) * self.kv_heads
        cache_bytes = cache_size * (self.key_size + (0 if self.shares_cache else self.value_size)) * key.width
        return works[0]._replace(
            read=query.nbytes + cache_bytes,
            vector=sum(work.vector for work in works),
            runs=sum(work.runs for work in works),
            run_bytes=round_up(self.key_size, FRACTAL) * query.width,  # a head is padded once, in L1
            product=self.product,
        )


def mask_keys(positions: np.ndarray, key_count: int, left: int = -1, right: int = 0) -> np.ndarray:
    """Return whether each key is at most `left` before and `right` after each position. -1 means no limit."""
    distances = positions[..., None] - np.arange(key_count)
    return ((distances <= left) | (left < 0)) & ((-distances <= right) | (right < 0))


def compute_softmax(scores: np.ndarray, sink: Any = -np.inf) -> np.ndarray:
    """`sink` is one more score, which has no value. A row that is entirely masked gives zeros."""
    largest = np.maximum(scores.max(-1, keepdims=True), sink, dtype=scores.dtype)
    largest[largest == -np.inf] = 0
    weights = np.exp(scores - largest)
    total = weights.sum(-1, keepdims=True) + np.exp(sink - largest)
    return np.divide(weights, np.where(total, total, 1), out=weights)


def write_cache(attrs: Attrs, rows: np.ndarray, cache: np.ndarray) -> np.ndarray:
    """Return `cache` with `rows` in the last slots of each sequence."""
    result = cache.astype(np.result_type(cache, rows))
    for sequence in iterate_sequences(attrs):
        result[sequence.new_slots] = rows[sequence.tokens]
    return result


def describe_cache_update(call: KernelCall, updates: Sequence[StoredTensor], row_length: int) -> Work:
    """Only `updates` are moved, in contiguous rows of `row_length` elements."""
    byte_count = sum_bytes(tuple(updates))
    main = make_stored_tensor((sum(update.size for update in updates),), updates[0].dtype)
    return describe_movement(call, main, row_length, read=byte_count, written=byte_count)


class ScatterPaKvCache(LlmOp):
    inputs = ("key", "key_cache", "value?", "value_cache?")
    cache_inputs = updated_inputs = ("key_cache", "value_cache")
    timed_as = "Scatter"
    has_sequences = exact = only_moves = True

    def infer(self, attrs: Attrs, *inputs: Any) -> list[Operand]:
        dims = self.bind_dims(inputs, "THD", "SHD", "THV", "SHV")
        check_sequences(attrs, dims["T"], dims["S"])
        if len(operands := list(filter(None, inputs))) == 3:
            raise Invalid("it requires both 'value' and 'value_cache', or neither")
        return [Operand(cache.shape, get_float_dtype(cache)) for cache in operands[1::2]]

    def describe_work(self, call: KernelCall) -> Work:
        return describe_cache_update(call, call.inputs[::2], prod(call.inputs[0].shape[1:]))

    def compute(self, attrs: Attrs, *inputs: Any) -> Any:
        arrays = [array for array in inputs if array is not None]
        return [write_cache(attrs, *pair) for pair in zip(arrays[::2], arrays[1::2], strict=True)]


class _PackedAttention(LlmOp):
    unit = "cube"
    timed_as = "FusedInferAttentionScore"
    has_sequences = uses_vector_unit = True
    fuses_vector_steps = False

    def get_shape(self, attrs: Attrs, inputs: Operands) -> AttentionShape:
        """`inputs` may omit the absent ones, as those of a `KernelCall` do."""
        raise NotImplementedError

    def product(self, attrs: Attrs, inputs: Operands, output: Operand) -> Product:
        return self.get_shape(attrs, inputs).product

    def describe_work(self, call: KernelCall) -> Work:
        return self.get_shape(call.attrs, call.inputs).describe_work(call, *call.inputs[:2])


class FusedInferAttentionScore(_PackedAttention):
    """Without `value_cache`, the values are the first `value_size` elements of the keys, as in MLA.

    `indices` lists the positions that each query may attend to, padded with -1.
    """

    inputs = ("query", "key_cache", "value_cache?", "indices?")
    cache_inputs = ("key_cache", "value_cache")
    attributes: ClassVar = {"scale": 0.0, "window": 0, "value_size": 0}

    def infer(
        self, attrs: Attrs, query: Operand, key: Operand, value: Any = None, indices: Any = None
    ) -> list[Operand]:
        dims = self.bind_dims((query, key, value, indices), "THD", "SGD", "SGV", "TI")
        check_sequences(attrs, dims["T"], dims["S"])
        check_integer_dtype("indices", indices)
        if dims["H"] % dims["G"]:
            raise Invalid(f"its {dims['H']} query heads are not a multiple of its {dims['G']} key heads")
        if bool(value) == bool(attrs["value_size"]) or attrs["value_size"] > dims["D"]:
            raise Invalid(f"it requires either 'value_cache', or a value_size from 1 to {dims['D']}")
        return [Operand((dims["T"], dims["H"], attrs["value_size"] or dims["V"]), get_float_dtype(query))]

    def get_shape(self, attrs: Attrs, inputs: Operands) -> AttentionShape:
        query, key, *others = filter(None, inputs)
        value_size, groups = attrs["value_size"] or others.pop(0).shape[-1], list_sequence_groups(attrs)
        if others and others[0].dtype in ("int32", "int64"):
            index_count = others[0].shape[-1]
            # Each query of a longer context gathers its own keys, as a decode step does.
            groups = [
                SequenceGroup(1, index_count, group.sequence_count * group.query_length)
                if group.context_length > index_count
                else group
                for group in groups
            ]
        return AttentionShape(
            groups,
            query.shape[1],
            key.shape[1],
            key.shape[2],
            value_size,
            window=attrs["window"],
            shares_cache=bool(attrs["value_size"]),
        )

    def compute(self, attrs: Attrs, query: Any, key: Any, value: Any = None, indices: Any = None) -> Any:
        value = key[..., : attrs["value_size"]] if value is None else value
        result = np.empty((*query.shape[:2], value.shape[-1]), query.dtype)
        scale, group_size = attrs["scale"] or query.shape[-1] ** -0.5, query.shape[1] // key.shape[1]
        for tokens, slots, _ in iterate_sequences(attrs):
            key_count = slots.stop - slots.start
            positions = np.arange(key_count - (tokens.stop - tokens.start), key_count)
            is_visible = mask_keys(positions, key_count, attrs["window"] - 1)
            if indices is not None:
                is_visible &= _mask_unlisted_keys(indices[tokens], key_count)
            for head in range(query.shape[1]):  # only one head's scores are in memory at a time
                scores = scale * query[tokens, head] @ key[slots, head // group_size].T
                weights = compute_softmax(np.where(is_visible, scores, -np.inf))
                result[tokens, head] = weights @ value[slots, head // group_size]
        return result


def _mask_unlisted_keys(indices: np.ndarray, key_count: int) -> np.ndarray:
    if indices.min() < -1 or indices.max() >= key_count:
        raise InvalidDataError(f"its indices must be from -1 to {key_count - 1}")
    is_listed = np.zeros((len(indices), key_count + 1), bool)
    np.put_along_axis(is_listed, indices, True, 1)
    return is_listed[:, :-1]


class LightningIndexer(_PackedAttention):
    """The `top_k` visible positions with the largest sum over the heads of weight * ReLU(query . key)."""

    inputs = ("query", "key_cache", "head_weights")
    cache_inputs = ("key_cache",)
    attributes: ClassVar = {"top_k": int}

    def infer(self, attrs: Attrs, *inputs: Operand) -> list[Operand]:
        dims = self.bind_dims(inputs, "THD", "SGD", "TH")
        check_sequences(attrs, dims["T"], dims["S"])
        if dims["G"] != 1:
            raise Invalid(f"its key_cache has {dims['G']} heads, expected 1")
        return [Operand((dims["T"], attrs["top_k"]), "int32")]

    def get_shape(self, attrs: Attrs, inputs: Operands) -> AttentionShape:
        _, heads, head_size = inputs[0].shape
        return AttentionShape(list_sequence_groups(attrs), heads, 1, head_size, value_size=0)

    def compute(self, attrs: Attrs, query: np.ndarray, key: np.ndarray, head_weights: np.ndarray) -> Any:
        result = np.full((len(query), attrs["top_k"]), -1, np.int32)
        for tokens, slots, new_slots in iterate_sequences(attrs):
            for token, slot in enumerate(range(new_slots.start, new_slots.stop), tokens.start):
                scores = np.maximum(key[slots.start : slot + 1, 0] @ query[token].T, 0) @ head_weights[token]
                selected = np.argsort(-scores, stable=True)[: attrs["top_k"]]
                result[token, : len(selected)] = selected
        return result


register(ScatterPaKvCache(), FusedInferAttentionScore(), LightningIndexer())
