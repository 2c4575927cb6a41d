"""Evaluates recipes: `lower` needs the few constants that decide shapes, and `weights` needs the rest."""

import json
from math import prod
from pathlib import Path

import numpy as np

from ...data.errors import ErrorCode, InvalidInputError
from ...data.storage.containment import resolve_weight_file
from ...data.tables.base import NONE
from ...data.tables.source import Recipe, SourceTensor
from ...data.tensors.dtypes import compute_file_size, from_file_bytes, to_numpy_dtype
from ...simulator.ops.base import Invalid, Operand
from ...simulator.ops.kernel.definition import evaluate_op
from ...simulator.ops.registry import find_op
from ...simulator.ops.user_ops import UserOpError
from ..pipeline import MAX_SMALL_WEIGHT_BYTES
from ..stage import UncoveredWeightError

_MAX_CACHED_BYTES = 1 << 16  # larger arrays are computed again on each request, so that memory is bounded


class ConstantEvaluator:
    def __init__(
        self,
        model_path: Path,
        tensors: list[SourceTensor],
        recipes: list[Recipe],
        can_read_all_weights: bool = True,
    ) -> None:
        self._can_read_all_weights = can_read_all_weights
        self.model_path, self.tensors, self.recipes = model_path, tensors, recipes
        self._cache: dict[int, np.ndarray] = {}

    def evaluate_recipe(self, target_id: int) -> np.ndarray:
        arrays, missing_ids, pending_ids = {}, set(), [target_id]
        while pending_ids:
            recipe_id = pending_ids.pop()
            if recipe_id in self._cache:
                arrays[recipe_id] = self._cache[recipe_id]
            elif recipe_id != NONE and recipe_id not in missing_ids:
                missing_ids.add(recipe_id)
                pending_ids += self.recipes[recipe_id].inputs
        # A recipe's inputs have lower ids than the recipe.
        for recipe_id in sorted(missing_ids):
            arrays[recipe_id] = self._compute_array(self.recipes[recipe_id], arrays)
            if arrays[recipe_id].nbytes <= _MAX_CACHED_BYTES:
                self._cache[recipe_id] = arrays[recipe_id]
        return arrays[target_id]

    def _compute_array(self, recipe: Recipe, arrays: dict[int, np.ndarray]) -> np.ndarray:
        if not (op := find_op(recipe.op)):
            return self._read_array(recipe)
        inputs = [arrays.get(recipe_id) for recipe_id in recipe.inputs]
        output = Operand(recipe.shape, recipe.dtype)
        try:
            return evaluate_op(op, json.loads(recipe.attributes), inputs, recipe.output, output)
        except UserOpError as error:
            raise error.with_node_name(recipe.node) from error.__cause__
        except (Invalid, ValueError, IndexError) as error:
            raise InvalidInputError(
                ErrorCode.BAD_NODE,
                f"Node {recipe.node!r} ({recipe.op}) fails on its constant inputs: {error}. "
                "Correct the model.",
            ) from error

    def _read_array(self, recipe: Recipe) -> np.ndarray:
        tensor = self.tensors[recipe.source] if recipe.source != NONE else None
        if tensor and tensor.offset != NONE:
            path = resolve_weight_file(self.model_path, tensor.file) if tensor.file else self.model_path
            element_count = prod(recipe.shape)
            byte_count = compute_file_size(element_count, recipe.dtype)
            if tensor.file and byte_count > MAX_SMALL_WEIGHT_BYTES and not self._can_read_all_weights:
                raise UncoveredWeightError(tensor.name)
            if tensor.file and byte_count > _MAX_CACHED_BYTES:  # a slice then reads only its own pages
                data = np.asarray(np.memmap(path, np.uint8, "r", tensor.offset, byte_count))
            else:
                data = np.fromfile(path, np.uint8, byte_count, offset=tensor.offset)
            return from_file_bytes(data, element_count, recipe.dtype).reshape(recipe.shape)
        if tensor and not tensor.data and prod(recipe.shape):
            raise InvalidInputError(
                ErrorCode.MISSING_WEIGHTS,
                f"The values of constant {tensor.name!r} are needed, but it is shape_only. Give it values or "
                "a seed, or remove --input and --pure_data_type.",
            )
        return np.frombuffer((tensor or recipe).data, to_numpy_dtype(recipe.dtype)).reshape(recipe.shape)
