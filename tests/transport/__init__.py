"""Transports between the gateway and a provider: TLS, HTTP/2 and a proxy."""
