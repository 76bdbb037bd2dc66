// Numbers and dates for people. A missing number is a dash.

const digits = (value, count) => value.toLocaleString("en", { maximumFractionDigits: count });

export const count = (value) => (value == null ? "–" : digits(value, 0));
export const rate = (value) => (value == null ? "–" : digits(value, value < 100 ? 1 : 0));
export const percent = (share) => `${digits(100 * share, share < 0.01 ? 1 : 0)}%`;

export function seconds(value) {
  if (value == null) return "–";
  return value < 1 ? `${rate(1000 * value)} ms` : `${rate(value)} s`;
}

const MOMENT = { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" };
const THIS_YEAR = new Intl.DateTimeFormat(undefined, MOMENT);
const OTHER_YEAR = new Intl.DateTimeFormat(undefined, { ...MOMENT, year: "numeric" });

/** In the browser's own language and time zone. */
export const moment = (date) => (date.getFullYear() === new Date().getFullYear() ? THIS_YEAR : OTHER_YEAR).format(date);

/** In powers of 1024, as the flags take them. A size that is a page short of 1 GB is still 1 GB. */
export function bytes(value) {
  const units = ["bytes", "KB", "MB", "GB", "TB"];
  const power = Math.min(units.length - 1, Math.floor(Math.log2(Math.max(1.001 * value, 1)) / 10));
  return `${rate(value / 1024 ** power)} ${units[power]}`;
}
