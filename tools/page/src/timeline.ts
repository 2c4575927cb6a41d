// The timeline. It draws only the visible range, and merges tasks that are too short to see.

import * as Plot from "@observablehq/plot";
import { bindRows, drawPlot, type LegendEntry, renderLegend, renderPanel } from "./charts.ts";
import { createElement } from "./dom.ts";
import { formatCount, formatDecimal, formatTime } from "./format.ts";
import { getDuration, type Plan, type Span, sumBy } from "./plan.ts";
import {
  createTimeScale,
  getPlotWidth,
  MARGINS,
  renderZoomArea,
  renderZoomButtons,
  ZOOM_HINT,
} from "./zoom.ts";

const MAX_BOXES = 1000;
const MAX_STREAM_LANES = 32;
const MAX_ARROWS = 200;
const CHARACTER_PIXELS = 7;
const MIN_LABELED_LANE_PIXELS = 22;

type TimelineOptions = { title: string; laneNoun: string; selectSpan: (span: Span) => void };
type Lane = { name: string; spans: Span[] };
/** Adjacent spans of one lane. `span` is the longest. */
type Box = { start: number; end: number; count: number; span: Span };

/** The contexts of one task run at the same time, so a stream has several lanes. The last one takes all that remain. */
function assignLanes(spans: Span[], laneNoun: string): Lane[] {
  const lanes: Lane[] = [];
  const getEndTime = (lane: number) => lanes[lane]?.spans.at(-1)?.end ?? 0;
  for (const [stream, group] of [...Map.groupBy(spans, (span) => span.stream)].sort(
    ([first], [second]) => first - second,
  )) {
    const firstLane = lanes.length;
    for (const span of group) {
      span.lane = firstLane;
      while (getEndTime(span.lane) > span.start && span.lane < firstLane + MAX_STREAM_LANES - 1) span.lane++;
      lanes[span.lane] ??= {
        name: span.lane > firstLane ? "" : stream < 0 ? "Host" : `${laneNoun} ${stream}`,
        spans: [],
      };
      lanes[span.lane].spans.push(span);
    }
  }
  return lanes;
}

function mergeSpans(spans: Span[], resolution: number): Box[] {
  const boxes: Box[] = [];
  for (const span of spans) {
    const last = boxes.at(-1);
    if (last && span.end - last.start < 2 * resolution && getDuration(span) < resolution) {
      last.end = Math.max(last.end, span.end);
      last.count++;
      if (getDuration(span) > getDuration(last.span)) last.span = span;
    } else boxes.push({ start: span.start, end: span.end, count: 1, span });
  }
  return boxes;
}

function describeBox({ span, count }: Box): string[] {
  return [
    span.name,
    count > 1 ? `The longest of ${formatCount(count, "task")}` : "",
    [span.op, span.unit, `task ${span.task}`, span.context >= 0 && `context ${span.context}`]
      .filter(Boolean)
      .join(" · "),
    `${formatTime(getDuration(span))} from ${formatTime(span.start)}`,
    span.critical ? "On the critical path" : "",
  ];
}

