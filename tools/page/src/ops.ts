// The details of the selection, the op table and the graph. All three follow the plan's selection.

import { renderName } from "./cells.ts";
import { type Child, createButton, createElement, createExpandableList, createSelect } from "./dom.ts";
import { formatCompact, formatDecimal, formatSize, formatTime } from "./format.ts";
import { renderGraph } from "./graph.ts";
import {
  countParts,
  getDuration,
  isInserted,
  maxBy,
  type Plan,
  type PlanNode,
  type Span,
  sumBy,
} from "./plan.ts";
import { DataTable } from "./table.ts";
import { renderLabel } from "./tooltip.ts";
import type { Cell, Column } from "./types.ts";

const SHOWN_SOURCE_COUNT = 8;
const COLUMNS: Column[] = [
  { title: "Name", format: "text" },
  { title: "Unit", format: "text" },
  { title: "Bound by", format: "text" },
  { title: "Time", format: "time", has_bars: true },
  { title: "On critical path", format: "time" },
  { title: "MACs", format: "count" },
  { title: "Moved", format: "size" },
];

/** A node, or all nodes of one op type. */
type OpRow = { name: string; node?: PlanNode; spans: Span[]; time: number; cells?: Cell[] };

const joinDistinct = (spans: Span[], field: "unit" | "bound" | "basis") =>
  [...new Set(spans.map((span) => span[field]))].join(", ");
const sumCriticalTime = (spans: Span[]) => sumBy(spans, (span) => (span.critical ? getDuration(span) : 0));

function getCells(row: OpRow): Cell[] {
  const { name, spans, time } = row;
  row.cells ??= spans.length
    ? [
        name,
        joinDistinct(spans, "unit"),
        joinDistinct(spans, "bound"),
        time,
        sumCriticalTime(spans),
        sumBy(spans, (span) => span.macs) || "",
        sumBy(spans, (span) => span.bytes),
      ]
    : [name, row.node?.engine ?? ""];
  return row.cells;
}

function describeRow({ node, spans }: OpRow): string {
  if (!node)
    return `${formatDecimal(spans.length)} × ${formatTime(sumBy(spans, getDuration) / spans.length)}`;
  if (isInserted(node)) return `${node.op}, inserted`;
  return countParts(node) > 1 ? `${node.op}, fused from ${node.sources.length} nodes` : node.op;
}

function renderOpTable(plan: Plan): HTMLElement {
  const isTimed = plan.spans.length > 0;
  const sortByTime = (rows: OpRow[]) => rows.sort((first, second) => second.time - first.time);
  const nodeRows = sortByTime(
    [...plan.nodes.values()]
      .filter((node) => (isTimed ? node.spans.length : node.engine !== "local"))
      .map((node) => ({ name: node.name, node, spans: node.spans, time: node.time })),
  );
  const listTypeRows = () =>
    sortByTime(
      [
        ...Map.groupBy(
          plan.spans.filter((span) => span.op),
          (span) => span.op,
        ),
      ].map(([name, spans]) => ({ name, spans, time: sumBy(spans, getDuration) })),
    );
  let rows = nodeRows;
  const markSelection = () =>
    table.selectRow(
      rows.find(({ node, spans }) => (node ? node === plan.selection.node : spans === plan.selection.spans)),
    );
  const grouping = createSelect("Rows of the op table", ["By node", "By op type"], (index) => {
    rows = index ? listTypeRows() : nodeRows;
    table.setRows(rows);
  });
  const table = new DataTable<OpRow>({
    title: "Ops",
    columns: isTimed ? COLUMNS : [COLUMNS[0], { title: "Engine", format: "text" }],
    rows,
    getCells,
    getBarValue: (row) => row.time,
    renderName: (row) => [
      createButton(renderName(row.name), () => plan.select({ node: row.node, spans: row.spans }), {
        class: "link name",
      }),
      createElement("div", { class: "detail" }, describeRow(row)),
    ],
    getKeywords: (row) => [describeRow(row), ...(row.node?.sources ?? [])].join("\n"),
    controls: isTimed ? grouping : undefined,
  });
  plan.addEventListener("selection", markSelection);
  plan.selectNode(nodeRows[0]?.node, false);
  return table.element;
}

function listDetails(plan: Plan): [label: string, value: Child][] {
  const { node, spans } = plan.selection;
  const [span] = spans;
  const [dtype, shape, format] = node?.output ?? [];
  const sources = node?.sources ?? [];
  const macs = sumBy(spans, (row) => row.macs);
  const renderSource = (name: string) => createElement("code", {}, name);
  return [
    ["Op", node?.op],
    ["Output", shape && `${dtype} [${shape.map((size) => (size < 0 ? "?" : size)).join(", ")}] ${format}`],
    [
      "Time",
      span
        ? formatTime(sumBy(spans, getDuration)) +
          (spans.length > 1 ? ` in ${formatDecimal(spans.length)} calls` : "")
        : plan.spans.length > 0 && node && "no task ran",
    ],
    [
      "Task",
      spans.length === 1 && `${span.task} on ${span.stream < 0 ? "the host" : `stream ${span.stream}`}`,
    ],
    ["Context", spans.length === 1 && span.context >= 0 && String(span.context)],
    ["Bound by", span?.op && joinDistinct(spans, "bound")],
    ["Blocks", span?.block_dim > 0 && formatDecimal(maxBy(spans, (row) => row.block_dim))],
    ["MACs", macs > 0 && formatCompact(macs)],
    ["Moved", span?.op && formatSize(sumBy(spans, (row) => row.bytes))],
    ["Basis", span?.op && joinDistinct(spans, "basis")],
    [
      node && isInserted(node) ? "Inserted for" : sources.length > 1 ? "Fused from" : "Model node",
      sources.length > 0 &&
        createExpandableList(
          createElement("div", { class: "links" }),
          sources,
          SHOWN_SOURCE_COUNT,
          renderSource,
        ),
    ],
  ];
}

function renderDetails(plan: Plan): HTMLElement {
  const element = createElement("div", {
    id: "selection",
    class: "panel",
    tabindex: -1,
    role: "group",
    "aria-label": "Selection",
    "aria-live": "polite",
  });
  plan.addEventListener("selection", () => {
    const { node, spans, message } = plan.selection;
    const items = listDetails(plan)
      .filter(([, value]) => value)
      .map(([label, value]) =>
        createElement("div", {}, createElement("dt", {}, renderLabel(label)), createElement("dd", {}, value)),
      );
    const title = message ?? node?.name ?? (spans[0]?.op || spans[0]?.name);
    element.replaceChildren(
      createElement("h3", {}, title || "Nothing is selected."),
      createElement("dl", {}, ...items),
    );
  });
  return element;
}

export function renderOps(plan: Plan): HTMLElement | null {
  if (!plan.nodes.size) return null;
  const details = renderDetails(plan);
  plan.select({ spans: [] });
  return createElement("div", { class: "ops" }, details, renderOpTable(plan), renderGraph(plan));
}
