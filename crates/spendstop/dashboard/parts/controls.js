// Freeze, top-up and limit controls, shared by keys, tenants and the deployment.

import { encodePath, sendRequest } from "../lib/api.js";
import { openFormDialog } from "../lib/dialogs.js";
import { h } from "../lib/dom.js";
import { DOLLAR_INPUT_ATTRIBUTES, renderSelect, renderField } from "../lib/fields.js";
import { capitalize, formatCount } from "../lib/format.js";
import {
  renderBadge,
  renderBanner,
  renderCard,
  renderWriteButton,
  renderEmptyState,
  renderMoney,
  renderInlineCode,
  renderRelativeTime,
} from "../lib/ui.js";
import { filterBudgets, renderQuotaList } from "./budgets.js";
import { buildLimitsPatch, renderBudgetFields, renderRateFields } from "./limits.js";

/** A subject is an API route and a display name. `name` is bidi-isolated, because it may be right-to-left. */
export const createSubject = (scope, name) => ({
  route: encodePath`${`${scope}s`}/${name}`,
  displayName: `${scope} \u2068${name}\u2069`,
});
export const DEPLOYMENT = { route: "deployment", displayName: "the whole deployment" };

const TOP_UP_DURATIONS = [
  ["1h", "1 hour"],
  ["24h", "24 hours"],
  ["7d", "7 days"],
  ["30d", "30 days"],
];

export const renderReasonField = () =>
  renderField("Reason", "reason", { maxlength: 1000, hint: "Optional, for the audit log." });

export function renderFreezeButton({ route, displayName }, label = "Freeze") {
  const buildForm = () => ({
    title: `Freeze ${displayName}?`,
    description: "Its new calls are refused until it is unfrozen. Calls in flight are allowed to finish.",
    fields: renderReasonField(),
    submitLabel: "Freeze",
    kind: "danger",
    onSubmit: (values) => sendRequest("POST", `${route}/freeze`, values),
    onSuccess: `${capitalize(displayName)} is frozen.`,
  });
  return renderWriteButton(label, () => openFormDialog(buildForm()), { ariaSuffix: label === "Freeze" && displayName });
}

export function renderUnfreezeButton({ route, displayName }, label = "Unfreeze") {
  const buildForm = () => ({
    title: `${label} ${displayName}?`,
    description: "Its calls are served again, within its limits.",
    fields: renderReasonField(),
    submitLabel: label,
    onSubmit: (values) => sendRequest("DELETE", `${route}/freeze`, values),
    onSuccess: `${capitalize(displayName)} is served again.`,
  });
  return renderWriteButton(label, () => openFormDialog(buildForm()), { ariaSuffix: displayName });
}

export const renderFreezeToggle = (subject, control) =>
  control.frozen ? renderUnfreezeButton(subject) : renderFreezeButton(subject);

export function renderTopUpButton({ route, displayName }) {
  const buildForm = () => ({
    title: `Top up ${displayName}`,
    description:
      "Raises each of its budgets by this amount for the selected duration. Budgets of parent scopes still apply.",
    fields: [
      h(
        ".field-grid",
        renderField("Dollars", "amount_usd", { ...DOLLAR_INPUT_ATTRIBUTES, required: true }),
        renderSelect("For", "expires", TOP_UP_DURATIONS, "24h"),
      ),
      renderReasonField(),
    ],
    submitLabel: "Top up",
    onSubmit: (values) => sendRequest("POST", `${route}/grants`, values),
    onSuccess: `${capitalize(displayName)} is topped up.`,
  });
  return renderWriteButton("Top up", () => openFormDialog(buildForm()), { ariaSuffix: displayName });
}

function renderEndTopUpsButton({ route, displayName }) {
  const buildForm = () => ({
    title: `End the top-ups of ${displayName}?`,
    description: "Its budgets return to their configured amounts. Recorded spend does not change.",
    fields: renderReasonField(),
    submitLabel: "End top-ups",
    onSubmit: (values) => sendRequest("DELETE", `${route}/grants`, values),
    onSuccess: "The top-ups have ended.",
  });
  return renderWriteButton("End top-ups", () => openFormDialog(buildForm()));
}

function renderLimitsButton({ route, displayName }, limits) {
  const buildForm = () => ({
    title: `Limits of ${displayName}`,
    fields: [renderBudgetFields(limits), renderRateFields(limits)],
    submitLabel: "Save",
    // A tenant created in the dashboard exists only as its limits record, so empty limits are saved, not deleted.
    onSubmit: (values) => sendRequest("PUT", `${route}/limits`, buildLimitsPatch(values)),
    onSuccess: "The limits are saved and in effect.",
  });
  return renderWriteButton("Edit limits", () => openFormDialog(buildForm()));
}

export function renderStateBadges({ status = "active", control }) {
  if (status !== "active") return renderBadge(capitalize(status));
  const frozenLabel = control.frozen ? "Frozen" : control.frozen_with && "Frozen by parent scope";
  const stateBadge = frozenLabel
    ? renderBadge(frozenLabel, "error")
    : control.throttle
      ? renderBadge("Throttled", "warning")
      : renderBadge("Active", "success");
  return h("span.badges", stateBadge, control.grants.length > 0 && renderBadge("Topped up", "info"));
}

/** Renders the action buttons of a table row. */
export const renderRowControls = (subject, { control, quotas }) => [
  filterBudgets(quotas).length > 0 && renderTopUpButton(subject),
  renderFreezeToggle(subject, control),
];

export function renderControlBanners(subject, { frozen, frozen_with, throttle }) {
  if (frozen) return renderBanner("error", "Frozen ", renderRelativeTime(frozen), ". Its calls are refused.");
  if (frozen_with)
    return renderBanner("error", "Its calls are refused, because ", renderInlineCode(frozen_with), " is frozen.");
  const text = throttle && h("p", `An alert has throttled it to ${formatCount(throttle)} requests a minute.`);
  return text && renderBanner("warning", h(".space-between", text, renderUnfreezeButton(subject, "Unthrottle")));
}

/** `quotaList` replaces the default rendering of `quotas`, for a page that has more detail to show. */
export function renderLimitsCard(subject, { control, quotas }, quotaList = renderQuotaList(quotas)) {
  const emptyState = renderEmptyState(
    "refusals",
    subject === DEPLOYMENT ? "No deployment budget" : "No limits set",
    "Limits that are set here apply at once.",
  );
  const renderGrant = ({ amount_usd, expires }) =>
    h("li", "Topped up by ", renderMoney(amount_usd), ", which ends ", renderRelativeTime(expires));
  const grants =
    control.grants.length > 0 &&
    h(".space-between.footnote", h("ul", control.grants.map(renderGrant)), renderEndTopUpsButton(subject));
  const overrideNote =
    Object.keys(control.limits ?? {}).length > 0 &&
    h("p.footnote", "Limits that were set here override those of the settings.");
  return renderCard(
    "Limits",
    [quotas.length > 0 ? quotaList : emptyState, grants, overrideNote],
    renderLimitsButton(subject, control.limits),
  );
}
