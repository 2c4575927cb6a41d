// One timeline with the ops of every rank.

import { content, requestPlan } from "./content.ts";
import { createElement } from "./dom.ts";
import { loadPlan, Plan } from "./plan.ts";
import { renderTimeline } from "./timeline.ts";

// Loading stops at this count, so that a large cluster does not block the page.
const MAX_SPANS = 100_000;

async function loadRanks(container: HTMLElement): Promise<void> {
  const plans: Plan[] = [];
  let spanCount = 0;
  while (plans.length < content.plans.length && spanCount < MAX_SPANS) {
    plans.push(await loadPlan(content.plans[plans.length].content));
    spanCount += plans[plans.length - 1].spans.length;
  }
  const merged = Plan.mergeRanks(plans);
  if (!merged.spans.length) return container.remove();
  container.append(
    renderTimeline(merged, {
      title: plans.length < content.plans.length ? `The first ${plans.length} ranks` : "All ranks",
      laneNoun: "Rank",
      selectSpan: (span) => requestPlan({ plan: span.stream, task: span.task }),
    }),
  );
}

export function renderRankTimeline(): HTMLElement {
  const container = createElement("div");
  loadRanks(container).catch(reportError);
  return container;
}
