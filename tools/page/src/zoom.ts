// The time axis that the timeline and the memory chart share, with its mouse, keyboard and button controls.

import type * as Plot from "@observablehq/plot";
import { createButton, createElement, observeWidth } from "./dom.ts";
import { selectTimeUnit } from "./format.ts";
import type { Plan } from "./plan.ts";
import { hideTooltip } from "./tooltip.ts";

export const MARGINS = { marginLeft: 76, marginRight: 24, marginBottom: 24 };
export const ZOOM_HINT = "Drag to zoom. Keys: + − ← → 0.";
const MIN_DRAG_PIXELS = 5;

export const getPlotWidth = (width: number) => width - MARGINS.marginLeft - MARGINS.marginRight;

export function createTimeScale(plan: Plan): Plot.ScaleOptions {
  const unit = selectTimeUnit(plan.range[1]);
  const formatTime = (time: number) => `${Number((time / unit.scale).toPrecision(10))} ${unit.name}`;
  const formatPosition = (position: number) => (Number.isInteger(position) ? `op ${position}` : "");
  return {
    domain: plan.range,
    label: null,
    ticks: 7,
    tickSize: 0,
    grid: true,
    tickFormat: plan.spans.length ? formatTime : formatPosition,
  };
}

function zoomRange(plan: Plan, factor: number, center = (plan.range[0] + plan.range[1]) / 2): void {
  plan.setRange([center - (center - plan.range[0]) * factor, center + (plan.range[1] - center) * factor]);
}

function listActions(plan: Plan): [label: string, text: string, keys: string[], action: () => void][] {
  const pan = (fraction: number) => {
    const distance = (plan.range[1] - plan.range[0]) * fraction;
    plan.setRange([plan.range[0] + distance, plan.range[1] + distance]);
  };
  return [
    ["Earlier", "←", ["ArrowLeft"], () => pan(-0.25)],
    ["Later", "→", ["ArrowRight"], () => pan(0.25)],
    ["Zoom in", "+", ["+", "="], () => zoomRange(plan, 0.5)],
    ["Zoom out", "−", ["-"], () => zoomRange(plan, 2)],
    ["Show all", "Show all", ["0"], () => plan.setRange(plan.fullRange)],
  ];
}

export function renderZoomButtons(plan: Plan): HTMLElement {
  const buttons = listActions(plan).map(([label, text, , action]) =>
    createButton(text, action, { class: "control", "aria-label": label }),
  );
  return createElement("div", { class: "buttons" }, ...buttons);
}

function enableDragging(area: HTMLElement, plan: Plan): void {
  const band = createElement("div", { class: "band" });
  const getX = (event: MouseEvent) => event.clientX - area.getBoundingClientRect().left;
  const toTime = (x: number) =>
    plan.range[0] +
    ((x - MARGINS.marginLeft) / getPlotWidth(area.clientWidth)) * (plan.range[1] - plan.range[0]);
  let startX: number | undefined;
  area.addEventListener("pointerdown", (event) => {
    startX = event.button === 0 ? getX(event) : undefined;
  });
  area.addEventListener("pointermove", (event) => {
    if (startX === undefined || !event.buttons || Math.abs(getX(event) - startX) < MIN_DRAG_PIXELS) return;
    area.setPointerCapture(event.pointerId);
    band.style.cssText = `left: ${Math.min(startX, getX(event))}px; width: ${Math.abs(getX(event) - startX)}px; top: ${area.scrollTop}px`;
    area.append(band);
  });
  area.addEventListener("lostpointercapture", () => band.remove());
  area.addEventListener("pointerup", (event) => {
    if (startX !== undefined && band.isConnected) {
      plan.setRange([toTime(Math.min(startX, getX(event))), toTime(Math.max(startX, getX(event)))]);
    }
    startX = undefined;
  });
  area.addEventListener(
    "wheel",
    (event) => {
      if (!event.ctrlKey) return;
      event.preventDefault();
      zoomRange(plan, Math.exp(event.deltaY / 200), toTime(getX(event)));
    },
    { passive: false },
  );
}

/** Returns an area that calls `draw` whenever its width, the range or the selection changes. */
export function renderZoomArea(plan: Plan, label: string, draw: (width: number) => Element): HTMLElement {
  const area = createElement("div", {
    class: "chart zoomable",
    tabindex: 0,
    role: "group",
    "aria-label": `${label}. ${ZOOM_HINT}`,
  });
  let frame = 0;
  const redraw = () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(() => {
      hideTooltip();
      if (area.clientWidth) area.replaceChildren(draw(area.clientWidth));
    });
  };
  observeWidth(area, (width) => area.replaceChildren(draw(width)));
  plan.addEventListener("range", redraw);
  plan.addEventListener("selection", redraw);
  area.addEventListener("keydown", (event) => {
    const action = listActions(plan).find(([, , keys]) => keys.includes(event.key))?.[3];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  });
  enableDragging(area, plan);
  return area;
}
