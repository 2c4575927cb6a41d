"""Chooses the gears that minimize the total latency of a list of real shapes.

As in `run`, a shape uses the smallest gear that contains it. The functions take the gears in ascending order
of size, and return indices into that order.
"""

from itertools import combinations, product
from math import comb

import numpy as np

MAX_GEAR_OPTIONS = 1024
MAX_ENUMERATED_GEAR_SETS = 50_000


def is_totally_ordered(sizes: np.ndarray) -> bool:
    """Return whether each row of `sizes`, which is sorted, contains the previous row."""
    return bool((np.diff(sizes, axis=0) >= 0).all())


def select_evenly[Item](items: list[Item], count: int) -> list[Item]:
    """Return at most `count` of `items`, including the last."""
    count = min(count, len(items))
    return [items[(index + 1) * len(items) // count - 1] for index in range(count)]


def list_gear_options(shapes: np.ndarray) -> list[tuple[int, ...]]:
    """Return the gears to consider for `shapes`, which has distinct, sorted rows.

    A useful gear is the elementwise maximum of the shapes that it contains.
    """
    if is_totally_ordered(shapes):
        return select_evenly(list(map(tuple, shapes.tolist())), MAX_GEAR_OPTIONS)
    # Several inputs often share a dimension.
    columns = np.unique(shapes, axis=1)
    value_count = max(1, int(MAX_GEAR_OPTIONS ** (1 / columns.shape[1]) + 1e-9))
    options = set(select_evenly(list(map(tuple, shapes.tolist())), MAX_GEAR_OPTIONS // 4))
    for bounds in product(*(select_evenly(np.unique(column).tolist(), value_count) for column in columns.T)):
        if (is_contained := (columns <= bounds).all(axis=1)).any():
            options.add(tuple(shapes[is_contained].max(axis=0).tolist()))
    return sorted(options)


def select_ordered_gears(counts: np.ndarray, latencies: np.ndarray, gear_count: int) -> list[int]:
    """Return the optimal gears by dynamic programming, if each gear contains all smaller ones.

    `counts[i]` is the number of shapes whose smallest gear is `i`. The result has at most `gear_count` items.
    """
    cumulative_counts = np.cumsum(counts)
    # The cost of the shapes above gear `previous` if they all use gear `last`, by [previous, last].
    step_costs = (cumulative_counts[None, :] - cumulative_counts[:, None]) * latencies
    step_costs[np.tril_indices(len(counts))] = np.inf
    # The cost of the shapes up to each gear, by the number of gears.
    costs, predecessors = [cumulative_counts * latencies], []
    for _ in range(min(gear_count, len(counts)) - 1):
        totals = costs[-1][:, None] + step_costs
        predecessors.append(totals.argmin(axis=0))
        costs.append(totals.min(axis=0))
    indices = [len(counts) - 1]
    for previous in reversed(predecessors[: int(np.argmin([row[-1] for row in costs]))]):
        indices.append(int(previous[indices[-1]]))
    return indices[::-1]


def select_unordered_gears(
    contains: np.ndarray, counts: np.ndarray, latencies: np.ndarray, gear_count: int
) -> tuple[list[int], bool]:
    """Return at most `gear_count` gears, and whether they are proven to be optimal.

    `contains[gear, shape]` is boolean, and the last gear contains every shape. Few sets are enumerated.
    Otherwise, single gears are added or exchanged for as long as that lowers the cost.
    """
    option_count = len(latencies)
    own_indices = np.where(contains, np.arange(option_count)[:, None], option_count)
    padded_latencies = np.append(latencies, np.inf)

    def find_best_addition(indices: tuple[int, ...]) -> tuple[float, int, tuple[int, ...]]:
        assigned = own_indices[list(indices)].min(axis=0, initial=option_count)
        costs = padded_latencies[np.minimum(own_indices, assigned)] @ counts
        extended = tuple(sorted({*indices, int(costs.argmin())}))
        return float(costs.min()), len(extended), extended

    sizes = range(min(gear_count, option_count))
    if sum(comb(option_count, size + 1) for size in sizes) <= MAX_ENUMERATED_GEAR_SETS:
        subsets = (indices for size in sizes for indices in combinations(range(option_count), size))
        return list(min(map(find_best_addition, subsets))[2]), True
    best = find_best_addition(())
    while True:
        subsets = [*combinations(best[2], best[1] - 1), *([best[2]] if best[1] < gear_count else [])]
        if (improved := min(map(find_best_addition, subsets))) >= best:
            return list(best[2]), False
        best = improved
