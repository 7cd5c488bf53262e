"""A TCP relay between a gateway and its store, which simulates a network partition."""

import contextlib
import socket
import threading

from harness.server import Listener


class Relay(Listener):
    """While traffic is blocked, bytes are delayed and no connection is refused or closed, as with packet loss."""

    def __init__(self, server):
        self._port = server.port
        self._requests_enabled = threading.Event()
        self._responses_enabled = threading.Event()
        self.restore_traffic()
        super().__init__(self._relay_connection)
        self.url = f"redis://127.0.0.1:{self.port}"

    def block_traffic(self):
        self._requests_enabled.clear()
        self._responses_enabled.clear()

    def block_responses(self):
        """Blocks only responses, so the store still executes commands."""
        self._responses_enabled.clear()

    def restore_traffic(self):
        """Resumes forwarding, and delivers all delayed bytes."""
        self._requests_enabled.set()
        self._responses_enabled.set()

    def close(self):
        super().close()
        self.restore_traffic()

    def _relay_connection(self, gateway_socket, _):
        with socket.create_connection(("127.0.0.1", self._port)) as store_socket:
            store_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            response_thread = threading.Thread(
                target=_copy_while_enabled, args=(store_socket, gateway_socket, self._responses_enabled), daemon=True
            )
            response_thread.start()
            _copy_while_enabled(gateway_socket, store_socket, self._requests_enabled)
            response_thread.join()


def _copy_while_enabled(source, sink, enabled_event):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            enabled_event.wait()
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
