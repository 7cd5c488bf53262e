// Refusals and warnings, by guard and by key.

import { getJson } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { getPeriodSelection } from "../lib/fields.js";
import { formatCount, pluralize } from "../lib/format.js";
import { buildHref } from "../lib/router.js";
import { PAGE_SIZE, renderTable } from "../lib/table.js";
import { renderCard, renderHeading, renderLink, renderMuted } from "../lib/ui.js";
import { renderKeyLink } from "../parts/names.js";
import { getGuardLabel } from "../parts/outcomes.js";
import { renderGuardRanking, sumGuardCounts } from "../parts/usage.js";

export async function renderRefusalsPage({ query, status }) {
  const { since, periodTabs } = getPeriodSelection(query, status.today);
  const { refusals, warnings, rows } = await getJson("guards", { since, limit: PAGE_SIZE });
  const columns = [
    ["Key", (row) => renderKeyLink(row.key)],
    ["Reason", (row) => getGuardLabel(row.guard)],
    ["Guard", (row) => h("code", row.guard)],
    [
      "Refused",
      ({ key, guard, refusals }) =>
        refusals > 0
          ? renderLink(buildHref("calls", { key, outcome: guard, since }), formatCount(refusals))
          : renderMuted("–"),
      "number",
    ],
    ["Warned", (row) => (row.warnings > 0 ? formatCount(row.warnings) : renderMuted("–")), "number"],
  ];
  const truncationNote =
    rows.length === PAGE_SIZE &&
    h("p.footnote", `The ${PAGE_SIZE} most frequent. A key's page has all of its refusals.`);
  return [
    renderHeading("Refusals", "What the guards stopped, and why.", periodTabs),
    h(
      ".columns",
      renderCard(
        "Refused",
        renderGuardRanking(refusals, "refused", { since }),
        renderMuted(pluralize(sumGuardCounts(refusals), "call")),
      ),
      renderCard(
        "Served with a warning",
        renderGuardRanking(warnings, "warned"),
        renderMuted(pluralize(sumGuardCounts(warnings), "call")),
      ),
    ),
    rows.length > 0 &&
      renderCard("By key", [
        renderTable("Refusals by key", columns, rows, (row) => `${row.guard}/${row.key}`),
        truncationNote,
      ]),
  ];
}
