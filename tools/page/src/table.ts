// A table that can be sorted and filtered. The heading elements stay, so sorting keeps the keyboard focus.

import { getCellText, renderCell } from "./cells.ts";
import { type Child, createButton, createElement } from "./dom.ts";
import { formatCount, formatDecimal } from "./format.ts";
import { attachExplanation, renderLabel } from "./tooltip.ts";
import type { Cell, Column } from "./types.ts";

const PAGE_SIZE = 10;
const collator = new Intl.Collator("en", { numeric: true });

export type TableOptions<Row> = {
  title: string;
  note?: string;
  columns: Column[];
  rows: Row[];
  getCells: (row: Row) => Cell[];
  /** Replaces the content of the first cell. */
  renderName?: (row: Row) => Child[];
  /** Text that the filter searches in addition to the cells. */
  getKeywords?: (row: Row) => string;
  /** The value of the column with bars. With it, a long table need not compute the cells of every row. */
  getBarValue?: (row: Row) => number;
  controls?: HTMLElement;
};

export class DataTable<Row> {
  readonly element: HTMLElement;
  readonly #options: TableOptions<Row>;
  readonly #body = createElement("tbody");
  readonly #filter = createElement("input", { type: "search", placeholder: "Filter" });
  readonly #status = createElement("span", { role: "status" });
  readonly #headings: HTMLElement[];
  readonly #previous = createButton("Previous", () => this.#showPage(this.#page - 1), { class: "control" });
  readonly #next = createButton("Next", () => this.#showPage(this.#page + 1), { class: "control" });
  readonly #searchTexts = new Map<Row, string>();
  #rows: Row[] = [];
  #matches: Row[] = [];
  #maxima: number[] = [];
  #order?: { column: number; isDescending: boolean };
  #page = 0;
  #selectedRow?: Row;

  constructor(options: TableOptions<Row>) {
    const { title, note, columns, rows, controls } = options;
    const isLong = rows.length > PAGE_SIZE;
    this.#options = options;
    this.#headings = columns.map((column, index) => {
      const button = createButton(column.title, () => this.#sortBy(index));
      attachExplanation(button, column.title);
      return createElement("th", { scope: "col", class: column.format === "text" ? "" : "number" }, button);
    });
    this.#filter.ariaLabel = `Filter: ${title}`;
    this.#filter.addEventListener("input", () => this.#applyFilter());
    const head = createElement("thead", {}, createElement("tr", {}, ...this.#headings));
    this.element = createElement(
      "div",
      { class: "panel", "data-title": title },
      createElement(
        "header",
        {},
        createElement("h3", {}, renderLabel(title)),
        controls,
        (isLong || controls) && this.#filter,
      ),
      createElement(
        "div",
        { class: "scroller" },
        createElement("table", { "aria-label": title }, head, this.#body),
      ),
      (isLong || note || controls) &&
        createElement(
          "footer",
          {},
          createElement("span", {}, note),
          ...(isLong || controls ? [this.#status] : []),
          ...(isLong ? [this.#previous, this.#next] : []),
        ),
    );
    this.setRows(rows);
  }

  setRows(rows: Row[]): void {
    const { columns, getCells, getBarValue } = this.#options;
    this.#rows = [...rows];
    this.#maxima = columns.map((column, index) =>
      column.has_bars
        ? rows.reduce(
            (maximum, row) =>
              Math.max(maximum, Math.abs(Number(getBarValue?.(row) ?? getCells(row)[index])) || 0),
            0,
          )
        : 0,
    );
    this.#applyOrder();
  }

  /** Marks `row` and shows its page. A filter that hides the row is cleared. */
  selectRow(row: Row | undefined): void {
    this.#selectedRow = row;
    if (row && !this.#matches.includes(row)) {
      this.#filter.value = "";
      this.#matches = this.#rows;
    }
    const page = row ? Math.floor(this.#matches.indexOf(row) / PAGE_SIZE) : this.#page;
    const pageRows = this.#matches.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE);
    // The focused element must not be replaced.
    if (!this.#body.contains(document.activeElement)) this.#showPage(page);
    pageRows.forEach((candidate, index) => {
      this.#body.rows[index]?.setAttribute("aria-current", String(candidate === row));
    });
  }

  #sortBy(column: number): void {
    const isNumeric = this.#options.columns[column].format !== "text";
    this.#order = {
      column,
      isDescending: this.#order?.column === column ? !this.#order.isDescending : isNumeric,
    };
    for (const heading of this.#headings) heading.ariaSort = null;
    this.#headings[column].ariaSort = this.#order.isDescending ? "descending" : "ascending";
    this.#applyOrder();
  }

  #applyOrder(): void {
    if (this.#order) {
      const { column, isDescending } = this.#order;
      const sign = isDescending ? -1 : 1;
      const entries = this.#rows.map((row) => ({ row, cell: this.#options.getCells(row)[column] }));
      entries.sort(({ cell: first }, { cell: second }) => {
        // Unknown and empty cells come last in both directions.
        const missingOrder =
          Number(first === null || first === "") - Number(second === null || second === "");
        if (missingOrder) return missingOrder;
        if (typeof first === "number" && typeof second === "number") return sign * (first - second);
        return sign * collator.compare(getCellText(first, "text"), getCellText(second, "text"));
      });
      this.#rows = entries.map((entry) => entry.row);
    }
    this.#applyFilter();
  }

  #getSearchText(row: Row): string {
    let text = this.#searchTexts.get(row);
    if (text === undefined) {
      const { columns, getCells, getKeywords } = this.#options;
      const cells = getCells(row).map((cell, index) => getCellText(cell, columns[index].format));
      text = [...cells, getKeywords?.(row)].join("\n").toLowerCase();
      this.#searchTexts.set(row, text);
    }
    return text;
  }

  #applyFilter(): void {
    const filter = this.#filter.value.trim().toLowerCase();
    this.#matches = filter
      ? this.#rows.filter((row) => this.#getSearchText(row).includes(filter))
      : this.#rows;
    this.#showPage(0);
  }

  #renderRow(row: Row): HTMLElement {
    const { columns, getCells, renderName } = this.#options;
    const cells = getCells(row).map((cell, index) => {
      const { format } = columns[index];
      const children = index === 0 && renderName ? renderName(row) : [renderCell(cell, format)];
      const isShort = typeof cell === "string" && cell.length <= 16 && !(index === 0 && renderName);
      const element = createElement(
        "td",
        { class: format !== "text" ? "number" : isShort ? "short" : "" },
        ...children,
      );
      if (this.#maxima[index] && typeof cell === "number") {
        const width = (100 * Math.abs(cell)) / this.#maxima[index];
        element.append(createElement("div", { class: "bar", style: `--width: ${width}%` }));
      }
      return element;
    });
    return createElement("tr", { "aria-current": String(row === this.#selectedRow) }, ...cells);
  }

  #showPage(page: number): void {
    const count = this.#matches.length;
    const lastPage = Math.max(0, Math.ceil(count / PAGE_SIZE) - 1);
    this.#page = Math.max(0, Math.min(page, lastPage));
    const start = this.#page * PAGE_SIZE;
    const rows = this.#matches.slice(start, start + PAGE_SIZE);
    this.#body.replaceChildren(...rows.map((row) => this.#renderRow(row)));
    const range = lastPage ? `${formatDecimal(start + 1)} to ${formatDecimal(start + rows.length)} of ` : "";
    this.#status.textContent = range + formatCount(count, "row");
    // A disabled button would lose the focus.
    this.#previous.ariaDisabled = String(this.#page === 0);
    this.#next.ariaDisabled = String(this.#page === lastPage);
  }
}
