"""Packs and unpacks FFTS+ contexts and the queue entry that launches them.

FFTS+ is the chip's dataflow scheduler. A task is an array of contexts, each a unit of work with a
dependency counter and a list of the contexts that it signals. A context's id is its index.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from operator import index
from typing import ClassVar

from ..errors import DeviceFaultError, ErrorCode
from .ffts_fields import (
    CONTEXT_BYTES,
    HEADER,
    LAYOUTS,
    MAX_AT_END_SLOTS,
    MAX_BRANCH_SUCCESSORS,
    MAX_CONTEXTS,
    MAX_COUNTER,
    MAX_PREFETCHES,
    MAX_PRELOAD,
    MAX_SUCCESSORS,
    SQE_BYTES,
    SQE_FIELDS,
    SRC_SLOTS,
    Condition,
    ContextType,
    Field,
    Slots,
)

__all__ = [
    "CONTEXT_BYTES",
    "LAYOUTS",
    "MAX_AT_END_SLOTS",
    "MAX_BRANCH_SUCCESSORS",
    "MAX_CONTEXTS",
    "MAX_COUNTER",
    "MAX_PREFETCHES",
    "MAX_PRELOAD",
    "MAX_SUCCESSORS",
    "SQE_BYTES",
    "SRC_SLOTS",
    "Condition",
    "Context",
    "ContextType",
    "Sqe",
    "get_address_offset",
    "pack_context",
    "unpack_context",
]

_FFTS_PLUS = 4
_LOW_WORD = 0xFFFF_FFFF
_TYPES = {kind.value: kind for kind in ContextType}
_ID_LISTS = [struct.Struct(f"<{count}H") for count in range(MAX_SUCCESSORS + 1)]


@dataclass(slots=True)
class Context:
    """One context. A field that is absent from `fields` is 0.

    A cond switch has its true list in `successors` and its false list in `alternates`. An at_end has
    the at_start that it re-arms in `successors` and its out label in `alternates`.
    """

    type: ContextType
    pred_cnt: int = 0
    pred_cnt_init: int = 0
    successors: list[int] = field(default_factory=list)
    alternates: list[int] = field(default_factory=list)
    fields: dict[str, int] = field(default_factory=dict)


class _Codec:
    """Converts between named fields and a record that is stored as one integer."""

    def __init__(self, record_name: str, fields: Mapping[str, Field]) -> None:
        self._record_name = record_name
        self._fields = fields
        self._masks = {
            name: _shift_into_field(bit_field, (1 << bit_field.width) - 1)
            for name, bit_field in fields.items()
        }
        self.mask = sum(self._masks.values())
        self._by_bit_length = {
            bit + 1: (name, mask, fields[name].position, fields[name].high_position)
            for name, mask in self._masks.items()
            for bit in range(mask.bit_length())
            if mask >> bit & 1
        }

    def get_field(self, name: str) -> Field:
        if name not in self._fields:
            field_names = ", ".join(self._fields)
            raise DeviceFaultError(
                ErrorCode.UNKNOWN_FIELD, f"{self._record_name} has no field {name!r}. It has {field_names}."
            )
        return self._fields[name]

    def encode_fields(self, values: Mapping[str, int]) -> int:
        record = 0
        for name, value in values.items():
            bit_field = self._fields.get(name) or self.get_field(name)
            value = index(value)  # A NumPy integer would overflow when shifted.
            if value >> bit_field.width:
                raise DeviceFaultError(
                    ErrorCode.FIELD_OUT_OF_RANGE,
                    f"{name} of {self._record_name} is {value}; its range is 0 to {2**bit_field.width - 1}.",
                )
            if value:
                record |= _shift_into_field(bit_field, value)
        return record

    def decode_fields(self, record: int) -> dict[str, int]:
        """Return the non-zero fields. Most fields are zero, so only those with a set bit are visited."""
        values: dict[str, int] = {}
        record &= self.mask
        while record:
            name, mask, position, high_position = self._by_bit_length[record.bit_length()]
            bits = record & mask
            record ^= bits
            values[name] = bits >> position
            if high_position is not None:
                # The high part is stored before the low word.
                values[name] |= (bits & (1 << position) - 1) >> high_position << 32
        return values


def _shift_into_field(bit_field: Field, value: int) -> int:
    if bit_field.high_position is None:
        return value << bit_field.position
    return (value & _LOW_WORD) << bit_field.position | value >> 32 << bit_field.high_position


@cache
def _get_codec(kind: ContextType) -> _Codec:
    return _Codec(f"a context of type {kind.name}", LAYOUTS[kind].fields)


_HEADER = _Codec("a context", HEADER)
_SQE = _Codec("an FFTS+ queue entry", SQE_FIELDS)


def _parse_context_type(value: int) -> ContextType:
    if value not in _TYPES:
        raise DeviceFaultError(
            ErrorCode.UNKNOWN_CONTEXT_TYPE, f"{value:#x} is not the type of any FFTS+ context."
        )
    return _TYPES[value]


def _read_record(data: bytes, size: int, record_name: str) -> int:
    if len(data) != size:
        raise DeviceFaultError(
            ErrorCode.WRONG_RECORD_LENGTH, f"An FFTS+ {record_name} takes {size} bytes, not {len(data)}."
        )
    return int.from_bytes(data, "little")


def _check_count(kind: ContextType, slots: Slots, count: int) -> None:
    if count > slots.capacity:
        raise DeviceFaultError(
            ErrorCode.TOO_MANY_SUCCESSORS,
            f"A context of type {kind.name} lists {count} ids, but has {slots.capacity} slots.",
        )


def _write_ids(data: bytearray, kind: ContextType, slots: Slots, ids: list[int]) -> None:
    _check_count(kind, slots, len(ids))
    try:
        _ID_LISTS[len(ids)].pack_into(data, slots.offset, *ids)
    except struct.error as error:
        message = f"A context of type {kind.name} lists {ids}; every id must fit 16 bits."
        raise DeviceFaultError(ErrorCode.CONTEXT_ID_OUT_OF_RANGE, message) from error
    data[slots.count_offset] |= len(ids)


def _read_ids(data: bytes, kind: ContextType, slots: Slots) -> list[int]:
    if not (count := data[slots.count_offset] & slots.count_mask):
        return []
    _check_count(kind, slots, count)
    return list(_ID_LISTS[count].unpack_from(data, slots.offset))


@lru_cache(maxsize=1024)
def _encode_header(kind: ContextType, pred_cnt: int, pred_cnt_init: int) -> int:
    return _HEADER.encode_fields({"type": kind, "pred_cnt": pred_cnt, "pred_cnt_init": pred_cnt_init})


@lru_cache(maxsize=1024)
def _decode_header(record: int) -> tuple[ContextType, int, int]:
    header = _HEADER.decode_fields(record)
    return (
        _parse_context_type(header.get("type", 0)),
        header.get("pred_cnt", 0),
        header.get("pred_cnt_init", 0),
    )


def pack_context(context: Context) -> bytes:
    kind = _parse_context_type(context.type)
    header = _encode_header(kind, context.pred_cnt, context.pred_cnt_init)
    record = header | _get_codec(kind).encode_fields(context.fields)
    data = bytearray(record.to_bytes(CONTEXT_BYTES, "little"))
    _write_ids(data, kind, LAYOUTS[kind].successors, context.successors)
    if context.alternates:
        _write_ids(data, kind, LAYOUTS[kind].alternates, context.alternates)
    return bytes(data)


def unpack_links(data: bytes) -> Context:
    """Unpack only the type, the counters and the lists. Slots beyond a list's count are ignored."""
    kind, pred_cnt, pred_cnt_init = _decode_header(
        _read_record(data, CONTEXT_BYTES, "context") & _HEADER.mask
    )
    layout = LAYOUTS[kind]
    successors, alternates = (
        _read_ids(data, kind, layout.successors),
        _read_ids(data, kind, layout.alternates),
    )
    return Context(kind, pred_cnt, pred_cnt_init, successors, alternates, {})


