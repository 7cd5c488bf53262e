// The gateway's status, and the deployment-wide controls.

import { getJson } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { renderBadge, renderCard, renderDetailList, renderHeading, renderName } from "../lib/ui.js";
import { renderBudgetList } from "../parts/budgets.js";
import { DEPLOYMENT, renderFreezeButton, renderLimitsCard, renderTopUpButton } from "../parts/controls.js";
import { renderUpstreamsCard } from "../parts/upstreams.js";

const renderBadgeList = (items, renderItemBadge) =>
  h(
    "ul.ranking",
    items.map((item) => h("li.space-between", renderName(item.name), renderItemBadge(item))),
  );

export async function renderStatusPage({ status }) {
  const { version, store, store_fault, frozen, control, prices_date, today, policies, upstreams, gateways } = status;
  // This page must still render while the store is unavailable.
  const { budgets } = await getJson("budgets", { limit: 0 }).catch((error) =>
    error.status === 503 ? {} : Promise.reject(error),
  );
  const topUpButton = budgets?.some((budget) => budget.scope === "deployment") && renderTopUpButton(DEPLOYMENT);
  const gatewayDetails = renderDetailList([
    ["Version", version],
    ["Store status", store_fault ? renderBadge("Unavailable", "error") : renderBadge("Available", "success")],
    ["Store", h("code", store)],
    ["Prices as of", prices_date],
    ["Gateway date", today],
  ]);
  const renderModeBadge = (policy) =>
    policy.watch_mode ? renderBadge("Watch mode, not enforced", "warning") : renderBadge("Enforced", "success");
  const renderSettingsBadge = (peer) =>
    peer.same_settings ? renderBadge("Same settings", "success") : renderBadge("Different settings", "warning");
  return [
    renderHeading(
      "Status",
      "The gateway, its upstreams, and the deployment's limits.",
      topUpButton,
      !frozen && renderFreezeButton(DEPLOYMENT, "Freeze all calls"),
    ),
    h(
      ".columns",
      h(
        ".stack",
        budgets && renderLimitsCard(DEPLOYMENT, { control, quotas: budgets }, renderBudgetList(budgets)),
        renderUpstreamsCard(upstreams),
      ),
      h(
        ".stack",
        renderCard("Gateway", gatewayDetails),
        renderCard("Policies", renderBadgeList(policies, renderModeBadge)),
        gateways.length > 0 && renderCard("Gateways on this store", renderBadgeList(gateways, renderSettingsBadge)),
      ),
    ),
  ];
}
