"""Attention, cache updates and rotary embedding on padded batches, as ONNX models have them.

A tensor of heads is [batch, heads, tokens, head size], or [batch, tokens, heads * head size].
"""

from math import prod
from typing import Any, ClassVar

import numpy as np

from ....data.tensors.formats import UNKNOWN
from ..base import (
    Attrs,
    AxisMap,
    Invalid,
    InvalidDataError,
    Operand,
    Operands,
    normalize_axis,
)
from ..registry import register
from ..work import KernelCall, Product, Work, count_vector_cycles, sum_bytes
from .llm_attention import AttentionShape, compute_softmax, describe_cache_update, mask_keys
from .llm_base import (
    BatchedOp,
    SequenceGroup,
    bind_shape,
    check_integer_dtype,
    get_float_dtype,
    matches_dim,
    pad_inputs,
)
from .llm_norm import check_rotary_size, rotate_pairs

# Values of `score_stage`. 0 to 3 are ONNX's, and the last gives 0 for a key outside the window.
NO_SCORES, MASKED_SCORES, NORMALIZED_SCORES, VISIBLE_SCORES = -1, 2, 3, 4
_MASK_PORT = 3
_SOFTCAP_PASSES = 6


def get_head_shape(shape: tuple[int, ...], heads: int) -> tuple[int, int, int, int]:
    """Return the batch, heads, tokens and head size of a tensor of heads. `heads` applies to rank 3."""
    if len(shape) == 4:
        return shape
    if len(shape) != 3:
        raise Invalid(f"its input {list(shape)} must have rank 3 or 4")
    batch, tokens, hidden_size = shape
    if heads < 1 or (hidden_size != UNKNOWN and hidden_size % heads):
        raise Invalid(f"its input {list(shape)} cannot be divided into {heads} heads")
    return batch, heads, tokens, UNKNOWN if hidden_size == UNKNOWN else hidden_size // heads


def _view_heads(array: np.ndarray, heads: int) -> np.ndarray:
    batch, heads, tokens, head_size = get_head_shape(array.shape, heads)
    return array if array.ndim == 4 else array.reshape(batch, tokens, heads, head_size).swapaxes(1, 2)


def _read_lengths(last_indices: np.ndarray, capacity: int) -> np.ndarray:
    """Return the number of tokens of each sequence, from the index of its last token."""
    if last_indices.min() < 0 or last_indices.max() >= capacity:
        raise InvalidDataError(
            f"its seqlens_k is {last_indices.ravel().tolist()}, expected 0 to {capacity - 1}"
        )
    return last_indices.ravel() + 1


def _check_lengths(name: str, lengths: Operand | None, batch: int) -> None:
    check_integer_dtype(name, lengths)
    if lengths and UNKNOWN not in lengths.shape and not matches_dim(lengths.size, batch):
        raise Invalid(f"its input {name!r} has shape {list(lengths.shape)}, expected [{batch}]")


def _map_batch_axis(inputs: Operands, outputs: Operands, ports: tuple[int, ...], port: int, axis: int) -> Any:
    """Return the map of axis 0, which is the batch axis of the inputs at `ports` and of all outputs."""
    axes = [0 if index in ports else None for index in range(len(inputs))]
    return AxisMap(axes, [0] * len(outputs)) if port in ports and not axis else None


