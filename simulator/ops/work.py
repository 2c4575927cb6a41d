"""The description of a kernel's work. Compiled kernels, vendor files and profiler rows all reduce to it."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from ...data.tensors.dtypes import get_item_size
from ...data.tensors.formats import ND, Shape

VECTOR_BYTES_PER_CYCLE = 256
MIN_TRANSCENDENTAL_PASSES = 6  # an elementwise op with this many passes evaluates an exponential or a series
SPECIFIC_FEATURE_COUNT = 10  # the maximum length of `Work.features`
CUBE_KINDS = frozenset(
    ("matmul", "experts", "recurrent", "attention", "conv", "depthwise", "conv_input_grad",
     "conv_filter_grad")
)  # fmt: skip
_ELEMENT_BYTES = {"bfloat16": 2, "int4": 0.5, "float8": 1, "": 2}


class Product(NamedTuple):
    """The batched matrix product that a cube op computes, before padding to whole fractals."""

    batch: int
    m: int
    n: int
    k: int
    expansion: float = 1.0  # how often each element of the left operand repeats in its matrix

    @property
    def dims(self) -> tuple[int, int, int, int]:
        return self.batch, self.m, self.n, self.k


class StoredTensor(NamedTuple):
    """An operand with its storage shape."""

    shape: Shape
    dtype: str
    format: str
    size: int
    width: float  # bytes per element
    nbytes: float


def make_stored_tensor(shape: Shape, dtype: str, format: str = ND) -> StoredTensor:
    size, width = prod(shape), _ELEMENT_BYTES.get(dtype) or get_item_size(dtype)
    return StoredTensor(shape, dtype, format, size, width, size * width)


class WorkClass(NamedTuple):
    """Vendor kernels that share a work rule and calibration. Chip profiles use `name` and `kind` as keys."""

    name: str
    kind: str
    describe: Callable[[KernelCall], Work]
    passes: float  # vector instructions per element of the whole kernel, with its internal conversions
    fused_passes: float = 0  # of the steps that are fused after it
    known: bool = True  # False if the class is inferred, and not declared for this op type
    fused_transcendental_passes: float = 0  # the part of `fused_passes` in functions such as Sigmoid

    def with_fused_steps(self, passes: Sequence[float]) -> WorkClass:
        """`passes` has the vector passes of each step."""
        return self._replace(
            fused_passes=sum(passes), fused_transcendental_passes=sum_transcendental_passes(passes)
        )


class KernelCall(NamedTuple):
    op: WorkClass
    inputs: tuple[StoredTensor, ...]
    outputs: tuple[StoredTensor, ...]  # empty if the source does not record them
    attrs: dict[str, Any]

    @property
    def first_output(self) -> StoredTensor:
        """The first output, or the first input if no output was recorded."""
        return (self.outputs or self.inputs)[0]

    def with_class(self, work_class: WorkClass) -> KernelCall:
        """Return this call, with its fused steps, in `work_class`."""
        return self._replace(
            op=work_class._replace(
                fused_passes=self.op.fused_passes,
                fused_transcendental_passes=self.op.fused_transcendental_passes,
            )
        )

    def with_variant(self, **fields: Any) -> KernelCall:
        """Return this call with `fields` of its work class replaced."""
        return self._replace(op=self.op._replace(**fields))


class ScalarWork(NamedTuple):
    """A kernel's work on the AI CPU or the host CPU."""

    operation_count: float
    byte_count: float
    operand_count: int = 0  # each one is a copy between device and host, if the host runs the kernel


class Work(NamedTuple):
    """A kernel's work on the AI Core, before it is split over the cores."""

    op: WorkClass
    read: float  # bytes
    written: float  # bytes
    width: float  # bytes per element of the main operand
    vector: float = 0  # cycles on one vector unit
    transcendental: float = 0  # the cycles of `vector` in functions such as Sigmoid and Gelu
    weights: float = 0  # the bytes of `read` that are not in L2
    runs: float = 0  # contiguous segments, each of which starts a transfer or an instruction
    run_bytes: float = 0
    padded: bool = False  # each segment is padded, trimmed or addressed separately, at any length
    rows: float = 0  # the maximum number of blocks; 0 means no limit
    span: float = 0  # bytes of the operand that is partitioned over the vector cores
    product: Product | None = None
    pixels: int = 0  # rows of the product per image; no fractal spans two images
    cube_passes: float = 1  # per fractal; more than 1 for float32
    sent: float = 0  # bytes over each link to another device
    launches: int = 1
    converted: float = 0  # bytes that AIPP writes to L1, in place of the image that it reads
    operands: int = 0  # the scalar unit computes the addresses of each one
    bursts: float = 0  # DMA transfers of single planes or very short segments, each with a start-up cost
    window_stride: float = 0  # input pixels between im2col windows; 0 if the kernel unfolds no windows
    features: tuple[float, ...] = ()  # kind-specific inputs of the learned correction

    @property
    def macs(self) -> int:
        return prod(self.product.dims) if self.product else 0

    @property
    def scalar_work(self) -> ScalarWork:
        element_count = max(self.read, self.written) / self.width
        return ScalarWork(self.macs or max(self.op.passes, 1) * element_count, self.read + self.written)

    def with_aipp(self, source: StoredTensor, image: StoredTensor) -> Work:
        """Return this convolution of `image` as a kernel in which AIPP computes `image` from `source`."""
        return self._replace(read=self.read - image.nbytes + source.nbytes, converted=image.nbytes)


class CoreSplit(NamedTuple):
    """The block count, and the work of the busiest core."""

    blocks: int
    share: float  # fraction of the kernel's work
    steps: float = 0  # fractal products
    loaded: float = 0  # bytes into L1
    feed: float = 0  # cycles from L1 into L0A and L0B
    unfolded: float = 0  # the cycles of `feed` in which im2col fills L0A
    tiles: float = 0  # results that fill L0C
    preloaded: float = 0  # bytes of the right operand that are loaded into L1 before the first product


def count_vector_cycles(passes: float, element_count: float, width: float, dtype: str = "") -> float:
    """Return the cycles of `passes` over elements of `width` bytes. Bytes and bfloat16 are widened first."""
    if dtype == "bfloat16":
        passes, width = passes + 2, 4
    elif width == 8:
        passes *= 8  # 64-bit integers are emulated
    return passes * element_count * max(width, 2) / VECTOR_BYTES_PER_CYCLE


def sum_transcendental_passes(passes: Sequence[float]) -> float:
    """`passes` are those of elementwise ops."""
    return sum(count for count in passes if count >= MIN_TRANSCENDENTAL_PASSES)


def sum_bytes(tensors: tuple[StoredTensor, ...]) -> float:
    return sum([tensor.nbytes for tensor in tensors])


def find_largest(tensors: tuple[StoredTensor, ...]) -> StoredTensor:
    largest = tensors[0]
    for tensor in tensors:
        if tensor.size > largest.size:
            largest = tensor
    return largest
