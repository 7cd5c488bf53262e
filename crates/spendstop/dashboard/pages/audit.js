// The audit log: who changed what, and why.

import { getJson } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { capitalize, formatCount, formatDollars, formatPerWindow } from "../lib/format.js";
import { PAGE_SIZE, renderPager, renderTable } from "../lib/table.js";
import { renderTimestamp, renderBadge, renderEmptyState, renderHeading, renderInlineCode } from "../lib/ui.js";

const ACTION_TONES = new Map([
  ["freeze", "error"],
  ["revoke key", "error"],
  ["stop run", "error"],
  ["throttle", "warning"],
  ["grant", "info"],
]);

/** For the `set limits` action, `detail` is the new limits as JSON. */
function formatDetail({ action, detail }) {
  if (action !== "set limits") return detail;
  const { concurrency, ...limitsByResource } = JSON.parse(detail);
  const formatLimit = (resource, limit) =>
    resource === "spend" ? formatDollars(limit) : `${formatCount(limit)} ${resource}`;
  const quotas = Object.entries(limitsByResource).map(([resource, windows]) => {
    const descriptions = Object.entries(windows).map(
      ([window, limit]) => `${formatLimit(resource, limit)} ${formatPerWindow(window)}`,
    );
    return descriptions.join(", ") || `no limit on ${resource}`;
  });
  return (
    [...quotas, concurrency && `${formatCount(concurrency)} concurrent calls`].filter(Boolean).join(", ") ||
    "No overrides"
  );
}

const COLUMNS = [
  ["Time", (entry) => renderTimestamp(entry.time)],
  ["Action", (entry) => renderBadge(capitalize(entry.action), ACTION_TONES.get(entry.action))],
  ["Subject", (entry) => renderInlineCode(capitalize(entry.subject)), "text"],
  ["Detail", formatDetail, "text"],
  ["Reason", (entry) => entry.reason && h("bdi", entry.reason), "text"],
  ["By", (entry) => capitalize(entry.by)],
];

export async function renderAuditPage({ query: { after: cursor } }) {
  const { audit, next: nextCursor } = await getJson("audit", { after: cursor, limit: PAGE_SIZE });
  const emptyState = renderEmptyState(
    "audit",
    cursor ? "No older changes" : "No changes yet",
    "Every new key, freeze, top-up and correction is recorded here, with its reason.",
  );
  return [
    renderHeading("Audit log", "What was changed while the gateway ran, newest first."),
    h(".card", audit.length > 0 ? renderTable("Audit log", COLUMNS, audit) : emptyState),
    renderPager(nextCursor),
  ];
}
