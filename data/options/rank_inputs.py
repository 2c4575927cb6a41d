"""Assigns the files of --input to the ranks of a cluster."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import ErrorCode, InvalidInputError


def assign_input_paths(paths: Sequence[Path], names: Sequence[Sequence[str]]) -> list[list[Path]]:
    """Return the paths of each rank. `names` has the input names of each rank.

    `paths` lists the inputs of every rank in turn, or each distinct name once, or those of any one rank.
    """
    remaining_paths, counts = iter(paths), [len(rank_names) for rank_names in names]
    distinct_names = list(dict.fromkeys(name for rank_names in names for name in rank_names))
    if not paths:
        return [[] for _ in names]
    if len(paths) == sum(counts):
        return [[next(remaining_paths) for _ in rank_names] for rank_names in names]
    if len(paths) == len(distinct_names):
        paths_by_name = dict(zip(distinct_names, paths, strict=True))
        return [[paths_by_name[name] for name in rank_names] for rank_names in names]
    if set(counts) - {0} == {len(paths)}:
        return [list(paths[:count]) for count in counts]
    raise InvalidInputError(
        ErrorCode.WRONG_INPUT_COUNT,
        f"--input lists {len(paths)} files, but the {len(names)} ranks have {sum(counts)} inputs. List those "
        f"of rank 0, then those of rank 1, and so on; or share them, with one file for each of "
        f"{', '.join(map(repr, distinct_names)) or 'no name'}.",
    )
