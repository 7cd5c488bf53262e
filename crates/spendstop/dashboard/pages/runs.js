// Runs as trees. A child's ID is its parent's ID, a dot, and a suffix.

import { getJson, encodePath, sendRequest } from "../lib/api.js";
import { renderMeter, renderMoneyMeter } from "../lib/charts.js";
import { openFormDialog } from "../lib/dialogs.js";
import { h } from "../lib/dom.js";
import { capitalize, formatCount, formatDollars, pluralize } from "../lib/format.js";
import { renderIcon } from "../lib/icons.js";
import { buildHref, buildItemHref } from "../lib/router.js";
import { PAGE_SIZE, renderPager, renderTable } from "../lib/table.js";
import {
  renderBadge,
  renderCard,
  renderWriteButton,
  renderEmptyState,
  renderDetailList,
  renderHeading,
  renderLink,
  renderMoney,
  renderMuted,
  renderName,
  renderTile,
  renderTiles,
  renderRelativeTime,
} from "../lib/ui.js";
import { renderKeyLink } from "../parts/names.js";
import { getGuardLabel } from "../parts/outcomes.js";
import { formatBoundedNote, renderGuardRanking, renderSpendRanking, sumGuardCounts } from "../parts/usage.js";

/** The API returns at most this many descendants of one run. */
const MAX_TREE_SIZE = 1000;

const splitRunId = (id) => id.split(".");
const getRunLabel = (run) => run.name ?? splitRunId(run.id).at(-1).replace(/^run_/, "");
const renderStateBadge = ({ status }) => renderBadge(capitalize(status), { open: "success", stopped: "error" }[status]);

function renderStopButton(run) {
  const displayName = `run \u2068${getRunLabel(run)}\u2069`;
  const form = {
    title: `Stop ${displayName}?`,
    description: "Its further calls are refused, and so are those of its descendants. This cannot be undone.",
    submitLabel: "Stop run",
    kind: "danger",
    onSubmit: () => sendRequest("DELETE", encodePath`runs/${run.id}`),
    onSuccess: "The run is stopped.",
  };
  return (
    run.status === "open" &&
    renderWriteButton("Stop", () => openFormDialog(form), { kind: "danger-outline", ariaSuffix: displayName })
  );
}

/** `runs` lists each run before its children. `rootDepth` is the depth of the first run. */
function renderRunTree(runs, rootDepth = 1) {
  const renderRunName = (run) => {
    const depth = splitRunId(run.id).length - rootDepth;
    const indent = depth > 0 && [
      Array.from({ length: depth - 1 }, () => h("span.indent")),
      renderIcon("child"),
      h("span.visually-hidden", `Level ${depth + 1}: `),
    ];
    return h(".branch", indent, renderLink(buildItemHref("runs", run.id), renderName(getRunLabel(run))));
  };
  const renderGauge = (usage, limit, bar) => h(".gauge", h("span.small", usage, renderMuted(` of ${limit}`)), bar);
  const renderRefusalBadges = ({ refusals }) =>
    Object.entries(refusals).map(([guard, refusalCount]) =>
      renderBadge(`${getGuardLabel(guard)} ×${formatCount(refusalCount)}`, "warning"),
    );
  const columns = [
    ["Run", renderRunName],
    ["State", (run) => h("span.badges", renderStateBadge(run), renderRefusalBadges(run))],
    ["Key", (run) => renderKeyLink(run.key_name)],
    [
      "Spent",
      (run) =>
        renderGauge(renderMoney(run.spent_usd), formatDollars(run.caps.spend), renderMoneyMeter(run.caps.spend, run)),
    ],
    [
      "Steps",
      (run) =>
        renderGauge(
          formatCount(run.steps),
          formatCount(run.caps.steps),
          renderMeter(run.caps.steps, [["spent", run.steps]]),
        ),
    ],
    ["Started", (run) => renderRelativeTime(run.started)],
    ["Actions", renderStopButton, "row-actions"],
  ];
  return renderTable("Runs", columns, runs, (run) => run.id);
}

async function fetchRunTree(id) {
  const { descendants, ...run } = await getJson(encodePath`runs/${id}`);
  return [run, ...descendants];
}

export async function renderRunsPage({ query }) {
  let { runs, next: nextCursor } = await getJson("runs", { after: query.after, limit: PAGE_SIZE });
  const runsByRoot = Map.groupBy(runs.toReversed(), (run) => splitRunId(run.id)[0]);
  // A run is listed after its children, so a page can end inside a tree. That tree is fetched in full.
  if (nextCursor && runs.at(-1).parent) {
    nextCursor = splitRunId(runs.at(-1).id)[0];
    runsByRoot.set(nextCursor, await fetchRunTree(nextCursor));
  }
  const helpText =
    "A run is one task of an agent, with its own caps on spend, steps and time. Start one with `spendstop run -- PROGRAM`, or send the header `x-spendstop-run`.";
  return [
    renderHeading("Runs", "Agents' tasks, newest first. A run's totals include those of its descendants."),
    h(
      ".card",
      runs.length > 0
        ? renderRunTree([...runsByRoot.values()].reverse().flat())
        : renderEmptyState("runs", query.after ? "No older runs" : "No runs yet", helpText),
    ),
    renderPager(nextCursor),
  ];
}

export async function renderRunPage({ name: id }) {
  const runs = await fetchRunTree(id);
  const [run] = runs;
  const limits = run.caps;
  const models = Object.entries(run.models).map(([model, usage]) => ({ model, ...usage }));
  const details = renderDetailList([
    ["Id", h("code", run.id)],
    ["Parent", run.parent && renderLink(buildItemHref("runs", run.parent), renderName(run.parent))],
    ["Time", [limits.time, run.status === "open" && [", which ends ", renderRelativeTime(run.expires)]]],
    ["Concurrent calls", formatCount(limits.fanout)],
    ["Depth", formatCount(limits.depth)],
    ["Repeats", formatCount(limits.repeats)],
  ]);
  const truncationNote =
    runs.length > MAX_TREE_SIZE && h("p.footnote", `The first ${formatCount(MAX_TREE_SIZE)} descendant runs.`);
  return [
    renderHeading(
      ["Run ", renderName(getRunLabel(run))],
      [renderStateBadge(run), " Of key ", renderKeyLink(run.key_name), ", started ", renderRelativeTime(run.started)],
      h("a.button", { href: buildHref("calls", { run: id }) }, "See calls"),
      renderStopButton(run),
    ),
    renderTiles(
      renderTile(`Spent of ${formatDollars(limits.spend)}`, renderMoney(run.spent_usd), formatBoundedNote(run)),
      renderTile("Held", renderMoney(run.held_usd), "For calls in flight"),
      renderTile("Steps", formatCount(run.steps), `Of ${formatCount(limits.steps)}`),
      renderTile(
        "Refused",
        formatCount(sumGuardCounts(run.refusals)),
        pluralize(sumGuardCounts(run.warnings), "warning"),
      ),
    ),
    runs.length > 1 && renderCard("Tree", [renderRunTree(runs, splitRunId(id).length), truncationNote]),
    h(
      ".columns.three-columns",
      renderCard(
        "Models",
        renderSpendRanking(
          "model",
          models.sort((usageA, usageB) => usageB.spent_usd - usageA.spent_usd),
          { run: id },
        ),
      ),
      renderCard("Refusals", renderGuardRanking(run.refusals, "refused", { run: id })),
      renderCard("Caps", details),
    ),
  ];
}
