"""Serves the scripted provider over TLS."""

import ssl

from harness.server import Listener, serve_http1

from .http2 import Http2Connection


class TlsServer(Listener):
    def __init__(self, provider, certificate, protocols):
        self._provider = provider
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        certificate.configure_cert(self._context)
        self._context.set_alpn_protocols(protocols)
        self.http2_connections = []
        super().__init__(self._serve_tls)
        self.authority = f"localhost:{self.port}"

    def _serve_tls(self, connection, connection_id):
        # `wrap_socket` takes ownership of its socket, and the listener needs the original to shut the connection down.
        with self._context.wrap_socket(connection.dup(), server_side=True) as tls_socket:
            if tls_socket.selected_alpn_protocol() == "h2":
                self.http2_connections.append(
                    http2_connection := Http2Connection(self._provider, tls_socket, connection_id)
                )
                http2_connection.serve()
            else:
                serve_http1(self._provider, tls_socket, connection_id)
