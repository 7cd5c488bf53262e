"""An identity provider on loopback, which signs JWTs and publishes its JWKS."""

import json
import time
from functools import cache
from http.server import BaseHTTPRequestHandler

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from harness.server import Listener

ISSUER = "https://login.example.test/"
AUDIENCE = "spendstop"


@cache
def get_private_key(name, algorithm):
    """Returns the key for `name`. It is cached, because key generation is slow."""
    if algorithm == "ES256":
        return ec.generate_private_key(ec.SECP256R1())
    return ed25519.Ed25519PrivateKey.generate() if algorithm == "EdDSA" else rsa.generate_private_key(65537, 2048)


def build_claims(**claims):
    """Merges `claims` into the defaults. A claim whose value is None is omitted."""
    claims = {"iss": ISSUER, "aud": AUDIENCE, "sub": "ada", "exp": int(time.time()) + 3600} | claims
    return {name: value for name, value in claims.items() if value is not None}


def sign_token(signer="first", algorithm="RS256", header=None, **claims):
    header = {"kid": signer} if header is None else header
    key = jwt.Key.load(get_private_key(signer, algorithm), algorithm)
    return jwt.PyJWS().encode(json.dumps(build_claims(**claims)).encode(), key, algorithm, header)


class IdentityProvider(Listener):
    def __init__(self):
        self.keys = []
        self.fetch_count = 0
        self.status = 200
        self.publish("first")
        super().__init__(self._handle_connection)
        self.settings = {"issuer": ISSUER, "audience": AUDIENCE, "jwks": f"http://127.0.0.1:{self.port}/keys.json"}

    def publish(self, name, algorithm="RS256", **jwk_fields):
        public_key = get_private_key(name, algorithm).public_key()
        self.keys.append(
            jwt.get_algorithm_by_name(algorithm).to_jwk(public_key, as_dict=True) | {"kid": name, **jwk_fields}
        )

    def _handle_connection(self, connection, _):
        provider = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                provider.fetch_count += 1
                self.send_response(provider.status)
                self.end_headers()
                self.wfile.write(json.dumps({"keys": provider.keys}).encode())

            def log_message(self, *_):
                pass

        Handler(connection, ("127.0.0.1", 0), None)
