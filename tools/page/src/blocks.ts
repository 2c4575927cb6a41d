// Renders the sections of a page and their blocks.

import { renderCode, renderNodeLinks, renderProse } from "./cells.ts";
import { renderBarChart, renderScatterChart } from "./charts.ts";
import { type Child, createElement, createExpandableList } from "./dom.ts";
import { formatValue } from "./format.ts";
import { renderRankTimeline } from "./ranks.ts";
import { DataTable } from "./table.ts";
import { renderLabel } from "./tooltip.ts";
import type { Block, Card, Figure, PlanChart, Section } from "./types.ts";

const SHOWN_CARD_COUNT = 5;

export function renderFigures(figures: Figure[]): HTMLElement {
  const items = figures.map(({ label, value, format, detail }) =>
    createElement(
      "div",
      {},
      createElement("dt", {}, renderLabel(label)),
      createElement("dd", { class: value === null ? "value muted" : "value" }, formatValue(value, format)),
      detail && createElement("dd", { class: "detail" }, renderProse(detail)),
    ),
  );
  return createElement("dl", { class: "figures" }, ...items);
}

function renderCard(card: Card): HTMLElement {
  const body = createElement(
    "div",
    {},
    createElement("h3", {}, card.title),
    card.text && createElement("p", {}, renderProse(card.text)),
    card.nodes.length > 0 && renderNodeLinks(card.nodes),
    card.note && createElement("p", { class: "detail" }, card.note),
    ...card.blocks.map((block) => renderBlock(block)),
  );
  return createElement("article", { class: "card" }, renderFigures([card.figure]), body);
}

function renderBlock(block: Block, renderPlanChart?: (chart: PlanChart) => Child): Child {
  switch (block.type) {
    case "SideBySide":
      return createElement(
        "div",
        { class: "side-by-side" },
        ...block.blocks.map((inner) => renderBlock(inner, renderPlanChart)),
      );
    case "RankTimeline":
      return renderRankTimeline();
    case "Paragraph":
      return createElement("p", {}, renderProse(block.text));
    case "Figures":
      return renderFigures(block.items);
    case "Command":
      return createElement(
        "div",
        {},
        createElement("p", { class: "detail" }, block.label),
        renderCode(block.text),
      );
    case "Cards":
      return createExpandableList(
        createElement("div", { class: "cards" }),
        block.items,
        SHOWN_CARD_COUNT,
        renderCard,
      );
    case "Table":
      return new DataTable({ ...block, getCells: (row) => row }).element;
    case "BarChart":
      return renderBarChart(block);
    case "ScatterChart":
      return renderScatterChart(block);
    case "PlanChart":
      return renderPlanChart?.(block);
  }
}

export function createSection(title: string, shortTitle: string, ...children: Child[]): HTMLElement {
  const attributes = { id: shortTitle.toLowerCase().replaceAll(" ", "-"), "data-short-title": shortTitle };
  return createElement("section", attributes, createElement("h2", {}, title), ...children);
}

/** `planLabel` names the gear or the rank that the section describes. */
export function renderSection(
  section: Section,
  renderPlanChart?: (chart: PlanChart) => Child,
  planLabel = "",
) {
  const element = createSection(
    section.title,
    section.short_title || section.title,
    section.answer && createElement("p", { class: "answer" }, renderProse(section.answer)),
    ...section.blocks.map((block) => renderBlock(block, renderPlanChart)),
  );
  if (planLabel) element.firstElementChild?.append(" ", createElement("span", { class: "tag" }, planLabel));
  return element;
}
