"""Parses --input_shape and the three gear flags. Parsing does not need the model."""

import re
from collections.abc import Iterable, Iterator
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from ..errors import ErrorCode, InvalidInputError

if TYPE_CHECKING:
    from .job import Job

GEAR_FLAGS = ("dynamic_batch_size", "dynamic_image_size", "dynamic_dims")
GEAR_COUNTS = range(2, 101)
DIM_PATTERN = r"\s*(?:-1|\d{1,18}(?:\s*~\s*(?:-1|\d{1,18}))?)\s*"
_SIZES_PATTERN = re.compile(r"\s*\d{1,18}\s*(,\s*\d{1,18}\s*)*")


class DimRange(NamedTuple):
    """`low~high`, both inclusive. `high` is None if there is no upper bound."""

    low: int
    high: int | None

    def __str__(self) -> str:
        return "-1" if self == ANY_SIZE else f"{self.low}~{-1 if self.high is None else self.high}"


ANY_SIZE = DimRange(0, None)
Dim = int | DimRange
Shapes = dict[str, tuple[Dim, ...]]


def _split_parts(text: str | None, separator: str = ";") -> list[str]:
    return (text or "").strip().strip("\"'").split(separator)


def split_entries(text: str | None, separator: str = ";") -> list[str]:
    """Split a flag's value at `separator`, and strip any quotes that the shell did not remove."""
    return [part.strip() for part in _split_parts(text, separator) if part.strip()]


def split_named_entries(text: str | None, names: Iterable[str]) -> list[str]:
    """Split entries of the form `name[:index[:type]]` at each semicolon that is not inside one of `names`.

    tf2onnx joins the names of fused nodes with semicolons. The longest matching name is used.
    """
    parts = _split_parts(text)
    compound_names = {name for name in names if ";" in name}
    max_part_count = 1 + max((name.count(";") for name in compound_names), default=0)

    def is_compound(entry: str) -> bool:
        return any(entry.strip().rsplit(":", suffix_count)[0] in compound_names for suffix_count in range(3))

    entries, start = [], 0
    while start < len(parts):
        ends = range(min(len(parts), start + max_part_count), start + 1, -1)
        end = next((end for end in ends if is_compound(";".join(parts[start:end]))), start + 1)
        entries.append(";".join(parts[start:end]).strip())
        start = end
    return list(filter(None, entries))


def split_shape_entries(text: str | None) -> list[str]:
    """Split entries of the form `name:dims`. A semicolon before an entry's first colon is part of `name`."""
    entries, name_parts = [], []
    for part in filter(str.strip, _split_parts(text)):
        name_parts.append(part)
        if ":" in part:
            entries.append(";".join(name_parts).strip())
            name_parts = []
    return [*entries, ";".join(name_parts).strip()] if name_parts else entries


def parse_dim(text: str, flag: str) -> Dim:
    low, tilde, high = text.partition("~")
    if not tilde:
        return ANY_SIZE if int(low) < 0 else int(low)
    if 0 <= int(high) < int(low):
        raise InvalidInputError(
            ErrorCode.BAD_INPUT_SHAPE, f"{flag} has the empty range {text.strip()}. Swap its bounds."
        )
    return DimRange(int(low), None if int(high) < 0 else int(high))


def parse_shapes(text: str | None, flag: str = "--input_shape") -> Shapes:
    shapes: Shapes = {}
    for entry in split_shape_entries(text):
        name, colon, dims = (part.strip() for part in entry.rpartition(":"))
        if placeholder := re.search("<[^<>]*>", dims):
            message = f"{flag} has the placeholder {placeholder[0]} in {entry!r}. Replace it with a size."
            raise InvalidInputError(ErrorCode.BAD_INPUT_SHAPE, message)
        if not colon or not re.fullmatch(f"({DIM_PATTERN}(,{DIM_PATTERN})*)?", dims):
            message = f'{flag} has {entry!r} (ATC\'s E10002). Write it as "name:1,3,224,224;other:1,128".'
            raise InvalidInputError(ErrorCode.BAD_INPUT_SHAPE, message)
        if name in shapes:
            raise InvalidInputError(
                ErrorCode.UNKNOWN_INPUT, f"{flag} names {name!r} twice (ATC's E10016). Remove one."
            )
        shapes[name] = tuple(parse_dim(dim, flag) for dim in split_entries(dims, ","))
    return shapes


