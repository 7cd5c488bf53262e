// Links to keys, tenants and other scopes.

import { buildHref, buildItemHref } from "../lib/router.js";
import { renderLink, renderName } from "../lib/ui.js";

export const renderKeyLink = (name) => renderLink(buildItemHref("keys", name), renderName(name));
export const renderTenantLink = (name) => name && renderLink(buildItemHref("tenants", name), renderName(name));

/** Links to the scope of a budget or an alert. */
export function renderScopeLink({ scope, name }) {
  if (scope === "key") return renderKeyLink(name);
  if (scope === "tenant") return renderTenantLink(name);
  return renderLink(buildHref("status"), name ? renderName(name) : "Whole deployment");
}

/** Links to the group of a usage row. `name` is null for calls that have no value for `group`. */
export function renderGroupLink(group, name, filters) {
  if (name === null) return `No ${group}`;
  if (["key", "tenant", "upstream"].includes(group)) return renderScopeLink({ scope: group, name });
  return renderLink(buildHref("calls", { ...filters, [group]: name }), renderName(name));
}
