"""Writes args, contexts and restored tiling data to the args space, and applies their relocations."""

import struct
from collections import defaultdict

from ...data.errors import DeviceFaultError, ErrorCode
from ...data.layouts.addresses import ARGS_BASE
from ...data.layouts.ffts import CONTEXT_BYTES, Sqe
from ...data.layouts.packing import ADDRESS_SIZE
from ...data.layouts.run_info import RunInfo
from ...data.tables.base import NONE
from ...data.tables.graph import NodeTiling
from ...data.tables.program import Args, PackedContext, Relocation, SavedTiling, Task
from .graph import HostGraph
from .program import Program
from .tiling_resources import TiledNode, TilingKind, TilingResources

_WORD = struct.Struct("<Q")
_MASK = (1 << 64) - 1
_MAX_IMAGE_BYTES = 1 << 32


class ProgramImage:
    def __init__(self, graph: HostGraph, program: Program) -> None:
        tables, self.graph, self.program = graph.tables, graph, program
        self.args = {row.id: row for row in tables.read_rows(Args)}
        saved_tilings = b"".join(row.data for row in tables.read_rows(SavedTiling))
        self._resources = TilingResources.load_table(saved_tilings)
        self._tiling_ids: list[tuple[int, ...]] = tables.read_column(NodeTiling, "tiling_ids")
        self._restored: dict[int, TiledNode] = {}
        self._tiling_addresses: dict[int, int] = {}
        self._context_bases: dict[int, int] = {}
        for row in self.args.values():
            self._write_bytes(row.offset, row.data)
        self._write_contexts(tables.read_rows(Task), tables.read_rows(PackedContext))

    def _write_bytes(self, offset: int, data: bytes) -> None:
        control = self.program.control
        if not 0 <= offset < _MAX_IMAGE_BYTES:
            message = f"Args or contexts are placed at offset {offset:,} of the args space."
            raise DeviceFaultError(ErrorCode.BAD_ADDRESS, message)
        if offset > len(control):
            control += bytes(offset - len(control))
        control[offset : offset + len(data)] = data

    def _write_contexts(self, tasks: list[Task], rows: list[PackedContext]) -> None:
        by_task = defaultdict(list)
        for row in sorted(rows):
            by_task[row.task].append(row)
        for task in tasks:
            if task.kind != "ffts":
                continue
            sqe, contexts = Sqe.from_bytes(task.sqe), by_task[task.id]
            expected = [(index, CONTEXT_BYTES) for index in range(sqe.total_contexts)]
            if [(row.id, len(row.data)) for row in contexts] != expected:
                raise DeviceFaultError(
                    ErrorCode.CONTEXT_COUNT_MISMATCH,
                    f"Task {task.id} needs {sqe.total_contexts} contexts, numbered from 0, "
                    f"of {CONTEXT_BYTES} bytes each.",
                )
            self._context_bases[task.id] = sqe.context_address - ARGS_BASE
            self._write_bytes(self._context_bases[task.id], b"".join(row.data for row in contexts))
            self.program.context_nodes[task.id] = [row.node for row in contexts]

    def get_tiling(self, node: int, kind: TilingKind) -> RunInfo:
        if not (restored := self._restored.get(node)):
            ids = self._tiling_ids[node] if 0 <= node < len(self._tiling_ids) else ()
            restored = self._restored[node] = TiledNode("", "", node, None, None, None, list(ids))
            self._resources.restore_node(restored)
        if result := restored.run_info if kind == TilingKind.AICORE else restored.atomic_run_info:
            return result
        message = f"The tiling resource table has no {kind.name} result for node {node}."
        raise DeviceFaultError(ErrorCode.TILING_NOT_FOUND, message)

    def _resolve_target(self, row: Relocation, start: int) -> int:
        if row.kind in ("kernel_offset", "device_ext_info"):
            return ARGS_BASE + start + row.target
        result = self.get_tiling(row.target, TilingKind.AICORE if row.kind == "tiling" else TilingKind.ATOMIC)
        if id(result) not in self._tiling_addresses:
            self._tiling_addresses[id(result)] = self.program.append_data(result.tiling_data)
        return self._tiling_addresses[id(result)]

    def apply_relocations(self) -> None:
        program, control, bases = self.program, self.program.control, self.program.bases
        unpack_word, pack_word, slot_buffers = _WORD.unpack_from, _WORD.pack_into, program.slot_buffers
        for row in self.graph.tables.read_rows(Relocation):
            args_id, row_offset, kind, target, _, _ = row
            if args_id != NONE:
                args = self.args.get(args_id)
                start, size = (args.offset, len(args.data)) if args else (0, 0)
            elif row.task in self._context_bases:
                start = self._context_bases[row.task] + CONTEXT_BYTES * row.context
                size = CONTEXT_BYTES if 0 <= row.context < len(program.context_nodes[row.task]) else 0
            else:
                continue  # an edit removed its task
            offset = start + row_offset
            if not 0 <= row_offset <= size - ADDRESS_SIZE:
                message = f"{row} is outside its {size} bytes of args or context."
                raise DeviceFaultError(ErrorCode.RELOCATION_OUT_OF_RANGE, message)
            if kind != "buffer":
                address = self._resolve_target(row, start)
            elif 0 <= target < len(bases) and (address := bases[target]) != NONE:
                slot_buffers[ARGS_BASE + offset] = target
            else:
                message = f"{row} references a buffer that has no address."
                raise DeviceFaultError(ErrorCode.BUFFER_NOT_PLACED, message)
            pack_word(control, offset, (unpack_word(control, offset)[0] + address) & _MASK)
