// Toast notices that confirm an action. Screen readers announce them.

import { h } from "./dom.js";

const NOTICE_DURATION_MS = 6_000;

export function showNotice(text) {
  const notice = h("p", text);
  document.getElementById("notices").replaceChildren(notice);
  setTimeout(() => notice.remove(), NOTICE_DURATION_MS);
}