def format_shapes(shapes: Shapes) -> str:
    return ";".join(f"{name}:{','.join(map(str, dims))}" for name, dims in shapes.items())


def contains_size(dim: Dim, size: Dim) -> bool:
    if isinstance(dim, DimRange) and isinstance(size, int):
        return dim.low <= size and (dim.high is None or size <= dim.high)
    return dim == size


def narrow_shape_ranges(input_shape: str | None, run_shape: str) -> str:
    """Return `input_shape` with each range reduced to its size in `run_shape`.

    The dimensions stay dynamic, so the plan does not change.
    """
    shapes = parse_shapes(input_shape)
    for name, sizes in parse_shapes(run_shape, "--dymShape").items():
        dims = shapes.get(name)
        if dims is None or len(dims) != len(sizes) or not all(map(contains_size, dims, sizes, strict=False)):
            raise InvalidInputError(
                ErrorCode.BAD_INPUT_SHAPE,
                f'--dymShape has "{format_shapes({name: sizes})}", which does not fit --input_shape '
                f'"{input_shape or ""}". Specify sizes within its ranges.',
            )
        shapes[name] = tuple(
            DimRange(size, size) if dim != size and isinstance(size, int) else dim
            for dim, size in zip(dims, sizes, strict=True)
        )
    return format_shapes(shapes)


class Gear(NamedTuple):
    sizes: tuple[int, ...]  # in the order of the gear flag
    shapes: Shapes
    element_count: int  # the total element count of the dynamic inputs

    @property
    def label(self) -> str:
        return ",".join(map(str, self.sizes))


def _create_gear_error(message: str) -> InvalidInputError:
    return InvalidInputError(ErrorCode.BAD_GEARS, message)


