"""Both representations of a step's ancestors agree with networkx."""

from random import Random

import networkx as nx
import pytest

from npuflow.tasks.common import ordering


@pytest.mark.parametrize(("min_step_count", "set_type"), [(0, ordering.StepClock), (1000, ordering.StepBits)])
@pytest.mark.parametrize("seed", range(10))
def test_ancestors_and_transitive_edges(monkeypatch, min_step_count, set_type, seed):
    monkeypatch.setattr(ordering, "MIN_CHAINED_STEP_COUNT", min_step_count)
    rng, steps = Random(seed), range(60)
    predecessors = [rng.sample(steps[:step][-3 - 3 * seed :], min(step, rng.randrange(4))) for step in steps]
    graph = nx.DiGraph(dict(enumerate(predecessors))).reverse()
    for step, ancestors in enumerate(ordering.compute_ancestor_sets(predecessors)):
        expected = nx.ancestors(graph, step)
        assert type(ancestors) is set_type
        assert set(filter(ancestors.has_step, steps)) == expected
        assert ancestors.has_step(-1)
        assert ancestors.floor == min(set(steps) - expected)
    expected_edges = graph.edges - nx.transitive_reduction(graph).edges
    assert set(ordering.find_transitive_edges(predecessors)) == expected_edges
