"""Resolves vendor and profiler op types, fused names included, with `catalogue.toml`."""

import re
import tomllib
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from ..registry import find_op, load_work_classes
from ..work import CUBE_KINDS, WorkClass
from .describe import describe_elementwise

UNKNOWN_PASSES = 4  # assumed for an op of which only the operands are known
GRADIENT_EXTRA_PASSES = 2  # assumed, on top of those of the forward op
MAX_NAME_WORDS = 6
_LIGHT_KINDS = ("elementwise", "composite", "cast")
_KERNEL_SUFFIX = re.compile(r"(v\d+|d|v\d+d|ext\d|aicore|aicpu|kernel)$")
_IR_VERSION_SUFFIX = re.compile(r"(?<=[a-z])(V\d)?D?$|(?<=\dD)(V\d)?D?$")
_NODE_NAME = re.compile(r"([A-Z][A-Za-z]*?)(_\d+)?(?=/|$|(?<=\d)[A-Z]|function_graph)")
_BUFFER_FUSION = "AutomaticBufferFusionOp"
_FUSION_PREFIXES = ("FusionOp", _BUFFER_FUSION, "Fused")


def _to_lookup_key(name: str) -> str:
    return name.replace("_", "").casefold()


@cache
def _read_catalogue() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


@cache
def _read_aliases(section: str) -> dict[str, str]:
    """Return the name that each lookup key of `section` stands for."""
    entries = _read_catalogue()[section].items()
    return {_to_lookup_key(alias): name for name, aliases in entries for alias in aliases.split()}


@cache
def normalize_op_type(op_type: str) -> str:
    """Return a key that is the same for an op's ONNX name and its Ascend IR names."""
    key = _IR_VERSION_SUFFIX.sub("", op_type.strip(), count=1).lower()
    return _read_aliases("ops").get(key, key).lower()


@cache
def _index_work_classes() -> dict[str, WorkClass]:
    work_classes = load_work_classes()
    declared_names = {_to_lookup_key(name): name for name in work_classes}
    names = _read_aliases("ops") | _read_aliases("kernels") | declared_names
    return {key: work_classes[name] for key, name in names.items()}


def _find_listed_class(op_type: str) -> WorkClass | None:
    work_classes, key = _index_work_classes(), _to_lookup_key(op_type)
    while key not in work_classes:
        key, suffix_count = _KERNEL_SUFFIX.subn("", key)
        if not suffix_count:
            return None
    return work_classes[key]


def _split_concatenated_name(name: str) -> list[WorkClass]:
    """Return the classes in a `name` such as Conv2DAddRelu, or an empty list if any part is unknown."""
    words, members = re.findall(r"[A-Z][^A-Z]*", name), []
    while words:
        for word_count in range(min(len(words), MAX_NAME_WORDS), 0, -1):
            if member := _find_listed_class("".join(words[:word_count])):
                break
        else:
            return []
        members.append(member)
        del words[:word_count]
    return members


def _classify_fusion(op_type: str) -> WorkClass | None:
    """Return the class of the most expensive member, with the other members as fused passes."""
    names = [name for name in re.split(r"[_+/ ]+", op_type) if name and name not in _FUSION_PREFIXES]
    groups = [_split_concatenated_name(name) for name in names]
    if not groups or not all(groups):
        return None
    members = [member for group in groups for member in group]
    head = max(
        members,
        key=lambda member: (member.kind in CUBE_KINDS, member.kind not in _LIGHT_KINDS, member.passes),
    )
    members.remove(head)
    return head.with_fused_steps([member.passes for member in members])


@lru_cache(maxsize=4096)
def classify_op_type(op_type: str) -> WorkClass:
    """Return the work class of a vendor's `op_type`. Users' ops have no effect on it."""
    if work_class := _find_listed_class(op_type) or _classify_fusion(op_type):
        return work_class
    if op_type == _BUFFER_FUSION:
        return WorkClass("Fusion", "elementwise", describe_elementwise, UNKNOWN_PASSES)
    forward = _find_listed_class(op_type.removesuffix("Grad"))
    if forward and forward.kind not in CUBE_KINDS:
        return forward._replace(name=op_type, passes=forward.passes + GRADIENT_EXTRA_PASSES)
    for substring, name in _read_catalogue()["substrings"].items():
        if substring in _to_lookup_key(op_type):
            return load_work_classes()[name]._replace(known=name == "Foreach")
    return WorkClass(op_type, "elementwise", describe_elementwise, UNKNOWN_PASSES, known=False)


def _runs_in_cube_pipe(member: WorkClass) -> bool:
    """Casts, quantization and some activations are applied to the result as it leaves the cube."""
    op = find_op(member.name)
    return member.kind != "elementwise" or (op is not None and op.in_cube_pipe)


def classify_kernel(op_type: str, kernel_name: str) -> WorkClass:
    """Return the work class of `op_type`, with the elementwise nodes in `kernel_name` as fused passes.

    GE gives a fused kernel the type of one member, and concatenates the names of all its nodes. Exporters
    end a node's name with its op type and an optional index, as in `/act/Sigmoid/act/Mul_1`.
    """
    head = classify_op_type(op_type)
    if head.fused_passes or not kernel_name:
        return head
    named_classes = (_find_listed_class(name) for name, _ in dict.fromkeys(_NODE_NAME.findall(kernel_name)))
    members = [member for member in named_classes if member and member.kind in _LIGHT_KINDS]
    if op_type == _BUFFER_FUSION:
        return head._replace(passes=sum(member.passes for member in members)) if len(members) > 1 else head
    if head.kind in CUBE_KINDS:
        members = [member for member in members if not _runs_in_cube_pipe(member)]
    elif head in members:
        members.remove(head)
    else:
        return head  # the name is that of the node that this kernel was derived from
    return head.with_fused_steps([member.passes for member in members])
