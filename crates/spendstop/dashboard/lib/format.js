// Money, counts and times as text. Money arrives as decimal strings, which Intl formats without going through a float.

const LOCALE = "en-US";
const DAY_MS = 86_400_000;

const createUsdFormat = (options) => new Intl.NumberFormat(LOCALE, { style: "currency", currency: "USD", ...options });
const createScaledFormats = (roundingMode) => [
  [0.1, createUsdFormat({ roundingMode })],
  [0.001, createUsdFormat({ roundingMode, maximumFractionDigits: 4 })],
  [0, createUsdFormat({ roundingMode, maximumSignificantDigits: 2 })],
];
const ROUND_NEAREST_FORMATS = createScaledFormats("halfExpand");
const ROUND_DOWN_FORMATS = createScaledFormats("floor");
const formatScaled = (formats, amount) =>
  formats.find(([minAmount]) => (Number(amount) || 1) >= minAmount)[1].format(amount);

/** Rounds to cents, with more digits below ten cents, so that only zero is shown as $0.00. */
export const formatDollars = (amount) => formatScaled(ROUND_NEAREST_FORMATS, amount);
/** Rounds down, so that a remaining budget is never overstated. */
export const formatDollarsFloor = (amount) => formatScaled(ROUND_DOWN_FORMATS, amount);
export const formatAxisDollars = createUsdFormat({ notation: "compact", maximumSignificantDigits: 3 }).format;

export const formatCount = new Intl.NumberFormat(LOCALE).format;
export const formatCompact = new Intl.NumberFormat(LOCALE, { notation: "compact", maximumFractionDigits: 1 }).format;
export const formatNumber = new Intl.NumberFormat(LOCALE, { maximumSignificantDigits: 4 }).format;
export const pluralize = (quantity, noun) => `${formatCount(quantity)} ${noun}${quantity === 1 ? "" : "s"}`;
export const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export const sumBy = (items, getAmount) => items.reduce((total, item) => total + Number(getAmount(item)), 0);
/** Returns `amount / total`, limited to the range 0 to 1. */
export const getFraction = (amount, total) => Math.min(1, Number(amount) / Number(total) || 0);

export const formatPerWindow = (window) => ({ hour: "an hour", total: "in total" })[window] ?? `a ${window}`;
export const formatLatency = (durationMs) =>
  durationMs < 1000 ? `${durationMs} ms` : `${(durationMs / 1000).toFixed(1)} s`;

const TIME_OPTIONS = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
const TIMESTAMP_FORMAT = new Intl.DateTimeFormat(LOCALE, { month: "short", day: "numeric", ...TIME_OPTIONS });
const FULL_TIMESTAMP_FORMAT = new Intl.DateTimeFormat(LOCALE, {
  dateStyle: "medium",
  timeStyle: "long",
  hourCycle: "h23",
});
const DATE_FORMAT = new Intl.DateTimeFormat(LOCALE, { month: "short", day: "numeric", timeZone: "UTC" });

export const formatTimestamp = (time) => TIMESTAMP_FORMAT.format(new Date(time));
export const formatFullTimestamp = (time) => FULL_TIMESTAMP_FORMAT.format(new Date(time));
export const formatShortDate = (date) => DATE_FORMAT.format(new Date(date));

/** Rounds the amounts and localizes the timestamps in a gateway message. Names in backticks are unchanged. */
export function localizeMessage(message) {
  const tokenPattern = /`[^`]*`|\$(\d+\.\d+)|(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ)/g;
  return message.replace(tokenPattern, (match, amount, time) =>
    amount ? formatDollars(amount) : time ? formatTimestamp(time) : match,
  );
}

/** Returns text such as "in 3 h" or "12 min ago". */
export function formatRelativeTime(time) {
  const offsetMs = new Date(time) - Date.now();
  const minutes = Math.abs(offsetMs) / 60_000;
  if (minutes < 1) return offsetMs > 5_000 ? "within a minute" : "just now";
  const [duration, unit] =
    minutes < 90 ? [minutes, "min"] : minutes < 2880 ? [minutes / 60, "h"] : [minutes / 1440, "days"];
  return offsetMs > 0
    ? `in ${formatCount(Math.round(duration))} ${unit}`
    : `${formatCount(Math.round(duration))} ${unit} ago`;
}

/** Dates are the gateway's calendar dates, such as 2027-06-30, and have no time zone. */
export const addDays = (date, dayCount) => new Date(Date.parse(date) + dayCount * DAY_MS).toISOString().slice(0, 10);
export const getMonthStart = (date) => `${date.slice(0, 8)}01`;
export const getDateRange = (firstDate, lastDate) =>
  Array.from({ length: (Date.parse(lastDate) - Date.parse(firstDate)) / DAY_MS + 1 }, (_, index) =>
    addDays(firstDate, index),
  );
