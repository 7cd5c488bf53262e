// Hash routing: `#/keys/NAME?search=…`. Every view has a URL that can be shared.

import { buildQueryString } from "./api.js";
import { showNotice } from "./notices.js";
import { isSecret } from "./session.js";

export function parseRoute() {
  const [, page = "", name = "", search = ""] = /^#\/([^/?]*)\/?([^?]*)\??(.*)$/.exec(location.hash) ?? [];
  return { page: page || "overview", name: decodeOrKeep(name), query: Object.fromEntries(new URLSearchParams(search)) };
}

function decodeOrKeep(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

export const buildHref = (page, query = {}) => `#/${page}${buildQueryString(query)}`;
export const buildItemHref = (page, name, query) => buildHref(`${page}/${encodeURIComponent(name)}`, query);

/** Returns the current view's URL with `queryChanges` applied. Pagination is reset unless they include `after`. */
export function buildHrefWithQuery(queryChanges) {
  const { page, name, query } = parseRoute();
  const mergedQuery = { ...query, after: null, ...queryChanges };
  return name ? buildItemHref(page, name, mergedQuery) : buildHref(page, mergedQuery);
}

export function applyFilters(queryChanges) {
  if (Object.values(queryChanges).some((value) => isSecret(value ?? ""))) {
    showNotice("That looks like a secret, so it was not searched for. Use the name.");
  } else {
    location.replace(buildHrefWithQuery(queryChanges));
  }
}

/** Triggers a reload of the current view. */
export const requestRefresh = () => dispatchEvent(new Event("refresh"));
