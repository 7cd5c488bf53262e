// Forms that create, rotate and revoke a key.

import { sendRequest } from "../lib/api.js";
import { openFormDialog, openInfoDialog } from "../lib/dialogs.js";
import { h } from "../lib/dom.js";
import { renderSelect, renderField } from "../lib/fields.js";
import { capitalize } from "../lib/format.js";
import { renderButton, renderWriteButton } from "../lib/ui.js";
import { renderBudgetFields, parseLimits } from "./limits.js";

const DEFAULT_POLICY = "standard";

function showSecret({ key }) {
  const secretField = renderField("Secret", null, { value: key, readonly: true, class: "secret" });
  const copySecret = async ({ currentTarget }) => {
    secretField.querySelector("input").select();
    // `navigator.clipboard` is undefined on a page served over plain HTTP from another host.
    const isCopied = await navigator.clipboard?.writeText(key).then(
      () => true,
      () => false,
    );
    currentTarget.textContent = isCopied || document.execCommand("copy") ? "Copied" : "Copy it manually";
  };
  const helpText =
    "It is shown only this once. The application uses it as its API key, with the gateway as its base URL.";
  openInfoDialog("Copy the key now", [h("p.muted", helpText), secretField], renderButton("Copy", copySecret));
}

export function renderCreateKeyButton({ policies }, tenant = "") {
  const options = policies.map(({ name, watch_mode }) => [name, watch_mode ? `${name} (watch mode)` : name]);
  const buildForm = () => ({
    title: "Create a key",
    fields: [
      renderField("Name", "name", { required: true, placeholder: "support-bot" }),
      h(
        ".field-grid",
        renderSelect("Policy", "policy", options, DEFAULT_POLICY),
        renderField("Tenant", "tenant", { value: tenant, placeholder: "None" }),
      ),
      renderField("Expires", "expires", {
        placeholder: "Never",
        hint: "A duration such as 30d, or a date such as 2030-06-30.",
      }),
      renderBudgetFields(
        null,
        "An amount overrides the budget of its own window. An empty field keeps the budget of the policy.",
      ),
    ],
    submitLabel: "Create",
    onSubmit: (values) => {
      const { name = "", policy, tenant, expires } = values;
      return sendRequest("POST", "keys", { name, policy, tenant, expires, limits: parseLimits(values) });
    },
    onSuccess: showSecret,
  });
  return renderWriteButton("Create key", () => openFormDialog(buildForm()), { kind: "primary", iconName: "add" });
}

export function renderRotateButton({ route, displayName }) {
  const description =
    "It gets a new secret, and the old one stops working at once. Its spend and limits do not change.";
  const form = {
    title: `Rotate ${displayName}?`,
    description,
    submitLabel: "Rotate",
    onSubmit: () => sendRequest("POST", `${route}/rotate`),
    onSuccess: showSecret,
  };
  return renderWriteButton("Rotate", () => openFormDialog(form));
}

export function renderRevokeButton({ route, displayName }) {
  const form = {
    title: `Revoke ${displayName}?`,
    description: "Its secret stops working permanently. To pause it, freeze it instead.",
    submitLabel: "Revoke",
    kind: "danger",
    onSubmit: () => sendRequest("DELETE", route),
    onSuccess: `${capitalize(displayName)} is revoked.`,
  };
  return renderWriteButton("Revoke", () => openFormDialog(form), { kind: "danger-outline" });
}

export function renderClearBreachesButton({ route, displayName }) {
  const form = {
    title: `Clear the breaches of ${displayName}?`,
    description:
      "Its holds return to their default size, and the banned fields are allowed again. Do this after fixing the cause.",
    submitLabel: "Clear",
    onSubmit: () => sendRequest("DELETE", `${route}/breaches`),
    onSuccess: "The breaches are cleared.",
  };
  return renderWriteButton("Clear breaches", () => openFormDialog(form));
}
