"""The op types that Huawei adds to ONNX: their domains, their decomposition, and the undefined ones."""

from ....simulator.ops.attributes import read_attribute, read_count, read_list
from ....simulator.ops.base import Attrs, Invalid, UnsupportedOpError
from ....simulator.ops.hccl.definition import CollectiveOp
from ....simulator.ops.library.detection import DeformableOffsets
from ....simulator.ops.registry import find_op
from ..ir import Value
from .builder import Builder, get_static_dim

_IMPLEMENTED_TYPES = frozenset(
    ("BatchMultiClassNMS", "DeformableConv2D", "FlashAttentionTik", "NPUPromptFlashAttention", "RoiExtractor",
     "UnpadFlashAttentionMix")
)  # fmt: skip
_UNDEFINED_TYPES = frozenset(
    ("FlashAttention", "GenSeqLen", "NPUFlashAttention", "NPUFusedAttentionScore",
     "NPUFusedAttentionScoreFwd", "NPUIncreFlashAttention", "NPUMultiHeadAttention", "PadInput",
     "SliceTransGeluMul", "UnpadInput")
)  # fmt: skip


def resolve_op_name(op_name: str, registry: int = 0) -> str:
    """Return `op_name` without its domain if it is one of Huawei's types, unless a user has registered it."""
    op_type = op_name.rpartition(".")[2]
    is_huawei_type = op_type in _IMPLEMENTED_TYPES or isinstance(find_op(op_type), CollectiveOp)
    return op_type if is_huawei_type and not find_op(op_name, registry) else op_name


def explain_undefined_op(op_name: str) -> str:
    """Return a sentence, after a space, if npuflow has no definition of Huawei's op `op_name`, or else ""."""
    op_type = op_name.rpartition(".")[2]
    if op_type not in _UNDEFINED_TYPES:
        return ""
    return (
        f" {op_type} is a Huawei op whose exact definition is not known, so its results cannot be computed: "
        "use the model from before the script or export option that inserted it."
    )


def _read_axis_pair(attrs: Attrs, name: str, default: int | None = None) -> list[int]:
    values = read_list(attrs, name, int, default)
    if len(values) not in (1, 2):
        raise Invalid(f"attribute {name!r} is {values}, expected one integer, or two for height and width")
    return [values[0], values[-1]]


def rewrite_deformable_conv(builder: Builder, attrs: Attrs, *inputs: Value | None) -> Value:
    """Decompose a DeformableConv2D as the vendor's compiler does: into DeformableOffsets and a Conv."""
    tensor, filter, offsets, bias = (*inputs, None, None, None, None)[:4]
    if not (tensor and filter and offsets) or len(inputs) > 4:
        raise Invalid("its inputs must be x, filter, offsets and an optional bias")
    if len(filter.shape) != 4:
        raise Invalid(f"filter {list(filter.shape)} must have rank 4")
    if not read_attribute(attrs, "modulated", int, 1):
        raise UnsupportedOpError("attribute 'modulated' is 0, and Huawei implements only 1")
    kernel_shape, groups = [get_static_dim(filter, axis) for axis in (2, 3)], read_count(attrs, "groups")
    windows = builder.apply_op(
        DeformableOffsets.name,
        tensor,
        offsets,
        kernel_shape=kernel_shape,
        strides=_read_axis_pair(attrs, "strides"),
        dilations=_read_axis_pair(attrs, "dilations", 1),
        pads=2 * _read_axis_pair(attrs, "pads"),
        deformable_groups=read_count(attrs, "deformable_groups", 1),
    )
    operands = [windows, filter, bias] if bias else [windows, filter]
    return builder.apply_op("Conv", *operands, group=groups, kernel_shape=kernel_shape, strides=kernel_shape)
