// The graph of the plan's nodes, or of the contexts of one FFTS+ task. It follows the selection.

import { renderPanel } from "./charts.ts";
import { createElement, createSelect, createSvgElement, observeWidth } from "./dom.ts";
import { formatCount, formatDecimal, formatTime, shortenName } from "./format.ts";
import {
  connectVertices,
  createVertex,
  layOutVertices,
  selectNeighborhood,
  VERTEX_HEIGHT,
  VERTEX_WIDTH,
  type Vertex,
} from "./graph_layout.ts";
import { countParts, getDuration, type Plan, type Selection, sumBy } from "./plan.ts";

const NAME_LENGTH = 19;
// A vendor file has a node for each weight. They would hide the structure of the graph.
const CONSTANT_OPS = new Set(["Const", "Constant"]);

type GraphSource = {
  noun: string;
  vertices: Map<number, Vertex>;
  describeVertex: (id: number) => { name: string; kind: string; selection: Selection };
  findSelectedId: () => number | undefined;
};

function buildNodeGraph(plan: Plan): GraphSource {
  const { src, dst } = plan.data.edges;
  const vertices = new Map<number, Vertex>();
  for (const { id, op } of plan.nodes.values()) if (!CONSTANT_OPS.has(op)) vertices.set(id, createVertex(id));
  for (const [index, source] of src.entries())
    connectVertices(vertices.get(source), vertices.get(dst[index]));
  const owners = new Map<number, number>();
  for (const node of plan.nodes.values()) for (const graph of node.subgraphs) owners.set(graph, node.id);
  for (const node of plan.nodes.values()) {
    const vertex = vertices.get(node.id);
    if (!vertex?.predecessors.size) connectVertices(vertices.get(owners.get(node.graph) ?? -1), vertex);
  }
  return {
    noun: "node",
    vertices,
    describeVertex: (id) => {
      const node = plan.nodes.get(id);
      const fusedCount = countParts(node) - 1;
      const kind = `${node?.op}${fusedCount > 0 ? ` +${fusedCount}` : ""}`;
      return { name: node?.name ?? "", kind, selection: { node, spans: node?.spans ?? [] } };
    },
    findSelectedId: () => plan.selection.node?.id,
  };
}

function buildContextGraph(plan: Plan, task: number): GraphSource {
  const contexts = new Map(plan.contexts.filter((row) => row.task === task).map((row) => [row.id, row]));
  const spans = Map.groupBy(
    plan.spans.filter((span) => span.task === task),
    (span) => span.context,
  );
  const vertices = new Map([...contexts.keys()].map((id) => [id, createVertex(id)]));
  for (const { id, successors } of contexts.values()) {
    for (const successor of successors) connectVertices(vertices.get(id), vertices.get(successor));
  }
  return {
    noun: "context",
    vertices,
    describeVertex: (id) => {
      const context = contexts.get(id);
      const node = plan.nodes.get(context?.node ?? -1);
      return {
        name: node?.name ?? `context ${id}`,
        kind: `${id}: ${context?.kind}`,
        selection: { node, spans: spans.get(id) ?? [] },
      };
    },
    findSelectedId: () => plan.selection.spans.find((span) => span.task === task)?.context,
  };
}

class GraphView {
  readonly area = createElement("div", { class: "graph" });
  readonly note = createElement("span");
  readonly #plan: Plan;
  #source: GraphSource;
  #elements = new Map<Vertex, SVGElement>();
  #current?: Vertex;

  constructor(plan: Plan) {
    this.#plan = plan;
    this.#source = buildNodeGraph(plan);
    plan.addEventListener("selection", () => this.#followSelection());
    observeWidth(this.area, () => this.#followSelection());
  }

  setSource(source: GraphSource): void {
    this.#source = source;
    this.#current = undefined;
    this.#followSelection();
  }

  #followSelection(): void {
    const { vertices, findSelectedId } = this.#source;
    const selected = vertices.get(findSelectedId() ?? -1);
    this.#showVertex(selected ?? this.#current ?? vertices.values().next().value, Boolean(selected));
  }

  #hasHiddenNeighbor(vertex: Vertex, shown: { has(vertex: Vertex): boolean }): boolean {
    return [...vertex.predecessors, ...vertex.successors].some((neighbor) => !shown.has(neighbor));
  }

  #showVertex(vertex: Vertex | undefined, isSelected: boolean): void {
    if (!vertex) return;
    const hasFocus = this.area.contains(document.activeElement);
    this.#current = vertex;
    if (!this.#elements.has(vertex) || this.#hasHiddenNeighbor(vertex, this.#elements)) this.#draw(vertex);
    for (const [candidate, element] of this.#elements) {
      element.ariaPressed = String(isSelected && candidate === vertex);
      element.tabIndex = candidate === vertex ? 0 : -1;
    }
    const element = this.#elements.get(vertex) as SVGElement;
    const [box, frame] = [element.getBoundingClientRect(), this.area.getBoundingClientRect()];
    this.area.scrollBy(
      (box.left + box.right - frame.left - frame.right) / 2,
      (box.top + box.bottom - frame.top - frame.bottom) / 2,
    );
    if (hasFocus) element.focus({ preventScroll: true });
  }

