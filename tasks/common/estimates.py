"""Converts a node's cost to and from its row in the `tilings` table."""

from ...data.tables.graph import NodeTiling
from ...simulator.ops.cost import Cost


def with_cost(row: NodeTiling, cost: Cost) -> NodeTiling:
    return row._replace(
        estimate_us=float(cost.total_us),
        core_us=float(cost.core_us),
        memory_us=float(cost.memory_us),
        cores=(int(cost.cube_cores), int(cost.vector_cores), int(cost.aicpu_cores)),
    )


def read_cost(row: NodeTiling) -> Cost:
    cube, vector, aicpu = row.cores or (0, 0, 0)
    return Cost(
        launch_us=row.estimate_us - row.core_us,
        core_us=row.core_us,
        memory_us=row.memory_us,
        cube_cores=cube,
        vector_cores=vector,
        aicpu_cores=aicpu,
    )