function drawTimeline(
  plan: Plan,
  lanes: Lane[],
  width: number,
  note: HTMLElement,
  options: TimelineOptions,
): Element {
  const [from, to] = plan.range;
  const isVisible = (span: Span) => span.end >= from && span.start <= to;
  const visible = lanes.map((lane) => lane.spans.filter(isVisible));
  const pixel = (to - from) / getPlotWidth(width);
  const isCrowded = sumBy(visible, (spans) => spans.length) > MAX_BOXES + lanes.length;
  let resolution = isCrowded ? 2 * pixel : 0;
  let boxes = visible.flatMap((spans) => mergeSpans(spans, resolution));
  while (boxes.length > MAX_BOXES + lanes.length) {
    resolution *= 2;
    boxes = visible.flatMap((spans) => mergeSpans(spans, resolution));
  }
  const critical = visible.flatMap((spans) =>
    mergeSpans(
      spans.filter((span) => span.critical),
      resolution,
    ),
  );
  const arrows = plan.data.arrows
    .map(([record, wait]) => ({ record: plan.spans[record], wait: plan.spans[wait] }))
    .filter(({ record, wait }) => wait.end >= from && record.end <= to);
  note.textContent = [
    resolution ? "Short tasks are merged." : "",
    arrows.length > MAX_ARROWS ? `Zoom in to see the ${formatDecimal(arrows.length)} event arrows.` : "",
    `Click a task to select it. ${ZOOM_HINT}`,
  ].join(" ");

  const lanePixels = Math.max(16, Math.min(40, 320 / lanes.length));
  const getStart = (box: Box) => Math.max(box.start, from);
  const getEnd = (box: Box) => Math.min(Math.max(box.end, box.start + pixel), to);
  const getLabel = (box: Box) =>
    [box.span.name, box.span.op].find(
      (text) => (text.length + 1) * CHARACTER_PIXELS * pixel <= getEnd(box) - getStart(box),
    );
  const getHalfHeight = (box: Box) => (box.span.op ? 0.32 : 0.12);
  const geometry = {
    x1: getStart,
    x2: getEnd,
    y1: (box: Box) => box.span.lane - getHalfHeight(box),
    y2: (box: Box) => box.span.lane + getHalfHeight(box),
  };
  return drawPlot("Timeline of the tasks of each stream", {
    ...MARGINS,
    width,
    marginTop: 4,
    height: 28 + lanes.length * lanePixels,
    x: createTimeScale(plan),
    y: {
      domain: [lanes.length - 0.45, -0.5],
      label: null,
      tickSize: 0,
      ticks: lanes.flatMap((lane, index) => (lane.name ? [index] : [])),
      tickFormat: (index: number) => lanes[index].name,
    },
    color: { type: "identity" },
    marks: [
      Plot.rect(boxes, {
        ...geometry,
        className: "tasks",
        fill: (box) => plan.getUnitColor(box.span.op && box.span.unit),
        stroke: "var(--surface)",
        strokeWidth: (box) => (getDuration(box) > 3 * pixel && box.count === 1 ? 0.75 : 0),
        render: bindRows(boxes, describeBox, (box) => options.selectSpan(box.span)),
      }),
      Plot.text(
        boxes.filter(
          (box) => lanePixels >= MIN_LABELED_LANE_PIXELS && box.count === 1 && box.span.op && getLabel(box),
        ),
        {
          x: (box) => (getStart(box) + getEnd(box)) / 2,
          y: (box) => box.span.lane,
          text: getLabel,
          fill: "var(--on-series)",
          pointerEvents: "none",
        },
      ),
      Plot.ruleY(critical, {
        className: "critical",
        x1: getStart,
        x2: getEnd,
        y: (box) => box.span.lane + 0.42,
        stroke: "var(--critical)",
        strokeWidth: 2,
      }),
      Plot.arrow(arrows.length > MAX_ARROWS ? [] : arrows, {
        className: "arrows",
        x1: (arrow) => arrow.record.end,
        y1: (arrow) => arrow.record.lane,
        x2: (arrow) => arrow.wait.end,
        y2: (arrow) => arrow.wait.lane,
        stroke: "var(--muted)",
        strokeWidth: 1,
        headLength: 9,
        clip: true,
        pointerEvents: "none",
      }),
      Plot.rect(mergeSpans(plan.selection.spans.filter(isVisible), 0).slice(0, MAX_BOXES), {
        ...geometry,
        className: "selected",
        inset: -1,
        fill: "none",
        stroke: "var(--text)",
        strokeWidth: 2,
      }),
    ],
  });
}

export function renderTimeline(
  plan: Plan,
  options: TimelineOptions = {
    title: "Timeline",
    laneNoun: "Stream",
    selectSpan: (span) =>
      plan.select({ node: span.op ? plan.nodes.get(span.node) : undefined, spans: [span] }, false),
  },
): HTMLElement {
  const lanes = assignLanes(plan.spans, options.laneNoun);
  const note = createElement("span");
  const units = new Set(plan.spans.map((span) => span.op && span.unit));
  const legend = plan.units
    .filter((unit) => units.has(unit))
    .map((unit): LegendEntry => [unit, plan.getUnitColor(unit)]);
  if (units.has("")) legend.push(["Signal, wait or host call", plan.getUnitColor("")]);
  legend.push(["Critical path", "var(--critical)", "line"]);
  if (plan.data.arrows.length) legend.push(["Events", "var(--muted)", "line"]);
  const area = renderZoomArea(plan, options.title, (width) =>
    drawTimeline(plan, lanes, width, note, options),
  );
  return renderPanel(options.title, [renderLegend(legend), renderZoomButtons(plan)], [area], note);
}
