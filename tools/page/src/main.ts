// Builds the page. The verdict needs no plan, so it appears before the plan is decompressed.

import { renderSection } from "./blocks.ts";
import { content, onPlanRequest, type PlanRequest, shownPlan } from "./content.ts";
import { createButton, createElement, createSelect } from "./dom.ts";
import { renderMemory } from "./memory.ts";
import { renderOps } from "./ops.ts";
import { loadPlan, type Plan } from "./plan.ts";
import { renderRoofline } from "./roofline.ts";
import { renderTimeline } from "./timeline.ts";
import { renderChecks, renderVerdict } from "./verdict.ts";

const PLAN_VIEWS = {
  timeline: renderTimeline,
  ops: renderOps,
  roofline: renderRoofline,
  memory: renderMemory,
};
const FOOTER =
  "npuflow simulates the device. The times on this page are predictions, unless they are marked as measured.";

const planSections = createElement("div");
const links = createElement("nav", { "aria-label": "Sections" });
const planSelect = createSelect(
  "Plan to show",
  content.plans.map((plan) => plan.label),
  (plan) => enqueueRequest({ plan }),
);
let loadedPlan: Plan | undefined;
let pendingRequests = Promise.resolve();

function renderThemeButton(): HTMLElement {
  const root = document.documentElement;
  const isDark = () =>
    root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  const toggleTheme = () => {
    root.dataset.theme = isDark() ? "light" : "dark";
  };
  return createButton("Switch theme", toggleTheme, { class: "control" });
}

function updateNavigation(): void {
  const sections = [...document.querySelectorAll("section")];
  links.replaceChildren(
    ...sections.map(({ id, dataset }) => createElement("a", { href: `#${id}` }, dataset.shortTitle)),
  );
}

async function showPlan(index: number): Promise<Plan> {
  if (loadedPlan && shownPlan.index === index) return loadedPlan;
  const { label, content: base64 } = content.plans[index];
  const plan = await loadPlan(base64);
  // The charts are drawn later, and until then the page must not become shorter and scroll.
  planSections.style.minHeight = `${planSections.offsetHeight}px`;
  planSections.replaceChildren(
    ...plan.data.sections.map((section) =>
      renderSection(section, ({ view }) => PLAN_VIEWS[view](plan), label),
    ),
  );
  shownPlan.index = planSelect.selectedIndex = index;
  for (const button of document.querySelectorAll<HTMLElement>("[data-plan]")) {
    button.ariaPressed = String(button.dataset.plan === String(index));
  }
  updateNavigation();
  // The charts are drawn in the next frame, after its animation callbacks.
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  planSections.style.minHeight = "";
  loadedPlan = plan;
  return plan;
}

async function handleRequest({ plan: index, node, task }: PlanRequest): Promise<void> {
  const plan = await showPlan(index ?? shownPlan.index);
  if (node !== undefined) plan.selectName(node);
  else if (task !== undefined) plan.selectTask(task);
  else return;
  const details = document.getElementById("selection");
  (document.querySelector('[data-title="Timeline"]') ?? details)?.scrollIntoView();
  details?.focus();
}

/** Requests run one after another. The page is `aria-busy` while one runs. */
function enqueueRequest(request: PlanRequest): void {
  main.ariaBusy = "true";
  pendingRequests = pendingRequests
    .then(() => handleRequest(request))
    .catch(reportError)
    .then(() => {
      main.ariaBusy = "false";
    });
}

const main = createElement(
  "main",
  { "aria-busy": "false" },
  renderVerdict(),
  renderChecks(),
  ...content.sections.map((section) => renderSection(section)),
  planSections,
);
document.body.prepend(
  createElement(
    "header",
    { id: "toolbar" },
    createElement("b", {}, "npuflow"),
    links,
    content.plans.length > 1 && planSelect,
    renderThemeButton(),
  ),
  main,
  createElement("footer", { class: "detail" }, FOOTER),
);
updateNavigation();
onPlanRequest(enqueueRequest);
if (content.plans.length) enqueueRequest({});
