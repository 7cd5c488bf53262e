// Form fields, and the filter controls at the top of a page.

import { h } from "./dom.js";
import { addDays, getMonthStart } from "./format.js";
import { renderIcon } from "./icons.js";
import { applyFilters, buildHrefWithQuery } from "./router.js";

const SEARCH_DEBOUNCE_MS = 250;
const NO_AUTOCORRECT_ATTRIBUTES = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };

export const DOLLAR_INPUT_ATTRIBUTES = {
  inputmode: "decimal",
  pattern: String.raw`\$?(\d+\.?\d{0,9}|\.\d{1,9})`,
  title: "Dollars, such as 20 or 0.50",
};
export const INTEGER_INPUT_ATTRIBUTES = { inputmode: "numeric", pattern: String.raw`\d{1,15}`, title: "An integer" };

export function renderField(label, name, { hint, ...attributes } = {}) {
  return h(
    "label.field",
    h("span", label),
    h("input", { name, ...NO_AUTOCORRECT_ATTRIBUTES, ...attributes }),
    hint && h("small", hint),
  );
}

/** An option is `[value, label]`. */
export function renderSelect(label, name, options, value, attributes) {
  const optionElements = options.map(([value, text]) => h("option", { value }, text));
  return h("label.field", h("span", label), h("select", { name, value, ...attributes }, optionElements));
}

/** Returns the trimmed values of the form's non-empty fields, by name. */
export function getFormValues(form) {
  const trimmedEntries = [...new FormData(form)].map(([name, value]) => [name, value.trim()]);
  return Object.fromEntries(trimmedEntries.filter(([, value]) => value !== ""));
}

export function renderSearchBox(label, value = "") {
  let debounceTimer;
  const oninput = ({ target }) => {
    clearTimeout(debounceTimer);
    debounceTimer = setTimeout(
      () => target.isConnected && applyFilters({ search: target.value.trim() }),
      SEARCH_DEBOUNCE_MS,
    );
  };
  return h(
    ".search",
    renderIcon("search"),
    h("input", {
      type: "search",
      "aria-label": label,
      placeholder: label,
      value,
      oninput,
      ...NO_AUTOCORRECT_ATTRIBUTES,
    }),
  );
}

/** Renders links that each set the query `parameter` of the current view. An option is `[value, label]`. */
export function renderTabs(label, parameter, options, selectedValue) {
  const renderTab = ([value, text]) =>
    h(
      "a",
      { href: buildHrefWithQuery({ [parameter]: value }), "aria-current": value === selectedValue && "true" },
      text,
    );
  return h("nav.tabs", { "aria-label": label }, options.map(renderTab));
}

const PERIODS = [
  ["today", "Today", (today) => today],
  ["7d", "7 days", (today) => addDays(today, -6)],
  ["30d", "30 days", (today) => addDays(today, -29)],
  ["month", "This month", getMonthStart],
  ["90d", "90 days", (today) => addDays(today, -89)],
];

/** Returns the start date of the selected period, and the tabs that select it. */
export function getPeriodSelection(query, today) {
  const [name, , getStartDate] = PERIODS.find(([name]) => name === query.period) ?? PERIODS[3];
  return { since: getStartDate(today), periodTabs: renderTabs("Period", "period", PERIODS, name) };
}
