"""An HTTP server that routes by method and path, and records each request."""

import json
import re
from dataclasses import dataclass
from email.parser import BytesParser
from http.server import BaseHTTPRequestHandler


@dataclass
class StubRequest:
    method: str
    path: str
    query: str
    # Header names are in lower case.
    headers: dict
    raw_body: bytes

    @property
    def body(self):
        return json.loads(self.raw_body)

    @property
    def form(self):
        """The fields of a multipart body, as bytes."""
        form = BytesParser().parsebytes(
            f"content-type: {self.headers['content-type']}\r\n\r\n".encode() + self.raw_body
        )
        parts = form.get_payload()
        return {part.get_param("name", header="content-disposition"): part.get_payload(decode=True) for part in parts}


@dataclass
class RawResponse:
    """A response with an explicit body, content type and status."""

    content: bytes
    content_type: str = "application/json"
    status: int = 200


def build_sse_response(*events):
    lines = (f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events)
    return RawResponse("".join(lines).encode(), "text/event-stream")


class Stub:
    def __init__(self):
        self.url = None
        self.requests = []
        self._routes = {}

    def add_route(self, route, response):
        """`route` is a regex such as "GET /v1/files/.*".

        `response` is JSON, a `RawResponse`, or a function that takes the request and returns either.
        """
        self._routes[route] = response

    def find_requests(self, route):
        """Returns the recorded requests that match the regex `route`."""
        return [request for request in self.requests if re.fullmatch(route, f"{request.method} {request.path}")]

    def dispatch_request(self, request):
        self.requests.append(request)
        # Iterate over a copy, because the test may add a route while the gateway polls.
        routes = self._routes.copy()
        responses = (
            response for route, response in routes.items() if re.fullmatch(route, f"{request.method} {request.path}")
        )
        response = next(responses, RawResponse(b'{"error": {"message": "not found"}}', status=404))
        response = response(request) if callable(response) else response
        return response if isinstance(response, RawResponse) else RawResponse(json.dumps(response).encode())

    def serve(self, connection, _connection_id):
        _Handler(connection, ("127.0.0.1", 0), self)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        path, _, query = self.path.partition("?")
        raw_body = self.rfile.read(int(headers.get("content-length", 0)))
        response = self.server.dispatch_request(StubRequest(self.command, path, query, headers, raw_body))
        self.send_response(response.status)
        self.send_header("content-type", response.content_type)
        self.send_header("content-length", str(len(response.content)))
        self.end_headers()
        self.wfile.write(response.content)

    do_GET = do_DELETE = do_POST

    def log_message(self, *_):
        pass
