// The overview: current problems, remaining budget, top spenders and refusals.

import { getJson } from "../lib/api.js";
import { h } from "../lib/dom.js";
import {
  addDays,
  formatCount,
  formatDollars,
  formatDollarsFloor,
  getMonthStart,
  formatPerWindow,
  pluralize,
  localizeMessage,
  sumBy,
} from "../lib/format.js";
import { renderIcon } from "../lib/icons.js";
import { buildHref } from "../lib/router.js";
import {
  renderBanner,
  renderCard,
  renderEmptyState,
  renderHeading,
  renderLink,
  renderMoney,
  renderMuted,
  renderName,
  renderInlineCode,
  renderTile,
  renderTiles,
  renderRelativeTime,
} from "../lib/ui.js";
import { getAlertTone, formatAlertCount } from "../parts/alerts.js";
import { renderBudgetList, isSpent, isUnavailable, renderMoneyLegend } from "../parts/budgets.js";
import { renderCreateKeyButton } from "../parts/key-forms.js";
import { renderScopeLink } from "../parts/names.js";
import { getGuardLabel } from "../parts/outcomes.js";
import { renderUpstreamsCard } from "../parts/upstreams.js";
import {
  formatBoundedNote,
  renderDailyCard,
  renderGuardRanking,
  renderSpendRanking,
  sumGuardCounts,
} from "../parts/usage.js";

const COLLAPSED_BUDGET_COUNT = 4;
const EXPANDED_BUDGET_COUNT = 100;
const RANKING_SIZE = 4;
const MAX_VISIBLE_PROBLEMS = 4;

/** Returns a `[tone, content]` pair for each problem, errors first. */
function findProblems({ upstreams, gateways, policies }, alerts, budgets) {
  const renderProblem = (subject, ...content) => [renderScopeLink(subject), " ", content];
  const isAlerted = ({ scope, name }) =>
    alerts.some((alert) => alert.signal === "budget" && alert.scope === scope && alert.name === name);
  // Each threshold of a budget has its own alert, and the newest one supersedes the others.
  const newestAlerts = [...Map.groupBy(alerts, (alert) => `${alert.signal}/${alert.scope}/${alert.name}`).values()].map(
    ([newestAlert]) => newestAlert,
  );
  const unalertedBudgets = budgets.filter((budget) => !isAlerted(budget));
  const describeBudget = (budget) =>
    `The budget of ${formatDollars(budget.limit_usd)} ${formatPerWindow(budget.window)}`;
  return [
    ...upstreams
      .filter((upstream) => upstream.breaker_open)
      .map(({ name }) => ["error", renderProblem({ name }, "This upstream keeps failing, so calls to it are paused.")]),
    ...newestAlerts.map((alert) => [
      getAlertTone(alert),
      renderProblem(
        alert,
        renderInlineCode(localizeMessage(alert.message)),
        " ",
        renderMuted(renderRelativeTime(alert.opened)),
      ),
    ]),
    ...unalertedBudgets
      .filter(isUnavailable)
      .map((budget) => [
        "error",
        renderProblem(budget, `${describeBudget(budget)} is ${isSpent(budget) ? "spent" : "refusing calls"}.`),
      ]),
    ...unalertedBudgets
      .filter((budget) => budget.runs_out && !isUnavailable(budget))
      .map((budget) => [
        "warning",
        renderProblem(
          budget,
          `${describeBudget(budget)} runs out `,
          renderRelativeTime(budget.runs_out),
          " at the current rate.",
        ),
      ]),
    ...gateways
      .filter((gateway) => !gateway.same_settings)
      .map(({ name }) => [
        "warning",
        renderProblem({ name }, "This gateway shares the store, but has different settings."),
      ]),
    ...policies
      .filter((policy) => policy.watch_mode)
      .map(({ name }) => [
        "warning",
        ["Policy ", renderName(name), " is in watch mode, and enforces none of its limits."],
      ]),
  ].sort(([toneA], [toneB]) => (toneB === "error") - (toneA === "error"));
}

function renderHealthSummary(status, alerts, budgets) {
  const problems = findProblems(status, alerts, budgets);
  if (problems.length === 0) {
    const hasOutage = status.frozen || status.store_fault;
    return (
      !hasOutage &&
      renderBanner(
        "success",
        h("strong", "Nothing is wrong. "),
        "No alert is open, no budget is running out, and no upstream is paused.",
      )
    );
  }
  const renderRow = ([tone, content]) => h("li", { class: tone }, renderIcon(tone), h("p", content));
  const visibleProblems = problems.slice(0, MAX_VISIBLE_PROBLEMS);
  const collapsedProblems = problems.slice(MAX_VISIBLE_PROBLEMS);
  const collapsedList =
    collapsedProblems.length > 0 &&
    h(
      "details",
      h("summary", `${formatCount(collapsedProblems.length)} more`),
      h("ul.problems", collapsedProblems.map(renderRow)),
    );
  return renderCard(
    "Needs attention",
    [h("ul.problems", visibleProblems.map(renderRow)), collapsedList],
    alerts.length > 0 && renderLink(buildHref("alerts"), `Open alerts: ${formatAlertCount(alerts)}`),
  );
}

