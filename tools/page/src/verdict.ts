// The first two sections of every page: the verdict with its findings, and the checks.

import { createSection, renderFigures } from "./blocks.ts";
import { renderIcon, renderNodeLinks, renderProse } from "./cells.ts";
import { content, requestPlan } from "./content.ts";
import { createButton, createElement, createExpandableList } from "./dom.ts";
import { formatCount, formatDecimal } from "./format.ts";
import type { Finding, Level } from "./types.ts";

const SHOWN_FINDING_COUNT = 5;
const SHOWN_CHECK_COUNT = 12;
const MAX_TASK_LINKS = 8;
const SEVERITY_LEVELS = { error: "failed", warning: "incomplete", note: "neutral" } as const;

function describeVerdict(): string {
  if (content.verdict === "failed") return `Failed with ${formatCount(content.errorCount, "error")}`;
  if (content.verdict === "incomplete") return "Incomplete: a required check did not run";
  return content.warningCount ? `Passed with ${formatCount(content.warningCount, "warning")}` : "Passed";
}

function renderFinding(finding: Finding): HTMLElement {
  // Task ids are those of the initial gear if it has the finding, and otherwise of the first gear that has.
  const gears = finding.gears.map((gear) => content.plans.findIndex((plan) => plan.gear === gear));
  const defaultPlan = gears.includes(content.selected_plan) ? undefined : (gears[0] ?? finding.ranks[0]);
  const plan = defaultPlan ?? content.selected_plan;
  const links = renderNodeLinks(content.plans.length ? finding.nodes : [], plan);
  finding.tasks.slice(0, content.plans.length ? MAX_TASK_LINKS : 0).forEach((task, index) => {
    const rank = finding.ranks.at(index);
    const text = rank === undefined ? `task ${task}` : `rank ${rank}, task ${task}`;
    links.append(createButton(text, () => requestPlan({ plan: rank ?? plan, task }), { class: "link" }));
  });
  return createElement(
    "div",
    { class: "finding" },
    createElement(
      "span",
      { class: "status" },
      renderIcon(SEVERITY_LEVELS[finding.severity]),
      finding.severity,
    ),
    createElement(
      "div",
      {},
      createElement(
        "p",
        {},
        renderProse(finding.message),
        " ",
        createElement("code", { class: "detail" }, finding.code),
      ),
      links,
    ),
  );
}

export function renderVerdict(): HTMLElement {
  const unlistedCount = content.findingCount - content.findings.length;
  return createElement(
    "section",
    { id: "verdict", "data-short-title": "Verdict", class: content.verdict },
    createElement(
      "header",
      {},
      renderIcon(content.verdict),
      createElement(
        "h1",
        {},
        createElement("strong", {}, describeVerdict()),
        " ",
        createElement("span", {}, content.title),
      ),
      createElement("p", { class: "muted" }, content.subtitle),
    ),
    content.figures.length > 0 && renderFigures(content.figures),
    content.findings.length > 0 &&
      createExpandableList(
        createElement("div", { id: "findings" }),
        content.findings,
        SHOWN_FINDING_COUNT,
        renderFinding,
      ),
    unlistedCount > 0 &&
      createElement(
        "p",
        { class: "detail" },
        `${formatDecimal(unlistedCount)} more findings are in the JSON result.`,
      ),
  );
}

export function renderChecks(): HTMLElement {
  type Check = [name: string, level: Level, state: string, text: string];
  const failedToRun = content.skipped.filter((entry) => entry.isRequired);
  const checks: Check[] = [
    ...failedToRun.map(
      ({ check, reason }): Check => [check, "incomplete", "Required, but did not run", reason],
    ),
    ...content.checks.map(({ check, description }): Check => [check, "passed", "Ran", description]),
    ...content.skipped
      .filter((entry) => !entry.isRequired)
      .map(({ check, reason }): Check => [check, "neutral", "Did not run", reason]),
  ];
  // In a failed result, a check that ran may be the one that failed, so it gets no mark of success.
  const renderCheck = ([name, level, state, text]: Check) =>
    createElement(
      "div",
      { class: "check" },
      createElement(
        "span",
        { class: "status" },
        level === "passed" && content.verdict === "failed" ? renderIcon("ran") : renderIcon(level),
        state,
      ),
      createElement("b", {}, name),
      createElement("span", { class: "muted" }, renderProse(text)),
    );
  const answer = `${formatCount(content.checks.length, "check")} ran${content.skipped.length ? `, and ${formatDecimal(content.skipped.length)} did not` : ""}.`;
  return createSection(
    "What was checked?",
    "Checks",
    createElement("p", { class: "answer" }, answer),
    checks.length > 0 &&
      createExpandableList(createElement("div", { class: "checks" }), checks, SHOWN_CHECK_COUNT, renderCheck),
  );
}
