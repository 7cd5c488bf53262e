"""Temporary certificates, JWTs and API keys for a gateway under measurement."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import json
import sqlite3
import ssl
import subprocess
import time
from pathlib import Path

from cases import SERIAL_PLACEHOLDER

NEVER_EXPIRES_MS = 2**63 - 1
TLS_SETTINGS = 'tls = { certificate = "cert.pem", key = "key.pem" }\n'
ISSUER_SETTINGS = """
[identity.bench]
issuer = "https://login.example.com/"
audience = "spendstop"
jwks = "jwks.json"
policy = "caller"
"""


def run_openssl(directory: Path, arguments: str, stdin: bytes = b"") -> bytes:
    return subprocess.check_output(
        ["openssl", *arguments.split()], cwd=directory, input=stdin, stderr=subprocess.DEVNULL
    )


def create_certificate(directory: Path) -> ssl.SSLContext:
    """Writes the files named in `TLS_SETTINGS` if they are missing, and returns a client context that trusts them."""
    if not (directory / "cert.pem").exists():
        key_options = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem"
        run_openssl(
            directory, f"req -x509 {key_options} -subj /CN=bench -addext subjectAltName=IP:127.0.0.1 -out cert.pem"
        )
    return ssl.create_default_context(cafile=directory / "cert.pem")


def create_jwt(directory: Path) -> str:
    """Writes the JWKS file named in `ISSUER_SETTINGS`, and returns an RS256 token from that issuer."""

    def encode_base64url(data: bytes) -> str:
        return base64.urlsafe_b64encode(data).decode().rstrip("=")

    run_openssl(directory, "genrsa -out issuer.pem 2048")
    modulus = bytes.fromhex(run_openssl(directory, "rsa -in issuer.pem -noout -modulus").decode().split("=")[1])
    header = {"alg": "RS256", "kid": "bench"}
    public_key = header | {"kty": "RSA", "n": encode_base64url(modulus), "e": "AQAB"}
    (directory / "jwks.json").write_text(json.dumps({"keys": [public_key]}))
    claims = {"iss": "https://login.example.com/", "aud": "spendstop", "sub": "ada", "exp": int(time.time()) + 3600}
    signing_input = ".".join(encode_base64url(json.dumps(part).encode()) for part in (header, claims))
    signature = run_openssl(directory, "dgst -sha256 -sign issuer.pem", signing_input.encode())
    return f"{signing_input}.{encode_base64url(signature)}"


def insert_keys(database_path: Path, key_count: int, sample_key: str) -> str:
    """Inserts keys directly, which is far faster than the admin API. Returns a template for their secrets."""
    prefix = sample_key[: -len(SERIAL_PLACEHOLDER)]
    created_ms = int(time.time() * 1000)

    def build_record(index: int) -> tuple[str, bytes]:
        name = f"key-{index:06}"
        digest = hashlib.sha256(f"{prefix}{index:0{len(SERIAL_PLACEHOLDER)}}".encode()).hexdigest()
        return name, json.dumps({"name": name, "hash": digest, "policy": "caller", "created": created_ms}).encode()

    with contextlib.closing(sqlite3.connect(database_path)) as database, database:
        insert_sql = f"INSERT INTO records (kind, id, expires, value) VALUES ('key', ?, {NEVER_EXPIRES_MS}, ?)"
        database.executemany(insert_sql, map(build_record, range(key_count)))
    return prefix + SERIAL_PLACEHOLDER