class Gears:
    """The shapes that a job's gear flag specifies."""

    def __init__(self, flag: str, text: str | None, input_shape: str | None) -> None:
        """Without `text` there are no gears yet, but shapes can be parsed and built."""
        self.flag, self.template = f"--{flag}", parse_shapes(input_shape)
        self._field_name = flag
        # Maps (input name, axis) of each -1 in --input_shape to an index into a gear's sizes.
        self._size_indices = dict(self._iterate_dynamic_dims())
        if not self._size_indices:
            raise _create_gear_error(
                f"{self.flag} needs -1 in --input_shape for each dynamic dimension "
                '(ATC\'s E10031 and E10040), as in "images:-1,3,224,224".'
            )
        self.size_count = max(self._size_indices.values()) + 1
        entries = split_entries(text, "," if flag == "dynamic_batch_size" else ";")
        self.all = [self.build_gear(self.parse_sizes(entry, self.flag)) for entry in entries]
        if text is not None and len(self.all) not in GEAR_COUNTS:
            raise _create_gear_error(
                f"{self.flag} must list {GEAR_COUNTS[0]} to {GEAR_COUNTS[-1]} gears (ATC's E10035 and "
                f"E10036), and it lists {len(self.all)}. For one shape, use --input_shape alone."
            )
        labels = [gear.label for gear in self.all]
        if duplicates := [label for label in labels if labels.count(label) > 1]:
            raise _create_gear_error(f"{self.flag} lists the gear {duplicates[0]} twice. Remove one.")

    def _iterate_dynamic_dims(self) -> Iterator[tuple[tuple[str, int], int]]:
        first_index = 0
        for name, dims in self.template.items():
            axes = [axis for axis, dim in enumerate(dims) if isinstance(dim, DimRange)]
            if any(dims[axis] != ANY_SIZE for axis in axes):
                raise _create_gear_error(
                    f"--input_shape gives {name!r} a range, and {self.flag} accepts no range. Write -1."
                )
            if self._field_name == "dynamic_batch_size" and axes not in ([], [0]):
                raise _create_gear_error(
                    f"With {self.flag} only the first dimension of {name!r} may be -1 (ATC's E10018). "
                    "Set the others to static sizes, or use --dynamic_dims."
                )
            is_image = len(dims) == 4 and axes in ([1, 2], [2, 3])
            if self._field_name == "dynamic_image_size" and axes and not is_image:
                raise _create_gear_error(
                    f"With {self.flag}, {name!r} must be N,C,-1,-1 or N,-1,-1,C. "
                    "Correct --input_shape, or use --dynamic_dims."
                )
            yield from (((name, axis), index) for index, axis in enumerate(axes, first_index))
            if self._field_name == "dynamic_dims":
                first_index += len(axes)

    def parse_sizes(self, text: str, source: str) -> tuple[int, ...]:
        """Parse one shape, in the syntax of the gear flag or of --input_shape. Errors name `source`."""
        if ":" in text:
            shapes = parse_shapes(text, source)
            size_by_index = {
                index: dim
                for (name, axis), index in self._size_indices.items()
                for dim in shapes.get(name, ())[axis : axis + 1]
                if isinstance(dim, int)
            }
            sizes = tuple(size_by_index.get(index, 0) for index in range(self.size_count))
            if not all(sizes) or not shapes.items() <= self.build_gear(sizes).shapes.items():
                raise _create_gear_error(
                    f'{source} has {text!r}, which does not fit "{format_shapes(self.template)}".'
                )
            return sizes
        sizes = tuple(map(int, text.split(","))) if _SIZES_PATTERN.fullmatch(text) else ()
        if len(sizes) != self.size_count or not all(sizes):
            expected = "1 size" if self.size_count == 1 else f"{self.size_count} comma-separated sizes"
            raise _create_gear_error(
                f'{source} has {text!r}, where "{format_shapes(self.template)}" needs {expected}. '
                "A size is an integer above 0."
            )
        return sizes

    def build_gear(self, sizes: tuple[int, ...]) -> Gear:
        shapes = {
            name: tuple(
                dim if isinstance(dim, int) else sizes[self._size_indices[name, axis]]
                for axis, dim in enumerate(dims)
            )
            for name, dims in self.template.items()
        }
        dynamic_inputs = {name for name, _ in self._size_indices}
        return Gear(sizes, dict(shapes), sum(prod(shapes[name]) for name in dynamic_inputs))

    @property
    def largest(self) -> Gear:
        return max(self.all, key=lambda gear: gear.element_count)

    @property
    def label_list(self) -> str:
        return "; ".join(gear.label for gear in self.all)

    def find_gear(self, text: str) -> Gear:
        gear = self.build_gear(self.parse_sizes(text, "--gear"))
        if gear not in self.all:
            raise InvalidInputError(
                ErrorCode.NO_SUCH_GEAR, f"--gear {text} is not one of the gears: {self.label_list}."
            )
        return gear


def parse_gears(job: Job) -> Gears | None:
    gear_flags = [flag for flag in GEAR_FLAGS if getattr(job, flag)]
    if len(gear_flags) > 1:
        raise _create_gear_error(
            f"--{gear_flags[0]} and --{gear_flags[1]} are mutually exclusive (ATC's E10009). Remove one."
        )
    if gear_flags:
        return Gears(gear_flags[0], getattr(job, gear_flags[0]), job.input_shape)
    parse_shapes(job.input_shape)
    if job.gear or job.real_shapes:
        dependent_flag = "--gear" if job.gear else "--real_shapes"
        raise _create_gear_error(f"{dependent_flag} needs gears. Add one of --{', --'.join(GEAR_FLAGS)}.")
    return None
