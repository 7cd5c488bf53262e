// Loads the view that the URL hash names, and polls to keep it current.

import { getJson } from "./lib/api.js";
import { closeDialogs } from "./lib/dialogs.js";
import { h, patchContent } from "./lib/dom.js";
import { formatTimestamp } from "./lib/format.js";
import { buildHref, parseRoute } from "./lib/router.js";
import { setToken, session } from "./lib/session.js";
import { renderBanner, renderEmptyState, renderHeading, renderLink, renderSentence } from "./lib/ui.js";
import { PAGES } from "./pages/index.js";
import { renderSignInPage } from "./pages/sign-in.js";
import { fetchOpenAlerts } from "./parts/alerts.js";
import { renderShell, viewState } from "./parts/shell.js";

const MIN_POLL_INTERVAL_MS = 3_000;
const MAX_POLL_INTERVAL_MS = 15_000;
/** The poll interval is this multiple of the last load's duration, so that a busy gateway is polled less often. */
const POLL_INTERVAL_FACTOR = 5;

const app = document.getElementById("app");
let latestLoadId = 0;
let pollTimer = null;
let previousView = null;

function signOut(reason) {
  setToken(null);
  closeDialogs();
  latestLoadId += 1;
  previousView = null;
  document.title = "Sign in · spendstop";
  app.replaceChildren(renderSignInPage(reason));
  app.querySelector("input").focus();
}

function renderErrorPage(title, message) {
  const overviewLink = renderLink(buildHref("overview"), "Go to the overview");
  return [
    renderHeading(title),
    h(".card", renderEmptyState("warning", "This page cannot be shown", message, overviewLink)),
  ];
}

/** If a refresh fails, `content` is null, so that the view keeps its previous data under a stale-data banner. */
async function fetchView({ page, name, query }, hash) {
  const pageDefinition = PAGES.find((definition) => definition.page === page);
  const title = pageDefinition?.title ?? "Not found";
  const renderPage = name ? pageDefinition?.renderItem : pageDefinition?.renderList;
  let { status, alerts = [] } = previousView ?? {};
  try {
    [status, alerts] = await Promise.all([getJson("status"), fetchOpenAlerts().catch(() => alerts)]);
    const content = renderPage
      ? await renderPage({ name, query, status, alerts })
      : renderErrorPage(title, "There is no page at this address.");
    return { title, status, alerts, content, loadedAt: Date.now() };
  } catch (error) {
    if (error.status === undefined) reportError(error);
    const loadedAt = previousView?.hash === hash ? previousView.loadedAt : undefined;
    return { title, status, alerts, error, loadedAt, content: loadedAt ? null : renderErrorPage(title, error.message) };
  }
}

async function loadView() {
  clearTimeout(pollTimer);
  if (session.token === null) return;
  const loadId = ++latestLoadId;
  const startTime = performance.now();
  const currentRoute = parseRoute();
  const hash = location.hash;
  const viewKey = `${currentRoute.page}/${currentRoute.name}`;
  app.classList.toggle("loading", previousView?.hash !== hash);
  const loadedView = await fetchView(currentRoute, hash);
  if (loadId !== latestLoadId) return;
  app.classList.remove("loading");
  if (loadedView.error?.status === 401) return signOut("The gateway no longer accepts that token.");

  const { title, content, error, loadedAt } = loadedView;
  const staleBanner =
    !content &&
    renderBanner("error", renderSentence(error.message), ` This data is from ${formatTimestamp(loadedAt)}.`);
  patchContent(
    app,
    renderShell(
      { ...loadedView, page: currentRoute.page, staleBanner, signOut },
      h(".view", { "data-key": viewKey, "data-skip-children": true }),
    ),
  );
  if (content) patchContent(app.querySelector(".view"), content);
  document.title = `${title} · spendstop`;
  if (previousView && previousView.viewKey !== viewKey) app.querySelector("h1").focus({ preventScroll: true });
  if (previousView && (previousView.viewKey !== viewKey || previousView.after !== currentRoute.query.after))
    scrollTo(0, 0);
  previousView = { ...loadedView, hash, viewKey, after: currentRoute.query.after };

  const pollIntervalMs = Math.min(
    MAX_POLL_INTERVAL_MS,
    Math.max(MIN_POLL_INTERVAL_MS, POLL_INTERVAL_FACTOR * (performance.now() - startTime)),
  );
  pollTimer = setTimeout(pollView, pollIntervalMs);
}

function pollView() {
  if (viewState.isLive && !document.hidden) loadView();
}

addEventListener("hashchange", () => {
  viewState.isMenuOpen = false;
  closeDialogs();
  loadView();
});
addEventListener("refresh", loadView);
document.addEventListener("visibilitychange", pollView);

if (session.token === null) signOut();
else loadView();
