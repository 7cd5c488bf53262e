// The layout around every page: the menu, the toggles, and a banner while all calls are refused.

import { h } from "../lib/dom.js";
import { renderIcon } from "../lib/icons.js";
import { buildHref, requestRefresh } from "../lib/router.js";
import { accessPreference, session } from "../lib/session.js";
import { renderBadge, renderBanner, renderButton, renderSentence, renderRelativeTime } from "../lib/ui.js";
import { PAGES } from "../pages/index.js";
import { formatAlertCount } from "./alerts.js";
import { DEPLOYMENT, renderUnfreezeButton } from "./controls.js";

export const viewState = { isLive: true, isMenuOpen: false };

const root = document.documentElement;
root.dataset.theme = accessPreference("theme") ?? "system";

export const renderBrand = () =>
  h(".brand", h("img", { src: "dashboard/logo.svg", alt: "", width: 26, height: 26 }), "spendstop");

function cycleTheme({ currentTarget }) {
  root.dataset.theme = { system: "dark", dark: "light" }[root.dataset.theme] ?? "system";
  accessPreference("theme", root.dataset.theme);
  currentTarget.lastChild.data = getThemeLabel();
}

const getThemeLabel = () => `Theme: ${root.dataset.theme}`;

function toggleMenu({ currentTarget }) {
  viewState.isMenuOpen = !viewState.isMenuOpen;
  currentTarget.ariaExpanded = String(viewState.isMenuOpen);
}

function toggleLive() {
  viewState.isLive = !viewState.isLive;
  requestRefresh();
}

function renderMenu(currentPage, alerts) {
  const renderItem = ({ page, title }) => {
    const alertBadge =
      page === "alerts" &&
      alerts.length > 0 &&
      renderBadge([formatAlertCount(alerts), h("span.visually-hidden", " open")], "error");
    return h(
      "li",
      h(
        "a",
        { href: buildHref(page), "aria-current": page === currentPage && "page" },
        renderIcon(page),
        title,
        alertBadge,
      ),
    );
  };
  const groups = [...Map.groupBy(PAGES, (definition) => definition.group)];
  return h(
    "nav",
    { "aria-label": "Main" },
    groups.map(([group, pages]) => [h("p", group), h("ul", pages.map(renderItem))]),
  );
}

function renderOutageBanners({ store_fault, frozen, control }) {
  const frozenSinceText = control.frozen && [" It was frozen ", renderRelativeTime(control.frozen), "."];
  return [
    store_fault &&
      renderBanner(
        "error",
        h("strong", "The store is unavailable, so every call is refused. "),
        renderSentence(store_fault),
      ),
    frozen &&
      renderBanner(
        "error",
        h(
          ".space-between",
          h("p", h("strong", "The deployment is frozen, so every call is refused."), frozenSinceText),
          renderUnfreezeButton(DEPLOYMENT),
        ),
      ),
  ];
}

export function renderShell({ page, status, alerts, error, staleBanner, signOut }, content) {
  const [connectionLabel, tone] = !viewState.isLive
    ? ["Paused", "neutral"]
    : error?.status === 0
      ? ["Offline", "error"]
      : ["Live", "success"];
  const liveToggleAttributes = {
    type: "button",
    class: tone,
    onclick: toggleLive,
    title: viewState.isLive ? "Pause the updates" : "Resume the updates",
  };
  const menuToggleAttributes = {
    type: "button",
    onclick: toggleMenu,
    "aria-expanded": String(viewState.isMenuOpen),
    "aria-controls": "menu",
  };
  const sidebar = h(
    "header.sidebar",
    renderButton("Skip to the page", () => document.querySelector("h1").focus(), { kind: "skip" }),
    h(".sidebar-header", renderBrand(), h("button.live", liveToggleAttributes, connectionLabel)),
    h("button.button.menu-toggle", menuToggleAttributes, renderIcon("menu"), h("span.visually-hidden", "Menu")),
    h(
      ".menu",
      { id: "menu" },
      renderMenu(page, alerts),
      h(
        ".account",
        status && session.readOnly && renderBadge("Read-only token", "info"),
        renderButton(getThemeLabel(), cycleTheme, { kind: "ghost", iconName: "theme" }),
        renderButton("Sign out", () => signOut(), { kind: "ghost", iconName: "logout" }),
      ),
    ),
  );
  return h(
    ".shell",
    sidebar,
    h("main", h(".banners", { role: "status" }, staleBanner, status && renderOutageBanners(status)), content),
  );
}
