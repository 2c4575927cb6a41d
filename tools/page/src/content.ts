// The content of the page, and the requests that its components send to the view of the plan.

import type { Content } from "./types.ts";

export const content: Content = JSON.parse(document.getElementById("content")?.textContent ?? "");

/** The index of the plan that the page shows. */
export const shownPlan = { index: content.selected_plan };

/** Shows `plan`, or keeps the current plan, and selects a node or a task in it. */
export type PlanRequest = { plan?: number; node?: string; task?: number };

export function requestPlan(detail: PlanRequest): void {
  dispatchEvent(new CustomEvent("planrequest", { detail }));
}

export function onPlanRequest(listener: (request: PlanRequest) => void): void {
  addEventListener("planrequest", (event) => listener((event as CustomEvent<PlanRequest>).detail));
}
