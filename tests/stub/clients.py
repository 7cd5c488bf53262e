"""Clients for one key, with retries and environment proxies disabled."""

import anthropic
import openai


def create_openai_client(caller):
    http_client = openai.DefaultHttpxClient(trust_env=False, verify=False)
    return openai.OpenAI(
        base_url=f"{caller.gateway.url}/v1", api_key=caller.key, max_retries=0, http_client=http_client
    )


def create_anthropic_client(caller):
    http_client = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
    return anthropic.Anthropic(base_url=caller.gateway.url, api_key=caller.key, max_retries=0, http_client=http_client)


def send_request(caller, path, body=None, method="POST", **options):
    """Sends a request to `path`, with `body` as JSON unless it is None."""
    headers = {"authorization": f"Bearer {caller.key}", **options.pop("headers", {})}
    return caller.gateway.http.request(method, caller.gateway.url + path, json=body, headers=headers, **options)
