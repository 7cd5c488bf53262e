"""An HTTP client for the gateway that authenticates with one key."""

import json
import threading

import httpx

from .settings import PROMPT


class PerThreadTransport(httpx.BaseTransport):
    """Keeps a connection pool per thread.

    In a shared pool, one thread can mistake a connection on which another's response has just arrived for a closed one.
    """

    def __init__(self):
        self._pools = {}

    def handle_request(self, request):
        if (thread_id := threading.get_ident()) not in self._pools:
            self._pools[thread_id] = httpx.HTTPTransport(verify=False, trust_env=False)
        return self._pools[thread_id].handle_request(request)

    def close(self):
        for pool in list(self._pools.values()):
            pool.close()


class Caller:
    def __init__(self, gateway, name, key):
        self.gateway = gateway
        self.name = name
        self.key = key

    def call(self, api, prompt=PROMPT, headers=None, **fields):
        """Sends one request and reads the full response. `fields`, such as `stream=True`, go into the body."""
        return self.post(api, api.build_request(prompt, **fields), headers, api.get_route(fields))

    def post(self, api, body, headers=None, route=None):
        """Sends `body` as JSON if it is a dict or a list, and otherwise unchanged."""
        return self.gateway.http.send(self._build_request(api, body, headers, route))

    def open_stream(self, api, prompt=PROMPT, headers=None, **fields):
        """Returns when the response headers arrive. Closing the response disconnects."""
        fields = {"stream": True, **fields}
        request = self._build_request(api, api.build_request(prompt, **fields), headers, api.get_route(fields))
        return self.gateway.http.send(request, stream=True)

    def get(self, path):
        return self.gateway.http.get(self.gateway.url + path, headers={"authorization": f"Bearer {self.key}"})

    def _build_request(self, api, body, headers, route=None):
        headers = {"content-type": "application/json", **api.build_headers(self.key), **(headers or {})}
        content = json.dumps(body).encode() if isinstance(body, dict | list) else body
        url = self.gateway.url + (route or api.route)
        return self.gateway.http.build_request("POST", url, headers=headers, content=content)


def get_status_and_guard(response):
    """Returns (HTTP status, name of the refusing guard). The name is None if no guard refused the request."""
    return response.status_code, response.headers.get("x-spendstop-guard")


def read_events(response):
    """Reads a stream to its end, and returns its JSON events."""
    lines = [line.removeprefix("data:").strip() for line in response.iter_lines() if line.startswith("data:")]
    return [json.loads(line) for line in lines if line != "[DONE]"]
