// The bar chart, the scatter chart, and the parts that all charts share.

import * as Plot from "@observablehq/plot";
import { type Child, createElement, observeWidth } from "./dom.ts";
import { formatTick, formatValue, shortenName } from "./format.ts";
import { hideTooltip, renderLabel, showTooltip } from "./tooltip.ts";
import type { Axis, BarChart, Point, ScatterChart } from "./types.ts";

const SERIES_COLOR_COUNT = 8;
const CHARACTER_PIXELS = 7;
const FIXED_COLORS = new Map([
  ["Passed", "var(--series-0)"],
  ["Failed", "var(--failed)"],
  ["Others", "var(--faint)"],
  ["In parallel with it", "var(--faint)"],
]);

export const getSeriesColor = (index: number) => `var(--series-${index % SERIES_COLOR_COUNT})`;

export type LegendEntry = [label: string, color: string, shape?: "line"];

export function renderLegend(entries: LegendEntry[]): HTMLElement {
  const items = entries
    .filter(([label]) => label)
    .map(([label, color, shape]) =>
      createElement(
        "span",
        {},
        createElement("i", { class: shape ?? "", style: `background: ${color}` }),
        renderLabel(label),
      ),
    );
  return createElement("div", { class: "legend" }, ...items);
}

export function renderPanel(title: string, controls: Child[], body: Child[], note: Child = ""): HTMLElement {
  return createElement(
    "div",
    { class: "panel", "data-title": title },
    createElement("header", {}, createElement("h3", {}, renderLabel(title)), ...controls),
    ...body,
    note && createElement("footer", {}, note),
  );
}

/** Returns the SVG of a plot. Screen readers get `description`; the tables of the page hold the values. */
export function drawPlot(description: string, options: Plot.PlotOptions) {
  const svg = Plot.plot({
    className: "plot",
    style: { fontSize: "11px", fontFamily: "inherit" },
    ...options,
  });
  for (const group of svg.querySelectorAll("g[aria-label]")) {
    group.setAttribute("data-mark", group.ariaLabel ?? "");
    group.removeAttribute("aria-label");
  }
  svg.setAttribute("role", "img");
  svg.ariaLabel = description;
  return svg;
}

/** Returns a mark's `render` option, which gives the element of each row a tooltip and a click handler. */
export function bindRows<Row>(
  rows: Row[],
  describe: (row: Row) => string[],
  onClick?: (row: Row) => void,
): Plot.RenderFunction {
  return (indices, scales, values, dimensions, context, next) => {
    const group = next?.(indices, scales, values, dimensions, context) ?? null;
    const findRow = (event: Event) =>
      rows[indices[[...(group?.children ?? [])].indexOf(event.target as Element)]];
    group?.addEventListener("pointermove", (event) =>
      showTooltip(describe(findRow(event)), event.clientX + 12, event.clientY + 8),
    );
    group?.addEventListener("pointerleave", hideTooltip);
    if (onClick) group?.addEventListener("click", (event) => onClick(findRow(event)));
    group?.classList.add(onClick ? "clickable" : "hoverable");
    return group;
  };
}

function assignColors(rows: { series: string }[]): Map<string, string> {
  const names = [...new Set(rows.map((row) => row.series))];
  return new Map(names.map((name, index) => [name, FIXED_COLORS.get(name) ?? getSeriesColor(index)]));
}

function renderChart(
  chart: BarChart | ScatterChart,
  legend: LegendEntry[],
  draw: (width: number) => Element,
) {
  const area = createElement("div", { class: "chart" });
  observeWidth(area, (width) => area.replaceChildren(draw(width)));
  return renderPanel(chart.title, [renderLegend(legend)], [area], chart.note);
}

