"""Serves the scripted provider over HTTP/2."""

import contextlib
import select
import threading

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import StreamClosedError
from hyperframe.frame import GoAwayFrame

from harness.provider import Request, ScriptedDisconnect

INTERNAL_ERROR = 2


class Http2Connection:
    """One server connection. Responses have no flow control, so each must fit in the gateway's window."""

    def __init__(self, provider, tls_socket, connection_id):
        self._provider = provider
        self._tls_socket = tls_socket
        self._connection_id = connection_id
        self._h2 = H2Connection(H2Configuration(client_side=False, header_encoding="utf-8"))
        self._lock = threading.Lock()
        self._pending_requests = {}
        self._last_stream_id = 0
        self.closed_event = threading.Event()
        # If set, the next request gets GOAWAY, as if that frame and the request had been sent simultaneously.
        self.is_shutting_down = False

    def serve(self):
        try:
            self._send(self._h2.initiate_connection)
            while self._receive_frames():
                pass
        finally:
            self.closed_event.set()

    def send_goaway(self):
        # Serialize the frame directly, because after its own GOAWAY h2 refuses to finish the open streams.
        with self._lock:
            self._tls_socket.sendall(GoAwayFrame(last_stream_id=self._last_stream_id).serialize())

    def _receive_frames(self):
        # A TLS socket is not thread-safe, so it is used under the lock. Wait for data outside the lock.
        if not self._tls_socket.pending():
            select.select([self._tls_socket], [], [])
        with self._lock:
            data = self._tls_socket.recv(1 << 16)
            received_events = self._h2.receive_data(data)
            self._tls_socket.sendall(self._h2.data_to_send())
        for event in received_events:
            self._handle_event(event)
        return bool(data)

    def _handle_event(self, event):
        match event:
            case events.RequestReceived():
                headers = dict(event.headers)
                self._pending_requests[event.stream_id] = Request(
                    headers[":path"], headers, b"", "HTTP/2", self._connection_id
                )
            case events.DataReceived():
                self._pending_requests[event.stream_id].raw_body += event.data
                self._send(self._h2.acknowledge_received_data, event.flow_controlled_length, event.stream_id)
            case events.StreamEnded() if self.is_shutting_down:
                self.send_goaway()
            case events.StreamEnded():
                self._last_stream_id = max(self._last_stream_id, event.stream_id)
                request = self._pending_requests.pop(event.stream_id)
                threading.Thread(target=self._send_response, args=(event.stream_id, request), daemon=True).start()

    def _send_response(self, stream_id, request):
        response = self._provider.handle_request(request)
        with contextlib.suppress(OSError, StreamClosedError):
            try:
                response.apply_script(0)
                self._send(
                    self._h2.send_headers, stream_id, [(":status", str(response.status)), *response.headers.items()]
                )
                for sent_event_count, event in enumerate(response.events, 1):
                    self._send(
                        self._h2.send_data, stream_id, event, end_stream=sent_event_count == len(response.events)
                    )
                    response.apply_script(sent_event_count)
            except ScriptedDisconnect:
                self._send(self._h2.reset_stream, stream_id, INTERNAL_ERROR)

    def _send(self, action, *arguments, **options):
        with self._lock:
            action(*arguments, **options)
            self._tls_socket.sendall(self._h2.data_to_send())
