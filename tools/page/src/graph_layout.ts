// Selects the part of a graph to draw, and lays it out in layers with Dagre.

import { Graph, layout } from "@dagrejs/dagre";

export const VERTEX_WIDTH = 144;
export const VERTEX_HEIGHT = 38;
// The time of the layout grows faster than the graph, so a large graph shows only a neighborhood.
const MAX_VERTICES = 40;
const MAX_EDGES = 120;

export type Vertex = { id: number; successors: Set<Vertex>; predecessors: Set<Vertex> };
type Position = { x: number; y: number };

export const createVertex = (id: number): Vertex => ({ id, successors: new Set(), predecessors: new Set() });

export function connectVertices(source: Vertex | undefined, target: Vertex | undefined): void {
  if (!source || !target || source === target) return;
  source.successors.add(target);
  target.predecessors.add(source);
}

/** Returns all `vertices` if they are few, and otherwise those that are nearest to `center`. */
export function selectNeighborhood(vertices: Map<number, Vertex>, center: Vertex): Set<Vertex> {
  if (vertices.size <= MAX_VERTICES) return new Set(vertices.values());
  const selected = new Set([center]);
  for (const vertex of selected) {
    for (const neighbor of [...vertex.predecessors, ...vertex.successors]) {
      if (selected.size === MAX_VERTICES) return selected;
      selected.add(neighbor);
    }
  }
  return selected;
}

/** An edge is vertical within each layer and bends only between layers, so it crosses no vertex. */
function formatEdgePath(source: Position, target: Position, points: Position[]): string {
  const offset = (Math.sign(target.y - source.y) * VERTEX_HEIGHT) / 2;
  // Dagre's inner points are alternately between two layers and within one.
  const crossings = points.slice(1, -1).filter((_, index) => index % 2);
  let previous = source;
  let path = `M${source.x},${source.y + offset}`;
  for (const point of [...crossings, target]) {
    const middle = (previous.y + point.y) / 2;
    path += `C${previous.x},${middle} ${point.x},${middle} ${point.x},${point.y - offset}`;
    if (point !== target) path += `V${point.y + offset}`;
    previous = point;
  }
  return path;
}

export function layOutVertices(vertices: Set<Vertex>) {
  const graph = new Graph().setGraph({ nodesep: 12, edgesep: 10, ranksep: 28, marginx: 12, marginy: 16 });
  const sorted = [...vertices].sort((first, second) => first.id - second.id);
  for (const { id } of sorted) graph.setNode(String(id), { width: VERTEX_WIDTH, height: VERTEX_HEIGHT });
  const edges = sorted
    .flatMap((source) =>
      [...source.successors].filter((target) => vertices.has(target)).map((target) => ({ source, target })),
    )
    .slice(0, MAX_EDGES);
  for (const { source, target } of edges) graph.setEdge(String(source.id), String(target.id), {});
  layout(graph);
  const getPosition = (vertex: Vertex): Position => graph.node(String(vertex.id));
  return {
    width: graph.graph().width as number,
    height: graph.graph().height as number,
    positions: new Map(sorted.map((vertex) => [vertex, getPosition(vertex)])),
    edges: edges.map(({ source, target }) => {
      const { points } = graph.edge(String(source.id), String(target.id));
      return { source, target, path: formatEdgePath(getPosition(source), getPosition(target), points) };
    }),
  };
}
