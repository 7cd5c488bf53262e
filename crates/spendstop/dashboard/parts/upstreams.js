// Upstream health, as observed by this gateway.

import { renderMeter } from "../lib/charts.js";
import { h } from "../lib/dom.js";
import { formatCount } from "../lib/format.js";
import { renderBadge, renderCard, renderEmptyState, renderMuted, renderName } from "../lib/ui.js";

function renderHealthBadge({ breaker_open, waiting: waitingCount }) {
  if (breaker_open) return renderBadge("Failing, calls paused", "error");
  return waitingCount > 0 ? renderBadge("Busy", "warning") : renderBadge("Accepting calls", "success");
}

export function renderUpstreamsCard(upstreams) {
  const renderRow = (upstream) => {
    const { name, kind, in_flight, concurrency, waiting: waitingCount, queue } = upstream;
    return h(
      "li",
      h(
        ".space-between",
        h("span", renderName(name), " ", kind !== name && renderMuted(kind)),
        renderHealthBadge(upstream),
      ),
      renderMeter(concurrency, [["spent", in_flight]]),
      h(
        ".space-between.muted.small",
        h("span", `${formatCount(in_flight)} of ${formatCount(concurrency)} in flight`),
        h("span", `${formatCount(waitingCount)} of ${formatCount(queue)} waiting`),
      ),
    );
  };
  const emptyState = renderEmptyState("status", "No upstreams", "Add a provider under `[upstreams]` in the settings.");
  return renderCard("Upstreams", upstreams.length > 0 ? h("ul.ranking", upstreams.map(renderRow)) : emptyState);
}