export function renderBarChart(chart: BarChart): HTMLElement {
  const { bars, format } = chart;
  const colors = assignColors(bars);
  const totals = [...Map.groupBy(bars, (bar) => bar.label)].map(([label, group]) => ({
    label,
    value: group.reduce((sum, bar) => sum + bar.value, 0),
  }));
  const summary = totals.map(({ label, value }) => `${label} ${formatValue(value, format)}`).join(", ");
  const labelLength = Math.min(32, Math.max(0, ...totals.map(({ label }) => label.length)));
  return renderChart(chart, [...colors], (width) =>
    drawPlot(`${chart.title}: ${summary}`, {
      width,
      height: 28 * totals.length + 4,
      marginTop: 2,
      marginBottom: 2,
      marginLeft: CHARACTER_PIXELS * labelLength + 16,
      marginRight: 84,
      x: { axis: null },
      y: {
        domain: totals.map(({ label }) => label),
        label: null,
        tickSize: 0,
        padding: 0.3,
        tickFormat: (label) => shortenName(label, labelLength),
      },
      color: { type: "identity" },
      marks: [
        Plot.barX(bars, {
          x: "value",
          y: "label",
          fill: (bar) => colors.get(bar.series),
          render: bindRows(bars, (bar) => [bar.label, bar.series, formatValue(bar.value, format)]),
        }),
        Plot.text(totals, {
          x: (total) => Math.max(total.value, 0),
          y: "label",
          text: (total) => formatValue(total.value, format),
          textAnchor: "start",
          dx: 6,
        }),
      ],
    }),
  );
}

function createScale(axis: Axis, values: number[]): Plot.ScaleOptions {
  const scale: Plot.ScaleOptions = {
    label: axis.title,
    labelArrow: "none",
    grid: true,
    inset: 10,
    tickSize: 0,
  };
  const tickFormat = (value: number) => formatTick(value, axis.format);
  if (!axis.is_logarithmic) {
    const isShown = (value: number) => axis.format !== "count" || Number.isInteger(value);
    return {
      ...scale,
      zero: true,
      nice: true,
      ticks: 6,
      tickFormat: (value) => (isShown(value) ? tickFormat(value) : ""),
    };
  }
  const exponents = values.map(Math.log10).sort((first, second) => first - second);
  const low = Math.floor(exponents[0] ?? 0);
  const high = Math.max(low + 1, Math.ceil(exponents.at(-1) ?? 0));
  const step = Math.ceil((high - low) / 8);
  const ticks = Array.from(
    { length: Math.floor((high - low) / step) + 1 },
    (_, index) => 10 ** (low + index * step),
  );
  return { ...scale, type: "log", domain: [10 ** low, 10 ** high], ticks, tickFormat };
}

export function renderScatterChart(chart: ScatterChart, onClick?: (point: Point) => void): HTMLElement {
  const { x, y, lines } = chart;
  const isDrawable = (value: number, axis: Axis) =>
    Number.isFinite(value) && (value > 0 || !axis.is_logarithmic);
  const points = chart.points.filter((point) => isDrawable(point.x, x) && isDrawable(point.y, y));
  const coordinates = [...points.map((point) => [point.x, point.y]), ...lines.flatMap((line) => line.points)];
  const colors = assignColors(points);
  points.reverse();
  const describe = (point: Point) => [
    point.label,
    point.series,
    `${x.title}: ${formatValue(point.x, x.format)}`,
    `${y.title}: ${formatValue(point.y, y.format)}`,
  ];
  const lineEntries = [...new Set(lines.map((line) => line.label)).difference(colors)].map(
    (label): LegendEntry => [label, "var(--muted)", "line"],
  );
  return renderChart(chart, [...colors, ...lineEntries], (width) =>
    drawPlot(`${chart.title}: ${y.title} against ${x.title}`, {
      width,
      height: 290,
      marginLeft: 72,
      marginRight: 32,
      marginTop: 28,
      marginBottom: 40,
      x: {
        ...createScale(
          x,
          coordinates.map(([value]) => value),
        ),
        labelAnchor: "center",
      },
      y: createScale(
        y,
        coordinates.map(([, value]) => value),
      ),
      color: { type: "identity" },
      marks: [
        // The first series is drawn last, on top of the others.
        ...lines
          .toReversed()
          .map((line) => Plot.line(line.points, { stroke: colors.get(line.label) ?? "var(--muted)" })),
        Plot.dot(points, {
          x: "x",
          y: "y",
          r: points.length > 60 ? 3.5 : 5,
          fill: (point) => colors.get(point.series),
          fillOpacity: 0.8,
          render: bindRows(points, describe, onClick),
        }),
      ],
    }),
  );
}