def unpack_context(data: bytes) -> Context:
    """Reserved bits are ignored."""
    context = unpack_links(data)
    context.fields = _get_codec(context.type).decode_fields(int.from_bytes(data, "little"))
    return context


def get_address_offset(kind: ContextType, name: str) -> int:
    """Return the byte offset of the 64-bit word to which a loader adds a base, to relocate field `name`.

    The sum must fit the field: a narrower address shares the top of its word with other fields.
    """
    bit_field = _get_codec(kind).get_field(name)
    if not bit_field.is_address or bit_field.high_position is not None:
        raise DeviceFaultError(
            ErrorCode.FIELD_NOT_RELOCATABLE,
            f"{name} of a context of type {kind.name} is not a contiguous address field.",
        )
    return bit_field.position // 8


@dataclass(frozen=True, slots=True)
class Sqe:
    """The stream's queue entry for one FFTS+ task. Contexts below `ready_contexts` start at launch."""

    total_contexts: int = 0
    ready_contexts: int = 0
    preload_contexts: int = 0
    context_address: int = 0
    block_dim: int = 0
    stream_id: int = 0
    task_id: int = 0
    wrr_ratio: int = 0
    sub_type: int = 0
    timeout: int = 0
    prefetch_ost: int = 0
    cmaint_ost: int = 0
    aic_prefetch_lower: int = 0
    aic_prefetch_upper: int = 0
    aiv_prefetch_lower: int = 0
    aiv_prefetch_upper: int = 0

    ADDRESS_OFFSET: ClassVar[int] = SQE_FIELDS["context_address"].position // 8

    def to_bytes(self) -> bytes:
        values = {name: getattr(self, name) for name in self.__match_args__}
        return _SQE.encode_fields(values | {"ffts_type": _FFTS_PLUS}).to_bytes(SQE_BYTES, "little")

    @classmethod
    def from_bytes(cls, data: bytes) -> Sqe:
        values = _SQE.decode_fields(_read_record(data, SQE_BYTES, "queue entry"))
        ffts_type = values.pop("ffts_type", 0)
        if ffts_type != _FFTS_PLUS:
            raise DeviceFaultError(
                ErrorCode.NOT_FFTS_PLUS, f"A queue entry has ffts_type {ffts_type}; FFTS+ is {_FFTS_PLUS}."
            )
        return cls(**values)
