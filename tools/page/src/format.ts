import type { Format } from "./types.ts";

const DECIMAL_FORMATS = [0, 1, 2, 3].map(
  (digits) =>
    new Intl.NumberFormat("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits }),
);
const SIGNIFICANT_FORMAT = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 4 });
const COMPACT_FORMAT = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });
const SIZE_UNITS = ["B", "KiB", "MiB", "GiB"];

export const formatDecimal = (value: number, digits = 0) => DECIMAL_FORMATS[digits].format(value);
export const formatCompact = (value: number) => COMPACT_FORMAT.format(value);
export const formatCount = (count: number, noun: string) =>
  `${formatDecimal(count)} ${noun}${count === 1 ? "" : "s"}`;

export function formatTime(microseconds: number): string {
  const magnitude = Math.abs(microseconds);
  if (magnitude < 1e3) return `${formatDecimal(microseconds, 1)} µs`;
  if (magnitude >= 1e7) return `${formatDecimal(microseconds / 1e6, 1)} s`;
  return `${formatDecimal(microseconds / 1e3, magnitude < 1e5 ? 3 : 1)} ms`;
}

export function selectSizeUnit(bytes: number) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(Math.abs(bytes), 1)) / 10));
  return { name: SIZE_UNITS[power], scale: 1024 ** power, digits: [0, 1, 1, 2][power] };
}

export function selectTimeUnit(microseconds: number) {
  if (microseconds < 2e3) return { name: "µs", scale: 1 };
  return microseconds < 2e6 ? { name: "ms", scale: 1e3 } : { name: "s", scale: 1e6 };
}

export function formatSize(bytes: number): string {
  const unit = selectSizeUnit(bytes);
  return `${formatDecimal(bytes / unit.scale, unit.digits)} ${unit.name}`;
}

function formatNumber(value: number): string {
  const magnitude = Math.abs(value);
  if (magnitude && (magnitude < 1e-3 || magnitude >= 1e9)) return value.toExponential(2);
  // A similarity that is close to 1 needs more digits.
  if (magnitude > 0.99 && magnitude < 1) return value.toFixed(6);
  return magnitude >= 1e3 ? formatDecimal(value) : SIGNIFICANT_FORMAT.format(value);
}

const FORMATTERS: Record<Format, (value: number) => string> = {
  text: String,
  count: (value) => (Math.abs(value) < 1e7 ? formatDecimal(value) : formatCompact(value)),
  number: formatNumber,
  time: formatTime,
  milliseconds: (value) =>
    value < 1e4 ? `${formatDecimal(value, value < 1 ? 2 : 1)} ms` : `${formatDecimal(value / 1e3, 1)} s`,
  size: formatSize,
  percent: (value) => `${formatDecimal(100 * value, 1)}%`,
  change: (value) => `${value > 0 ? "+" : ""}${formatDecimal(100 * value, 1)}%`,
  rate: (value) => `${value >= 10 ? formatDecimal(value, 1) : formatNumber(value)}/s`,
};

export function formatValue(value: string | number | null, format: Format): string {
  return typeof value === "number" ? FORMATTERS[format](value) : (value ?? "unknown");
}

/** Returns an axis label, which has no trailing zeros. */
export function formatTick(value: number, format: Format): string {
  return formatValue(value, format).replace(/(\.\d*[1-9])0+(?!\d)|\.0+(?!\d)/, "$1");
}

/** Keeps the end of a long name, which is its most specific part. */
export const shortenName = (name: string, length: number) =>
  name.length > length ? `…${name.slice(1 - length)}` : name;
