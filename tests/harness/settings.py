"""The default gateway settings for tests."""

from .apis import DEFAULT_APIS
from .billing import PRICES

PROVIDER_KEY = "sk-provider-7c1f09be"
PROVIDER_KEY_VARIABLE = "PROVIDER_KEY"
ADMIN_TOKEN = "admin-token-52d6a3e8f0b94c17"
# The default prompt. Like the two secrets above, it must never appear in the gateway's output.
PROMPT = "private-prompt-e41b"


def build_default_settings(provider_url):
    """Returns settings with an upstream and a model for each default API, and the presets' limits."""
    return {
        "listen": "127.0.0.1:0",
        "admin_listen": "127.0.0.1:0",
        **build_upstream_settings(DEFAULT_APIS, provider_url),
    }


def build_upstream_settings(apis, provider_url):
    upstream = {"api_key_env": PROVIDER_KEY_VARIABLE}
    return {
        "upstreams": {
            api.upstream: {"kind": api.upstream, "url": provider_url + api.base_path, **upstream} for api in apis
        },
        "models": {api.model: {**PRICES, "context": 200_000, "max_output": 64_000} for api in apis},
    }


def merge_settings(base, changes):
    """Merges `changes` into a copy of `base`, recursively. A value of None removes the setting."""
    result = dict(base)
    for name, value in changes.items():
        if value is None:
            result.pop(name, None)
        else:
            result[name] = merge_settings(result.get(name, {}), value) if isinstance(value, dict) else value
    return result