function renderRemainingTile(budgets) {
  const [lowestBudget] = budgets
    .filter((budget) => budget.scope === "deployment")
    .sort((budgetA, budgetB) => budgetA.left_usd - budgetB.left_usd);
  if (!lowestBudget)
    return renderTile("Left", "No ceiling", renderLink(buildHref("status"), "Set one for the deployment"));
  return renderTile(
    "Left",
    renderMoney(lowestBudget.left_usd, formatDollarsFloor),
    `Of ${formatDollars(lowestBudget.limit_usd)} ${formatPerWindow(lowestBudget.window)}`,
  );
}

function renderBudgetsCard({ budgets, count: budgetCount }, isExpanded) {
  if (budgetCount === 0)
    return renderCard(
      "Budgets",
      renderEmptyState("refusals", "No budgets yet", "Each key, each tenant and the whole deployment can have one."),
    );
  const expandLink = isExpanded
    ? renderLink(buildHref("overview"), "Show fewer")
    : budgetCount > budgets.length && renderLink(buildHref("overview", { budgets: "more" }), "Show more");
  const footnote =
    expandLink &&
    h(
      "p.space-between.footnote",
      `Deployment budgets and the most used: ${formatCount(budgets.length)} of ${formatCount(budgetCount)}`,
      expandLink,
    );
  return renderCard("Budgets", [renderBudgetList(budgets), footnote], renderMoneyLegend());
}

function renderWelcomeCard(status) {
  const helpText =
    "Create a key, and give it to an application as its API key, with the gateway as its base URL. Its spend shows here within seconds.";
  return h(".card", renderEmptyState("keys", "No calls yet", helpText, renderCreateKeyButton(status)));
}

export async function renderOverviewPage({ query, status, alerts }) {
  const { today } = status;
  const [budgets, usageByKey, guardCounts, dailyUsage] = await Promise.all([
    getJson("budgets", { limit: query.budgets ? EXPANDED_BUDGET_COUNT : COLLAPSED_BUDGET_COUNT }),
    getJson("usage", { by: "key", since: today, limit: RANKING_SIZE }),
    getJson("guards", { since: today, limit: 0 }),
    getJson("days", { since: addDays(today, -30) }),
  ]);
  const monthSpend = sumBy(
    dailyUsage.rows.filter((row) => row.date >= getMonthStart(today)),
    (row) => row.spent_usd,
  );
  const [topRefusal] = Object.entries(guardCounts.refusals).sort(([, countA], [, countB]) => countB - countA);
  const inFlightCount = sumBy(status.upstreams, (upstream) => upstream.in_flight);
  const isNew = dailyUsage.rows.length === 0 && !topRefusal && usageByKey.requests === 0;
  return [
    renderHeading("Overview", `${formatDollars(monthSpend)} spent this month`),
    renderHealthSummary(status, alerts, budgets.budgets),
    isNew && renderWelcomeCard(status),
    renderTiles(
      renderTile("Spent today", renderMoney(usageByKey.spent_usd), formatBoundedNote(usageByKey)),
      renderRemainingTile(budgets.budgets),
      renderTile("Held", renderMoney(usageByKey.held_usd), `For ${pluralize(inFlightCount, "call")} in flight`),
      renderTile(
        "Refused today",
        formatCount(sumGuardCounts(guardCounts.refusals)),
        topRefusal
          ? `Most often: ${getGuardLabel(topRefusal[0]).toLowerCase()}`
          : `${pluralize(usageByKey.requests, "call")} admitted`,
      ),
    ),
    h(
      ".columns",
      { "data-key": "now" },
      renderBudgetsCard(budgets, query.budgets),
      h(
        ".stack",
        renderCard(
          "Who is spending today",
          renderSpendRanking("key", usageByKey.rows),
          renderLink(buildHref("spend", { period: "today" }), "All spend"),
        ),
        renderCard(
          "What was stopped today",
          renderGuardRanking(guardCounts.refusals, "refused", { since: today }, RANKING_SIZE),
          renderLink(buildHref("refusals", { period: "today" }), "All refusals"),
        ),
      ),
    ),
    h(
      ".columns",
      { "data-key": "past" },
      renderDailyCard(dailyUsage.rows, addDays(today, -29), today),
      renderUpstreamsCard(status.upstreams),
    ),
  ];
}
