/** Finds the gateway's refusal in another library's error, without importing that library. */

import { BY_GUARD, type Fault, Final, QuotaSpent, Refusal, Rejected, Retryable } from "./errors.js";

type UnknownRecord = Record<string, unknown>;

const MAX_CAUSE_DEPTH = 16;

/** Returns the refusal in `error` or its chain of causes, or `undefined` if no guard refused the call. */
export function refusalOf(error: unknown): Refusal | undefined {
  for (let depth = 0; error && depth < MAX_CAUSE_DEPTH; depth++, error = asRecord(error).cause) {
    const refusal = extractRefusal(error);
    if (refusal) return refusal;
  }
  return undefined;
}

/** Returns whether the gateway would refuse the same call again. Use it in a retry policy. */
export function isFinal(error: unknown): boolean {
  return refusalOf(error) instanceof Final;
}

/** Does not follow `cause`, so that an application's wrapper error is never replaced. */
export function extractRefusal(thrownValue: unknown): Refusal | undefined {
  if (thrownValue instanceof Refusal) return thrownValue;
  // The AI SDK wraps the error of its last attempt in `lastError`.
  const error = asRecord(asRecord(thrownValue).lastError ?? thrownValue);
  // OpenAI's and Anthropic's SDKs have `error`, the AI SDK has `responseBody`, and Google's has JSON in its message.
  const body = error.error ?? error.responseBody ?? (typeof error.status === "number" ? error.message : undefined);
  return parseRefusal(error.headers ?? error.responseHeaders, body, { cause: thrownValue });
}

/** Parses a refusal from a response. A mid-stream error has no headers, so the same fields are read from `body`. */
export function parseRefusal(headers: unknown, body: unknown, options?: ErrorOptions): Refusal | undefined {
  const getHeader = (name: string) =>
    typeof asRecord(headers).get === "function" ? (headers as Headers).get(name) : asRecord(headers)[name];
  const error = parseErrorObject(body);
  const guard = getHeader("x-spendstop-guard") ?? ("final" in error ? error.guard : undefined);
  if (typeof guard !== "string") return undefined;
  let RefusalClass = (Object.hasOwn(BY_GUARD, guard) && BY_GUARD[guard]) || Retryable;
  const isFinalRefusal = getHeader("x-should-retry") === "false" || error.final === true;
  if (isFinalRefusal && !(RefusalClass.prototype instanceof Final)) {
    RefusalClass = guard === "requests" || guard === "tokens" ? QuotaSpent : Rejected;
  }
  const refusal = new RefusalClass(
    String(error.message ?? `The gateway's guard \`${guard}\` refused the call.`),
    options,
  );
  refusal.guard = guard;
  refusal.retryAfter = Number(getHeader("retry-after")) || undefined;
  refusal.faults = (error.faults ?? []) as Fault[];
  return refusal;
}

function parseErrorObject(body: unknown): UnknownRecord {
  try {
    const parsedBody = asRecord(typeof body === "string" ? JSON.parse(body.slice(body.indexOf("{"))) : body);
    return asRecord(parsedBody.error ?? parsedBody);
  } catch {
    return {};
  }
}

function asRecord(value: unknown): UnknownRecord {
  return typeof value === "object" && value !== null ? (value as UnknownRecord) : {};
}
