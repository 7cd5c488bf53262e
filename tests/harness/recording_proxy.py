"""A TCP proxy between a client and the gateway, which records the traffic and forwards it unchanged."""

import contextlib
import io
import socket
import threading
from collections import defaultdict
from http.client import parse_headers
from urllib.parse import urlsplit

from .provider import Request
from .server import Listener


class RecordingProxy(Listener):
    def __init__(self, url):
        self._gateway_address = ("127.0.0.1", urlsplit(url).port)
        self._request_bytes = defaultdict(bytearray)
        self._response_bytes = defaultdict(bytearray)
        super().__init__(self._relay_connection)
        self.url = f"http://127.0.0.1:{self.port}"

    @property
    def response_bytes(self):
        """The bytes of all responses so far."""
        return b"".join(map(bytes, list(self._response_bytes.values())))

    @property
    def post_requests(self):
        """The client's POST requests, as it sent them."""
        requests = []
        for connection_id, request_bytes in self._request_bytes.items():
            stream = io.BytesIO(request_bytes)
            while line := stream.readline():
                method, path, protocol = line.decode().split()
                headers = {name.lower(): value for name, value in parse_headers(stream).items()}
                raw_body = stream.read(int(headers.get("content-length", 0)))
                if method == "POST":
                    requests.append(Request(path, headers, raw_body, protocol, connection_id))
        return requests

    def _relay_connection(self, client, connection_id):
        with socket.create_connection(self._gateway_address) as gateway:
            threading.Thread(
                target=_copy_and_record, args=(client, gateway, self._request_bytes[connection_id]), daemon=True
            ).start()
            _copy_and_record(gateway, client, self._response_bytes[connection_id])


def _copy_and_record(source, sink, recording):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            recording += data
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