class BatchAttention(BatchedOp):
    """The first query has the position `offset`, or the position that makes the last one end its sequence.

    A sequence has `lengths` keys. With `has_last_indices` it has one more, and no position is negative.
    With `new_keys`, the offset is the number of keys before those. With `score_stage`, the result is the
    scores. `key_count` limits the slots that are read.
    """

    inputs = ("query", "key", "value", "mask?", "lengths?", "sink?", "new_keys?")
    cache_inputs, wide_inputs = ("key", "value"), ("mask",)
    attributes: ClassVar = {
        "num_heads": 0, "num_kv_heads": 0, "scale": 0.0, "softcap": 0.0, "left_window": -1,
        "right_window": -1, "offset": 0, "has_last_indices": 0, "score_stage": NO_SCORES, "key_count": 0,
    }  # fmt: skip
    unit = "cube"
    timed_as = "FusedInferAttentionScore"
    uses_vector_unit = ignores_masked_scores = True
    fuses_vector_steps = False
    mask_port = _MASK_PORT

    def _bind_heads(self, attrs: Attrs, inputs: Operands) -> dict[str, int]:
        dims: dict[str, int] = {}
        for port, pattern in enumerate(("BHQD", "BGKD", "BGKV")):
            shape = get_head_shape(inputs[port].shape, attrs["num_kv_heads" if port else "num_heads"])
            bind_shape(dims, f"its {self.input_name(port)}, by head,", shape, pattern)
        return dims | {"K": min(dims["K"], attrs["key_count"] or dims["K"])}

    def infer(self, attrs: Attrs, *inputs: Any) -> list[Operand]:
        dims, (mask, lengths, sink) = self._bind_heads(attrs, inputs), pad_inputs(inputs[3:], 3)
        batch, heads, queries, keys, value_size = (dims[letter] for letter in "BHQKV")
        if UNKNOWN not in (heads, dims["G"]) and (not dims["G"] or heads % dims["G"]):
            raise Invalid(f"its {heads} query heads are not a multiple of its {dims['G']} key heads")
        if not keys:
            raise Invalid("it has no keys")
        if mask and not (
            1 <= mask.rank <= 4
            and (keys == UNKNOWN or mask.shape[-1] <= keys)
            and all(
                size == 1 or matches_dim(size, expected)
                for size, expected in zip(mask.shape[-2::-1], (queries, heads, batch), strict=False)
            )
        ):
            raise Invalid(
                f"its mask {list(mask.shape)} does not broadcast to {[batch, heads, queries, keys]}"
            )
        _check_lengths("lengths", lengths, batch)
        if sink:
            bind_shape(dims, "its sink", sink.shape, "H")
        shape = (batch, heads, queries, value_size if attrs["score_stage"] == NO_SCORES else keys)
        if inputs[0].rank == 3 and attrs["score_stage"] == NO_SCORES:
            shape = (batch, queries, UNKNOWN if value_size == UNKNOWN else heads * value_size)
        return [Operand(shape, get_float_dtype(inputs[0]))]

    def map_axis(self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int) -> Any:
        has_batched_mask = any(mask and mask.rank == 4 for mask in inputs[_MASK_PORT:][:1])
        return _map_batch_axis(inputs, outputs, (0, 1, 2, 4, 6, *[_MASK_PORT] * has_batched_mask), port, axis)

    def _get_shape(self, attrs: Attrs, inputs: Operands) -> AttentionShape:
        """`lengths` is data, so every sequence is assumed to fill its keys."""
        dims, left, right = self._bind_heads(attrs, inputs), attrs["left_window"], attrs["right_window"]
        return AttentionShape(
            [SequenceGroup(max(1, dims["Q"]), dims["K"], max(1, dims["B"]))],
            *(dims[letter] for letter in "HGDV"),
            is_causal=not right,
            window=left + right + 1 if min(left, right) >= 0 else 0,
        )

    def product(self, attrs: Attrs, inputs: Operands, output: Operand) -> Product:
        return self._get_shape(attrs, inputs).product

    def describe_work(self, call: KernelCall) -> Work:
        shape = self._get_shape(call.attrs, call.inputs)
        work, score_count = shape.describe_work(call, *call.inputs[:2]), prod(shape.product.dims[:3])
        softcap_cycles = count_vector_cycles(_SOFTCAP_PASSES, score_count, 4) if call.attrs["softcap"] else 0
        return work._replace(read=work.read + sum_bytes(call.inputs[3:]), vector=work.vector + softcap_cycles)

    def compute(self, attrs: Attrs, query: Any, key: Any, value: Any, *optional: Any) -> np.ndarray:
        mask, lengths, sink, new_keys = pad_inputs(optional, 4)
        operands = (Operand(array.shape, "float32") for array in (query, key, value))
        result, stage = np.empty(self.infer(attrs, *operands)[0].shape, query.dtype), attrs["score_stage"]
        query, outputs = (_view_heads(array, attrs["num_heads"]) for array in (query, result))
        slots = slice(attrs["key_count"] or None)
        key, value = (_view_heads(array, attrs["num_kv_heads"])[:, :, slots] for array in (key, value))
        (batch, heads, query_count, head_size), key_count = query.shape, key.shape[2]
        bias = np.broadcast_to(_convert_mask(mask, key_count), (batch, heads, query_count, key_count))
        offset = attrs["offset"] if new_keys is None else key_count - new_keys.shape[-2]
        is_visible = _mask_positions(attrs, offset, lengths, query_count, key_count)
        is_visible = np.broadcast_to(is_visible, (batch, query_count, key_count))
        scale, softcap, group_size = (
            attrs["scale"] or head_size**-0.5,
            attrs["softcap"],
            heads // key.shape[1],
        )
        for sample, group in np.ndindex(key.shape[:2]):  # only one group's scores are in memory at a time
            members = slice(group * group_size, (group + 1) * group_size)
            scores = scale * query[sample, members] @ key[sample, group].T
            capped = softcap * np.tanh(scores / softcap) if softcap > 0 else scores
            masked = np.where(is_visible[sample], capped + bias[sample, members], -np.inf)
            weights = compute_softmax(masked, -np.inf if sink is None else sink[members, None, None])
            if stage == NO_SCORES:
                outputs[sample, members] = weights @ value[sample, group]
            elif stage == VISIBLE_SCORES:
                outputs[sample, members] = np.where(is_visible[sample], masked, 0)
            else:
                outputs[sample, members] = (scores, capped, masked, weights)[stage]
        return result


