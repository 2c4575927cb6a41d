"""The algorithms of `tune`, against enumeration."""

from itertools import combinations
from math import inf, prod

import numpy as np
import pytest

from npuflow.tasks.analysis.tune import gear_selection
from npuflow.tasks.analysis.tune.images import find_normalization
from npuflow.tasks.analysis.tune.search import Score, count_selections, list_selections, search_locally
from npuflow.tasks.analysis.tune.settings import Dimension, Setting


def compute_traffic_cost(shapes, counts, gears, latencies, indices):
    """Assign each shape to the first gear that contains it, as `run` does."""
    return sum(
        count * next((latencies[index] for index in indices if (shape <= gears[index]).all()), inf)
        for shape, count in zip(shapes, counts, strict=True)
    )


def enumerate_best_cost(problem, gear_count):
    indices = range(len(problem[2]))
    subsets = (subset for size in range(1, gear_count + 1) for subset in combinations(indices, size))
    return min(compute_traffic_cost(*problem, subset) for subset in subsets)


@pytest.mark.parametrize("seed", range(12))
def test_dynamic_programming_finds_the_optimal_gears(seed):
    rng = np.random.default_rng(seed)
    shapes = np.sort(rng.choice(np.arange(1, 500), 9, replace=False))[:, None]
    counts, gear_count = rng.integers(1, 100, 9), int(rng.integers(2, 12))
    latencies = shapes[:, 0] * rng.uniform(0.6, 1.4, 9)  # not monotonic
    indices = gear_selection.select_ordered_gears(counts, latencies, gear_count)
    problem = shapes, counts, shapes, latencies
    assert len(indices) <= gear_count
    assert compute_traffic_cost(*problem, indices) == pytest.approx(enumerate_best_cost(problem, gear_count))


@pytest.mark.parametrize("seed", range(6))
def test_gears_for_unordered_shapes(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    shapes = np.unique(rng.integers(1, 5, (7, 2)), axis=0)
    counts = rng.integers(1, 100, len(shapes))
    gears = np.array(sorted(gear_selection.list_gear_options(shapes), key=prod))
    latencies = gears.prod(axis=1) + 2.0
    contains = np.array([(shapes <= gear).all(axis=1) for gear in gears])
    # The reference considers every gear of the grid, and not only the options.
    grid = np.array(sorted(((height, width) for height in range(1, 5) for width in range(1, 5)), key=prod))
    expected = enumerate_best_cost((shapes, counts, grid, grid.prod(axis=1) + 2.0), 3)
    indices, is_optimal = gear_selection.select_unordered_gears(contains, counts, latencies, 3)
    assert is_optimal and compute_traffic_cost(shapes, counts, gears, latencies, indices) == expected
    monkeypatch.setattr(gear_selection, "MAX_ENUMERATED_GEAR_SETS", 0)
    indices, is_optimal = gear_selection.select_unordered_gears(contains, counts, latencies, 3)
    assert not is_optimal and len(indices) <= 3
    assert compute_traffic_cost(shapes, counts, gears, latencies, indices) <= 1.2 * expected


def test_local_search_combines_settings_that_have_no_effect_alone():
    settings = [
        Setting(dimension, f"{dimension.name}{index}", {}, "") for dimension in Dimension for index in (0, 1)
    ]
    evaluated = set()

    def score_selection(selection):
        labels = {setting.label for setting in selection}
        cost = (
            100 - 30 * ({"INPUT0", "OUTPUT0"} <= labels) - 5 * ("SHAPE1" in labels) + ("STREAMS0" in labels)
        )
        return Score("PRECISION0" in labels, 0, cost - 50 * ("PRECISION0" in labels), len(selection))

    def score_selections(selections):
        evaluated.update(selections)
        return {selection: score_selection(selection) for selection in selections}

    assert search_locally((), settings, score_selections) == min(
        list_selections((), settings), key=score_selection
    )
    assert len(evaluated) < count_selections(settings) / 20


def test_normalization_is_recovered_only_from_8_bit_pixels():
    pixels = np.random.default_rng(0).integers(0, 256, (1, 3, 16, 16))
    means, deviations = (
        np.reshape(values, (3, 1, 1)) for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    )
    images = ((pixels / 255 - means) / deviations).astype(np.float32)
    assert find_normalization(images).means == pytest.approx(255 * means.ravel())
    assert find_normalization((pixels / 255).astype(np.float32)).deviations == (255, 255, 255)
    for other_images in (images * 1.01, np.zeros_like(images), np.full_like(images, np.nan)):
        assert find_normalization(other_images) is None
