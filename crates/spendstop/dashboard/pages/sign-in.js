// The sign-in form.

import { sendRequest } from "../lib/api.js";
import { h, patchContent } from "../lib/dom.js";
import { renderField } from "../lib/fields.js";
import { requestRefresh } from "../lib/router.js";
import { setToken } from "../lib/session.js";
import { renderBanner, renderInlineCode, renderSentence } from "../lib/ui.js";
import { renderBrand } from "../parts/shell.js";

const INVALID_TOKEN_MESSAGE = "That is neither the admin token nor the read-only token.";
const TOKEN_HELP_TEXT =
  "It is in `admin-token` in the gateway's data directory, unless `SPENDSTOP_ADMIN_TOKEN` is set. The token in `read-token` gives read-only access.";

export function renderSignInPage(reason) {
  const errorContainer = h(".form-error", { role: "alert" }, reason && renderBanner("warning", reason));
  const onsubmit = async (event) => {
    event.preventDefault();
    const token = event.target.querySelector("input").value.trim();
    try {
      if (!/^[ -~]+$/.test(token)) throw new Error(INVALID_TOKEN_MESSAGE);
      await sendRequest("GET", "status", undefined, token);
      setToken(token);
      requestRefresh();
    } catch (error) {
      patchContent(
        errorContainer,
        renderBanner("error", renderSentence(error.status === 401 ? INVALID_TOKEN_MESSAGE : error.message)),
      );
    }
  };
  // The field has no name, so no way of submitting the form can put it into a URL.
  const tokenField = renderField("Token", null, { type: "password", required: true, autocomplete: "current-password" });
  const form = h(
    "form.card.form",
    { onsubmit },
    h("h1", "Sign in"),
    tokenField,
    errorContainer,
    h("button.button.primary", "Sign in"),
    h("p.muted", renderInlineCode(TOKEN_HELP_TEXT)),
  );
  return h("main.sign-in", renderBrand(), form);
}
