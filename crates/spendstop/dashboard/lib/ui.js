// Basic UI components.

import { h } from "./dom.js";
import { capitalize, formatDollars, formatFullTimestamp, formatTimestamp, formatRelativeTime } from "./format.js";
import { renderIcon } from "./icons.js";
import { showNotice } from "./notices.js";
import { session } from "./session.js";

export function renderHeading(title, description, ...actions) {
  return h("header.heading", h("div", h("h1", { tabindex: -1 }, title), h("p", description)), h(".actions", actions));
}

export function renderCard(title, content, aside) {
  return h("section.card", { "data-key": title }, h("header", h("h2", title), aside), content);
}

export const renderTiles = (...tiles) => h("dl.tiles", tiles);
export const renderTile = (label, value, note) =>
  h(".tile", h("dt", label), h("dd.figure", value), h("dd.muted", note));

/** Renders `[label, value]` pairs, omitting those with no value. */
export function renderDetailList(pairs) {
  const nonEmptyPairs = pairs.filter(([, value]) => value || value === 0);
  return h(
    "dl.detail-list",
    nonEmptyPairs.map(([label, value]) => h("div", h("dt", label), h("dd", value))),
  );
}

export function renderEmptyState(iconName, title, helpText, ...actions) {
  return h(".empty", renderIcon(iconName), h("p.title", title), h("p", renderInlineCode(helpText)), actions);
}

/** `tone` is success, warning, error, info or neutral. */
export const renderBadge = (text, tone = "neutral") => h("span.badge", { class: tone }, text);
export const renderBanner = (tone, ...content) => h(".banner", { class: tone }, renderIcon(tone), h("div", content));
export const renderLink = (href, ...content) => h("a", { href }, content);
export const renderMuted = (...content) => h("span.muted", content);

/** Renders a client-supplied name, which may be long or right-to-left. */
export const renderName = (name) => h("bdi.name", { title: name }, name);
export const renderMoney = (amount, format = formatDollars) => h("span.money", { title: `$${amount}` }, format(amount));
export const renderRelativeTime = (time) =>
  h("time", { datetime: time, title: formatFullTimestamp(time) }, formatRelativeTime(time));
export const renderTimestamp = (time) =>
  h("time", { datetime: time, title: formatFullTimestamp(time) }, formatTimestamp(time));

/** Renders the spans of `text` between backticks as code. The gateway's messages quote names that way. */
export const renderInlineCode = (text) =>
  text.split(/`([^`]*)`/).map((part, index) => (index % 2 ? h("code", part) : part));
export const renderSentence = (text) => renderInlineCode(capitalize(text).replace(/(?<![.?])$/, "."));

/** `ariaSuffix` extends the accessible label, so that screen reader users know which row the button is in. */
export function renderButton(label, action, { kind, iconName, ariaSuffix } = {}) {
  const onclick = async (event) => {
    try {
      await action(event);
    } catch (error) {
      showNotice(capitalize(error.message));
    }
  };
  return h(
    "button.button",
    { type: "button", class: kind, onclick, "aria-label": ariaSuffix && `${label} ${ariaSuffix}` },
    iconName && renderIcon(iconName),
    label,
  );
}

/** Renders a button for a write operation. It is hidden from a read-only token. */
export const renderWriteButton = (...buttonArgs) => !session.readOnly && renderButton(...buttonArgs);
