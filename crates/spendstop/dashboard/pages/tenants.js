// The list of tenants, and one tenant's page.

import { getJson, sendRequest } from "../lib/api.js";
import { openFormDialog } from "../lib/dialogs.js";
import { h } from "../lib/dom.js";
import { renderField, getPeriodSelection, renderSearchBox } from "../lib/fields.js";
import { pluralize } from "../lib/format.js";
import { buildHref } from "../lib/router.js";
import { PAGE_SIZE, renderPager, renderTable } from "../lib/table.js";
import { renderWriteButton, renderEmptyState, renderHeading, renderLink, renderName } from "../lib/ui.js";
import { loadActivity } from "../parts/activity.js";
import { renderLowestBudget } from "../parts/budgets.js";
import {
  renderControlBanners,
  renderLimitsCard,
  renderRowControls,
  renderStateBadges,
  createSubject,
} from "../parts/controls.js";
import { renderCreateKeyButton } from "../parts/key-forms.js";
import { renderBudgetFields, parseLimits } from "../parts/limits.js";
import { renderTenantLink } from "../parts/names.js";

const renderKeysLink = ({ name, keys: keyCount }) =>
  renderLink(buildHref("keys", { tenant: name }), pluralize(keyCount, "active key"));

const COLUMNS = [
  ["Tenant", (tenant) => renderTenantLink(tenant.name)],
  ["State", renderStateBadges],
  ["Keys", renderKeysLink],
  ["Lowest remaining budget", renderLowestBudget, "wide"],
  ["Actions", (tenant) => renderRowControls(createSubject("tenant", tenant.name), tenant), "row-actions"],
];

function openCreateDialog() {
  openFormDialog({
    title: "Create a tenant",
    fields: [
      renderField("Name", "name", { required: true, placeholder: "acme" }),
      renderBudgetFields(null, "For all of its keys together."),
    ],
    submitLabel: "Create",
    onSubmit: (values) => sendRequest("POST", "tenants", { name: values.name ?? "", limits: parseLimits(values) }),
    onSuccess: "The tenant is created.",
  });
}

export async function renderTenantsPage({ query: { search, after: cursor } }) {
  const { tenants, next: nextCursor } = await getJson("tenants", { search, after: cursor, limit: PAGE_SIZE });
  const emptyState = renderEmptyState(
    "tenants",
    cursor ? "No further tenants" : search ? "No tenant matches" : "No tenants yet",
    "A tenant is a customer or a team, whose keys share one budget.",
  );
  return [
    renderHeading(
      "Tenants",
      "Customers or teams, whose keys share limits.",
      renderSearchBox("Search tenants", search),
      renderWriteButton("Create tenant", openCreateDialog, { kind: "primary", iconName: "add" }),
    ),
    h(".card", tenants.length > 0 ? renderTable("Tenants", COLUMNS, tenants, (tenant) => tenant.name) : emptyState),
    renderPager(nextCursor),
  ];
}

export async function renderTenantPage({ name, query, status }) {
  const subject = createSubject("tenant", name);
  const { since, periodTabs } = getPeriodSelection(query, status.today);
  const [tenant, { totals, chart, rankings }] = await Promise.all([
    getJson(subject.route),
    loadActivity({ tenant: name }, since, status.today),
  ]);
  return [
    renderHeading(
      ["Tenant ", renderName(name)],
      [renderStateBadges(tenant), " ", renderKeysLink(tenant)],
      renderRowControls(subject, tenant),
      renderCreateKeyButton(status, name),
    ),
    h(".banners", renderControlBanners(subject, tenant.control)),
    periodTabs,
    totals,
    h(".columns", chart, renderLimitsCard(subject, tenant)),
    rankings,
  ];
}
