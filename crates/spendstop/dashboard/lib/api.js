// The admin API client. Paths are relative, so the dashboard also works under a reverse proxy's path prefix.

import { session } from "./session.js";

const REQUEST_TIMEOUT_MS = 30_000;

export class ApiError extends Error {
  /** `status` is 0 if no response was received. */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Omits parameters whose value is null, undefined or an empty string. */
export function buildQueryString(query) {
  const nonEmptyEntries = Object.entries(query).filter(([, value]) => (value ?? "") !== "");
  return nonEmptyEntries.length > 0 ? `?${new URLSearchParams(nonEmptyEntries)}` : "";
}

/** A template tag that percent-encodes each interpolated name, so that it stays within one path segment. */
export const encodePath = (parts, ...names) => String.raw(parts, ...names.map(encodeURIComponent));

export const getJson = (route, query = {}) => sendRequest("GET", route + buildQueryString(query));

export async function sendRequest(method, route, body, token = session.token) {
  const headers = { authorization: `Bearer ${token}`, "content-type": "application/json" };
  const options = { method, headers, body: JSON.stringify(body), signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) };
  const response = await fetch(`admin/${route}`, options).catch(() => {
    throw new ApiError(0, "The gateway is not responding.");
  });
  const responseBody = await response.json().catch(() => null);
  if (!response.ok || responseBody === null) {
    throw new ApiError(
      response.status,
      responseBody?.error?.message ?? `The response cannot be parsed (HTTP ${response.status}).`,
    );
  }
  session.readOnly = response.headers.has("x-spendstop-read-only");
  return responseBody;
}
