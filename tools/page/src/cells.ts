// The values of tables, and the small elements that other components share with them.

import { content, requestPlan, shownPlan } from "./content.ts";
import { createButton, createElement, createExpandableList } from "./dom.ts";
import { formatValue } from "./format.ts";
import type { Cell, Format } from "./types.ts";

const SHOWN_NODE_COUNT = 4;
const COPY_FEEDBACK_MILLISECONDS = 1500;
const ICONS = { passed: "✓", failed: "✕", incomplete: "!", neutral: "–", ran: "•" };

export const renderIcon = (level: keyof typeof ICONS) =>
  createElement("span", { class: `icon ${level}`, "aria-hidden": "true", "data-icon": ICONS[level] });

/** Lets a long name wrap after each of its slashes. */
export function renderName(name: string): Node {
  const fragment = new DocumentFragment();
  for (const part of name.split(/(?<=.\/)(?=..)/))
    fragment.append(...(fragment.firstChild ? [createElement("wbr")] : []), part);
  return fragment;
}

/** Shows flags, and text in backquotes, as code. A flag does not wrap at its hyphens. */
export function renderProse(text: string): Node {
  const fragment = new DocumentFragment();
  text.split(/(`[^`]+`|(?<![^\s(])--\w+)/).forEach((part, index) => {
    fragment.append(index % 2 ? createElement("code", { class: "token" }, part.replaceAll("`", "")) : part);
  });
  return fragment;
}

export function renderCode(text: string): HTMLElement {
  const code = createElement(
    "code",
    {},
    ...text
      .split(/( )/)
      .map((word) => (word === " " ? word : createElement("span", { class: "token" }, word))),
  );
  const copy = async () => {
    getSelection()?.selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      // A page that is served over plain HTTP has no access to the clipboard.
      button.textContent = "Selected";
    }
    setTimeout(() => button.replaceChildren("Copy"), COPY_FEEDBACK_MILLISECONDS);
  };
  const button = createButton("Copy", copy, { class: "control", "aria-live": "polite" });
  return createElement("div", { class: "code" }, code, button);
}

/** A page without a plan shows the names as text. */
export function renderNodeLinks(names: string[], plan?: number): HTMLElement {
  return createExpandableList(createElement("div", { class: "links" }), names, SHOWN_NODE_COUNT, (node) =>
    content.plans.length
      ? createButton(renderName(node), () => requestPlan({ plan, node }), { class: "link" })
      : createElement("span", {}, node),
  );
}

export function getCellText(cell: Cell, format: Format): string {
  if (cell === null || typeof cell !== "object") return formatValue(cell, format);
  return cell.type === "NodeLinks" ? cell.names.join(" ") : cell.text;
}

export function renderCell(cell: Cell, format: Format): Node | string {
  if (cell === null) return createElement("span", { class: "muted" }, "unknown");
  if (typeof cell !== "object") return renderName(formatValue(cell, format));
  switch (cell.type) {
    case "Link":
      return createElement(
        "a",
        { href: `./${cell.path.split("/").map(encodeURIComponent).join("/")}` },
        cell.text,
      );
    case "Status":
      return createElement("span", { class: "status" }, renderIcon(cell.level), cell.text);
    case "Code":
      return renderCode(cell.text);
    case "NodeLinks":
      return renderNodeLinks(cell.names);
    case "PlanLink":
      return createButton(cell.text, () => requestPlan({ plan: cell.plan }), {
        class: "control",
        "data-plan": cell.plan,
        "aria-pressed": String(cell.plan === shownPlan.index),
      });
  }
}
