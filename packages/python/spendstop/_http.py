"""HTTP requests to the gateway's `/spendstop/` routes."""

import json
from dataclasses import dataclass, field
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from ._translate import parse_refusal
from .errors import GatewayError

TIMEOUT_SECONDS = 30.0
_LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")


@dataclass(frozen=True)
class Connection:
    url: str
    key: str = field(repr=False)

    def __post_init__(self) -> None:
        if not self.url.startswith(("http://", "https://")):
            raise ValueError("the gateway's URL must start with http:// or https://")
        # The standard library's error for an invalid header would include the key.
        if not (self.key.isascii() and self.key.isprintable()):
            raise ValueError("`key` must contain only printable ASCII characters")

    def send_request(
        self, method: str, path: str, body: str | None = None, timeout_seconds: float = TIMEOUT_SECONDS
    ) -> dict[str, Any]:
        data = None if body is None else body.encode(errors="replace")
        request = Request(f"{self.url}/spendstop/{path}", data, {"content-type": "application/json"}, method=method)
        request.add_unredirected_header("authorization", f"Bearer {self.key}")
        proxy_handler = ProxyHandler({} if urlsplit(self.url).hostname in _LOOPBACK_HOSTS else None)
        try:
            try:
                response = build_opener(proxy_handler).open(request, timeout=timeout_seconds)
            except HTTPError as error:
                response = error
            with response:
                status = response.status
                response_body = response.read()
        except (OSError, HTTPException) as error:
            raise GatewayError(f"cannot reach the gateway at {self.url}: {getattr(error, 'reason', error)}") from error
        if status >= 300:
            refusal = parse_refusal({name.lower(): value for name, value in response.headers.items()}, response_body)
            raise refusal or GatewayError(f"{self.url} returned HTTP {status}, which is not a spendstop refusal")
        try:
            return dict(json.loads(response_body))
        except (ValueError, TypeError):
            raise GatewayError(f"the response from {self.url} is not a JSON object; check the gateway URL") from None
