/** HTTP requests to the gateway's `/spendstop/` routes. */

import { GatewayError } from "./errors.js";
import { parseRefusal } from "./translate.js";

export const TIMEOUT_MS = 30_000;

export interface Connection {
  readonly url: string;
  readonly key: string;
}

export async function sendRequest<T>(
  connection: Connection,
  method: string,
  path: string,
  body?: string,
  timeoutMs = TIMEOUT_MS,
): Promise<T> {
  let response: Response;
  let responseBody: string;
  try {
    response = await fetch(`${connection.url}/spendstop/${path}`, {
      method,
      body,
      headers: { authorization: `Bearer ${connection.key}`, "content-type": "application/json" },
      redirect: "manual",
      signal: AbortSignal.timeout(timeoutMs),
    });
    responseBody = await response.text();
  } catch (cause) {
    throw new GatewayError(`cannot reach the gateway at ${connection.url}: ${(cause as Error).cause ?? cause}`, {
      cause,
    });
  }
  const createResponseError = () =>
    new GatewayError(`${connection.url} returned HTTP ${response.status} with a body that is not a spendstop response`);
  if (!response.ok) throw parseRefusal(response.headers, responseBody) ?? createResponseError();
  try {
    return JSON.parse(responseBody) as T;
  } catch {
    throw createResponseError();
  }
}
