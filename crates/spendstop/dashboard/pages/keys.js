// The list of keys, and one key's page.

import { getJson } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { getPeriodSelection, renderSearchBox } from "../lib/fields.js";
import { buildHrefWithQuery } from "../lib/router.js";
import { PAGE_SIZE, renderPager, renderTable } from "../lib/table.js";
import {
  renderBadge,
  renderBanner,
  renderEmptyState,
  renderHeading,
  renderLink,
  renderMuted,
  renderName,
  renderRelativeTime,
} from "../lib/ui.js";
import { loadActivity } from "../parts/activity.js";
import { filterBudgets, renderLowestBudget } from "../parts/budgets.js";
import {
  renderControlBanners,
  renderFreezeToggle,
  renderLimitsCard,
  renderRowControls,
  renderStateBadges,
  createSubject,
  renderTopUpButton,
} from "../parts/controls.js";
import {
  renderClearBreachesButton,
  renderCreateKeyButton,
  renderRevokeButton,
  renderRotateButton,
} from "../parts/key-forms.js";
import { renderKeyLink, renderTenantLink } from "../parts/names.js";

const isBreached = (key) => key.breached_models.length + key.banned_fields.length > 0;

const COLUMNS = [
  ["Key", (key) => renderKeyLink(key.name)],
  ["State", (key) => h("span.badges", renderStateBadges(key), isBreached(key) && renderBadge("Breach", "warning"))],
  ["Tenant", (key) => renderTenantLink(key.tenant)],
  ["Policy", (key) => renderName(key.policy)],
  ["Lowest remaining budget", renderLowestBudget, "wide"],
  ["Expires", (key) => (key.expires ? renderRelativeTime(key.expires) : renderMuted("Never"))],
  [
    "Actions",
    (key) => key.status === "active" && renderRowControls(createSubject("key", key.name), key),
    "row-actions",
  ],
];

export async function renderKeysPage({ query: { search, tenant, after: cursor }, status }) {
  const { keys, next: nextCursor } = await getJson("keys", { search, tenant, after: cursor, limit: PAGE_SIZE });
  const emptyState =
    search || tenant || cursor
      ? renderEmptyState(
          "search",
          cursor ? "No further keys" : "No key matches",
          "The search is for any part of a key's name.",
        )
      : renderEmptyState(
          "keys",
          "No keys yet",
          "Give each application, team or agent a key of its own, so that each has its own budget.",
        );
  const description = tenant
    ? ["Of tenant ", renderTenantLink(tenant), ". ", renderLink(buildHrefWithQuery({ tenant: null }), "Show all")]
    : "Who may call, and how much each may spend.";
  return [
    renderHeading("Keys", description, renderSearchBox("Search keys", search), renderCreateKeyButton(status, tenant)),
    h(".card", keys.length > 0 ? renderTable("Keys", COLUMNS, keys, (key) => key.name) : emptyState),
    renderPager(nextCursor),
  ];
}

function renderBreachBanner(subject, key) {
  const renderNameList = (prefix, names) =>
    names.length > 0 && [prefix, names.map((name) => [" ", h("code", name)]), "."];
  const text = h(
    "p",
    "A call was billed more than its hold.",
    renderNameList(" Holds are larger for", key.breached_models),
    renderNameList(" These fields are refused:", key.banned_fields),
  );
  return isBreached(key) && renderBanner("warning", h(".space-between", text, renderClearBreachesButton(subject)));
}

function renderKeySummary(key) {
  const expiryText = key.expires && [
    key.status === "expired" ? " · expired " : " · expires ",
    renderRelativeTime(key.expires),
  ];
  return [
    renderStateBadges(key),
    " Policy ",
    renderName(key.policy),
    key.tenant && [" · tenant ", renderTenantLink(key.tenant)],
    " · created ",
    renderRelativeTime(key.created),
    expiryText,
  ];
}

export async function renderKeyPage({ name, query, status }) {
  const subject = createSubject("key", name);
  const { since, periodTabs } = getPeriodSelection(query, status.today);
  // A JWT identity has usage and can be frozen, but has no key record. An unknown name fails the usage request.
  const ignoreNotFound = (error) => (error.status === 404 ? null : Promise.reject(error));
  const [key, { totals, chart, rankings }] = await Promise.all([
    getJson(subject.route).catch(ignoreNotFound),
    loadActivity({ key: name }, since, status.today),
  ]);
  const title = ["Key ", renderName(name)];
  if (!key) {
    const control = await getJson(`${subject.route}/control`);
    const heading = renderHeading(
      title,
      [renderStateBadges({ control }), " JWT identity"],
      renderTopUpButton(subject),
      renderFreezeToggle(subject, control),
    );
    return [heading, h(".banners", renderControlBanners(subject, control)), periodTabs, totals, chart, rankings];
  }
  const topUpButton = filterBudgets(key.quotas).length > 0 && renderTopUpButton(subject);
  return [
    renderHeading(
      title,
      renderKeySummary(key),
      key.status === "active" && [
        topUpButton,
        renderFreezeToggle(subject, key.control),
        renderRotateButton(subject),
        renderRevokeButton(subject),
      ],
    ),
    h(".banners", renderControlBanners(subject, key.control), renderBreachBanner(subject, key)),
    periodTabs,
    totals,
    h(".columns", chart, renderLimitsCard(subject, key)),
    rankings,
  ];
}
