// Tables, which become cards on narrow screens, and pagination.

import { h } from "./dom.js";
import { buildHrefWithQuery, parseRoute } from "./router.js";

export const PAGE_SIZE = 50;

/** A column is `[label, row => content, class]`. Class `number` aligns it right; `row-actions` hides its label. */
export function renderTable(label, columns, rows, getRowKey) {
  const renderHeader = ([title, , className]) => h("th", { scope: "col", class: className }, h("span", title));
  const createCellRenderer =
    (row) =>
    ([title, renderContent, className]) =>
      h("td", { class: className, "data-label": title }, renderContent(row));
  const bodyRows = rows.map((row) => h("tr", { "data-key": getRowKey?.(row) }, columns.map(createCellRenderer(row))));
  const table = h("table", h("thead", h("tr", columns.map(renderHeader))), h("tbody", bodyRows));
  return h(".table", { role: "group", "aria-label": label, tabindex: 0 }, table);
}

// The API's cursors only go forward, so each page's previous cursor is recorded here, keyed by the page's URL.
const previousCursors = new Map();

export function renderPager(nextCursor) {
  const { after: cursor } = parseRoute().query;
  if (!nextCursor && !cursor) return null;
  if (nextCursor) previousCursors.set(buildHrefWithQuery({ after: nextCursor }), cursor);
  const currentHref = buildHrefWithQuery({ after: cursor });
  const renderPageLink = (label, pageCursor) =>
    h("a.button", { href: buildHrefWithQuery({ after: pageCursor }), "data-key": label }, label);
  const previousLink =
    cursor &&
    (previousCursors.has(currentHref)
      ? renderPageLink("Previous", previousCursors.get(currentHref))
      : renderPageLink("First page"));
  return h("nav.pager", { "aria-label": "Pages" }, previousLink, nextCursor && renderPageLink("Next", nextCursor));
}
