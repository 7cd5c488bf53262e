"""Finds the gateway's refusal in another library's exception, without importing that library."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from .errors import BY_GUARD, Fault, Final, QuotaSpent, Refusal, Rejected, Retryable

# These packages wrap an SDK's exception in their own. An application's wrapper exception is never replaced.
_WRAPPER_PACKAGES = ("langchain", "langgraph", "agents", "tenacity")
_MAX_CAUSE_DEPTH = 16


def refusal_of(error: BaseException) -> Refusal | None:
    """Returns the refusal in `error` or its chain of causes, or `None` if no guard refused the call."""
    cause: BaseException | None = error
    for _ in range(_MAX_CAUSE_DEPTH):
        if cause is None:
            break
        if refusal := _extract_refusal(cause):
            return refusal
        cause = cause.__cause__
    return None


def is_final(error: BaseException) -> bool:
    """Returns whether the gateway would refuse the same call again. Use it in a retry policy."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_final, error.exceptions))
    return isinstance(refusal_of(error), Final)


@contextmanager
def refusals() -> Iterator[None]:
    """Converts an SDK exception raised in the block to its `Refusal`, as leaving a run does."""
    try:
        yield
    except Exception as error:
        raise_translated(error)
        raise


def raise_translated(error: BaseException | None) -> None:
    """Raises the refusal that caused `error`, or returns if there is none."""
    if isinstance(error, Exception) and (translated_error := _translate_error(error)) is not error:
        raise translated_error from (None if isinstance(error, ExceptionGroup) else error)


def _translate_error(error: Exception) -> Exception:
    if isinstance(error, ExceptionGroup):
        members = [_translate_error(member) for member in error.exceptions]
        is_unchanged = all(
            translated_member is original_member
            for translated_member, original_member in zip(members, error.exceptions, strict=True)
        )
        return error if is_unchanged else error.derive(members).with_traceback(error.__traceback__)
    is_wrapper = type(error).__module__.partition(".")[0].partition("_")[0] in _WRAPPER_PACKAGES
    return (refusal_of(error) if is_wrapper else _extract_refusal(error)) or error


def _extract_refusal(error: BaseException) -> Refusal | None:
    if isinstance(error, Refusal):
        return error
    response = getattr(error, "response", None)
    headers = getattr(response, "headers", None)
    # OpenAI's and Anthropic's SDKs have `body`, Google's has `details`, and httpx and requests have neither.
    body = getattr(error, "body", None) or getattr(error, "details", None)
    if body is None:
        with suppress(Exception):
            body = getattr(response, "content", None)
    refusal = parse_refusal(headers if isinstance(headers, Mapping) else {}, body)
    if refusal:
        refusal.__cause__ = error
    return refusal


def parse_refusal(headers: Mapping[str, str], body: object) -> Refusal | None:
    """Parses a refusal from a response. A mid-stream error has no headers, so the same fields are read from `body`."""
    error = _parse_error_object(body)
    guard = headers.get("x-spendstop-guard") or (error.get("guard") if "final" in error else None)
    if not isinstance(guard, str):
        return None
    is_final_refusal = headers.get("x-should-retry") == "false" or error.get("final") is True
    refusal_class = BY_GUARD.get(guard, Retryable)
    if is_final_refusal and issubclass(refusal_class, Retryable):
        refusal_class = QuotaSpent if guard in ("requests", "tokens") else Rejected
    refusal = refusal_class(error.get("message") or f"The gateway's guard `{guard}` refused the call.")
    refusal.guard = guard
    refusal.faults = tuple(Fault(fault["pointer"], fault["message"]) for fault in error.get("faults", ()))
    with suppress(ValueError):
        refusal.retry_after = float(headers.get("retry-after", ""))
    return refusal


def _parse_error_object(body: object) -> Mapping[str, Any]:
    if isinstance(body, str | bytes):
        with suppress(ValueError):
            body = json.loads(body)
    error_object = body.get("error", body) if isinstance(body, Mapping) else None
    return error_object if isinstance(error_object, Mapping) else {}
