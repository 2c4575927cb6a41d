// The memory chart: each buffer as a box of offset against time, and the live bytes as a line.

import * as Plot from "@observablehq/plot";
import { bindRows, drawPlot, getSeriesColor, type LegendEntry, renderLegend, renderPanel } from "./charts.ts";
import { requestPlan } from "./content.ts";
import { createElement } from "./dom.ts";
import { formatDecimal, formatSize, selectSizeUnit } from "./format.ts";
import { type Allocation, getDuration, type Plan, type Range } from "./plan.ts";
import {
  createTimeScale,
  getPlotWidth,
  MARGINS,
  renderZoomArea,
  renderZoomButtons,
  ZOOM_HINT,
} from "./zoom.ts";

const MAX_BOXES = 600;
const SPACES = ["activation", "workspace", "input", "output"];

/** A time, and the live bytes from then on. */
type Step = [time: number, bytes: number];

function computeLiveSteps(allocations: Allocation[]): Step[] {
  const changes = new Map<number, number>();
  for (const { start, end, size } of allocations) {
    changes.set(start, (changes.get(start) ?? 0) + size);
    changes.set(end, (changes.get(end) ?? 0) - size);
  }
  let bytes = 0;
  return Array.from(Float64Array.from(changes.keys()).sort(), (time) => {
    bytes += changes.get(time) ?? 0;
    return [time, bytes];
  });
}

/** Steps that are closer than `pixel` are drawn as their maximum. */
function sampleSteps(steps: Step[], [from, to]: Range, pixel: number): Step[] {
  const first: Step = [from, steps.findLast(([time]) => time <= from)?.[1] ?? 0];
  const groups = Map.groupBy(
    steps.filter(([time]) => time > from && time < to),
    ([time]) => Math.floor(time / pixel),
  );
  const samples = [...groups.values()].flatMap((group) => [
    group.reduce((maximum, step) => (step[1] > maximum[1] ? step : maximum)),
    group[group.length - 1],
  ]);
  return [first, ...samples, [to, (samples.at(-1) ?? first)[1]]];
}

function drawMemory(plan: Plan, allocations: Allocation[], steps: Step[], width: number, note: HTMLElement) {
  const [from, to] = plan.range;
  const { peak } = plan.data;
  const top = Math.max(plan.data.arena_bytes ?? 0, peak.bytes);
  const unit = selectSizeUnit(top / 2);
  const pixel = (to - from) / getPlotWidth(width);
  const visible = allocations.filter((row) => row.offset >= 0 && row.end >= from && row.start <= to);
  const boxes = visible.slice(0, MAX_BOXES);
  note.textContent = [
    boxes.length < visible.length
      ? `The largest ${formatDecimal(boxes.length)} of ${formatDecimal(visible.length)} buffers are drawn.`
      : "",
    `A box is a buffer at its offset in the arena, from its first use to its last${plan.spans.length ? "" : ", in op order"}. Solid boxes are live at the peak.`,
    ZOOM_HINT,
  ].join(" ");
  const getName = (node: number) => plan.nodes.get(node)?.name;
  const describe = (row: Allocation) => [
    row.name,
    `${formatSize(row.size)} at offset ${formatDecimal(row.offset)}`,
    getName(row.first_node) ? `Written by ${getName(row.first_node)}` : "",
    getName(row.last_node) ? `Last used by ${getName(row.last_node)}` : "",
  ];
  const peaks = peak.time >= from && peak.time <= to ? [peak] : [];
  const isPeakOnRight = peak.time > (from + to) / 2;
  return drawPlot(`Memory over time, with a peak of ${formatSize(peak.bytes)}`, {
    ...MARGINS,
    width,
    marginTop: 24,
    height: 280,
    x: createTimeScale(plan),
    y: {
      domain: [0, top / unit.scale],
      label: null,
      ticks: 5,
      tickSize: 0,
      grid: true,
      tickFormat: (size) => `${size} ${unit.name}`,
    },
    color: { type: "identity" },
    marks: [
      Plot.rect(boxes, {
        className: "buffers",
        x1: (row) => Math.max(row.start, from),
        x2: (row) => Math.min(Math.max(row.end, row.start + pixel), to),
        y1: (row) => row.offset / unit.scale,
        y2: (row) => (row.offset + row.size) / unit.scale,
        fill: (row) => getSeriesColor(SPACES.indexOf(row.space)),
        fillOpacity: (row) => (row.start <= peak.time + 1e-3 && peak.time + 1e-3 < row.end ? 1 : 0.45),
        stroke: "var(--surface)",
        strokeWidth: (row) => (row.size > top / 80 && getDuration(row) > 3 * pixel ? 0.75 : 0),
        render: bindRows(boxes, describe, (row) =>
          requestPlan({ node: getName(row.first_node) ?? getName(row.last_node) }),
        ),
      }),
      Plot.line(sampleSteps(steps, plan.range, pixel), {
        className: "live",
        x: ([time]) => time,
        y: ([, bytes]) => bytes / unit.scale,
        curve: "step-after",
        strokeWidth: 1.25,
        pointerEvents: "none",
      }),
      Plot.dot(peaks, { x: "time", y: () => peak.bytes / unit.scale, r: 4, fill: "currentColor" }),
      Plot.ruleX(peaks, { x: "time", strokeDasharray: "2 3", insetTop: -6, pointerEvents: "none" }),
      Plot.text(peaks, {
        x: "time",
        frameAnchor: "top",
        text: () => `Peak ${formatSize(peak.bytes)}`,
        dy: -18,
        textAnchor: isPeakOnRight ? "end" : "start",
        fontWeight: 600,
        fill: "currentColor",
      }),
    ],
  });
}

export function renderMemory(plan: Plan): HTMLElement {
  const getArea = (row: Allocation) => row.size * getDuration(row);
  const allocations = plan.allocations.toSorted((first, second) => getArea(second) - getArea(first));
  const steps = computeLiveSteps(plan.allocations);
  const spaces = new Set(allocations.map((row) => row.space));
  const legend = SPACES.map(
    (space, index): LegendEntry => [spaces.has(space) ? space : "", getSeriesColor(index)],
  );
  const note = createElement("span");
  const area = renderZoomArea(plan, "Memory", (width) => drawMemory(plan, allocations, steps, width, note));
  const controls = [
    renderLegend([...legend, ["Live bytes", "var(--text)", "line"]]),
    renderZoomButtons(plan),
  ];
  return renderPanel("Buffers over time", controls, [area], note);
}
