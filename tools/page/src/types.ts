// The records of tasks/report/page/components.py and document.py.

export type Format =
  "text" | "count" | "number" | "time" | "milliseconds" | "size" | "percent" | "change" | "rate";
export type Verdict = "passed" | "failed" | "incomplete";
export type Level = Verdict | "neutral";

export type Cell =
  | string
  | number
  | null
  | { type: "Link"; text: string; path: string }
  | { type: "Status"; text: string; level: Level }
  | { type: "Code"; text: string }
  | { type: "NodeLinks"; names: string[] }
  | { type: "PlanLink"; text: string; plan: number };

export type Column = { title: string; format: Format; has_bars?: boolean };
export type Table = { type: "Table"; title: string; columns: Column[]; rows: Cell[][]; note: string };
export type Figure = { label: string; value: string | number | null; format: Format; detail: string };
export type Card = {
  title: string;
  figure: Figure;
  text: string;
  note: string;
  nodes: string[];
  blocks: Block[];
};
export type Bar = { label: string; value: number; series: string };
export type BarChart = { type: "BarChart"; title: string; format: Format; bars: Bar[]; note: string };
export type Axis = { title: string; format: Format; is_logarithmic: boolean };
export type Point = { x: number; y: number; label: string; series: string };
export type ScatterChart = {
  type: "ScatterChart";
  title: string;
  x: Axis;
  y: Axis;
  points: Point[];
  lines: { label: string; points: [number, number][] }[];
  note: string;
};
export type PlanChart = { type: "PlanChart"; view: "timeline" | "ops" | "roofline" | "memory" };

export type Block =
  | { type: "SideBySide"; blocks: Block[] }
  | { type: "RankTimeline" }
  | { type: "Paragraph"; text: string }
  | { type: "Figures"; items: Figure[] }
  | { type: "Command"; label: string; text: string }
  | { type: "Cards"; items: Card[] }
  | Table
  | BarChart
  | ScatterChart
  | PlanChart;

export type Section = { title: string; answer: string; blocks: Block[]; short_title: string };

export type Finding = {
  code: string;
  severity: "error" | "warning" | "note";
  message: string;
  nodes: string[];
  tasks: number[];
  gears: string[];
  ranks: number[];
};

export type Content = {
  title: string;
  subtitle: string;
  figures: Figure[];
  sections: Section[];
  plans: { label: string; content: string; gear: string }[];
  selected_plan: number;
  verdict: Verdict;
  errorCount: number;
  warningCount: number;
  findingCount: number;
  findings: Finding[];
  checks: { check: string; description: string }[];
  skipped: { check: string; reason: string; isRequired: boolean }[];
  terms: Record<string, string>;
};