def _convert_mask(mask: np.ndarray | None, key_count: int) -> np.ndarray:
    """Return the term that `mask` adds to the scores. Keys beyond its last dimension are masked."""
    if mask is None:
        return np.zeros((), np.float32)
    if mask.dtype == bool:
        mask = np.where(mask, np.float32(0), np.float32(-np.inf))
    elif mask.dtype.kind != "f":
        mask = mask.astype(np.float32)
    widths = [*[(0, 0)] * (mask.ndim - 1), (0, key_count - mask.shape[-1])]
    return np.pad(mask, widths, constant_values=-np.inf)


def _mask_positions(attrs: Attrs, offset: int, lengths: Any, query_count: int, key_count: int) -> np.ndarray:
    """Return whether each query sees each key, as [batch or 1, queries, keys]."""
    if lengths is None:
        lengths, offsets = np.array([key_count]), np.array([offset])
    elif attrs["has_last_indices"]:
        lengths = _read_lengths(lengths, key_count)
        offsets = np.maximum(0, lengths - query_count)
    else:
        offsets = lengths.ravel() - query_count
    positions = offsets[:, None] + np.arange(query_count)
    is_in_window = mask_keys(positions, key_count, attrs["left_window"], attrs["right_window"])
    return is_in_window & (np.arange(key_count) < lengths.reshape(-1, 1, 1))


