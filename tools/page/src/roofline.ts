import { renderScatterChart } from "./charts.ts";
import { requestPlan } from "./content.ts";
import { type Plan, sumBy } from "./plan.ts";

const MAX_POINTS = 500;

export function renderRoofline(plan: Plan): HTMLElement | null {
  const nodes = [...plan.nodes.values()].filter(
    (node) => node.time && node.spans[0].macs && node.spans[0].bytes,
  );
  if (!nodes.length) return null;
  const toTeraflops = (macsPerMicrosecond: number) => (2 * macsPerMicrosecond) / 1e6;
  const points = nodes
    .sort((first, second) => second.time - first.time)
    .slice(0, MAX_POINTS)
    .map(({ name, time, spans }) => {
      const macs = sumBy(spans, (span) => span.macs);
      const x = (2 * macs) / sumBy(spans, (span) => span.bytes);
      return { x, y: toTeraflops(macs / time), label: name, series: `Bound by ${spans[0].bound}` };
    });
  const peak = toTeraflops(plan.data.peak_macs_per_us);
  const ridge = (2 * plan.data.peak_macs_per_us) / plan.data.peak_bytes_per_us;
  const left = 10 ** Math.floor(Math.log10(Math.min(ridge / 2, ...points.map((point) => point.x))));
  const right = 10 ** Math.ceil(Math.log10(Math.max(ridge * 2, ...points.map((point) => point.x))));
  return renderScatterChart(
    {
      type: "ScatterChart",
      title: "Roofline",
      x: { title: "FLOP per byte moved", format: "number", is_logarithmic: true },
      y: { title: "TFLOP/s", format: "number", is_logarithmic: true },
      points,
      lines: [
        {
          label: "Limit of the chip",
          points: [
            [left, (peak * left) / ridge],
            [ridge, peak],
            [right, peak],
          ],
        },
      ],
      note: nodes.length > MAX_POINTS ? `The slowest ${MAX_POINTS} Cube ops are drawn.` : "",
    },
    (point) => requestPlan({ node: point.label }),
  );
}
