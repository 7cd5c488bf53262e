"""Writes requests directly to a socket, for what HTTP clients cannot do: partial requests and early disconnects."""

import http.client
import json
import socket
from urllib.parse import urlsplit

from harness import PROMPT, WAIT_TIMEOUT_SECONDS


def send_partial_request(caller, api, headers, body=b""):
    """Sends the request headers and `body`, and returns the open socket."""
    address = urlsplit(caller.gateway.url)
    lines = [
        f"{name}: {value}"
        for name, value in {"host": address.netloc, **api.build_headers(caller.key), **headers}.items()
    ]
    connection = socket.create_connection((address.hostname, address.port), WAIT_TIMEOUT_SECONDS)
    connection.sendall("\r\n".join([f"POST {api.route} HTTP/1.1", *lines, "", ""]).encode() + body)
    return connection


def send_request(caller, api, **fields):
    """Sends a complete request and returns the open socket. Closing it disconnects."""
    body = json.dumps(api.build_request(PROMPT, **fields)).encode()
    return send_partial_request(caller, api, {"content-length": len(body)}, body)


def read_status_and_guard(connection):
    """Returns the response's (HTTP status, name of the refusing guard)."""
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.getheader("x-spendstop-guard")
