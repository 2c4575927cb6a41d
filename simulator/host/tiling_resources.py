"""The tiling resource manager: ids that tie nodes to their tiling results across saving and loading."""

from dataclasses import dataclass, field
from enum import IntEnum

from ...data.errors import DeviceFaultError, ErrorCode, InvalidInputError
from ...data.layouts import run_info
from ...data.layouts.packing import Bytes
from ...data.layouts.run_info import Entry, RunInfo, SavedTable
from ..ops.pseudo import get_pseudo_op

_NUMBER_BITS = 56
_NUMBER_MASK = (1 << _NUMBER_BITS) - 1


class TilingKind(IntEnum):
    """An id's top byte. Ids are int64, so 0xFF is -1 and atomic ids are negative."""

    AICORE = 0
    ATOMIC = -1


_KINDS = frozenset(map(int, TilingKind))


def make_tiling_id(kind: TilingKind, number: int) -> int:
    return kind << _NUMBER_BITS | number & _NUMBER_MASK


@dataclass(eq=False, slots=True)
class TiledNode:
    name: str
    type: str = ""
    op_id: int = 0

    # Lost when the graph is saved.
    run_info: RunInfo | None = None
    atomic_run_info: RunInfo | None = None
    inner: list[TiledNode] | None = None  # the nodes that a SuperKernel fuses

    # Saved with the graph.
    tiling_ids: list[int] = field(default_factory=list)
    saved_inner: list[TiledNode] | None = None


class TilingResources:
    def __init__(self) -> None:
        self._results: dict[int, RunInfo] = {}
        self._issued_to: dict[int, TiledNode] = {}
        self._next_number = 0
        self._keyed_by_op_id = False

    def __len__(self) -> int:
        return len(self._results)

    def enable_op_id_keys(self) -> None:
        """Switch permanently to the keys of version 1 tables."""
        self._keyed_by_op_id = True

    def add_result(self, node: TiledNode, kind: TilingKind, result: RunInfo) -> int:
        """Give the result a new id, which replaces any that the node has of this kind."""
        _require_node(node)
        if self._keyed_by_op_id:
            message = f"{node.name!r} cannot be added to a version 1 tiling table. Compile the model again."
            raise InvalidInputError(ErrorCode.ADD_IN_OP_ID_MODE, message)
        new_id = make_tiling_id(kind, self._next_number)
        if self._next_number > _NUMBER_MASK:
            message = f"No id is left for {node.name!r}. Compile the model again."
            raise InvalidInputError(ErrorCode.TILING_IDS_EXHAUSTED, message)
        self.recover_result(new_id, result)
        self._issued_to[new_id] = node
        for old_id in [key for key in node.tiling_ids if key >> _NUMBER_BITS == kind]:
            node.tiling_ids.remove(old_id)
            # An id that the node brought from another table can belong to another node in this one.
            if old_id != new_id and self._issued_to.get(old_id) is node:
                del self._results[old_id], self._issued_to[old_id]
        node.tiling_ids.append(new_id)
        return new_id

    def register_node(self, node: TiledNode) -> None:
        """Add a node's results or, for a SuperKernel, those of the nodes directly inside it."""
        _require_node(node)
        members = [node]
        if get_pseudo_op(node.type).is_super_kernel:
            if node.inner is None:
                message = f"SuperKernel {node.name!r} has no inner graph."
                raise InvalidInputError(ErrorCode.SUPER_KERNEL_WITHOUT_GRAPH, message)
            members = node.saved_inner = node.inner
        for member in members:
            if member.run_info is not None:
                self.add_result(member, TilingKind.AICORE, member.run_info)
            if member.atomic_run_info is not None:
                self.add_result(member, TilingKind.ATOMIC, member.atomic_run_info)

    def lookup_result(self, node: TiledNode, kind: TilingKind) -> RunInfo | None:
        _require_node(node)
        for key in [make_tiling_id(kind, node.op_id)] if self._keyed_by_op_id else node.tiling_ids:
            if key >> _NUMBER_BITS == kind and key in self._results:
                return self._results[key]
        return None

    def restore_node(self, node: TiledNode) -> None:
        """Restore the tiling results and the inner nodes of a loaded `node`."""
        _require_node(node)
        members = [node]
        if get_pseudo_op(node.type).is_super_kernel:
            if node.saved_inner is None:
                message = f"SuperKernel {node.name!r} was saved with no graph."
                raise DeviceFaultError(ErrorCode.SUPER_KERNEL_WITHOUT_GRAPH, message)
            members = node.inner = node.saved_inner
        for member in members:
            member.run_info = self.lookup_result(member, TilingKind.AICORE) or member.run_info
            member.atomic_run_info = self.lookup_result(member, TilingKind.ATOMIC) or member.atomic_run_info

    def recover_result(self, key: int, result: RunInfo) -> None:
        """Insert a result under a given id. If the id is taken, the first result stays."""
        if not isinstance(result, RunInfo):
            message = f"A {type(result).__name__} is not a tiling result."
            raise InvalidInputError(ErrorCode.NOT_A_TILING_RESULT, message)
        if key >> _NUMBER_BITS not in _KINDS:
            message = f"Tiling id {key:#x} is neither an AI Core nor an atomic int64 id."
            raise DeviceFaultError(ErrorCode.TILING_ID_KIND, message)
        self._results.setdefault(key, result)
        if key & _NUMBER_MASK >= self._next_number:
            self._next_number = (key & _NUMBER_MASK) + 1

    def list_entries(self) -> list[Entry]:
        """Return each result once, with its ids in insertion order, sorted by its lowest id number."""
        shared: dict[int, list[int]] = {}
        for key, result in self._results.items():
            shared.setdefault(id(result), []).append(key)
        ordered = sorted(shared.values(), key=lambda keys: min(key & _NUMBER_MASK for key in keys))
        return [Entry(self._results[keys[0]], tuple(keys)) for keys in ordered]

    def save_table(self) -> bytes:
        return run_info.save(SavedTable(self.list_entries(), self._keyed_by_op_id))

    @classmethod
    def load_table(cls, data: Bytes) -> TilingResources:
        table, resources = run_info.load(data), cls()
        if table.keyed_by_op_id:
            resources.enable_op_id_keys()
        for result, keys in table.entries:
            for key in keys:
                resources.recover_result(key, result)
        return resources


def _require_node(node: object) -> None:
    if not isinstance(node, TiledNode):
        message = f"Tiling results belong to nodes, not to a {type(node).__name__}."
        raise InvalidInputError(ErrorCode.NOT_A_NODE, message)
