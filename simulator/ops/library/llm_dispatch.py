"""The kernel that sorts tokens into the messages for the ranks of their experts."""

from typing import ClassVar

import numpy as np

from ..base import Attrs, InvalidDataError, Operand
from ..registry import register
from .llm_base import LlmOp, check_integer_dtype, get_float_dtype


class MoeDispatch(LlmOp):
    """Returns `rows_per_rank` rows for each rank, and the row of each of `indices`.

    A row is a token, then the index of its expert on that rank. Padding has the index `local_expert_count`.
    """

    inputs = ("x", "indices")
    attributes: ClassVar = {"rank_count": int, "local_expert_count": int, "rows_per_rank": int}
    timed_as = "MoeRouting"
    exact = True

    def infer(self, attrs: Attrs, x: Operand, indices: Operand) -> list[Operand]:
        dims = self.bind_dims((x, indices), "TH", "TK")
        check_integer_dtype("indices", indices)
        shape = (attrs["rank_count"] * attrs["rows_per_rank"], dims["H"] + 1)
        return [Operand(shape, get_float_dtype(x)), Operand(indices.shape, "int32")]

    def compute(self, attrs: Attrs, x: np.ndarray, indices: np.ndarray) -> list[np.ndarray]:
        rank_count, local_count, capacity = (attrs[name] for name in self.attributes)
        if indices.min() < 0 or indices.max() >= rank_count * local_count:
            raise InvalidDataError(f"its indices must be from 0 to {rank_count * local_count - 1}")
        ranks, local_experts = np.divmod(indices.ravel(), local_count)
        row_indices = np.empty(indices.size, np.int32)
        for rank in np.unique(ranks):
            selected = np.flatnonzero(ranks == rank)
            if len(selected) > capacity:
                raise InvalidDataError(f"rank {rank} gets {len(selected)} rows, but rows_per_rank={capacity}")
            row_indices[selected] = rank * capacity + np.arange(len(selected))
        message = np.zeros((rank_count * capacity, x.shape[1] + 1), x.dtype)
        message[:, -1] = local_count
        message[row_indices, :-1] = np.repeat(x, indices.shape[1], axis=0)
        message[row_indices, -1] = local_experts
        return [message, row_indices.reshape(indices.shape)]


register(MoeDispatch())
