// The pages, in menu order. `renderList` renders the page itself, and `renderItem` the view of one of its items.

import { renderAlertsPage } from "./alerts.js";
import { renderAuditPage } from "./audit.js";
import { renderCallsPage } from "./calls.js";
import { renderKeyPage, renderKeysPage } from "./keys.js";
import { renderOverviewPage } from "./overview.js";
import { renderRefusalsPage } from "./refusals.js";
import { renderRunPage, renderRunsPage } from "./runs.js";
import { renderSpendPage } from "./spend.js";
import { renderStatusPage } from "./status.js";
import { renderTenantPage, renderTenantsPage } from "./tenants.js";

export const PAGES = [
  { group: "Watch", page: "overview", title: "Overview", renderList: renderOverviewPage },
  { group: "Watch", page: "spend", title: "Spend", renderList: renderSpendPage },
  { group: "Watch", page: "refusals", title: "Refusals", renderList: renderRefusalsPage },
  { group: "Watch", page: "alerts", title: "Alerts", renderList: renderAlertsPage },
  { group: "Watch", page: "runs", title: "Runs", renderList: renderRunsPage, renderItem: renderRunPage },
  { group: "Watch", page: "calls", title: "Calls", renderList: renderCallsPage },
  { group: "Manage", page: "keys", title: "Keys", renderList: renderKeysPage, renderItem: renderKeyPage },
  { group: "Manage", page: "tenants", title: "Tenants", renderList: renderTenantsPage, renderItem: renderTenantPage },
  { group: "Manage", page: "audit", title: "Audit log", renderList: renderAuditPage },
  { group: "Manage", page: "status", title: "Status", renderList: renderStatusPage },
];
