// Names come from users' models. They reach the page only as text nodes and attribute values.

export type Child = Node | string | null | false | undefined;
type Attributes = Record<string, string | number>;

function fillElement<Target extends Element>(
  element: Target,
  attributes: Attributes,
  children: Child[],
): Target {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  for (const child of children) if (child) element.append(child);
  return element;
}

export function createElement<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  attributes: Attributes = {},
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  return fillElement(document.createElement(tag), attributes, children);
}

export function createSvgElement<Tag extends keyof SVGElementTagNameMap>(
  tag: Tag,
  attributes: Attributes = {},
  ...children: Child[]
): SVGElementTagNameMap[Tag] {
  return fillElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function createButton(
  text: Child,
  onClick: () => void,
  attributes: Attributes = {},
): HTMLButtonElement {
  const button = createElement("button", { type: "button", ...attributes }, text);
  button.addEventListener("click", onClick);
  return button;
}

export function createSelect(label: string, options: string[], onChange: (index: number) => void) {
  const select = createElement("select", { "aria-label": label }, ...options.map((text) => new Option(text)));
  select.addEventListener("change", () => onChange(select.selectedIndex));
  return select;
}

/** Returns a container with the first `initialCount` items, and a button that adds more of them. */
export function createExpandableList<Item>(
  container: HTMLElement,
  items: Item[],
  initialCount: number,
  renderItem: (item: Item) => HTMLElement,
): HTMLElement {
  const shownCount = items.length > initialCount + 1 ? initialCount : items.length;
  container.append(...items.slice(0, shownCount).map(renderItem));
  if (shownCount === items.length) return container;
  const expand = () => {
    const elements = items.slice(shownCount).map(renderItem);
    button.replaceWith(...elements);
    if (elements[0].tabIndex < 0) elements[0].tabIndex = -1;
    elements[0].focus();
  };
  const button = createButton(`Show ${items.length - shownCount} more`, expand, { class: "more" });
  container.append(button);
  return container;
}

/** Calls `draw` with the width of `element` once it is in the page, and whenever that width changes. */
export function observeWidth(element: HTMLElement, draw: (width: number) => void): void {
  let drawnWidth = 0;
  const observer = new ResizeObserver(() => {
    if (!element.clientWidth || element.clientWidth === drawnWidth) return;
    drawnWidth = element.clientWidth;
    // Drawing changes the height, which would otherwise be reported as a loop of the observer.
    observer.unobserve(element);
    draw(drawnWidth);
    requestAnimationFrame(() => observer.observe(element));
  });
  observer.observe(element);
}
