// Alerts, each with its evidence and the automatic actions taken.

import { getJson, encodePath, sendRequest } from "../lib/api.js";
import { renderMeter, renderRanking } from "../lib/charts.js";
import { openFormDialog, openInfoDialog } from "../lib/dialogs.js";
import { h } from "../lib/dom.js";
import { renderTabs } from "../lib/fields.js";
import { formatDollars, formatNumber, localizeMessage } from "../lib/format.js";
import { buildHref } from "../lib/router.js";
import { PAGE_SIZE, renderPager } from "../lib/table.js";
import {
  renderBadge,
  renderWriteButton,
  renderEmptyState,
  renderDetailList,
  renderHeading,
  renderMuted,
  renderInlineCode,
  renderSentence,
  renderRelativeTime,
} from "../lib/ui.js";
import { getAlertTone, getSignalLabel } from "../parts/alerts.js";
import { renderFreezeButton, createSubject } from "../parts/controls.js";
import { renderKeyLink, renderScopeLink } from "../parts/names.js";

const SIGNAL_FORMATS = new Map([
  ["budget", ["Spent", "Limit", formatDollars]],
  ["breach", ["Billed", "Held", formatDollars]],
  ["upper_bounds", ["Charged", "Threshold", formatDollars]],
  ["spend", ["Observed", "Baseline", formatDollars]],
]);

function renderComparison(alert) {
  const { signal, seen: observed, usual: baseline } = alert;
  const [observedLabel, baselineLabel, format] = SIGNAL_FORMATS.get(signal) ?? ["Observed", "Baseline", formatNumber];
  const buildRow = (label, amount, className) => ({
    label,
    displayValue: format(amount),
    bar: renderMeter(Math.max(observed, baseline), [[className, amount]]),
  });
  return renderRanking([
    buildRow(observedLabel, observed, getAlertTone(alert) === "error" ? "refused" : "warned"),
    buildRow(baselineLabel, baseline, "baseline"),
  ]);
}

function renderActions({ id, open, scope, name, signal }) {
  const form = {
    title: "Close this alert?",
    description: "It remains in the list of all alerts. A freeze or a throttle that it caused remains in effect.",
    submitLabel: "Close alert",
    onSubmit: () => sendRequest("DELETE", encodePath`alerts/${id}`),
    onSuccess: "The alert is closed.",
  };
  const isKeyOrTenant = scope === "key" || scope === "tenant";
  return h(
    ".actions",
    isKeyOrTenant && h("a.button", { href: buildHref("calls", { [scope]: name }) }, "See calls"),
    open && isKeyOrTenant && signal !== "budget" && renderFreezeButton(createSubject(scope, name)),
    open && renderWriteButton("Close", () => openFormDialog(form)),
  );
}

function renderAlertCard(alert) {
  const { id, open, opened, closed, scope, name, message, reasons, keys, responses } = alert;
  const renderList = (title, items) =>
    items.length > 0 && [
      h("h3", title),
      h(
        "ul.bullets",
        items.map((item) => h("li", item)),
      ),
    ];
  const stateBadge = open ? renderBadge("Open", getAlertTone(alert)) : renderBadge("Closed");
  const timestamps = renderMuted(
    name && scope,
    " · opened ",
    renderRelativeTime(opened),
    !open && [" · closed ", renderRelativeTime(closed)],
  );
  const evidence = [
    renderList("Evidence", reasons.map(localizeMessage).map(renderSentence)),
    renderList("Keys", keys.map(renderKeyLink)),
    renderList("Actions taken", responses.map(renderSentence)),
  ];
  return h(
    "article.card.alert",
    { "data-key": id },
    h(
      "header",
      h("div", h("h2", getSignalLabel(alert), " ", stateBadge), h("p", renderScopeLink(alert), " ", timestamps)),
      renderActions(alert),
    ),
    h(".columns", h("div", h("p", renderInlineCode(localizeMessage(message))), evidence), renderComparison(alert)),
  );
}

async function testWebhooks() {
  const results = Object.entries((await sendRequest("POST", "alerts/test")).webhooks);
  const buildResultRow = ([name, errorMessage]) => [
    name,
    errorMessage
      ? [renderBadge("Failed", "error"), " ", renderInlineCode(errorMessage)]
      : renderBadge("Delivered", "success"),
  ];
  const emptyState = h(
    "p.muted",
    renderInlineCode(
      "The settings have no webhooks, so alerts are only shown here and in the log. Add one under `[alerts]`.",
    ),
  );
  openInfoDialog("Webhook test", results.length > 0 ? renderDetailList(results.map(buildResultRow)) : emptyState);
}

export async function renderAlertsPage({ query }) {
  const includesClosed = query.show === "all";
  const { alerts, next: nextCursor } = await getJson("alerts", {
    open: !includesClosed,
    after: query.after,
    limit: PAGE_SIZE,
  });
  const helpText =
    "An alert opens when a budget runs low, when usage deviates from its baseline, or when a call is billed more than its hold.";
  const statusTabs = renderTabs(
    "Alert status",
    "show",
    [
      ["", "Open"],
      ["all", "All"],
    ],
    includesClosed ? "all" : "",
  );
  return [
    renderHeading(
      "Alerts",
      "Budget and anomaly alerts, with their evidence.",
      statusTabs,
      renderWriteButton("Test webhooks", testWebhooks),
    ),
    alerts.length > 0
      ? alerts.map(renderAlertCard)
      : h(".card", renderEmptyState("alerts", includesClosed ? "No alerts" : "No open alerts", helpText)),
    renderPager(nextCursor),
  ];
}
