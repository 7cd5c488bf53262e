"""Applies the same limit to each scope that a request belongs to."""

from harness import CHAT

SCOPES = ["key", "tenant", "upstream", "deployment"]


def build_scope_settings(scope, limit, api=CHAT):
    """Returns settings for `Gateway.start` that apply `limit` to `scope`. The tenant is `acme`."""
    return {
        "key": {"policies": {"chat": limit}},
        "tenant": {"tenants": {"acme": limit}},
        "upstream": {"upstreams": {api.upstream: limit}},
        "deployment": {"limits": limit},
    }[scope]


def create_scope_callers(scope, gateway):
    """Returns callers whose keys all belong to `scope`."""
    return [gateway.create_key(name, tenant="acme") for name in ("a" if scope == "key" else "abc")]
