// The data of one plan, from tasks/report/page/plan_data.py, with the selection and the visible time range.

import { getSeriesColor } from "./charts.ts";
import type { Section } from "./types.ts";

type Dictionary<Value> = { values: Value[]; indices: number[] };
type Columns<Row> = { [Name in keyof Row]: Row[Name][] | Dictionary<Row[Name]> };
type Interval = { start: number; end: number };
type Nanoseconds = { start_ns: number; end_ns: number };

type SpanRow = Record<"task" | "context" | "stream" | "node" | "block_dim" | "macs" | "bytes", number> &
  Record<"name" | "op" | "unit" | "bound" | "basis", string> & { critical: boolean };
type NodeRow = Record<"id" | "graph", number> &
  Record<"name" | "op" | "engine", string> & {
    subgraphs: number[];
    sources: string[];
    output: [dtype: string, shape: number[], format: string] | null;
  };
type AllocationRow = Record<"offset" | "size" | "first_node" | "last_node", number> &
  Record<"name" | "space", string>;

export type Span = SpanRow & Interval & { lane: number };
export type PlanNode = NodeRow & { spans: Span[]; time: number };
export type Allocation = AllocationRow & Interval;
export type Context = Record<"task" | "id" | "node", number> & { kind: string; successors: number[] };
export type Range = [from: number, to: number];
/** `message` explains why a requested node or task is not shown. */
export type Selection = { node?: PlanNode; spans: Span[]; message?: string };

type PlanData = {
  sections: Section[];
  spans: Columns<SpanRow & Nanoseconds>;
  arrows: [record: number, wait: number][];
  nodes: Columns<NodeRow>;
  edges: Record<"src" | "dst", number[]>;
  contexts: Columns<Context>;
  allocations: Columns<AllocationRow & Nanoseconds>;
  peak: { time: number; bytes: number };
  arena_bytes: number | null;
  peak_macs_per_us: number;
  peak_bytes_per_us: number;
};

// These come first, so that they have the same colors in every report.
const USUAL_UNITS = ["AI_CORE", "AI_VECTOR_CORE", "AI_CPU", "MIX_AIC", "HCCL"];
const MIN_RANGE_MICROSECONDS = 0.05;

export const getDuration = (interval: Interval) => interval.end - interval.start;
/** The `sources` of a conversion that the compiler inserted are the nodes that need it, and not its parts. */
export const isInserted = ({ op, name, sources }: PlanNode) =>
  ["TransData", "Cast"].includes(op) && sources.length > 0 && !sources.includes(name);
export const countParts = (node: PlanNode | undefined) =>
  !node || isInserted(node) ? 1 : Math.max(1, node.sources.length);
export const sumBy = <Row>(rows: Row[], getValue: (row: Row) => number) =>
  rows.reduce((sum, row) => sum + getValue(row), 0);
export const maxBy = <Row>(rows: Row[], getValue: (row: Row) => number) =>
  rows.reduce((maximum, row) => Math.max(maximum, getValue(row)), 0);

/** Returns a row for each index of `columns`, with the fields of `defaults` that the columns lack. */
function decodeRows<Row, Extra extends object>(columns: Columns<Row>, defaults: Extra): (Row & Extra)[] {
  const entries = Object.entries<unknown[] | Dictionary<unknown>>(columns).map(
    ([name, column]) =>
      [name, Array.isArray(column) ? column : column.indices.map((index) => column.values[index])] as const,
  );
  // Copies of one object share their layout, which makes a large plan load several times as fast.
  const template: Record<string, unknown> = {
    ...Object.fromEntries(entries.map(([name]) => [name, null])),
    ...defaults,
  };
  const rows = entries[0][1].map(() => ({ ...template }));
  for (const [name, values] of entries) {
    for (let index = 0; index < rows.length; index++) rows[index][name] = values[index];
  }
  return rows as (Row & Extra)[];
}

function convertTimes<Row extends Nanoseconds & Interval>(rows: Row[]): Row[] {
  for (const row of rows) {
    row.start = row.start_ns / 1e3;
    row.end = row.end_ns / 1e3;
  }
  return rows;
}