class AppendKvCache(BatchedOp):
    """Appends the new keys and values to the past ones.

    With `last_indices`, the new tokens end at that index, later slots are zero, and the result has
    `total_length` slots, or as many as the past if that is more.
    """

    inputs = ("key", "value", "past_key?", "past_value?", "last_indices?", "total_length?")
    value_inputs = ("total_length",)
    cache_inputs = updated_inputs = ("past_key", "past_value")
    attributes: ClassVar = {"num_kv_heads": 0}
    timed_as = "Scatter"
    exact = only_moves = True

    def infer(self, attrs: Attrs, *inputs: Any) -> list[Operand]:
        total_length = pad_inputs(inputs, 6)[5]
        check_integer_dtype("total_sequence_length", total_length)
        if total_length and total_length.size != 1:
            raise Invalid(
                f"its total_sequence_length has shape {list(total_length.shape)}, expected a scalar"
            )
        return self._infer_caches(attrs, inputs, total_length and int(total_length.value.item()))

    def infer_dynamic(self, attrs: Attrs, *inputs: Any) -> list[Operand]:
        is_unknown = any(total_length and total_length.data is None for total_length in inputs[5:])
        return self._infer_caches(attrs, inputs, UNKNOWN) if is_unknown else self.infer(attrs, *inputs)

    def _infer_caches(self, attrs: Attrs, inputs: Operands, total_length: int | None) -> list[Operand]:
        key, value, past_key, past_value, last_indices = pad_inputs(inputs, 5)
        if bool(past_key) != bool(past_value):
            raise Invalid("it requires both past_key and past_value, or neither")
        dims = {} if past_key else {"P": 0}
        for port, pattern in enumerate(("BGND", "BGNV", "BGPD", "BGPV")[: 4 if past_key else 2]):
            shape = (
                inputs[port].shape if port > 1 else get_head_shape(inputs[port].shape, attrs["num_kv_heads"])
            )
            bind_shape(dims, f"its {self.input_name(port)}, by head,", shape, pattern)
        _check_lengths("seqlens_k", last_indices, dims["B"])
        length = dims["P"] + dims["N"]
        if UNKNOWN in (dims["P"], dims["N"], total_length):
            length = UNKNOWN
        elif total_length is not None:
            if not dims["N"] <= total_length <= length:
                raise Invalid(
                    f"its total_sequence_length is {total_length}, expected {dims['N']} to {length}"
                )
            length = max(dims["P"], total_length)
        return [
            Operand((dims["B"], dims["G"], length, dims[letter]), get_float_dtype(operand))
            for letter, operand in (("D", past_key or key), ("V", past_value or value))
        ]

    def map_axis(self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int) -> Any:
        return _map_batch_axis(inputs, outputs, (0, 1, 2, 3, 4), port, axis)

    def describe_work(self, call: KernelCall) -> Work:
        return describe_cache_update(call, call.inputs[:2], call.outputs[0].shape[-1])

    def compute(self, attrs: Attrs, *inputs: Any) -> list[np.ndarray]:
        key, value, past_key, past_value, last_indices, total_length = pad_inputs(inputs, 6)
        results = []
        for rows, past in ((key, past_key), (value, past_value)):
            rows = _view_heads(rows, attrs["num_kv_heads"])
            past = rows[:, :, :0] if past is None else past
            if last_indices is None:
                results.append(np.concat([past, rows], 2))
                continue
            (batch, heads, count, size), capacity = rows.shape, max(past.shape[2], total_length.item())
            result = np.zeros((batch, heads, capacity, size), np.result_type(past, rows))
            for sample, length in enumerate(_read_lengths(last_indices, capacity)):
                start = max(0, length - count)
                result[sample, :, :start] = past[sample, :, :start]
                result[sample, :, start : start + count] = rows[sample]
            results.append(result)
        return results


class TensorScatter(BatchedOp):
    """ONNX's update of a cache of fixed length."""

    domain = ""
    inputs = ("cache", "update", "write_indices?")
    cache_inputs = updated_inputs = ("cache",)
    attributes: ClassVar = {"axis": -2, "mode": "linear"}
    timed_as = "Scatter"
    exact = only_moves = True

    def infer(self, attrs: Attrs, cache: Operand, update: Operand, indices: Any = None) -> list[Operand]:
        if not (axis := normalize_axis(attrs["axis"], cache.rank)):
            raise Invalid("its axis is 0, which is the batch axis")
        if attrs["mode"] not in ("linear", "circular"):
            raise Invalid(f"attribute 'mode' is {attrs['mode']!r}, expected 'linear' or 'circular'")
        if update.rank != cache.rank or not all(
            matches_dim(size, capacity) or (index == axis and size < capacity)
            for index, (size, capacity) in enumerate(zip(update.shape, cache.shape, strict=True))
        ):
            raise Invalid(
                f"update {list(update.shape)} does not fit in cache {list(cache.shape)} on axis {axis}"
            )
        _check_lengths("write_indices", indices, cache.shape[0])
        return [Operand(cache.shape, cache.dtype)]

    def describe_work(self, call: KernelCall) -> Work:
        update = call.inputs[1]
        return describe_cache_update(call, [update], prod(update.shape[call.attrs["axis"] :]))

    def compute(self, attrs: Attrs, cache: np.ndarray, update: np.ndarray, indices: Any = None) -> np.ndarray:
        result = cache.astype(np.result_type(cache, update))
        slots, rows = (np.moveaxis(array, attrs["axis"], 1) for array in (result, update))
        starts = np.zeros(len(cache), int) if indices is None else indices
        targets, capacity = starts.reshape(-1, 1) + np.arange(rows.shape[1]), slots.shape[1]
        if attrs["mode"] == "linear" and ((targets < 0) | (targets >= capacity)).any():
            raise InvalidDataError(f"its write_indices {starts.tolist()} exceed the cache's {capacity} slots")
        slots[np.arange(len(cache))[:, None], targets % capacity] = rows
        return result


