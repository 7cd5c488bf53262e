// The usage of one key or one tenant in a period.

import { getJson } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { buildHref } from "../lib/router.js";
import { renderCard, renderLink, renderTiles } from "../lib/ui.js";
import { renderDailyCard, renderGuardRanking, renderSpendRanking, renderUsageTiles } from "./usage.js";

const RANKING_SIZE = 6;

/** `ownerFilter` is `{ key }` or `{ tenant }`. Returns the totals, the daily chart and the ranking cards. */
export async function loadActivity(ownerFilter, since, today) {
  const filters = { ...ownerFilter, since };
  const group = ownerFilter.key ? "model" : "key";
  const [usage, userUsage, guardCounts, dailyUsage] = await Promise.all([
    getJson("usage", { ...filters, by: group, limit: RANKING_SIZE }),
    getJson("usage", { ...filters, by: "user", limit: RANKING_SIZE }),
    getJson("guards", { ...filters, limit: 0 }),
    since !== today && getJson("days", filters),
  ]);
  const rankings = h(
    ".columns.three-columns",
    { "data-key": "rankings" },
    renderCard(`Top ${group}s by spend`, renderSpendRanking(group, usage.rows, filters)),
    renderCard("Top users by spend", renderSpendRanking("user", userUsage.rows, filters)),
    renderCard(
      "Refusals",
      renderGuardRanking(guardCounts.refusals, "refused", filters),
      renderLink(buildHref("calls", ownerFilter), "See calls"),
    ),
  );
  return {
    totals: renderTiles(renderUsageTiles(usage)),
    chart: dailyUsage && renderDailyCard(dailyUsage.rows, since, today),
    rankings,
  };
}
