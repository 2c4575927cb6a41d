"""What the LLM kernels share: the `npuflow` domain, operand checks, and the sequences of a packed step."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from ....data.tensors.dtypes import is_float
from ....data.tensors.formats import UNKNOWN
from ..attributes import read_attribute, read_count, read_list
from ..base import Attrs, Invalid, Op, Operand, Operands

DOMAIN = "npuflow"
SEQUENCE_ATTRIBUTES = ("query_lengths", "context_lengths", "sequence_counts")


class SequenceGroup(NamedTuple):
    """Consecutive sequences with equal lengths."""

    query_length: int
    context_length: int  # the cached tokens and the new ones
    sequence_count: int


class SequenceSlices(NamedTuple):
    """The rows of one sequence on the token axis, and on the slot axis of a cache."""

    tokens: slice
    slots: slice
    new_slots: slice


class LlmOp(Op):
    """An op that validates its own attributes. Its type is the name of its class."""

    attributes: ClassVar[dict[str, Any]] = {}  # see `read_attributes`
    has_sequences = False  # it also has the attributes in `SEQUENCE_ATTRIBUTES`

    domain = DOMAIN

    def __init__(self) -> None:
        self.name = f"{self.domain}.{type(self).__name__}".lstrip(".")

    def upgrade(self, attrs: Attrs, version: int, outputs: int) -> Attrs:
        sequences = _read_sequence_attributes(attrs) if self.has_sequences else {}
        others = {name: value for name, value in attrs.items() if name not in sequences}
        return sequences | read_attributes(others, self.attributes)

    def bytes_read(self, inputs: Operands, output: Operand) -> list[int]:
        """A cache that is updated in place is not read."""
        sizes = super().bytes_read(inputs, output)
        return [
            0 if self.input_name(port) in self.updated_inputs else size for port, size in enumerate(sizes)
        ]

    def bind_dims(self, operands: Sequence[Any], *patterns: str) -> dict[str, int]:
        """Return the size of each letter in `patterns`, which name the axes of `operands` in port order."""
        dims: dict[str, int] = {}
        for port, (operand, pattern) in enumerate(zip(operands, patterns, strict=False)):
            if operand and pattern:
                description = f"input {port} ({self.input_name(port)!r})"
                bind_shape(dims, description, operand.shape, pattern)
                if not operand.size and not isinstance(self, BatchedOp):
                    raise Invalid(f"{description} is empty")
        return dims


class BatchedOp(LlmOp):
    """A kernel for ONNX models. Its `infer` also accepts empty tensors and dynamic dimensions."""

    def infer_dynamic(self, attrs: Attrs, *inputs: Any) -> list[Operand]:
        return self.infer(attrs, *inputs)


def read_attributes(attrs: Attrs, defaults: dict[str, Any]) -> Attrs:
    """Return `attrs` with `defaults`, in which a type marks a required attribute, and `int` a positive one.

    An integer, other than an axis or a flag, must be at least its default or 1, whichever is less.
    """
    if unknown_names := attrs.keys() - defaults.keys():
        raise Invalid(f"attribute {min(unknown_names)!r} is unknown, expected one of {sorted(defaults)}")
    result = {}
    for name, default in defaults.items():
        if default is int:
            result[name] = read_count(attrs, name)
        elif isinstance(default, type):
            result[name] = read_attribute(attrs, name, default)
        elif isinstance(default, int) and not name.endswith("axis"):
            result[name] = read_count(attrs, name, default, minimum=0 if default is True else min(default, 1))
        else:
            result[name] = read_attribute(attrs, name, type(default), default)
    return result


def bind_shape(dims: dict[str, int], description: str, shape: Sequence[int], pattern: str) -> None:
    """Add the size of each letter of `pattern` to `dims`. Raise if `shape` contradicts a known size."""
    expected = [dims.get(letter, UNKNOWN) for letter in pattern]
    if len(shape) != len(pattern) or not all(map(matches_dim, shape, expected, strict=True)):
        names = [letter if size == UNKNOWN else size for letter, size in zip(pattern, expected, strict=True)]
        raise Invalid(f"{description} has shape {list(shape)}, expected [{', '.join(map(str, names))}]")
    dims.update(zip(pattern, map(max, shape, expected, strict=True), strict=True))


def pad_inputs(inputs: Sequence[Any], count: int) -> list[Any]:
    """Return the first `count` of `inputs`, with None for the trailing ones that are absent."""
    return [*inputs, *[None] * count][:count]


def matches_dim(first: int, second: int) -> bool:
    return first == second or UNKNOWN in (first, second)


def _read_sequence_attributes(attrs: Attrs) -> Attrs:
    queries, contexts = (read_list(attrs, name, int) for name in SEQUENCE_ATTRIBUTES[:2])
    counts = read_list(attrs, "sequence_counts", int, [1] * len(queries))
    if not 0 < len(queries) == len(contexts) == len(counts) or not all(
        0 < query <= context and count > 0
        for query, context, count in zip(queries, contexts, counts, strict=True)
    ):
        raise Invalid(
            f"query_lengths {queries}, context_lengths {contexts} and sequence_counts {counts} must have "
            "equal lengths and positive items, and no query length may exceed its context length"
        )
    return dict(zip(SEQUENCE_ATTRIBUTES, (queries, contexts, counts), strict=True))


def list_sequence_groups(attrs: Attrs) -> list[SequenceGroup]:
    return list(map(SequenceGroup, *(attrs[name] for name in SEQUENCE_ATTRIBUTES), strict=True))


def iterate_sequences(attrs: Attrs) -> Iterator[SequenceSlices]:
    token = slot = 0
    for query_length, context_length, count in list_sequence_groups(attrs):
        for _ in range(count):
            token, slot = token + query_length, slot + context_length
            yield SequenceSlices(
                slice(token - query_length, token),
                slice(slot - context_length, slot),
                slice(slot - query_length, slot),
            )


def check_sequences(attrs: Attrs, token_count: int, slot_count: int | None = None) -> None:
    """Raise unless the sequences have `token_count` new tokens, and fit in a cache of `slot_count` slots."""
    groups = list_sequence_groups(attrs)
    if (total := sum(group.query_length * group.sequence_count for group in groups)) != token_count:
        raise Invalid(f"query_lengths add up to {total} tokens, but its input has {token_count}")
    total = sum(group.context_length * group.sequence_count for group in groups)
    if slot_count is not None and total > slot_count:
        raise Invalid(f"context_lengths add up to {total} slots, but its cache has {slot_count}")


def get_float_dtype(operand: Operand) -> str:
    if not is_float(operand.dtype):
        raise Invalid(f"its input {list(operand.shape)} is {operand.dtype}, expected a float type")
    return operand.dtype


def check_integer_dtype(name: str, operand: Operand | None) -> None:
    if operand and operand.dtype not in ("int32", "int64"):
        raise Invalid(f"its input {name!r} is {operand.dtype}, expected int32 or int64")
