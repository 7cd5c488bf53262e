// Modal dialogs. The browser traps focus in the dialog, closes it on Escape, and then restores focus.

import { h, patchContent } from "./dom.js";
import { getFormValues } from "./fields.js";
import { showNotice } from "./notices.js";
import { requestRefresh } from "./router.js";
import { renderBanner, renderButton, renderSentence } from "./ui.js";

let dialogCount = 0;

export const closeDialogs = () => document.querySelectorAll("dialog").forEach((dialog) => dialog.close());
const renderCloseButton = (label, kind) =>
  renderButton(label, ({ target }) => target.closest("dialog").close(), { kind });

function openDialog(title, content) {
  const id = `dialog-${++dialogCount}`;
  const dialog = h("dialog", { "aria-labelledby": id }, h("h2", { id }, title), content);
  dialog.addEventListener("close", () => dialog.remove());
  closeDialogs();
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

export function openInfoDialog(title, content, ...actions) {
  openDialog(title, h(".form", content, h("footer", actions, renderCloseButton("Done", "primary"))));
}

/**
 * Opens a form that stays open, showing the gateway's error message, until `onSubmit(values)` succeeds.
 * `onSuccess` is a notice to show afterwards, or a callback that receives the result of `onSubmit`.
 */
export function openFormDialog({ title, description, fields, submitLabel, kind = "primary", onSubmit, onSuccess }) {
  const errorContainer = h(".form-error", { role: "alert" });
  const submitButton = h("button.button", { class: kind }, submitLabel);
  const onsubmit = async (event) => {
    event.preventDefault();
    if (submitButton.ariaDisabled) return;
    submitButton.ariaDisabled = "true";
    try {
      const responseBody = await onSubmit(getFormValues(event.target));
      dialog.close();
      requestRefresh();
      (typeof onSuccess === "function" ? onSuccess : () => showNotice(onSuccess))(responseBody);
    } catch (error) {
      patchContent(errorContainer, renderBanner("error", renderSentence(error.message)));
      if (!dialog.open) showNotice(error.message);
    }
    submitButton.ariaDisabled = null;
  };
  const footer = h("footer", renderCloseButton("Cancel"), submitButton);
  const dialog = openDialog(
    title,
    h("form.form", { onsubmit }, description && h("p.muted", description), fields, errorContainer, footer),
  );
}
