// Spend and refusal cards that several pages share.

import { renderDailyChart, renderMeter, renderMoneyMeter, renderRanking } from "../lib/charts.js";
import { h } from "../lib/dom.js";
import { formatCompact, formatCount, formatDollars, pluralize, sumBy } from "../lib/format.js";
import { buildHref } from "../lib/router.js";
import { renderCard, renderEmptyState, renderLink, renderMoney, renderMuted, renderTile } from "../lib/ui.js";
import { renderGroupLink } from "./names.js";
import { getGuardLabel } from "./outcomes.js";

export const getMaxSpend = (rows) => Math.max(...rows.map((row) => Number(row.spent_usd) + Number(row.held_usd)));

export function renderSpendRanking(group, rows, filters) {
  if (rows.length === 0)
    return renderEmptyState("spend", "Nothing spent", `The ${group}s with the highest spend will be listed here.`);
  const buildRow = (usage) => ({
    key: usage[group] ?? "",
    label: [renderGroupLink(group, usage[group], filters), " ", renderMuted(pluralize(usage.requests, "call"))],
    displayValue: renderMoney(usage.spent_usd),
    bar: renderMoneyMeter(getMaxSpend(rows), usage),
  });
  return renderRanking(rows.map(buildRow));
}

export const sumGuardCounts = (countsByGuard) => sumBy(Object.values(countsByGuard), Number);

/** `kind` is `refused` or `warned`. Only refusals are links, because the call log cannot be filtered by warning. */
export function renderGuardRanking(countsByGuard, kind, filters, maxRows = Infinity) {
  const counts = Object.entries(countsByGuard).sort(([, countA], [, countB]) => countB - countA);
  if (counts.length === 0 && kind === "warned") {
    return renderEmptyState(
      "success",
      "No warnings",
      "A call is served with a warning when it nears the loop threshold, or when watch mode does not enforce a limit.",
    );
  }
  if (counts.length === 0)
    return renderEmptyState(
      "refusals",
      "Nothing was refused",
      "When a guard stops a call, the reason is counted here.",
    );
  const renderLabel = (guard) =>
    kind === "refused"
      ? renderLink(buildHref("calls", { ...filters, outcome: guard }), getGuardLabel(guard))
      : getGuardLabel(guard);
  const buildRow = ([guard, callCount]) => ({
    key: guard,
    label: [renderLabel(guard), " ", h("code", guard)],
    displayValue: formatCount(callCount),
    bar: renderMeter(counts[0][1], [[kind, callCount]]),
  });
  return renderRanking(counts.slice(0, maxRows).map(buildRow));
}

export function renderDailyCard(rows, firstDate, lastDate, aside) {
  const emptyState = renderEmptyState(
    "spend",
    "Nothing spent in these days",
    "Each day's spend will be charted here, by model.",
  );
  return renderCard("Spend by day", renderDailyChart(rows, firstDate, lastDate) ?? emptyState, aside);
}

export const formatBoundedNote = ({ bounded_usd }) =>
  Number(bounded_usd) > 0 ? `${formatDollars(bounded_usd)} bounded, not exact` : "All of it exact";

export function renderUsageTiles(usage) {
  return [
    renderTile("Spent", renderMoney(usage.spent_usd), formatBoundedNote(usage)),
    renderTile("Held", renderMoney(usage.held_usd), "For calls in flight"),
    renderTile(
      "Calls",
      formatCount(usage.requests),
      usage.requests > 0 ? `${formatDollars(usage.spent_usd / usage.requests)} each on average` : "None admitted",
    ),
    renderTile(
      "Tokens",
      formatCompact(usage.input_tokens + usage.output_tokens),
      `${formatCompact(usage.input_tokens)} in · ${formatCompact(usage.output_tokens)} out`,
    ),
  ];
}