/** Sends the events "selection" and "range". */
export class Plan extends EventTarget {
  readonly data: PlanData;
  spans: Span[];
  readonly nodes = new Map<number, PlanNode>();
  readonly allocations: Allocation[];
  readonly contexts: Context[];
  units: string[];
  fullRange: Range;
  range: Range;
  selection: Selection = { spans: [] };

  constructor(data: PlanData) {
    super();
    this.data = data;
    this.spans = convertTimes(decodeRows(data.spans, { start: 0.5, end: 0.5, lane: 0 }));
    this.allocations = convertTimes(decodeRows(data.allocations, { start: 0.5, end: 0.5 }));
    this.contexts = decodeRows(data.contexts, {});
    for (const node of decodeRows(data.nodes, { spans: [] as Span[], time: 0 })) {
      node.spans = [];
      this.nodes.set(node.id, node);
    }
    const units = new Set(USUAL_UNITS);
    for (const span of this.spans) {
      const node = span.op ? this.nodes.get(span.node) : undefined;
      if (!node) continue;
      span.name = node.name;
      node.spans.push(span);
      node.time += getDuration(span);
      units.add(span.unit);
    }
    this.units = [...units];
    const intervals: Interval[] = this.spans.length ? this.spans : this.allocations;
    this.range = this.fullRange = [0, maxBy(intervals, (interval) => interval.end) || 1];
  }

  /** Returns a plan with the ops of all `ranks`. The stream of each span is its rank. */
  static mergeRanks(ranks: Plan[]): Plan {
    const merged = new Plan({ ...ranks[0].data, arrows: [] });
    merged.spans = ranks.flatMap((plan, stream) =>
      plan.spans.filter((span) => span.op).map((span) => ({ ...span, stream })),
    );
    merged.units = [...new Set(ranks.flatMap((plan) => plan.units))];
    merged.range = merged.fullRange = [0, maxBy(ranks, (plan) => plan.fullRange[1])];
    return merged;
  }

  getUnitColor(unit: string | undefined): string {
    const index = this.units.indexOf(unit ?? "");
    return index < 0 ? "var(--faint)" : getSeriesColor(index);
  }

  /** Moves the range into the run if it is partly outside. */
  setRange([from, to]: Range): void {
    const end = this.fullRange[1];
    const length = Math.min(end, Math.max(to - from, MIN_RANGE_MICROSECONDS));
    const start = Math.max(0, Math.min(from, end - length));
    this.range = [start, start + length];
    this.dispatchEvent(new Event("range"));
  }

  /** With `shouldReveal`, zooms in if the selected spans are outside the range or too small to see. */
  select(selection: Selection, shouldReveal = true): void {
    this.selection = selection;
    this.dispatchEvent(new Event("selection"));
    if (!shouldReveal || !selection.spans.length) return;
    const [from, to] = [selection.spans[0].start, maxBy(selection.spans, (span) => span.end)];
    if (from < this.range[0] || to > this.range[1] || to - from < (this.range[1] - this.range[0]) / 300) {
      const margin = Math.max(8 * (to - from), 5);
      this.setRange([from - margin, to + margin]);
    }
  }

  selectNode(node: PlanNode | undefined, shouldReveal = true): void {
    if (node) this.select({ node, spans: node.spans }, shouldReveal);
  }

  /** `name` is that of a node of the plan, or of a node of the model that was fused into one. */
  selectName(name: string): void {
    const nodes = [...this.nodes.values()];
    const owners = nodes
      .filter((node) => node.sources.includes(name))
      .sort((first, second) => second.time - first.time);
    const node = nodes.find((candidate) => candidate.name === name) ?? owners[0];
    if (node) this.selectNode(node);
    else
      this.select({ spans: [], message: `The plan has no node ${name}. The compiler may have removed it.` });
  }

  selectTask(task: number): void {
    const spans = this.spans.filter((span) => span.task === task && span.stream >= 0);
    if (spans.length) this.select({ node: spans[0].op ? this.nodes.get(spans[0].node) : undefined, spans });
    else this.select({ spans, message: `Task ${task} never ran.` });
  }
}

export async function loadPlan(base64: string): Promise<Plan> {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Plan(await new Response(stream).json());
}
