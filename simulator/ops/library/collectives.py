"""Collectives. In a model that runs on one device, each is in a group of one rank and returns its input."""

from ....data.tensors.dtypes import ONNX_NAMES, ONNX_NUMBERS
from ..attributes import read_list
from ..base import Attrs, AxisMap, Invalid, Operand, Operands, UnsupportedOpError, map_unchanged_axis
from ..hccl.definition import CollectiveOp, get_communicator
from ..registry import register, register_work_classes
from ..work import KernelCall, Work

DEFAULT_RANK_COUNT = 8  # assumed for a collective that records none
MAX_LINK_COUNT = 7
_REDUCIBLE_DTYPES = ("int", "uint", "float16", "float32", "float64", "bfloat16")


def compute_bytes_per_link(collective: str, size: float, attrs: Attrs) -> float:
    """Assumes a full mesh. `size` is the bytes of one rank's part, or for AllReduce of the whole tensor."""
    recorded_count = attrs.get("ranks", attrs.get("world_size", attrs.get("rank_size")))
    rank_count = max(2, recorded_count) if isinstance(recorded_count, int) else DEFAULT_RANK_COUNT
    peer_count = rank_count - 1
    factors = {"AllReduce": 2 * peer_count / rank_count, "AllGather": peer_count, "ReduceScatter": peer_count}
    return size * factors.get(collective, 1) / min(peer_count, MAX_LINK_COUNT)


def describe_mesh_transfer(call: KernelCall) -> Work:
    size = float(call.attrs.get("message_bytes") or min(call.inputs[0].nbytes, call.first_output.nbytes))
    sent = compute_bytes_per_link(call.op.name, size, call.attrs)
    return Work(call.op, read=size, written=0, width=2, sent=sent, rows=1)


class GroupCollective(CollectiveOp):
    """AllGather concatenates on axis 0. ReduceScatter and AllToAll split that axis into equal parts."""

    exact = only_moves = True

    def infer(self, attrs: Attrs, x: Operand) -> list[Operand]:
        if not (communicator := get_communicator(attrs)):
            return [Operand(x.shape, x.dtype)]
        rank_count, (row_count, *row_shape) = len(communicator.ranks), x.shape or (1,)
        if "reduction" in self.attributes and not x.dtype.startswith(_REDUCIBLE_DTYPES):
            raise UnsupportedOpError(
                f"it cannot reduce {x.dtype}; cast its input to an integer or float type"
            )
        if self.kind in ("ReduceScatter", "AllToAll") and row_count % rank_count:
            raise Invalid(f"axis 0 of its input {list(x.shape)} is not divisible by its {rank_count} ranks")
        if self.kind == "AllGather":
            return [Operand((row_count * rank_count, *row_shape), x.dtype)]
        if self.kind == "ReduceScatter" and x.shape:
            return [Operand((row_count // rank_count, *row_shape), x.dtype)]
        return [Operand(x.shape, x.dtype)]

    def sliceable(self, attrs: Attrs, inputs: Operands, output: Operand) -> tuple[int, ...]:
        return (0,) if output.rank and not get_communicator(attrs) else ()

    def map_axis(
        self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int
    ) -> AxisMap | None:
        return None if get_communicator(attrs) else map_unchanged_axis(outputs, port, axis, ())


def _check_has_peer(attrs: Attrs) -> None:
    communicator = get_communicator(attrs)
    if not communicator or len(communicator.ranks) < 2:
        raise Invalid("its group has no other rank; run one model per rank with --rank_models A,B")


class Send(CollectiveOp):
    """It blocks until its peer receives. Its optional output is its input."""

    def infer(self, attrs: Attrs, x: Operand) -> list[Operand]:
        _check_has_peer(attrs)
        return [Operand(x.shape, x.dtype)]


class Receive(CollectiveOp):
    """Its optional input is not read, and gives the defaults of the attributes `shape` and `dtype`."""

    inputs = ("like?",)

    def infer(self, attrs: Attrs, like: Operand | None = None) -> list[Operand]:
        _check_has_peer(attrs)
        shape = read_list(attrs, "shape", int, like and list(like.shape))
        if min(shape, default=0) < 0:
            raise Invalid(f"attribute 'shape' is {shape}, expected sizes of at least 0")
        dtype = attrs.get("dtype", like.dtype if like else "float32")
        name = ONNX_NAMES.get(dtype) if isinstance(dtype, int) else str(dtype)
        if name is None or name not in ONNX_NUMBERS:
            expected = "a name such as 'float16', or a data type number of ONNX"
            raise Invalid(f"attribute 'dtype' is {dtype!r}, expected {expected}")
        return [Operand(tuple(shape), name)]


register(
    GroupCollective("AllReduce", "AllReduce", "reduction"),
    GroupCollective("AllGather", "AllGather"),
    GroupCollective("ReduceScatter", "ReduceScatter", "reduction"),
    GroupCollective("Reduce", "Exchange", "reduction", "root_rank"),
    GroupCollective("Broadcast", "Exchange", "root_rank"),
    GroupCollective("AllToAll", "Exchange"),
    GroupCollective("AllToAll", "Exchange", name="HcomAllToAllV"),
    Send("Send", "Exchange", "dest_rank", "sr_tag"),
    Receive("Receive", "Exchange", "src_rank", "sr_tag", "shape", "dtype"),
)
register_work_classes(
    "collective", describe_mesh_transfer, AllReduce=1, AllGather=1, ReduceScatter=1, Exchange=1,
    MoeDistributeDispatch=1,
)  # fmt: skip
