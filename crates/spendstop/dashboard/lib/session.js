// The admin token. It is stored for this tab only, and not in a cookie, so a cross-site request never includes it.

const TOKEN_STORAGE_KEY = "spendstop-token";

/** Reads `name` if `value` is undefined, removes it if `value` is null, and otherwise writes it. */
function accessStorage(storageName, name, value) {
  try {
    if (value === undefined) return window[storageName].getItem(name);
    if (value === null) window[storageName].removeItem(name);
    else window[storageName].setItem(name, value);
  } catch {
    // A browser that blocks storage throws on any access. The page still works until it is reloaded.
  }
  return null;
}

export const accessPreference = (name, value) => accessStorage("localStorage", `spendstop-${name}`, value);

export const session = { token: accessStorage("sessionStorage", TOKEN_STORAGE_KEY), readOnly: true };

export function setToken(token) {
  session.token = token;
  accessStorage("sessionStorage", TOKEN_STORAGE_KEY, token);
}

/** Detects the token or a key's secret in `text`, so that one pasted into a filter is not written to the URL. */
export function isSecret(text) {
  return (session.token !== null && text.includes(session.token)) || /\bss[a-z]?-[\w-]{32,}/.test(text);
}
