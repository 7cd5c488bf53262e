// Budgets and other quotas, each as a bar against its limit.

import { renderLegend, renderMeter, renderMoneyMeter } from "../lib/charts.js";
import { h } from "../lib/dom.js";
import { formatCount, formatDollars, formatDollarsFloor, formatPerWindow, getFraction } from "../lib/format.js";
import { renderBadge, renderMoney, renderMuted, renderRelativeTime } from "../lib/ui.js";
import { renderScopeLink } from "./names.js";

const WARNING_FRACTION = 0.8;
/** Below 1, because the last part of a budget is too small for any call's hold and is never spent. */
const EXHAUSTED_FRACTION = 0.98;

export const isSpent = ({ spent_usd, limit_usd }) => Number(spent_usd) >= EXHAUSTED_FRACTION * limit_usd;
/** A budget can refuse calls before it is spent, if its remainder is less than their holds. */
export const isUnavailable = (budget) => budget.exhausted || isSpent(budget);
const getUsageTone = (spent, limit, isExhausted) =>
  isExhausted || Number(spent) >= EXHAUSTED_FRACTION * limit
    ? "error"
    : getFraction(spent, limit) >= WARNING_FRACTION
      ? "warning"
      : null;

export const renderMoneyLegend = () =>
  renderLegend([
    ["spent", "Spent"],
    ["bounded", "Bounded, not exact"],
    ["held", "Held"],
  ]);

function renderForecast(budget) {
  const resetText = budget.resets && ["resets ", renderRelativeTime(budget.resets)];
  if (isUnavailable(budget))
    return h("span", renderBadge(isSpent(budget) ? "Spent" : "Refusing calls", "error"), " ", resetText);
  if (budget.runs_out) return renderBadge(["Runs out ", renderRelativeTime(budget.runs_out)], "warning");
  return resetText && h("span", "On track, ", resetText);
}

export function renderBudgetList(budgets) {
  const renderRow = (budget) => {
    const { scope, name, window, limit_usd, spent_usd, bounded_usd, held_usd, left_usd } = budget;
    const usageText = [
      [renderMoney(spent_usd), " spent"],
      Number(bounded_usd) > 0 && [", ", renderMoney(bounded_usd), " of it bounded"],
      Number(held_usd) > 0 && [" · ", renderMoney(held_usd), " held"],
    ];
    const scopeLabel = h(
      "span",
      renderScopeLink(budget),
      " ",
      renderMuted(name && `${scope} · `, `${formatDollars(limit_usd)} ${formatPerWindow(window)}`),
    );
    return h(
      "li",
      { "data-key": `${scope}/${name}/${window}` },
      h(".space-between", scopeLabel, h("strong", renderMoney(left_usd, formatDollarsFloor), " left")),
      renderMoneyMeter(limit_usd, budget, getUsageTone(spent_usd, limit_usd, budget.exhausted)),
      h(".space-between.muted.small", h("span", usageText), renderForecast(budget)),
    );
  };
  return h("ul.ranking", budgets.map(renderRow));
}

function renderQuotaRow({ meter: resource, window, limit, spent, held, left: remaining, resets, exhausted }) {
  const isBudget = resource === "spend";
  const formatAmount = isBudget ? formatDollars : formatCount;
  const formatRemaining = isBudget ? formatDollarsFloor : formatCount;
  const unit = isBudget ? "" : ` ${resource}`;
  const usageText = `${formatAmount(spent)} ${isBudget ? "spent" : "used"}${Number(held) > 0 ? ` · ${formatAmount(held)} held` : ""}`;
  return h(
    "li",
    h(
      ".space-between",
      h(
        "span",
        `${formatAmount(limit)}${unit} ${formatPerWindow(window)}`,
        exhausted && [" ", renderBadge("Refusing calls", "error")],
      ),
      h("strong", `${formatRemaining(remaining)} left`),
    ),
    renderMeter(
      limit,
      [
        ["spent", spent],
        ["held", held],
      ],
      getUsageTone(spent, limit, exhausted),
    ),
    h(".space-between.muted.small", h("span", usageText), resets && h("span", "Resets ", renderRelativeTime(resets))),
  );
}

/** Lists budgets before other quotas. */
export function renderQuotaList(quotas) {
  const sortedQuotas = quotas.toSorted((quotaA, quotaB) => (quotaB.meter === "spend") - (quotaA.meter === "spend"));
  return h("ul.ranking", sortedQuotas.map(renderQuotaRow));
}

export const filterBudgets = (quotas) => quotas.filter((quota) => quota.meter === "spend");

/** Renders the budget with the lowest remaining amount, for a table cell. */
export function renderLowestBudget({ quotas }) {
  const [lowestBudget] = filterBudgets(quotas).sort((quotaA, quotaB) => quotaA.left - quotaB.left);
  if (!lowestBudget) return renderMuted("No budget set");
  const { limit, spent, held, window, exhausted } = lowestBudget;
  const usageLabel = h(
    "span.small",
    renderMoney(spent),
    renderMuted(` of ${formatDollars(limit)} ${formatPerWindow(window)}`),
  );
  return h(
    ".gauge",
    usageLabel,
    renderMeter(
      limit,
      [
        ["spent", spent],
        ["held", held],
      ],
      getUsageTone(spent, limit, exhausted),
    ),
  );
}