  #selectVertex(vertex: Vertex | undefined): void {
    if (!vertex) return;
    // A context that has no span is not found through the selection.
    this.#current = vertex;
    this.#plan.select(this.#source.describeVertex(vertex.id).selection);
  }

  #handleKey(event: KeyboardEvent, vertex: Vertex, layer: Vertex[]): void {
    const targets: Record<string, Vertex | undefined> = {
      Enter: vertex,
      " ": vertex,
      ArrowUp: [...vertex.predecessors][0],
      ArrowDown: [...vertex.successors][0],
      ArrowLeft: layer[layer.indexOf(vertex) - 1],
      ArrowRight: layer[layer.indexOf(vertex) + 1],
    };
    if (!(event.key in targets)) return;
    event.preventDefault();
    this.#selectVertex(targets[event.key]);
  }

  #renderVertex(vertex: Vertex, x: number, y: number, isPartial: boolean): SVGElement {
    const { name, kind, selection } = this.#source.describeVertex(vertex.id);
    const time = selection.spans.length ? formatTime(sumBy(selection.spans, getDuration)) : "";
    const kindLength = NAME_LENGTH + 1 - time.length;
    const element = createSvgElement(
      "g",
      {
        role: "button",
        class: isPartial ? "vertex partial" : "vertex",
        transform: `translate(${x - VERTEX_WIDTH / 2},${y - VERTEX_HEIGHT / 2})`,
      },
      createSvgElement("title", {}, [name, kind, time].filter(Boolean).join(", ")),
      createSvgElement("rect", { width: VERTEX_WIDTH, height: VERTEX_HEIGHT, rx: 5 }),
      createSvgElement("path", {
        d: `M6,7v${VERTEX_HEIGHT - 14}`,
        stroke: this.#plan.getUnitColor(selection.spans[0]?.unit),
      }),
      createSvgElement("text", { x: 13, y: 16 }, shortenName(name, NAME_LENGTH)),
      createSvgElement(
        "text",
        { x: 13, y: 30, class: "kind" },
        kind.length > kindLength ? `${kind.slice(0, kindLength - 1)}…` : kind,
      ),
      createSvgElement("text", { x: VERTEX_WIDTH - 6, y: 30, class: "kind", "text-anchor": "end" }, time),
    );
    element.addEventListener("click", () => this.#selectVertex(vertex));
    return element;
  }

  #draw(center: Vertex): void {
    const { vertices, noun } = this.#source;
    const shown = selectNeighborhood(vertices, center);
    const { width, height, positions, edges } = layOutVertices(shown);
    const layers = Map.groupBy(
      [...positions].sort(([, first], [, second]) => first.x - second.x),
      ([, { y }]) => y,
    );
    this.#elements = new Map();
    for (const [vertex, { x, y }] of positions) {
      const element = this.#renderVertex(vertex, x, y, this.#hasHiddenNeighbor(vertex, shown));
      const layer = (layers.get(y) ?? []).map(([member]) => member);
      element.addEventListener("keydown", (event) => this.#handleKey(event, vertex, layer));
      this.#elements.set(vertex, element);
    }
    const arrowhead = createSvgElement(
      "marker",
      { id: "arrowhead", markerWidth: 6, markerHeight: 6, refX: 5, refY: 3, orient: "auto" },
      createSvgElement("path", { d: "M0,0.5L5,3L0,5.5z" }),
    );
    const paths = edges.map(({ path }) => createSvgElement("path", { class: "edge", d: path }));
    this.area.replaceChildren(
      createSvgElement(
        "svg",
        { width, height, role: "group", "aria-label": "Graph" },
        arrowhead,
        ...paths,
        ...this.#elements.values(),
      ),
    );
    const count = formatCount(vertices.size, noun);
    const extent =
      shown.size < vertices.size
        ? `${formatDecimal(shown.size)} of ${count}; select a dashed one for more.`
        : `${count}.`;
    this.note.textContent = `${extent} Keys: arrows.`;
  }
}

export function renderGraph(plan: Plan): HTMLElement {
  const view = new GraphView(plan);
  // A mixed kernel is a task of one context, so it has no graph to show.
  const tasks = [...Map.groupBy(plan.contexts, (context) => context.task)].filter(
    ([, group]) => group.length > 1,
  );
  const options = [
    "Nodes",
    ...tasks.map(([task, group]) => `FFTS+ task ${task}: ${formatCount(group.length, "context")}`),
  ];
  const select = createSelect("Graph to show", options, (index) =>
    view.setSource(index ? buildContextGraph(plan, tasks[index - 1][0]) : buildNodeGraph(plan)),
  );
  return renderPanel("Graph", [tasks.length > 0 && select], [view.area], view.note);
}