class BatchRotaryEmbedding(BatchedOp):
    """`cos` and `sin` are [batch, tokens, pairs], or with `positions` they are tables of [position, pairs].

    `positions` is [batch, tokens], or one first position. With `has_last_indices` it is the last position of
    each sequence, and a shorter sequence starts at 0.
    """

    inputs = ("x", "cos", "sin", "positions?")
    attributes: ClassVar = {"num_heads": 0, "interleaved": 0, "rotary_size": 0, "has_last_indices": 0}
    timed_as = "RotaryPositionEmbedding"
    passes = 3

    def infer(
        self, attrs: Attrs, x: Operand, cos: Operand, sin: Operand, positions: Any = None
    ) -> list[Operand]:
        batch, _, tokens, head_size = get_head_shape(x.shape, attrs["num_heads"])
        dims = self.bind_dims((x, cos, sin), "", *["MP" if positions else "LTP"] * 2)
        pair_count = attrs["rotary_size"] // 2 or dims["P"]
        if UNKNOWN not in (head_size, dims["P"]):
            check_rotary_size(pair_count, head_size)
            if pair_count > dims["P"]:
                raise Invalid(f"it rotates {pair_count} pairs, but its tables have {dims['P']} columns")
        check_integer_dtype("positions", positions)
        leading_dims = positions.shape if positions else cos.shape[:2]
        if attrs["has_last_indices"]:
            _check_lengths("positions", positions, batch)
        elif leading_dims not in ((), (1,)) and (
            len(leading_dims) != 2
            or not (leading_dims[0] == 1 or matches_dim(leading_dims[0], batch))
            or not matches_dim(leading_dims[1], tokens)
        ):
            raise Invalid(f"it has positions for {list(leading_dims)} tokens, expected {[batch, tokens]}")
        return [Operand(x.shape, get_float_dtype(x))]

    def map_axis(self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int) -> Any:
        return _map_batch_axis(inputs, outputs, (0, 3) if any(inputs[3:]) else (0, 1, 2), port, axis)

    def describe_work(self, call: KernelCall) -> Work:
        """Only one row of each table is read for each token."""
        x, *tables = call.inputs[:3]
        batch, _, tokens, _ = get_head_shape(x.shape, call.attrs["num_heads"])
        work = call.op.describe(call._replace(inputs=(x,)))
        return work._replace(
            read=x.nbytes + sum(batch * tokens * table.shape[-1] * table.width for table in tables)
        )

    def compute(self, attrs: Attrs, x: np.ndarray, cos: Any, sin: Any, positions: Any = None) -> np.ndarray:
        heads = _view_heads(x, attrs["num_heads"])
        if positions is not None:
            if attrs["has_last_indices"]:
                positions = np.maximum(0, positions.ravel() + 1 - heads.shape[2])
            if positions.ndim < 2:
                positions = positions.reshape(-1, 1) + np.arange(heads.shape[2])
            if positions.min() < 0 or positions.max() >= len(cos):
                raise InvalidDataError(f"its positions must be from 0 to {len(cos) - 1}")
            cos, sin = cos[positions], sin[positions]
        pairs = slice(attrs["rotary_size"] // 2 or None)
        result = rotate_pairs(heads, cos[:, None, :, pairs], sin[:, None, :, pairs], attrs["interleaved"])
        return result if x.ndim == 4 else result.swapaxes(1, 2).reshape(x.shape)


register(BatchAttention(), AppendKvCache(), TensorScatter(), BatchRotaryEmbedding())
