// The form for limits that override those in the settings.

import { h } from "../lib/dom.js";
import { DOLLAR_INPUT_ATTRIBUTES, INTEGER_INPUT_ATTRIBUTES, renderField } from "../lib/fields.js";
import { capitalize, formatPerWindow } from "../lib/format.js";

const WINDOWS = ["second", "minute", "hour", "day", "week", "month", "total"];
const DEFAULT_WINDOWS = {
  spend: ["day", "week", "month", "total"],
  requests: ["minute", "day"],
  tokens: ["minute", "day"],
};

/** Renders a field for each default window and each window that has a limit, so that saving drops no limit. */
function renderQuotaFields(resource, limits, label, inputAttributes) {
  const limitsByWindow = limits?.[resource] ?? {};
  const windows = WINDOWS.filter((window) => DEFAULT_WINDOWS[resource].includes(window) || window in limitsByWindow);
  return windows.map((window) =>
    renderField(`${label} ${formatPerWindow(window)}`, `${resource}.${window}`, {
      ...inputAttributes,
      value: limitsByWindow[window] ?? "",
    }),
  );
}

const renderFieldset = (title, hint, fields) =>
  h("fieldset", h("legend", title), h("small", hint), h(".field-grid", fields));

export function renderBudgetFields(
  limits,
  hint = "An amount overrides the budget of its own window. An empty field keeps the budget of the settings.",
) {
  return renderFieldset("Budget", hint, renderQuotaFields("spend", limits, "Dollars", DOLLAR_INPUT_ATTRIBUTES));
}

export function renderRateFields(limits) {
  const rateFields = ["requests", "tokens"].map((resource) =>
    renderQuotaFields(resource, limits, capitalize(resource), INTEGER_INPUT_ATTRIBUTES),
  );
  const concurrencyField = renderField("Concurrent calls", "concurrency", {
    ...INTEGER_INPUT_ATTRIBUTES,
    value: limits?.concurrency ?? "",
  });
  return renderFieldset(
    "Rates",
    "A value overrides the quota of its own window. An empty field keeps the quota of the settings.",
    [rateFields, concurrencyField],
  );
}

/** Converts form values to the API's `limits` object. Returns undefined if no limit is set. */
export function parseLimits(values) {
  const limits = values.concurrency ? { concurrency: Number(values.concurrency) } : {};
  for (const [name, value] of Object.entries(values)) {
    const [resource, window] = name.split(".");
    if (window) (limits[resource] ??= {})[window] = resource === "spend" ? value : Number(value);
  }
  return Object.keys(limits).length > 0 ? limits : undefined;
}

/** Converts form values to the body of `PUT limits`, in which `null` removes the override of an empty field. */
export function buildLimitsPatch(values) {
  const limits = parseLimits(values) ?? {};
  const emptyWindows = Object.fromEntries(WINDOWS.map((window) => [window, null]));
  const quotas = Object.keys(DEFAULT_WINDOWS).map((resource) => [resource, { ...emptyWindows, ...limits[resource] }]);
  return { ...Object.fromEntries(quotas), concurrency: limits.concurrency ?? null };
}
