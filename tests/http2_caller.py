"""A client on a single HTTP/2 connection, which reads only when a test asks it to."""

import json
import socket
import ssl
from collections import defaultdict
from urllib.parse import urlsplit

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.settings import SettingCodes

from harness import CHAT, PROMPT, WAIT_TIMEOUT_SECONDS


def open_connection(url):
    address = urlsplit(url)
    return socket.create_connection((address.hostname, address.port), WAIT_TIMEOUT_SECONDS)


class Http2Caller:
    """Uses TLS if the gateway's URL is https, and otherwise HTTP/2 with prior knowledge."""

    def __init__(self, caller, window_size=None):
        self._key = caller.key
        self._address = urlsplit(caller.gateway.url)
        self.socket = open_connection(caller.gateway.url)
        if self._address.scheme == "https":
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
            context.set_alpn_protocols(["h2"])
            self.socket = context.wrap_socket(self.socket)
        self.h2 = H2Connection(H2Configuration(header_encoding="utf-8"))
        self.h2.initiate_connection()
        if window_size is not None:
            self.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: window_size})
        # These collections are keyed by stream ID.
        self.headers = {}
        self.bodies = defaultdict(bytes)
        self.closed_streams = set()
        self.errors = {}
        self.flush()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, **fields):
        """Sends a request, and returns its stream ID."""
        stream_id = self.h2.get_next_available_stream_id()
        address = self._address
        pseudo_headers = {
            ":method": "POST",
            ":scheme": address.scheme,
            ":authority": address.netloc,
            ":path": CHAT.route,
        }
        self.h2.send_headers(stream_id, (pseudo_headers | CHAT.build_headers(self._key)).items())
        self.h2.send_data(stream_id, json.dumps(CHAT.build_request(PROMPT, **fields)).encode(), end_stream=True)
        self.flush()
        return stream_id

    def flush(self):
        self.socket.sendall(self.h2.data_to_send())

    def read_until(self, is_done):
        while not is_done():
            data = self.socket.recv(1 << 16)
            assert data, "the gateway closed the connection"
            for event in self.h2.receive_data(data):
                self._handle_event(event)
            self.flush()

    def wait_for_statuses(self, stream_ids):
        """Waits until these streams close, and returns their statuses, with 0 for a stream that got no headers."""
        self.read_until(lambda: self.closed_streams.issuperset(stream_ids))
        return [int(self.headers.get(stream_id, {}).get(":status", 0)) for stream_id in stream_ids]

    def _handle_event(self, event):
        match event:
            case events.ResponseReceived():
                self.headers[event.stream_id] = dict(event.headers)
            case events.DataReceived():
                self.bodies[event.stream_id] += event.data
                self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            case events.StreamEnded():
                self.closed_streams.add(event.stream_id)
            case events.StreamReset():
                self.closed_streams.add(event.stream_id)
                self.errors[event.stream_id] = event.error_code
