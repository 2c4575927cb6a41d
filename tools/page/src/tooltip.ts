// One tooltip for the marks of all charts and for the explanations of terms.

import { content } from "./content.ts";
import { createElement } from "./dom.ts";

const MARGIN = 8;
const terms = new Map(Object.entries(content.terms));
const tooltip = createElement("div", { id: "tooltip", role: "tooltip", hidden: "" });
let focusedTerm: HTMLElement | undefined;

/** Shows `lines` below the viewport position (`x`, `y`), or above it if there is no room. */
export function showTooltip(lines: string[], x: number, y: number): void {
  tooltip.replaceChildren(...lines.filter(Boolean).map((line) => createElement("div", {}, line)));
  tooltip.hidden = false;
  const { width, height } = tooltip.getBoundingClientRect();
  const left = Math.max(MARGIN, Math.min(x, document.documentElement.clientWidth - width - MARGIN));
  const top = y + height + 2 * MARGIN > innerHeight ? y - height - 4 * MARGIN : y + MARGIN;
  tooltip.style.translate = `${left}px ${top}px`;
}

export function hideTooltip(): void {
  tooltip.hidden = true;
}

const findExplanation = (label: string) => terms.get(label.toLowerCase());

/** Makes `element` explain the term `label` when it has the pointer or the focus. */
export function attachExplanation(element: HTMLElement, label: string): void {
  const explanation = findExplanation(label);
  if (!explanation) return;
  const show = () => {
    const { left, bottom } = element.getBoundingClientRect();
    showTooltip([label, explanation], left, bottom);
  };
  element.classList.add("term");
  element.setAttribute("aria-description", explanation);
  element.addEventListener("pointerenter", show);
  element.addEventListener("pointerleave", hideTooltip);
  element.addEventListener("focus", () => {
    focusedTerm = element;
    show();
  });
  element.addEventListener("blur", hideTooltip);
}

/** Returns `label`, with its explanation if it is a term. */
export function renderLabel(label: string): Node | string {
  if (!findExplanation(label)) return label;
  const button = createElement("button", { type: "button" }, label);
  attachExplanation(button, label);
  return button;
}

document.body.append(tooltip);
addEventListener("keydown", (event) => event.key === "Escape" && hideTooltip());
// The browser scrolls to an element after it has focused it, so the explanation must follow the element.
addEventListener("scroll", () => {
  if (!tooltip.hidden && focusedTerm?.matches(":focus-visible"))
    focusedTerm.dispatchEvent(new Event("focus"));
  else hideTooltip();
});
